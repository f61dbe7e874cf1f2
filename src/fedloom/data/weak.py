"""The classes that a model does worst on, and what it takes them for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedloom.data.tasks import Counts

_BELOW_THE_MEAN, _MOST_CLASSES, _MOST_RIVALS = 0.05, 5, 3


def weak_classes(confusion: Counts, classes: Sequence[str]) -> list[dict[str, Any]]:
    """The worst class, and others that are 5 points below the mean of the classes."""
    if confusion.ndim != 2:
        return []
    seen = np.flatnonzero(confusion.sum(1))
    shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    recall = shares.diagonal()
    ranked = seen[np.argsort(recall[seen], kind="stable")][:_MOST_CLASSES]
    limit, found = recall[seen].mean() - _BELOW_THE_MEAN, []
    for c in (c for c in ranked if recall[c] < 1 and (c == ranked[0] or recall[c] < limit)):
        rivals = [r for r in np.argsort(-shares[c], kind="stable") if r != c and shares[c, r]]
        confused = {classes[r]: float(shares[c, r]) for r in rivals[:_MOST_RIVALS]}
        found.append({"class": classes[c], "accuracy": float(recall[c]), "taken_for": confused})
    return found
