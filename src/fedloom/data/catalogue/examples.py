"""TensorFlow's ``Example`` records, read without TensorFlow.

They are protocol buffers in which every field has a length. An example holds its features, those
hold an entry for each name, an entry holds the name and a feature, and that holds one packed list.
"""

from collections.abc import Iterator


def packed_lists(record: bytes) -> dict[bytes, bytes]:
    """Each feature's name with its values: little-endian float32, or variable-length integers."""
    lists = {}
    for _, features in _fields(record):
        for _, entry in _fields(features):
            parts = dict(_fields(entry))
            lists[parts.get(1, b"")] = b"".join(
                values for _, kind in _fields(parts.get(2, b"")) for _, values in _fields(kind)
            )
    return lists


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(message):
        tag, size = message[at], 0
        for place, byte in enumerate(message[at + 1 : at + 6]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        else:
            raise ValueError("a field has no length")
        start = at + place + 2
        at = start + size
        if tag & 0x87 != 2 or at > len(message):
            raise ValueError("it is not an Example record")
        yield tag >> 3, message[start:at]
