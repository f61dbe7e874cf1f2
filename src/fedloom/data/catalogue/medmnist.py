"""The 2D sets of MedMNIST, each an .npz file at each of four sizes."""

import tomllib
from importlib.resources import files

import numpy as np

from fedloom.data.catalogue.fetch import fetch
from fedloom.data.catalogue.published import Published
from fedloom.data.dataset import Array
from fedloom.data.npz import read_npz

SETS = tomllib.loads(files(__package__).joinpath("medmnist.toml").read_text("utf-8"))


def _file(name: str, size: str) -> Published:
    file = f"{name}.npz" if size == "28" else f"{name}_{size}.npz"
    address = f"https://zenodo.org/records/10519652/files/{file}?download=1"
    return Published(file, (address,), (f"md5:{SETS[name]['md5'][size]}",), max_bytes=32 << 30)


FILES = {
    f"{name}-{size}".removesuffix("-28"): [_file(name, size)]
    for name, facts in SETS.items()
    for size in facts["md5"]
}


def read_medmnist(dataset: str) -> dict[str, Array]:
    name = dataset.partition("-")[0]
    [path] = fetch(name, FILES[dataset])
    return read_npz(path) | {"class_names": np.array(SETS[name]["classes"])}
