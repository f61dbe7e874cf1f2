"""The server's or an edge's side of one sum. Whatever is malformed counts as a dropout."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fedloom.engine.codec import Tree
from fedloom.engine.contract import State
from fedloom.parts.secure import sharing
from fedloom.parts.secure.client import ADVERT, PAIR, SELF, by_name, key_in, pair_masks, self_mask
from fedloom.parts.secure.layout import leaves
from fedloom.parts.secure.rings import Terms, Vector

FEWEST = 3
"""In a sum of two, each learns the other's part."""
LOGGED = "logged "
"""Starts the name of a logged value, which is summed beside the channels."""


class Withheld(Exception):
    """Too few clients are left, or their messages do not fit together."""


def fits(value: Any, *shape: int, dtype: torch.dtype = torch.uint8) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (shape, dtype)


def agree(offers: Mapping[str, Any]) -> tuple[dict[str, Tree], dict[str, Any]]:
    """The layout of all that is offered, and the offers that have it."""
    spelt = {name: texts for name, offer in offers.items() if (texts := _spelt(offer))}
    votes = Counter(pair for texts in spelt.values() for pair in texts.items())
    usual = dict(pair for pair, _ in reversed(votes.most_common()))
    kept = {name: offers[name] for name, texts in spelt.items() if texts.items() <= usual.items()}
    layout = {key: own for offer in kept.values() for key, own in offer["layout"].items()}
    # A value that only some have logged could be left alone by dropouts.
    some = {key for key in layout for offer in kept.values() if key not in offer["layout"]}
    summed = sorted(key for key in layout if not (key.startswith(LOGGED) and key in some))
    return {key: layout[key] for key in summed}, kept


def _spelt(offer: Any) -> dict[str, str]:
    with suppress(TypeError, KeyError, ValueError, AttributeError, RecursionError):
        layout, units = offer["layout"], offer["units"]
        sound = all(min(leaf.shape, default=0) >= 0 for leaf, _ in leaves(layout))
        if sound and fits(offer["advert"], ADVERT) and all(1 <= units[k] < 2**40 for k in layout):
            return {key: json.dumps(own, sort_keys=True) for key, own in layout.items()}
    return {}


def senders(kept: State, names: Any) -> dict[str, int]:
    """By channel, how many of these clients have something on it."""
    return Counter(key for name in names for key in kept["offered"][name])


def check_survivors(kept: State, names: Any) -> None:
    counts = senders(kept, names)
    if len(names) < kept["least"] or any(counts[key] < FEWEST for key in kept["terms"]["layout"]):
        raise Withheld


def unmask(kept: State, vector: Vector, replies: Mapping[str, Tensor]) -> None:
    holders, sharers, alive = kept["holders"], set(kept["sharers"]), set(kept["uploaders"])
    adverts, terms = by_name(list(holders), kept["adverts"]), Terms(**kept["terms"])
    shares: dict[str, dict[int, bytes]] = defaultdict(dict)
    for holder, rows in replies.items():
        owners = [name for name in holders[holder] if name in sharers]
        for owner, share in by_name(owners, rows).items():
            if len(shares[owner]) < kept["needed"]:
                shares[owner][holders[owner].index(holder)] = share
    masks: dict[bytes, bool] = {}
    for name in kept["sharers"]:
        key = sharing.joined(shares[name])
        if sharing.public_of(key) != key_in(adverts[name], SELF if name in alive else PAIR):
            raise Withheld
        if name in alive:
            masks[self_mask(key)] = False
        else:
            # What the client would have added is what cancels its neighbours' masks.
            masks |= pair_masks(
                name, key, {n: adverts[n] for n in holders[name] if n in alive}, terms
            )
    vector.mask(masks)
