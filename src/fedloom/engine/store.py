"""The checkpoint folder: packs of parcels, and manifests that say which parcels make a state.

Packs only grow, and a manifest appears by one rename after its packs are on disk. So a crash at
any moment leaves the earlier manifests whole. Parcels that overflow memory go to the same packs.
"""

import json
import os
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fedloom.engine.parcel import Parcel, Place
from fedloom.files import write_atomically

_MARK = "\0parcel"


class Store:
    def __init__(self, folder: Path, budget: int) -> None:
        folder.mkdir(exist_ok=True)
        self._folder, self._budget = folder, budget
        self._number = max((int(path.stem) for path in folder.glob("[0-9]*.*")), default=0) + 1
        self._pack: BinaryIO | None = None
        self._held: deque[tuple[weakref.ref[Parcel], int]] = deque()
        self._held_bytes = 0
        self._kept: list[tuple[Path, set[Path]]] = []

    def hold(self, parcel: Parcel) -> None:
        """Count a parcel against the budget. The oldest that are still in use move to disk."""
        size = parcel.size_in_memory()
        self._held.append((weakref.ref(parcel), size))
        self._held_bytes += size
        while self._held and (self._held_bytes > self._budget or self._held[0][0]() is None):
            reference, size = self._held.popleft()
            self._held_bytes -= size
            if (oldest := reference()) is not None:
                oldest.place = oldest.place or self._append(oldest.data())
                oldest.unload()

    def save(self, value: Any) -> Path:
        """Write JSON data that may hold parcels. The checkpoint before it is kept too."""
        parcels = set(_parcels(value))
        live: Counter[Path] = Counter()
        for place in filter(None, (parcel.place for parcel in parcels)):
            live[place.pack] += place.size
        # Moving the last live parcels out of mostly dead packs keeps the folder's size bounded.
        current = self._path("pack")
        sparse = {p for p, size in live.items() if p != current and 2 * size < p.stat().st_size}
        for parcel in parcels:
            if parcel.place is None or parcel.place.pack in sparse:
                parcel.place = self._append(parcel.data())
        if self._pack is not None:
            os.fsync(self._pack.fileno())
            self.close()
        text = json.dumps(value, default=lambda p: {_MARK: [p.place.pack.name, *p.place[1:]]})
        manifest = self._path("manifest")
        write_atomically(manifest, f"{zlib.crc32(text.encode())}\n{text}")
        self._number += 1
        packs = {parcel.place.pack for parcel in parcels if parcel.place}
        self._kept = [*self._kept[-1:], (manifest, packs)]
        keep = {path for kept, its_packs in self._kept for path in (kept, *its_packs)}
        # Manifests go first, so that none is ever left without its packs.
        for path in sorted(set(self._folder.iterdir()) - keep, key=lambda path: path.suffix):
            path.unlink()
        return manifest

    def manifests(self) -> list[Path]:
        """The newest first."""
        return sorted(self._folder.glob("[0-9]*.manifest"), reverse=True)

    def resume(self, manifest: Path) -> Any:
        """Read a checkpoint to go on from, after checking every byte of it."""
        value = read_manifest(manifest)
        places = {parcel.place for parcel in _parcels(value) if parcel.place}
        for place in sorted(places):
            place.read()
        self._kept = [(manifest, {place.pack for place in places})]
        return value

    def close(self) -> None:
        pack, self._pack = self._pack, None
        if pack is not None:
            pack.close()

    def _path(self, kind: str) -> Path:
        return self._folder / f"{self._number:08}.{kind}"

    def _append(self, data: bytes) -> Place:
        if self._pack is None:
            self._pack = self._path("pack").open("ab")
        offset = self._pack.tell()
        self._pack.write(data)
        self._pack.flush()
        return Place(self._path("pack"), offset, len(data), zlib.crc32(data))


def read_manifest(manifest: Path) -> Any:
    """Raises OSError if the file is damaged. Its parcels stay on disk until they are opened."""
    checksum, _, text = manifest.read_bytes().partition(b"\n")
    if checksum != str(zlib.crc32(text)).encode():
        raise OSError(f"{manifest} is damaged")
    parcels: dict[Place, Parcel] = {}

    def revive(table: dict[str, Any]) -> Any:
        if _MARK not in table:
            return table
        pack, *where = table[_MARK]
        place = Place(manifest.with_name(pack), *where)
        return parcels.setdefault(place, Parcel(place=place))

    return json.loads(text, object_hook=revive)


def _parcels(value: Any) -> Iterator[Parcel]:
    if isinstance(value, Parcel):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _parcels(each)
