"""Recurrent networks, for windows of shape (channels, time) and for text."""

import torch
from torch import Tensor, nn


class Recurrent(nn.Module):
    """A GRU whose head sees the last readings beside the last state.

    A state lies between -1 and 1, so from it alone a forecast could not follow a new peak.
    """

    def __init__(self, channels: int, outputs: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.gru = nn.GRU(channels, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden + channels, outputs)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.gru(x.transpose(1, 2))
        output: Tensor = self.head(torch.cat([states[:, -1], x[:, :, -1]], 1))
        return output


class Characters(nn.Module):
    """An LSTM on a text's bytes. It has an output at each one, or one from the largest states."""

    def __init__(self, outputs: int, hidden: int, layers: int, by_token: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(257, 32)
        self.lstm = nn.LSTM(32, hidden, layers, batch_first=True)
        self.head, self.by_token = nn.Linear(hidden, outputs), by_token

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(input_ids))
        if not self.by_token:
            states = states.masked_fill(attention_mask[..., None] == 0, -1).amax(1)
        output: Tensor = self.head(states)
        return output
