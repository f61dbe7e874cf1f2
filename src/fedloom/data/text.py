"""Text as it is stored: as strings until a model's tokeniser has read it, and then as tokens.

Strings have the shape (samples, 2): a text, and its response or "". Tokens are a row for each
sample, filled up with `PADDING`. A language model's label is the place of its first scored token.
"""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from fedloom.data.dataset import Array
from fedloom.data.fields import Fields
from fedloom.tasks.task import UNSCORED

PADDING = -1


def as_texts(texts: Sequence[str], responses: Sequence[str] | None = None) -> Array:
    """Line breaks and accents are stored in one way, whichever system saved them."""
    array = np.full((len(texts), 2), "", object)
    for place, cells in enumerate([texts] if responses is None else [texts, responses]):
        array[:, place] = [unicodedata.normalize("NFC", c.replace("\r\n", "\n")) for c in cells]
    return array


def padded(rows: Iterable[Sequence[int]]) -> Array:
    rows = list(rows)
    tokens = np.full((len(rows), max(map(len, rows), default=1)), PADDING, np.int32)
    for own, row in zip(tokens, rows, strict=True):
        own[: len(row)] = row
    return tokens


def lengths(tokens: Array) -> Array:
    return np.asarray((tokens != PADDING).sum(1))


def _trimmed(tokens: Array) -> Tensor:
    return torch.from_numpy(tokens[:, : lengths(tokens).max(initial=1)].astype(np.int64))


def token_fields(tokens: Array) -> Fields:
    """As transformers names them, and padded only to the longest of these texts."""
    ids = _trimmed(tokens)
    return Fields(input_ids=ids.clamp(min=0), attention_mask=(ids != PADDING).long())


def next_tokens(tokens: Array, first_scored: Array) -> Tensor:
    following = torch.nn.functional.pad(_trimmed(tokens)[:, 1:], (0, 1), value=PADDING)
    places = torch.arange(1, following.shape[1] + 1)
    scored = (following != PADDING) & (places >= torch.from_numpy(first_scored)[:, None])
    return following.where(scored, UNSCORED)
