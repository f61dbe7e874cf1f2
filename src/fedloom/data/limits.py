"""Sizes past which input is refused before it is read."""

from fedloom.errors import InputError

MAX_ARRAY_BYTES = 16 << 30
MAX_CLASSES = 10_000


def check_size(what: str, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:,.0f} GiB, "
            f"and the limit for one array is {MAX_ARRAY_BYTES >> 30} GiB."
        )
