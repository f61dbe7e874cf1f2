"""Text that a trained language model writes after a prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fedloom.data.fields import Fields
from fedloom.errors import InputError
from fedloom.experiment.encoding import tokeniser_of
from fedloom.experiment.export import TrainedModel
from fedloom.keys import Key
from fedloom.models.hub.network import Pretrained
from fedloom.models.tokens import Ids

MAX_TOKENS = 100_000


def generate(
    trained: TrainedModel, prompts: Sequence[str], max_tokens: int, temperature: float
) -> tuple[list[str], list[str]]:
    """The responses, and notes. At temperature 0 each token is the likeliest."""
    if not (type(max_tokens) is int and 0 < max_tokens <= MAX_TOKENS):
        raise InputError(f"--max-tokens: give a whole number from 1 to {MAX_TOKENS:,}")
    if not 0 <= temperature <= 100:
        raise InputError("--temperature: give a number from 0 to 100")
    tokeniser, responses, unfinished = tokeniser_of(trained.model), [], 0
    for row, ids in enumerate(tokeniser.prompts(prompts, bool(trained.data.response))):
        if (room := tokeniser.limit - len(ids)) < 1:
            raise InputError(
                f"The prompt in row {row} has {len(ids):,} tokens, and the model reads at most "
                f"{tokeniser.limit:,} with its response. Shorten it."
            )
        draws = Key()("generate", row).torch()
        new = _continued(
            trained.module, ids, tokeniser.end, min(room, max_tokens), temperature, draws
        )
        unfinished += len(new) == min(room, max_tokens)
        responses.append(tokeniser.decode(new))
    note = (
        f"{unfinished:,} of the responses reached --max-tokens or the model's limit, and are cut."
    )
    return responses, [note] * bool(unfinished)


@torch.no_grad()
def _continued(
    module: nn.Module, prompt: Ids, end: int, most: int, temperature: float, draws: torch.Generator
) -> Ids:
    ids, seen, past = list(prompt), 0, None
    for _ in range(most):
        tokens = torch.tensor([ids])
        if isinstance(module, Pretrained):
            inputs = {"input_ids": tokens[:, seen:], "attention_mask": torch.ones_like(tokens)}
            output: Any = module.call(**inputs, cache=past, use_cache=True)
            logits, past = output.logits, getattr(output, "cache", None)
            seen = 0 if past is None else len(ids)
        else:
            logits = module(Fields(input_ids=tokens, attention_mask=torch.ones_like(tokens)))
        last = logits[0, -1].double()
        shares = ((last - last.max()) / temperature).softmax(0) if temperature else None
        token = int(last.argmax() if shares is None else shares.multinomial(1, generator=draws))
        if token == end:
            break
        ids.append(token)
    return ids[len(prompt) :]
