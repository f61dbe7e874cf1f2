"""A zoo's folder: a manifest, and shards that each hold some models' weights, stacked."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from fedloom.errors import InputError
from fedloom.experiment.inventory import Inventory
from fedloom.experiment.sealed import Damaged, read_sealed, sealed
from fedloom.files import write_atomically
from fedloom.notebook import Reported
from fedloom.weights import Weights

FORMAT, MARK = 1, "fedloom_zoo_format"
MANIFEST, START = "manifest.json", "start.safetensors"
SHARDS = r"[0-9]{5,}\.safetensors"
_AGAIN = "Run `fedloom zoo` again, which repairs it."


def shard_path(folder: Path, number: int, kind: str = "models") -> Path:
    return folder / kind / f"{number:05}.safetensors"


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, sealed(tensors, {}))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return read_sealed(path)[0]
    except Damaged as error:
        raise InputError(f"{path} is damaged ({error}). {_AGAIN}") from None


class Zoo(Reported, Mapping[str, Weights]):
    """The models of a zoo or of a release, by id. Each is read when it is asked for."""

    def __init__(self, path: Path | str) -> None:
        self.path, self._checked = Path(path), set[int]()
        if (files := Inventory(self.path)).sums.get(MANIFEST):
            files.require([MANIFEST], _AGAIN)
        try:
            self.manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_bytes())
            newer = self.manifest[MARK] > FORMAT
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} holds no finished zoo. Run `fedloom zoo` for it.") from None
        if newer:
            raise InputError(f"{path} was written by a later fedloom. Upgrade fedloom.")
        self._places = {each["id"]: place for place, each in enumerate(self.manifest["models"])}

    @cached_property
    def start(self) -> Weights:
        """The weights that every model began with."""
        return Weights(_read(self.path / START))

    @property
    def summary(self) -> dict[str, Any]:
        """The content of ``summary.json``. A release has none."""
        Inventory(self.path).require(["summary.json"], _AGAIN)
        return dict(json.loads((self.path / "summary.json").read_bytes()))

    def __getitem__(self, name: str) -> Weights:
        shard, row = divmod(self._places[str(name)], self.manifest["models_in_a_shard"])
        path = shard_path(self.path, shard)
        if shard not in self._checked:
            _read(path)
            self._checked.add(shard)
        with safetensors.safe_open(path, "pt") as file:
            return Weights({key: file.get_slice(key)[row].clone() for key in self.start})

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
