"""A network as a user might write it. fedloom knows nothing of it but what tracing shows."""

import torch.nn.functional as F
from torch import Tensor, nn


class OwnNet(nn.Module):
    """52,138 parameters on 28 x 28 images."""

    def __init__(self, input_shape: tuple[int, ...] = (1, 28, 28), outputs: int = 10) -> None:
        super().__init__()
        channels, height, width = input_shape
        self.first = nn.Conv2d(channels, 8, 3, padding=1)
        self.second = nn.Conv2d(8, 16, 3, padding=1)
        self.hidden = nn.Linear(16 * (height // 4) * (width // 4), 64)
        self.last = nn.Linear(64, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(F.max_pool2d(self.first(x), 2))
        x = F.relu(F.max_pool2d(self.second(x), 2))
        x = F.relu(self.hidden(x.reshape(x.size(0), -1)))
        return self.last(F.dropout(x, 0.25, self.training))
