"""The network of Opacus's MNIST example, for which it publishes an accuracy."""

from torch import nn


def network(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(input_shape[0], 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Flatten()),
        *(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, outputs)),
    )
