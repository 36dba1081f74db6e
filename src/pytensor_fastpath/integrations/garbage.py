"""Makes Python's full garbage collections rarer while graphs are built.

Graphs are many small objects, so building one sets off full collections. Each walks all the objects
of PyMC and its imports, for some tenths of a second. Young objects are collected as often as ever.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python's default is 10. With this, a full collection comes after some millions of new objects.
_YOUNG_COLLECTIONS_PER_FULL = 200


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Only the block that raised the threshold restores it, so blocks may nest and overlap."""
    first, second, full = gc.get_threshold()
    raises = 0 < full < _YOUNG_COLLECTIONS_PER_FULL
    if raises:
        gc.set_threshold(first, second, _YOUNG_COLLECTIONS_PER_FULL)
    try:
        yield
    finally:
        first, second, present = gc.get_threshold()
        if raises and present == _YOUNG_COLLECTIONS_PER_FULL:
            gc.set_threshold(first, second, full)
