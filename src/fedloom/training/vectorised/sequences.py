"""Recurrent layers, embeddings and transformer encoders for a stack of clients.

Each gives ``None`` for what it is not sure of, which then runs client by client.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedloom.training.dropout import in_bits
from fedloom.training.kernels import operators, stacked
from fedloom.training.kernels.activations import Activation
from fedloom.training.kernels.attention import attend
from fedloom.training.kernels.operators import product
from fedloom.training.kernels.recurrence import GRU, LSTM
from fedloom.training.vectorised.layers import Pass, client_by_client, dense, keyed_dropout

Own = Mapping[str, Tensor]
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_WIDEST = 256
"""Above this many units, the library's recurrence is as quick."""
_ACTIVATIONS: dict[Any, str] = {F.relu: "relu", F.gelu: "gelu"}


def recurrent(layer: Any, stack: Pass, x: Tensor, own: Own) -> Any:
    gates, hidden = LSTM if type(layer) is nn.LSTM else GRU, layer.hidden_size
    ends = ["", "_reverse"][: 1 + layer.bidirectional]
    levels = [[f"_l{level}{end}" for end in ends] for level in range(layer.num_layers)]
    names = [name + end for level in levels for end in level for name in _WEIGHTS]
    drops = layer.training and layer.dropout and levels[1:]
    if names != list(own) or names != layer._flat_weights_names or drops or hidden > _WIDEST:
        return None
    if x.ndim != 4 or not (stack.all_kernels and stacked.usable(x, *own.values())):
        return None
    if any(own[name].shape[1:] != (gates * hidden, hidden) for name in names[1::4]):
        return None
    x, lasts = x.transpose(1, 2) if layer.batch_first else x, []
    for level in levels:
        each = []
        for backwards, end in enumerate(level):
            weight, recurrent, bias, own_bias = (own[name + end] for name in _WEIGHTS)
            given = dense(stack, x.flip(1) if backwards else x, weight, bias)
            outputs, memory = stacked.recur(given, recurrent, own_bias)
            each.append(outputs.flip(1) if backwards else outputs)
            lasts.append((outputs[:, -1], memory))
        x = torch.cat(each, 3) if each[1:] else each[0]
    states = tuple(torch.stack(each, 1) for each in zip(*lasts, strict=True))
    return x.transpose(1, 2) if layer.batch_first else x, states if gates == LSTM else states[0]


def embedding(layer: Any, stack: Pass, ids: Tensor, own: Own) -> Tensor | None:
    """The clients' tables lie one after another. Each row's gradient is added in the same order."""
    plain = not (layer.max_norm or layer.sparse or layer.scale_grad_by_freq)
    if not plain or list(own) != ["weight"] or not (weight := own["weight"]).is_contiguous():
        return None
    if not ids.numel() or ids.min() < 0 or ids.max() >= weight.shape[1]:
        return None
    starts = torch.arange(stack.clients, device=ids.device) * weight.shape[1]
    found = F.embedding(ids + starts.view(-1, *[1] * (ids.ndim - 1)), weight.flatten(0, 1))
    if layer.padding_idx is None:
        return found
    return found.where(ids[..., None] != layer.padding_idx, found.detach())


def layer_norm(layer: Any, stack: Pass, x: Tensor, own: Own) -> Tensor | None:
    if list(own) != ["weight", "bias"] or tuple(layer.normalized_shape) != x.shape[-1:]:
        return None
    terms = own["weight"], own["bias"], layer.eps
    fast = stacked.layer_norm(x, *terms) if stack.all_kernels else None
    if fast is None:
        return client_by_client(F.layer_norm, stack, x, x.shape[-1:], *terms)  # type: ignore[no-any-return]
    return fast


def encoder(layer: Any, stack: Pass, x: Tensor, own: Own) -> Tensor | None:
    """`nn.TransformerEncoder` or one of its layers, with no masks."""
    whole = type(layer) is nn.TransformerEncoder
    blocks = {f"layers.{n}.": each for n, each in enumerate(layer.layers)} if whole else {"": layer}
    norm = layer.norm if whole else None
    if x.ndim != 4 or not all(map(_is_plain, blocks.values())) or not stack.all_kernels:
        return None
    if norm is not None and not _is_plain_norm(norm):
        return None
    # Layers that share their weights list them once.
    if len(own) != len(layer.state_dict()):
        return None
    for prefix, block in blocks.items():
        x = _block(block, stack, x, _under(own, prefix))
    return x if norm is None else layer_norm(norm, stack, x, _under(own, "norm."))


