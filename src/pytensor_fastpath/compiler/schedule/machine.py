"""What a schedule knows of the CPU. This affects only speed and the order of a sum's terms."""

from typing import NamedTuple


class Machine(NamedTuple):
    register_bytes: int
    registers: int

    def lanes(self, itemsize: int) -> int:
        """A vector is one register of 64 bytes or two narrower ones, which run side by side."""
        return min(64, 2 * self.register_bytes) // itemsize
