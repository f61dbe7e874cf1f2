"""The handwritten digits that come with scikit-learn: 1,797 images of 8 x 8 pixels."""

from functools import cache

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.stratify import stratified_split
from fedloom.keys import Key


@cache
def read_digits() -> dict[str, Array]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * 255 / 16).astype(np.uint8)
    test, train = stratified_split(digits.target, 360, Key()("digits").numpy())
    return {
        "train_images": images[train],
        "train_labels": digits.target[train],
        "test_images": images[test],
        "test_labels": digits.target[test],
    }
