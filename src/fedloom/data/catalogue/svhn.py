"""SVHN's cropped digits: MATLAB files with X as (row, column, colour, sample), and y."""

from pathlib import Path

import numpy as np

from fedloom.data.catalogue.archives import check_unpacked
from fedloom.data.catalogue.converted import converted
from fedloom.data.catalogue.fetch import fetch
from fedloom.data.catalogue.published import Published
from fedloom.data.dataset import Array

FILES = {
    "svhn": [
        Published(name, (f"http://ufldl.stanford.edu/housenumbers/{name}",), (f"md5:{md5}",))
        for name, md5 in (
            ("train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373"),
            ("test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3"),
        )
    ]
}


def read_svhn(dataset: str) -> dict[str, Array]:
    arrays = {"class_names": np.array(list("0123456789"))}
    for split, path in zip(("train", "test"), fetch(dataset, FILES[dataset]), strict=True):
        parts = converted(f"{dataset}-{split}", path, _convert)
        arrays |= {f"{split}_{key}": array for key, array in parts.items()}
    return arrays


def _convert(path: Path) -> dict[str, Array]:
    from scipy.io import matlab

    try:
        shapes = {name: shape for name, shape, _ in matlab.whosmat(str(path))}
        count = shapes.get("y", (0,))[0]
        if (shapes.get("X"), shapes.get("y")) != ((32, 32, 3, count), (count, 1)):
            raise ValueError("it does not hold images X of 32 x 32 x 3 with their labels y")
        check_unpacked(32 * 32 * 3 * count)
        content = matlab.loadmat(str(path), variable_names=["X", "y"])
    except matlab.MatReadError as error:
        raise ValueError(error) from None
    labels = content["y"].ravel()
    if len(bad := np.flatnonzero(~np.isin(labels, range(1, 11)))):
        raise ValueError(f"row {bad[0]} has the label {labels[bad[0]]}")
    # The publisher labels the digit 0 as 10.
    return {
        "images": np.moveaxis(content["X"], -1, 0).copy(),
        "labels": labels.astype(np.uint8) % 10,
    }
