"""R, D and S side by side: the paper's measures, other yardsticks, and a null control."""

from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from fedloom.data.dataset import Array, Dataset
from fedloom.embeddings.settings import USUAL_SECOND, EmbeddingSettings, is_a_model
from fedloom.embeddings.vectors import class_means
from fedloom.errors import InputError
from fedloom.experiment.partition import measures
from fedloom.keys import Key
from fedloom.partitions.modelnet import present_classes
from fedloom.partitions.semantic import Clusters, draw_classes
from fedloom.partitions.settings import PartitionSettings

_POSITIONS = {"R": 0.0, "D": 1.0, "S": -1.0}
_PERMUTATIONS, _NULL_CLIENTS, _MAPPED = 100, 40, 150
_SECOND_AT_MOST = {"size": 112, "per_class": 25}
"""The default second backbone only checks the split, and would take longer than making it."""
_QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95


def survey(
    dataset: Dataset, settings: PartitionSettings, embedding: EmbeddingSettings, key: Key
) -> dict[str, Any]:
    """``key`` is that of the partition, so the variant that the file names is its own clients."""
    present, notes = present_classes(dataset, settings), list[str]()
    means = class_means(dataset, embedding)[present]
    yardsticks: dict[str, Callable[[Array], Array]] = {
        "diversity": partial(measures.diversity, means=means),
        "variance": partial(measures.variance, means=means),
    }
    if (second := _second(dataset, embedding, notes)) is not None:
        yardsticks["second_diversity"] = partial(measures.diversity, means=second[present])
        yardsticks["second_variance"] = partial(measures.variance, means=second[present])
    if len(dataset.superclasses) == len(dataset.classes):
        coarse = np.array(dataset.superclasses)[present]
        yardsticks["superclasses"] = partial(measures.superclasses, coarse=coarse)
    own = {} if settings.position in _POSITIONS.values() else {"dial": settings.position}
    clusters = Clusters.of(means, settings, key("clusters"))
    held = _variants(clusters, settings, _POSITIONS | own, key)
    values = {name: {v: f(each) for v, each in held.items()} for name, f in yardsticks.items()}
    variants = {v: _of_variant(held[v], means, key("bootstrap")) for v in held}
    for name, by_variant in values.items():
        for v, each in by_variant.items():
            spread = {"quantiles": np.quantile(each, _QUANTILES).tolist()}
            variants[v][name] = measures.interval(each) | spread
    for v in held if second is not None else ():
        variants[v]["second_coverage"] = _coverage(held[v], second[present], key("bootstrap"))  # type: ignore[index]
    pairs = {
        f"{a}-{b}": {"jaccard": measures.interval(measures.jaccard(held[a], held[b]))}
        | {"effect_sizes": {n: measures.effect_size(v[a], v[b]) for n, v in values.items()}}
        for a, b in combinations("DRS", 2)
    }
    share = settings.classes_per_client / len(present)
    return {
        "clients": settings.clients,
        "variants": variants,
        "pairs": pairs,
        "ordered": {name: _is_ordered({v: variants[v][name] for v in "DRS"}) for name in values},
        "null": _null(clusters, settings, variants, key("null")),
        "oracles": {
            "occurrence_mean": settings.clients * share,
            "occurrence_deviation": (settings.clients * share * (1 - share)) ** 0.5,
            "overlap": settings.classes_per_client * share,
        },
        "map": _map(held, means),
        "notes": notes,
    }


def _second(dataset: Dataset, embedding: EmbeddingSettings, notes: list[str]) -> Array | None:
    if embedding.second is not None:
        return class_means(dataset, embedding, embedding.second) if embedding.second else None
    if not is_a_model(embedding.backbone):
        return None
    smaller = {key: min(getattr(embedding, key), most) for key, most in _SECOND_AT_MOST.items()}
    try:
        return class_means(dataset, embedding.model_copy(update=smaller), USUAL_SECOND)
    except InputError as error:
        notes.append(f"There is no second backbone. {error}")
        return None


def _variants(
    clusters: Clusters, settings: PartitionSettings, positions: dict[str, float], key: Key
) -> dict[str, Array]:
    means, held = clusters.means, {}
    for name, dial in positions.items():
        own = settings.model_copy(update={"kind": "modelnet-dial", "dial": dial})
        hands, _ = draw_classes(len(means), clusters, own, key("classes", str(dial)))
        held[name] = measures.membership(hands, len(means))
    return held


def _coverage(held: Array, means: Array, key: Key) -> measures.Interval:
    return measures.bootstrapped(held, partial(measures.coverage, means=means), key.numpy())


def _of_variant(held: Array, means: Array, key: Key) -> dict[str, Any]:
    pairs, overlap = measures.overlaps(held), partial(measures.mean_overlap, clients=len(held))
    return {
        "coverage": _coverage(held, means, key),
        "redundancy": measures.bootstrapped(held, overlap, key.numpy())
        | {
            "median": int(np.searchsorted(pairs.cumsum(), pairs.sum() / 2)),
            "pairs": pairs.tolist(),
        },
        "occurrence": held.sum(0).astype(int).tolist(),
    }


def _is_ordered(intervals: dict[str, measures.Interval]) -> bool:
    d, r, s = (intervals[v] for v in "DRS")
    return d["low"] > r["high"] and r["low"] > s["high"]


def _null(
    clusters: Clusters, settings: PartitionSettings, variants: dict[str, Any], key: Key
) -> dict[str, Any]:
    """Splits are built from embeddings given to the wrong classes, and measured with the true."""
    few = settings.model_copy(update={"clients": min(settings.clients, _NULL_CLIENTS)})
    # With no more axes than classes, every distance and angle is kept.
    left, sizes, _ = np.linalg.svd(clusters.means, full_matrices=False)
    small, found = left * sizes, []
    for number in range(_PERMUTATIONS):
        # k-means does not see whose embedding is whose, so its clusters move with them.
        order = key(number).numpy().permutation(len(small))
        held = _variants(
            Clusters(small[order], clusters.labels[order]), few, _POSITIONS, key(number)
        )
        found.append([measures.diversity(held[v], small).mean() for v in "DRS"])
    d, r, s = np.array(found).T
    real = {v: variants[v]["diversity"]["mean"] for v in "DRS"}
    gaps = {"D-R": (d - r, real["D"] - real["R"]), "R-S": (r - s, real["R"] - real["S"])}
    return {
        "permutations": _PERMUTATIONS,
        "ordered_share": float(np.mean((d > r) & (r > s))),
        "gaps": {
            name: measures.interval(null)
            | {"real": gap, "p": (1 + int((null >= gap).sum())) / (1 + len(null))}
            | {"values": null.round(6).tolist()}
            for name, (null, gap) in gaps.items()
        },
    }


def _map(held: dict[str, Array], means: Array) -> dict[str, Any]:
    """A t-SNE of some clients, each as the mean of its classes' embeddings."""
    from sklearn.manifold import TSNE

    left, sizes, _ = np.linalg.svd(means, full_matrices=False)
    points = np.concatenate([each[:_MAPPED] for each in held.values()]) @ (left * sizes)
    if len(np.unique(points, axis=0)) < 10 or points.shape[1] < 2:
        return {}
    found = TSNE(perplexity=min(30, len(points) // 4), max_iter=500, random_state=0).fit_transform(
        points
    )
    return dict(
        zip(held, found.astype(float).round(2).reshape(len(held), -1, 2).tolist(), strict=True)
    )
