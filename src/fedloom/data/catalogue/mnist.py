"""MNIST and Fashion-MNIST: four IDX files each, under the same four names."""

from pathlib import Path

import numpy as np

from fedloom.data.catalogue.fetch import fetch
from fedloom.data.catalogue.published import Published
from fedloom.data.dataset import Array
from fedloom.data.idx import read_idx

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

_NAMES = {
    "train_images": "train-images-idx3-ubyte.gz",
    "train_labels": "train-labels-idx1-ubyte.gz",
    "test_images": "t10k-images-idx3-ubyte.gz",
    "test_labels": "t10k-labels-idx1-ubyte.gz",
}
_MNIST_SITES = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    "http://yann.lecun.com/exdb/mnist/",
)
_MNIST_CHECKSUMS = (
    ("md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",),
    ("md5:d53e105ee54ea40749a09fcbcd1e9432",),
    ("md5:9fb629c4189551a2d022fa330f9573f3",),
    ("md5:ec29112dd5afa0611ce80d1b7f02629c",),
)
_FASHION_SITES = (
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
)
# Debian's copies of the files have other checksums: the second of each pair.
_FASHION_CHECKSUMS = (
    ("md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d", "md5:cf8536b0aa1a6ac5fa3f23001093305c"),
    ("md5:25c81989df183df01b3e8a0aad5dffbe", "md5:10bea18fdb374794d4bb42e356e600c9"),
    ("md5:bef4ecab320f06d8554ea6380940ec79", "md5:f78720b4224f21cce2f2ccf2d7a94c9a"),
    ("md5:bb300cfdad3c16e7a12a480ee83cd310", "md5:0d30e22e447f3c33dab9ed536400ac01"),
)
_GARMENTS = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

FILES = {
    dataset: [
        Published(name, tuple(site + name for site in sites), own, namesakes=other)
        for name, own, other in zip(_NAMES.values(), checksums, others, strict=True)
    ]
    for dataset, sites, checksums, others in (
        ("mnist", _MNIST_SITES, _MNIST_CHECKSUMS, _FASHION_CHECKSUMS),
        ("fashion-mnist", _FASHION_SITES, _FASHION_CHECKSUMS, _MNIST_CHECKSUMS),
    )
}


def read_mnist(dataset: str) -> dict[str, Array]:
    fashion = dataset == "fashion-mnist"
    paths = fetch(dataset, FILES[dataset], DEBIAN_FOLDER if fashion else None)
    arrays = {key: read_idx(path) for key, path in zip(_NAMES, paths, strict=True)}
    return arrays | {"class_names": np.array(_GARMENTS if fashion else list("0123456789"))}
