"""Model classification: telling a client's variant and cluster from its parameters alone."""

from typing import Any

import numpy as np

from fedloom.data.dataset import Array

_FOLDS, _MOST_MODELS = 3, 3000


def classify(traits: Array, models: list[dict[str, Any]]) -> dict[str, Any]:
    """Cross-validated, with Wilson's 95% interval. A label with too few models is left out."""
    from scipy.stats import binomtest
    from sklearn.ensemble import ExtraTreesClassifier
    from sklearn.model_selection import cross_val_predict

    found, step = {}, -(-len(models) // _MOST_MODELS)
    for target in "variant", "cluster":
        labels = np.array([str(model.get(target, "")) for model in models[::step]])
        names, counts = np.unique(labels[labels != ""], return_counts=True)
        if len(names := names[counts >= _FOLDS]) < 2:
            continue
        kept = np.isin(labels, names)
        forest = ExtraTreesClassifier(200, random_state=0)
        guessed = cross_val_predict(forest, traits[::step][kept], labels[kept], cv=_FOLDS)
        test = binomtest(int((guessed == labels[kept]).sum()), int(kept.sum()))
        low, high = test.proportion_ci(method="wilson")
        found[target] = {
            "models": int(kept.sum()),
            "labels": len(names),
            "chance": float(counts.max() / kept.sum()),
            "accuracy": {"mean": float(test.statistic), "low": float(low), "high": float(high)},
        }
    return found
