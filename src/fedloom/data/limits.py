"""Sizes past which input is refused before it is read."""

from fedloom.errors import InputError

MAX_ARRAY_BYTES = 256 << 30
"""For an array that can be memory-mapped."""
MAX_MEMORY_BYTES = 8 << 30
"""For anything that has to be read into memory whole."""
MAX_CLASSES = 10_000


def check_size(what: str, size: int, limit: int = MAX_MEMORY_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.0f} GiB, and the limit is {limit >> 30} GiB."
        )
