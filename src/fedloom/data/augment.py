"""Flips and crops. A sample's move is drawn for each epoch, from that epoch's key."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedloom.data.dataset import Array, Rows


def draw_moves(
    kinds: tuple[str, ...], count: int, shape: tuple[int, ...], rng: np.random.Generator
) -> Rows:
    """For each sample: whether to mirror it, and how far to shift it down and across."""
    reach = np.array([max(1, side // 8) for side in shape[1:]]) * ("crop" in kinds)
    flips = rng.integers(0, 1 + ("flip" in kinds), (count, 1))
    return np.hstack([flips, rng.integers(-reach, reach + 1, (count, 2))])


def moved(images: Array, moves: Rows) -> Array:
    """Pixels that come in from outside are 0."""
    margin = int(np.abs(moves[:, 1:]).max(initial=0))
    padded = np.pad(images, ((0, 0), (0, 0), (margin, margin), (margin, margin)))
    windows = sliding_window_view(padded, images.shape[2:], (2, 3))
    crops: Array = windows[np.arange(len(images)), :, margin + moves[:, 1], margin + moves[:, 2]]
    mirrored = moves[:, 0] == 1
    crops[mirrored] = crops[mirrored, :, :, ::-1]
    return crops
