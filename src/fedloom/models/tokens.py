"""From text to tokens: a pretrained model's own, or for any other network the UTF-8 bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedloom.data.dataset import Array
from fedloom.data.text import padded
from fedloom.errors import InputError
from fedloom.models.hub.files import Base, blamed
from fedloom.models.hub.loading import load_tokenizer

Ids = list[int]
USUAL_LENGTH = 512
_GAP = "\n\n"
"""Between a prompt and its response, where there is no chat template."""


class Tokeniser:
    """Bytes, and one more token that starts and ends a text. Nothing is learnt from the data."""

    size, limit = 257, 1 << 20
    start = end = 256
    note = "Text is read as UTF-8 bytes, so a token is a character, or a part of a rare one."

    def plain(self, texts: Sequence[str]) -> list[Ids]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: Ids) -> str:
        return bytes(ids).decode(errors="replace")

    def whole(self, texts: Sequence[str], length: int | None = None) -> list[Ids]:
        """As a classifier reads them, and cut to ``length``."""
        return [[self.start, *ids][:length] for ids in self.plain(texts)]

    def prompts(self, texts: Sequence[str], answered: bool) -> list[Ids]:
        """What a language model goes on from: with a response, or else with more of the text."""
        return [[self.start, *ids] for ids in self.plain([t + _GAP * answered for t in texts])]

    def to_classify(self, texts: Array, length: int) -> tuple[Array, int]:
        """Also how many were cut."""
        rows = self.whole(texts[:, 0].tolist())
        cut = [number for number, row in enumerate(rows) if len(row) > length]
        for number, row in zip(cut, self.whole(texts[cut, 0].tolist(), length), strict=True):
            rows[number] = row
        return padded(rows), len(cut)

    def to_model(self, texts: Array, length: int, answered: bool) -> tuple[Array, Array, int]:
        """The tokens, the place of each row's first scored one, and how many rows were cut."""
        given = self.prompts(texts[:, 0].tolist() if answered else [""] * len(texts), answered)
        scored = [[*ids, self.end] for ids in self.plain(texts[:, int(answered)].tolist())]
        pairs = list(zip(given, scored, strict=True))
        # A long prompt loses its start, until the response has room or half of the length.
        kept = [prompt[-max(length - len(rest), length // 2) :] for prompt, rest in pairs]
        rows = ((prompt + rest)[:length] for prompt, rest in zip(kept, scored, strict=True))
        cut = sum(len(prompt) + len(rest) > length for prompt, rest in pairs)
        return padded(rows), np.array(list(map(len, kept)), np.int64), cut


class HubTokeniser(Tokeniser):
    note = ""

    def __init__(self, base: Base) -> None:
        from transformers import AutoConfig

        self._source, self._own = base.source, load_tokenizer(base)
        config = base.load(AutoConfig).get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or self.limit
        self.size, self.limit = config.vocab_size, min(self._own.model_max_length, positions)
        self.end, first = self._own.eos_token_id, self._own.bos_token_id
        self.start = self.end if first is None else first

    def _ids(self, texts: Sequence[str], **options: Any) -> list[Ids]:
        with blamed(self._source):
            return list(self._own(list(texts), **options)["input_ids"]) if texts else []

    def plain(self, texts: Sequence[str]) -> list[Ids]:
        return self._ids(texts, add_special_tokens=False)

    def decode(self, ids: Ids) -> str:
        return str(self._own.decode(ids, skip_special_tokens=True))

    def whole(self, texts: Sequence[str], length: int | None = None) -> list[Ids]:
        rows = self._ids(texts, truncation=length is not None, max_length=length)
        return [row or [self.start] for row in rows]

    def prompts(self, texts: Sequence[str], answered: bool) -> list[Ids]:
        if self.end is None:
            raise InputError(
                f"model.name: {self._source} has no token that ends a text, so it is no causal "
                "language model. Choose one such as hf:distilbert/distilgpt2."
            )
        if not (answered and self._own.chat_template):
            return super().prompts(texts, answered)
        options = {"tokenize": False, "add_generation_prompt": True}
        with blamed(self._source):
            chats = ([{"role": "user", "content": text}] for text in texts)
            return self.plain([self._own.apply_chat_template(chat, **options) for chat in chats])