def _is_plain_norm(norm: Any) -> bool:
    return type(norm) is nn.LayerNorm and len(norm.normalized_shape) == 1 and norm.bias is not None


def _is_plain(block: Any) -> bool:
    if type(block) is not nn.TransformerEncoderLayer or block.activation not in _ACTIVATIONS:
        return False
    attention, drops = block.self_attn, (block.dropout, block.dropout1, block.dropout2)
    return (
        type(attention) is nn.MultiheadAttention
        and attention._qkv_same_embed_dim
        and attention.bias_k is None
        and not attention.add_zero_attn
        and type(block.linear1) is type(block.linear2) is nn.Linear
        and all(map(_is_plain_norm, (block.norm1, block.norm2)))
        and all(type(each) is nn.Dropout for each in drops)
    )


def _under(own: Own, prefix: str) -> Own:
    return {name.removeprefix(prefix): t for name, t in own.items() if name.startswith(prefix)}


def _block(block: Any, stack: Pass, x: Tensor, own: Own) -> Tensor:
    def linear(name: str, x: Tensor) -> Tensor:
        return dense(stack, x, own[f"{name}weight"], own.get(f"{name}bias"))

    def dropped(layer: Any, x: Tensor) -> Tensor:
        return keyed_dropout(0, stack, x, layer.p, layer.training)

    def attended(x: Tensor) -> Tensor:
        mixed = _attention(block.self_attn, stack, linear("self_attn.in_proj_", x))
        return dropped(block.dropout1, linear("self_attn.out_proj.", mixed))

    def fed(x: Tensor) -> Tensor:
        x, name = linear("linear1.", x), _ACTIVATIONS[block.activation]
        y = x.relu() if name == "relu" else stacked.activate(Activation(name), x)
        y = client_by_client(block.activation, stack, x) if y is None else y
        return dropped(block.dropout2, linear("linear2.", dropped(block.dropout, y)))

    for name, branch in ("norm1", attended), ("norm2", fed):
        terms = getattr(block, name), stack
        weights = _under(own, f"{name}.")
        if block.norm_first:
            x = x + branch(layer_norm(*terms, x, weights))  # type: ignore[arg-type]
        else:
            x = layer_norm(*terms, x + branch(x), weights)  # type: ignore[assignment]
    return x


def _attention(layer: Any, stack: Pass, projected: Tensor) -> Tensor:
    rate = layer.dropout if layer.training else 0
    if layer.batch_first and rate < 0.99 and (stack.attends or not rate):
        shape = projected.shape[1] * layer.num_heads, *[projected.shape[2]] * 2
        if stacked.usable(projected) and not (rate and math.prod(shape) % operators.LANES):
            terms = (stack.draw("bits", shape), *in_bits(rate)) if rate else None
            return attend(projected, layer.num_heads, terms)
    order = (3, 0, 1, 4, 2, 5) if layer.batch_first else (3, 0, 2, 4, 1, 5)
    heads = projected.unflatten(3, (3, layer.num_heads, -1)).permute(order).contiguous()
    queries, keys, values = heads.flatten(1, 3).unbind()
    length, width = queries.shape[1:]
    scores = product(queries * (1 / math.sqrt(width)), keys.mT, None).softmax(-1)
    scores = scores.view(stack.clients, -1, length, length)
    scores = keyed_dropout(0, stack, scores, layer.dropout, layer.training)
    mixed = product(scores.flatten(0, 1), values, None).view(heads.shape[1:])
    return mixed.permute((0, 1, 3, 2, 4) if layer.batch_first else (0, 3, 1, 2, 4)).flatten(3)


def gains(layer: Any) -> bool:
    """Whether its kernels outrun PyTorch's operators even where a step is large."""
    if type(layer) in (nn.LSTM, nn.GRU):
        return bool(layer.hidden_size <= (_WIDEST if type(layer) is nn.GRU else _WIDEST // 2))
    blocks = layer.layers if type(layer) is nn.TransformerEncoder else [layer]
    return all(map(_is_plain, blocks))


SEQUENCES = nn.LSTM, nn.GRU, nn.TransformerEncoderLayer
RULES: dict[type, Any] = {
    nn.LSTM: recurrent,
    nn.GRU: recurrent,
    nn.Embedding: embedding,
    nn.LayerNorm: layer_norm,
    nn.TransformerEncoder: encoder,
    nn.TransformerEncoderLayer: encoder,
}
