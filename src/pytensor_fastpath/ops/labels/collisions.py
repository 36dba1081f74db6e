"""A GPU's atomic adds queue up if many go to one address, so row i goes to copy i mod R."""

# On an H200, fewer rows than this, or fewer to each slot, gained nothing from copies.
_LEAST_ROWS, _LEAST_ROWS_PER_SLOT = 10**5, 256
# More copies than this, or more entries in all of them, took longer to sum than they saved.
_MOST_COPIES, _MOST_ENTRIES = 2**10, 2**18


def copies_on_gpu(rows: int, slots: int, entries: int) -> int:
    """How many copies a scatter adds into. `entries` is the size of one."""
    if rows < max(_LEAST_ROWS, _LEAST_ROWS_PER_SLOT * slots):
        return 1
    return max(1, min(_MOST_COPIES, _MOST_ENTRIES // max(entries, 1)))
