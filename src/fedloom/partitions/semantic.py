"""ModelNet's class lists (Ray and Esterle, arXiv 2506.00476), from each class's mean embedding."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedloom.data.dataset import Array, Rows
from fedloom.keys import Key
from fedloom.partitions.settings import PartitionSettings

_JITTER = 2.0
"""Uses by which a class may lead another and still be preferred, so that even clients vary."""


def cosines(a: Array, b: Array) -> Array:
    a, b = (v / np.maximum(np.linalg.norm(v, axis=1, keepdims=True), 1e-12) for v in (a, b))
    return np.asarray(a @ b.T)


@dataclass(frozen=True)
class Clusters:
    means: Array
    labels: Rows

    @classmethod
    def of(cls, means: Array, settings: PartitionSettings, key: Key) -> "Clusters":
        from scipy.optimize import linear_sum_assignment
        from sklearn.cluster import KMeans
        from sklearn.exceptions import ConvergenceWarning

        count = settings.clusters or settings.classes_per_client
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = KMeans(count, n_init=4, random_state=key.seed % 2**32).fit(means)
        labels = found.labels_
        if settings.even:
            seats = np.arange(len(means)) % count
            labels = seats[linear_sum_assignment(found.transform(means)[:, seats] ** 2)[1]]
        return cls(means, np.unique(labels, return_inverse=True)[1])

    @cached_property
    def members(self) -> list[Rows]:
        return [np.flatnonzero(self.labels == c) for c in range(self.labels.max() + 1)]

    def pools(self, neighbours: int, least: int) -> list[Rows]:
        """Each cluster with its nearest, and with more of them if those hold too few classes."""
        centroids = np.stack([self.means[own].mean(0) for own in self.members])
        closeness = cosines(centroids, centroids) + 3 * np.eye(len(centroids))
        pools = []
        for order in np.argsort(-closeness, kind="stable"):
            enough = np.searchsorted(np.cumsum([len(self.members[c]) for c in order]), least)
            pools.append(
                np.concatenate([self.members[c] for c in order[: 1 + max(neighbours, int(enough))]])
            )
        return pools


def draw_classes(
    classes: int, clusters: Clusters | None, settings: PartitionSettings, key: Key
) -> tuple[Rows, Rows]:
    """A row of classes for each client, and the cluster that it is built around, or else -1.

    The dial is the share of a client's classes that follow S (below 0) or D (above). The rest are
    drawn uniformly, as in R.
    """
    size, dial, rng = settings.classes_per_client, settings.position, key.numpy()
    hands, bases = np.empty((settings.clients, size), np.int64), np.full(settings.clients, -1)
    pools = clusters.pools(settings.pooled_clusters, size) if clusters and dial < 0 else []
    uses = np.zeros(classes)
    for client, hand in enumerate(hands):
        ranks = uses + _JITTER * rng.random(classes) if settings.even else rng.random(classes)
        if clusters and dial < 0:
            base = clusters.labels[ranks.argmin()] if settings.even else rng.integers(len(pools))
            bases[client], ruled = base, pools[base][ranks[pools[base]].argsort()]
        elif clusters and dial > 0:
            ruled = _across(clusters, ranks, rng)
        else:
            ruled = hand[:0]
        kept = rng.permutation(ruled[:size])[: int(abs(dial) * size + rng.random())]
        rest = ranks if settings.even else rng.random(classes)
        rest[kept] = -1
        hand[:] = np.sort(rest.argsort()[:size])
        uses[hand] += 1
    return hands, bases


def _across(clusters: Clusters, ranks: Array, rng: np.random.Generator) -> Rows:
    """One class from each cluster, then a second from each, and so on."""
    order = np.lexsort((ranks, clusters.labels))
    labels = clusters.labels[order]
    place = np.arange(len(order)) - np.searchsorted(labels, labels)
    return np.asarray(order[np.argsort(place + rng.random(len(clusters.members))[labels])])
