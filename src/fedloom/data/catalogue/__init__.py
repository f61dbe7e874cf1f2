"""Public data sets by name, from their publishers' own files."""

import re
from collections.abc import Callable

import numpy as np

from fedloom.data.catalogue import cifar, femnist, medmnist, mnist, svhn, wisdm
from fedloom.data.dataset import Array
from fedloom.data.digits import read_digits
from fedloom.errors import InputError
from fedloom.settings import suggest

CATALOGUE: dict[str, str] = {
    "digits": "1,797 handwritten digits of 8 x 8 pixels, bundled with scikit-learn",
    "mnist": "70,000 handwritten digits of 28 x 28 pixels",
    "fashion-mnist": "70,000 grey pictures of clothing of 28 x 28 pixels, 10 classes",
    "cifar10": "60,000 colour photographs of 32 x 32 pixels, 10 classes",
    "cifar100": "60,000 colour photographs of 32 x 32 pixels, 100 classes in 20 superclasses",
    "svhn": "Digits of house numbers, in colour photographs of 32 x 32 pixels",
    "femnist": "749,068 handwritten characters of 28 x 28 pixels, 62 classes, by 3,400 writers",
    "wisdm": "A watch's motion sensors in windows of 200 x 6, 18 activities, by subject",
    **{
        name: f"{facts['about']}; 28 pixels a side, or add -64, -128 or -224 to the name"
        for name, facts in medmnist.SETS.items()
    },
}

_READERS: dict[str, Callable[[str], dict[str, Array]]] = {
    "digits": lambda _: read_digits() | {"class_names": np.array(list("0123456789"))},
    **dict.fromkeys(mnist.FILES, mnist.read_mnist),
    **dict.fromkeys(cifar.FILES, cifar.read_cifar),
    **dict.fromkeys(svhn.FILES, svhn.read_svhn),
    **dict.fromkeys(femnist.FILES, femnist.read_femnist),
    **dict.fromkeys(wisdm.FILES, wisdm.read_wisdm),
    **dict.fromkeys(medmnist.FILES, medmnist.read_medmnist),
}


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


_SPELLINGS = {_plain(name): name for name in _READERS} | {f"{n}28": n for n in medmnist.SETS}


def in_catalogue(name: str) -> bool:
    """Letter case, hyphens, underscores and spaces make no difference."""
    return _plain(name) in _SPELLINGS


def read_catalogued(name: str) -> dict[str, Array]:
    """The arrays under MedMNIST's keys, with ``class_names``. Missing files are downloaded."""
    if (dataset := _SPELLINGS.get(_plain(name))) is None:
        raise InputError(
            f"data.source: '{name}' is not in the catalogue. {suggest(name, _READERS)}"
        )
    return _READERS[dataset](dataset)
