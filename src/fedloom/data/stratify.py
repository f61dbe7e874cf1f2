"""Seeded samples that keep the shares of the classes."""

import numpy as np

from fedloom.data.dataset import Array, Rows


def stratified_order(strata: Rows, rng: np.random.Generator) -> Rows:
    """A random order of the rows, in which every prefix has about the classes' overall shares."""
    shuffled = rng.permutation(len(strata))
    by_class = shuffled[np.argsort(strata[shuffled], kind="stable")]
    _, starts, sizes = np.unique(strata[by_class], return_index=True, return_counts=True)
    within = np.arange(len(strata)) - np.repeat(starts, sizes)
    phase = np.repeat(rng.random(len(sizes)), sizes)
    return by_class[np.argsort((within + phase) / np.repeat(sizes, sizes), kind="stable")]


def stratified_split(strata: Rows, size: int, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """``size`` rows and the others, each in their first order."""
    order = stratified_order(strata, rng)
    return np.sort(order[:size]), np.sort(order[size:])


def held_out(
    strata: Rows, size: int, together: Array | None, rng: np.random.Generator
) -> tuple[Rows, Rows]:
    """About ``size`` rows and the others. Rows with one value of ``together`` stay on one side.

    Each side gets at least one row or block of rows, unless there is only one.
    """
    if together is None:
        return stratified_split(strata, min(max(1, size), len(strata) - 1), rng)
    _, first, blocks, sizes = np.unique(together, True, True, True)
    order = stratified_order(strata[first], rng)
    count = min(1 + int(np.abs(sizes[order].cumsum() - size).argmin()), len(order) - 1)
    chosen = np.isin(blocks, order[:count])
    return np.flatnonzero(chosen), np.flatnonzero(~chosen)
