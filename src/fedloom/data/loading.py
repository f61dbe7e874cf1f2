"""The choice of a reader for the data that an experiment names or is given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data import huggingface
from fedloom.data.arrays import from_arrays
from fedloom.data.catalogue import CATALOGUE, in_catalogue, read_catalogued
from fedloom.data.dataset import Dataset, Rows, Split
from fedloom.data.filenames import recordable
from fedloom.data.folders import folder_source
from fedloom.data.idx import idx_files, read_idx
from fedloom.data.labels import bare, fold, rows_by_name
from fedloom.data.npz import read_npz
from fedloom.data.objects import object_source
from fedloom.data.pairs import holds_masks, paired_source
from fedloom.data.prepare import prepare
from fedloom.data.settings import DataSettings
from fedloom.data.site_files import BY_FILE, SiteFiles, folder_files, listed_files
from fedloom.data.source import Source
from fedloom.data.survival import require_events
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.settings import suggest

_TABLE_KEYS = (
    *("label", "time", "group", "keep_together", "split", "id", "image", "text"),
    *("inputs", "ignore", "categorical", "test_by", "window"),
    *("rename", "recode", "scale", "sites"),
)
_LAST_READ: ContextVar[dict[str, Source] | None] = ContextVar("last read", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Meanwhile, runs that read the same arrays or images one after another share one reading."""
    token = _LAST_READ.set({})
    try:
        yield
    finally:
        _LAST_READ.reset(token)


def load_data(
    settings: DataSettings, key: Key, given: object = None, kept: Mapping[str, Rows] | None = None
) -> Dataset:
    if isinstance(given, Dataset):
        return given.only(kept or {})
    data: Any = locate(settings.source) if given is None else given
    if isinstance(given, Path | str):
        data = site_files(recordable(data)) or Path(data)
    return require_events(prepare(_read_or_recall(data, settings), settings, key, kept))


def _read_or_recall(data: object, settings: DataSettings) -> Source:
    last = _LAST_READ.get()
    if last is None or not isinstance(data, Path | str) or is_table(data) or is_huggingface(data):
        return _read(data, settings)
    if (name := f"{data!r} {settings!r}") not in last:
        last.clear()
        last[name] = _read(data, settings)
    return last[name]


def load_site_data(settings: DataSettings, key: Key, site: str) -> Dataset:
    """Where the data says whose its rows are, this site's. Otherwise all of them."""
    source = _read(locate(settings.source), settings, needs_groups=False)
    splits = {name: _own_rows(split, site) for name, split in source.splits.items()}
    if not splits["train"] and (groups := source.splits["train"].groups) is not None:
        hint = suggest(site, rows_by_name(groups))
        raise InputError(f"data.group: {source.origin} has no training rows of '{site}'. {hint}")
    return prepare(replace(source, splits=splits), settings, key)


def _own_rows(split: Split, site: str) -> Split:
    if split.groups is not None:
        named = {fold(name): rows for name, rows in rows_by_name(split.groups).items()}
        split = split[named.get(fold(site), np.empty(0, np.int64))]
    return replace(split, groups=np.full(len(split), site))


def locate(source: str | Mapping[str, str] | None) -> Path | str | SiteFiles:
    """A path that exists, a name in the catalogue, or the sites' tables."""
    if not source:
        raise InputError("data.source: this key is required")
    if not isinstance(source, str):
        return listed_files(source)
    if in_catalogue(source):
        return source
    if not (path := recordable(source)).exists():
        nearest = suggest(path.name, CATALOGUE)
        hint = nearest if nearest.startswith("Did") and not path.suffix else "See `fedloom list`."
        raise InputError(
            f"data.source: there is no file or folder {path}, nor such a data set. {hint}"
        )
    return site_files(path) or path


def site_files(path: Path) -> SiteFiles | None:
    """The tables of a folder that holds one for each site."""
    return folder_files(path) if is_image_folder(path) else None


def grouped(settings: DataSettings) -> DataSettings:
    """With a file for each site, the files are the groups, unless a column is named."""
    source = settings.source
    if settings.group is not None or not source:
        return settings
    if isinstance(source, str) and (in_catalogue(source) or not site_files(Path(source))):
        return settings
    return settings.model_copy(update={"group": BY_FILE})


def is_table(data: object) -> bool:
    if isinstance(data, SiteFiles):
        return True
    if isinstance(data, Path):
        return not data.is_dir() and data.suffix.lower() not in (".npz", ".npy")
    return any(
        kind.__name__ == "DataFrame" and "pandas" in kind.__module__ for kind in type(data).__mro__
    )


def is_huggingface(data: object) -> bool:
    return huggingface.is_saved(data) if isinstance(data, Path) else huggingface.is_object(data)


def is_image_folder(path: Path) -> bool:
    return path.is_dir() and not is_huggingface(path) and not idx_files(path)


def _check_roles(settings: DataSettings) -> None:
    if isinstance(settings.label, str) and fold(settings.label) == fold(settings.group or ""):
        raise InputError("data.group: this is also the label. For clients by class, use classes.")
    declared = {fold(column.name) for column in settings.declared.columns or ()}
    for name in (name for name in settings.ignore if fold(name) in declared):
        raise InputError(
            f"data.ignore: '{name}' is an input in data.schema.columns. Remove it there, "
            "and remove shape, mean and std. Or run `fedloom init` again with this setting."
        )
    if declared and settings.inputs and set(map(bare, settings.inputs)) != set(map(bare, declared)):
        raise InputError(
            "data.inputs: data.schema.columns lists other columns. Remove it, with shape, mean "
            "and std, or run `fedloom init` again with this setting."
        )


def _read(data: object, settings: DataSettings, needs_groups: bool = True) -> Source:
    if is_table(data):
        # pandas is slow to import, and most runs do without it.
        from fedloom.data.tables import table_source

        _check_roles(settings)
        return table_source(data, settings, needs_groups)
    if is_huggingface(data) and not settings.window:
        return huggingface.huggingface_source(data, settings)
    for key in _TABLE_KEYS:
        if getattr(settings, key) and (needs_groups or key != "group"):
            raise InputError(
                f"data.{key}: this names a table's column, and the source is not a table. Arrays "
                "have train_labels, train_groups and train_together; folders have their levels."
            )
    if isinstance(data, str):
        return from_arrays(read_catalogued(data), data)
    if not isinstance(data, Path):
        return object_source(data)
    if not data.is_dir():
        return from_arrays(read_npz(data), str(data))
    if files := idx_files(data):
        return from_arrays({key: read_idx(file) for key, file in files.items()}, str(data))
    if settings.declared.task in (None, "segmentation") and holds_masks(data):
        return paired_source(data, settings.declared)
    return folder_source(data, settings.declared)
