"""How unlike each other a split's clients are."""

from typing import Any

import numpy as np

from fedloom.data.dataset import Rows


def measure_skew(counts: Rows, sizes: Rows, rng: np.random.Generator) -> dict[str, Any]:
    """``counts`` has a row for each client and a column for each class."""
    labelled = counts[counts.sum(1) > 0]
    overall = labelled.sum(0) / labelled.sum()
    # Small clients differ from the whole by chance alone, so the distance needs a yardstick.
    by_chance = [_distance(rng.multinomial(labelled.sum(1), overall), overall) for _ in range(10)]
    ranks = 2 * np.arange(1, len(sizes) + 1) - len(sizes) - 1
    return {
        "label_distance": _distance(labelled, overall),
        "label_distance_by_chance": float(np.mean(by_chance)),
        "classes_per_client": float((counts > 0).sum(1).mean()),
        "size_gini": float(ranks @ np.sort(sizes) / (len(sizes) * sizes.sum())),
        "smallest": int(sizes.min()),
        "median": float(np.median(sizes)),
        "largest": int(sizes.max()),
    }


def _distance(counts: Rows, overall: Any) -> float:
    """The mean total variation distance between a client's label shares and the overall ones."""
    return float(np.abs(counts / counts.sum(1, keepdims=True) - overall).sum(1).mean() / 2)
