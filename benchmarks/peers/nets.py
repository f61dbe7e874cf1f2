"""Networks as users might write them. fedloom knows nothing of them but what tracing shows."""

import torch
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


class Tabular(nn.Sequential):
    """14,020 parameters on 40 columns."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        for sizes in (input_shape[0], 128), (128, 64):
            self.extend([nn.Linear(*sizes), nn.BatchNorm1d(sizes[1]), nn.GELU(), nn.Dropout(0.2)])
        self.append(nn.Linear(64, outputs))


class GroupNormNet(nn.Sequential):
    """60,868 parameters on 32 x 32 colour images."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        for inputs, width in (input_shape[0], 32), (32, 64), (64, 64):
            self.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(8, width)])
            self.extend([nn.ReLU(), nn.MaxPool2d(2)])
        self.extend([nn.Flatten(), nn.Linear(input_shape[1] * input_shape[2], outputs)])


class SensorLSTM(nn.Module):
    """18,692 parameters on windows of (6 channels, time)."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_shape[0], 64, batch_first=True)
        self.head = nn.Linear(64, outputs)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(x.transpose(1, 2))
        return self.head(states[:, -1])


class Encoder(nn.Module):
    """Two layers of width 64, on sequences of 1,000 kinds of token."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(1000, 64)
        self.positions = nn.Parameter(0.02 * torch.randn(input_shape[0], 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(64, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(x) + self.positions).mean(1))
