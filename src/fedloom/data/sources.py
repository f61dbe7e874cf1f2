"""The ``[data]`` table, and the choice of a reader for its source."""

from dataclasses import replace
from pathlib import Path

from pydantic import PositiveInt

from fedloom.data.arrays import from_arrays
from fedloom.data.dataset import Dataset, Split
from fedloom.data.digits import read_digits
from fedloom.data.idx import idx_files, read_idx
from fedloom.data.npz import read_npz
from fedloom.data.stratify import stratified_split
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.settings import Settings

CATALOGUE = {"digits": "1,797 handwritten digits of 8 x 8 pixels, bundled with scikit-learn"}


class DataSettings(Settings):
    source: str | None = None
    """A name from the catalogue, or a path relative to the experiment file."""
    train_limit: PositiveInt | None = None
    """Train on a seeded, stratified sample of this size."""
    test_limit: PositiveInt | None = None
    """Test on a seeded, stratified sample of this size."""


def in_catalogue(source: str) -> bool:
    return source.lower() in CATALOGUE


def load_data(settings: DataSettings, key: Key, given: object = None) -> Dataset:
    dataset = given if isinstance(given, Dataset) else _read(settings.source)

    def limited(split: Split, limit: int | None, name: str) -> Split:
        if limit is None or limit >= len(split):
            return split
        strata = dataset.task.strata(split.labels)
        return split[stratified_split(strata, limit, key("limit", name).numpy())[0]]

    return replace(
        dataset,
        train=limited(dataset.train, settings.train_limit, "train"),
        test=limited(dataset.test, settings.test_limit, "test"),
    )


def _read(source: str | None) -> Dataset:
    if source is None:
        raise InputError("data.source: this key is required")
    if in_catalogue(source):
        return from_arrays(read_digits(), source)
    path = Path(source)
    if path.is_dir():
        return from_arrays({key: read_idx(file) for key, file in idx_files(path).items()}, source)
    if path.is_file():
        return from_arrays(read_npz(path), source)
    raise InputError(f"data.source: there is no file or folder {path}")
