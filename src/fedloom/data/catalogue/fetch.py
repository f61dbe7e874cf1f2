"""Finding a checked copy of a publisher's file: on this machine, or else at its addresses."""

from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from fedloom.data.cache import data_folder
from fedloom.data.catalogue.download import download
from fedloom.data.catalogue.published import Published, remembered_checksum
from fedloom.errors import InputError


def fetch(dataset: str, files: Iterable[Published], system: Path | None = None) -> list[Path]:
    """The files' paths. ``system`` is a folder where the system's packages may have put them."""
    folder = data_folder() / dataset
    found = {file: _find(file, folder, system) for file in files}
    for file in [file for file, path in found.items() if path is None]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f".{file.name}.lock"):
                # Another process may have fetched it while this one waited.
                found[file] = _find(file, folder, system) or download(file, folder)
        except OSError as error:
            missing = [file for file, path in found.items() if path is None]
            wanted = "".join(f"\n  {each.name} from {each.addresses[0]}" for each in missing)
            raise InputError(
                f"{dataset}: {file.name} could not be downloaded: {error}.\n"
                f"Fetch{wanted}\nand put {'them' if missing[1:] else 'it'} in {folder}, "
                "or set FEDLOOM_DATA to the folder that has the data."
            ) from None
    return [path for path in found.values() if path]


def _find(file: Published, folder: Path, system: Path | None) -> Path | None:
    places = [folder, folder.parent, *([system] if system else [])]
    for path in (place / name for place in places for name in (file.name, *file.other_names)):
        try:
            if not path.is_file():
                continue
            if not file.checksums:
                return path
            found = remembered_checksum(path, file.checksums)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None
        if found in file.checksums:
            return path
        # Neither a system's file nor another data set's is the user's to replace.
        if path.parent == system or (path.parent == folder.parent and found in file.namesakes):
            continue
        raise InputError(
            f"{path} has the wrong checksum: {found}, not {file.checksums[0]}. It is incomplete, "
            f"damaged or another file. Move it away, or replace it from {file.addresses[0]}"
        )
    return None
