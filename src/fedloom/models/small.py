"""Small networks. Each adapts to the shape of the samples."""

import math
from collections import OrderedDict
from itertools import pairwise

from torch import nn


def mlp(shape: tuple[int, ...], outputs: int, hidden: tuple[int, ...], norm: bool) -> nn.Module:
    return _network({}, math.prod(shape), hidden, outputs, norm)


def lenet5(shape: tuple[int, ...], outputs: int, padding: int, norm: bool) -> nn.Module:
    # The second convolution is padded only where an image is too small to survive without.
    first = [(side + 2 * padding - 4) // 2 for side in shape[1:]]
    second_padding = 0 if min(first) >= 6 else 2
    second = [(side + 2 * second_padding - 4) // 2 for side in first]
    layers = _stage(1, nn.Conv2d(shape[0], 6, 5, padding=padding), nn.MaxPool2d(2))
    layers |= _stage(2, nn.Conv2d(6, 16, 5, padding=second_padding), nn.MaxPool2d(2))
    return _network(layers, 16 * math.prod(second), (120, 84), outputs, norm)


def cnn(
    shape: tuple[int, ...], outputs: int, width: int, hidden: int, norm: bool = False
) -> nn.Module:
    layers = _stage(1, nn.Conv2d(shape[0], width, 5, padding=2), nn.MaxPool2d(2), norm)
    layers |= _stage(2, nn.Conv2d(width, 2 * width, 5, padding=2), nn.MaxPool2d(2), norm)
    return _network(layers, 2 * width * (shape[1] // 4) * (shape[2] // 4), (hidden,), outputs)


def cnn1d(shape: tuple[int, ...], outputs: int, width: int) -> nn.Module:
    layers = _stage(1, nn.Conv1d(shape[0], width, 7, padding=3), nn.MaxPool1d(2))
    layers |= _stage(2, nn.Conv1d(width, 2 * width, 5, padding=2), nn.MaxPool1d(2))
    layers |= _stage(3, nn.Conv1d(2 * width, 4 * width, 3, padding=1), nn.AdaptiveAvgPool1d(1))
    return _network(layers, 4 * width, (), outputs)


def conv4(shape: tuple[int, ...], outputs: int, width: int, hidden: int, bias: bool) -> nn.Module:
    convolution, pool = (nn.Conv2d, nn.MaxPool2d) if len(shape) == 3 else (nn.Conv1d, nn.MaxPool1d)
    layers: dict[str, nn.Module] = {}
    for number, pair in enumerate(pairwise((shape[0], width, width, 2 * width, 2 * width)), 1):
        layers[f"conv{number}"] = convolution(*pair, 3, padding=1, bias=bias)
        layers[f"relu{number}"] = nn.ReLU()
        if number % 2 == 0:
            layers[f"pool{number}"] = pool(2)
    features = 2 * width * math.prod(side // 4 for side in shape[1:])
    return _network(layers, features, (hidden, hidden), outputs, bias=bias)


def _stage(
    number: int, convolution: nn.Conv1d | nn.Conv2d, pool: nn.Module, norm: bool = False
) -> dict[str, nn.Module]:
    normalised = {f"conv{number}_norm": nn.BatchNorm2d(convolution.out_channels)} if norm else {}
    rest = {f"relu{number}": nn.ReLU(), f"pool{number}": pool}
    return {f"conv{number}": convolution, **normalised, **rest}


def _network(
    front: dict[str, nn.Module],
    features: int,
    hidden: tuple[int, ...],
    outputs: int,
    norm: bool = False,
    bias: bool = True,
) -> nn.Module:
    layers = OrderedDict(front, flatten=nn.Flatten())
    for number, size in enumerate(hidden, 1):
        layers[f"fc{number}"] = nn.Linear(features, size, bias)
        if norm:
            layers[f"fc{number}_norm"] = nn.BatchNorm1d(size)
        layers[f"fc{number}_relu"] = nn.ReLU()
        features = size
    layers["head"] = nn.Linear(features, outputs, bias)
    return nn.Sequential(layers)
