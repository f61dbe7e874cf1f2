"""FEMNIST as TensorFlow Federated publishes it: a compressed SQLite table of examples."""

import lzma
import os
import sqlite3
import string
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from fedloom.data.cache import data_folder
from fedloom.data.catalogue.archives import check_unpacked
from fedloom.data.catalogue.converted import converted
from fedloom.data.catalogue.examples import packed_lists
from fedloom.data.catalogue.fetch import fetch
from fedloom.data.catalogue.published import Published
from fedloom.data.dataset import Array
from fedloom.errors import InputError

FILES = {
    "femnist": [
        Published(
            "emnist_all.sqlite.lzma",
            ("https://storage.googleapis.com/tff-datasets-public/emnist_all.sqlite.lzma",),
            ("sha256:c3aaf91b4cf4e69d53d81627ad119eccdc878ff906f68e66063ff10f67faad48",),
        )
    ]
}
MAX_DATABASE_BYTES = 8 << 30
_CHARACTERS = string.digits + string.ascii_uppercase + string.ascii_lowercase


def read_femnist(dataset: str) -> dict[str, Array]:
    [path] = fetch(dataset, FILES[dataset])
    return converted(dataset, path, _convert)


def _convert(path: Path) -> dict[str, Array]:
    # SQLite needs a file. The system's temporary folder is often too small, or is memory.
    room = data_folder() if os.access(data_folder(), os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".femnist-", dir=room) as folder:
        database = Path(folder) / "examples.sqlite"
        _unpack(path, database)
        with closing(sqlite3.connect(database)) as connection:
            arrays = _split(connection, "train") | _split(connection, "test")
    return arrays | {"class_names": np.array(list(_CHARACTERS))}


def _unpack(path: Path, database: Path) -> None:
    try:
        with lzma.open(path) as packed, database.open("wb") as file:
            while block := packed.read(1 << 22):
                if file.tell() + len(block) > MAX_DATABASE_BYTES:
                    raise ValueError(
                        f"it unpacks to more than the limit of {MAX_DATABASE_BYTES:,} bytes"
                    )
                file.write(block)
    except OSError as error:
        raise InputError(
            f"{path} cannot be unpacked in {database.parents[1]}: {error.strerror}. It needs "
            "4.4 GiB for a while. Set FEDLOOM_DATA to a folder that has room."
        ) from None


def _split(connection: sqlite3.Connection, split: str) -> dict[str, Array]:
    name, rows = f"all_{split}", "FROM examples WHERE split_name = ?"
    [count] = connection.execute(f"SELECT count(*) {rows}", [name]).fetchone()
    if not count:
        raise ValueError(f"it has no examples in {name}")
    check_unpacked(count * 28 * 28)
    images, labels, writers = np.empty((count, 28 * 28), np.uint8), np.empty(count, np.uint8), []
    query = f"SELECT client_id, serialized_example_proto {rows} ORDER BY rowid"
    for row, (writer, record) in enumerate(connection.execute(query, [name])):
        try:
            images[row], labels[row] = _example(record)
        except ValueError as error:
            raise ValueError(f"row {row} of {name}: {error}") from None
        writers.append(writer)
    return {
        f"{split}_images": images.reshape(count, 28, 28),
        f"{split}_labels": labels,
        f"{split}_groups": np.array(writers, str),
    }


def _example(record: bytes) -> tuple[Array, int]:
    lists = packed_lists(record)
    pixels, label = np.frombuffer(lists.get(b"pixels", b""), "<f4"), lists.get(b"label", b"")
    # An integer below 128 is packed as one byte.
    if len(pixels) != 28 * 28 or len(label) != 1 or label[0] >= len(_CHARACTERS):
        raise ValueError("it is not an image of 28 x 28 with one of the 62 labels")
    # LEAF made the floats by dividing bytes by 255.
    return np.rint(pixels * 255), label[0]
