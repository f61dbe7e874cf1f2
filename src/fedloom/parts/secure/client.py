"""A client's side of one sum. Each function takes what the client kept, and says what it keeps."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from fedloom.engine.codec import Tree, digest
from fedloom.engine.contract import Node, State
from fedloom.engine.custody import SIGNATURE
from fedloom.keystream import Keystream
from fedloom.parts.secure import sharing
from fedloom.parts.secure.graph import Sizes
from fedloom.parts.secure.rings import Terms, Vector
from fedloom.parts.secure.sharing import SIZE

CIPHER, PAIR, SELF = range(3)
"""A client's keys: for the shares, for the pairwise masks, and for its own mask. The public half
of the last only shows that it has been rebuilt rightly."""
ADVERT, SEALED = 3 * SIZE + SIGNATURE, 2 * SIZE + 16
"""The bytes of a client's signed public keys, and of its encrypted shares for one neighbour."""
_NONCE = bytes(12)
"""Each key encrypts one message."""


class Refused(Exception):
    """The text completes "This client leaves the sum, because ..."."""


def as_rows(rows: Sequence[bytes], width: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width).copy())


def by_name(names: Sequence[str], rows: Tensor) -> dict[str, bytes]:
    return dict(zip(names, map(bytes, rows.numpy()), strict=True))


def key_in(keys: bytes, which: int) -> bytes:
    return keys[which * SIZE : (which + 1) * SIZE]


def pair_masks(
    name: str, private: bytes, adverts: Mapping[str, bytes], terms: Terms
) -> dict[bytes, bool]:
    """Clients that were given different terms get masks that do not cancel."""
    publics = {other: key_in(keys, PAIR) for other, keys in adverts.items() if other != name}
    agreed, secrets = digest(vars(terms)), sharing.agreed(private, publics)
    return {sharing.derived(s, "pair", agreed): name < other for other, s in secrets.items()}


def self_mask(private: bytes) -> bytes:
    return sharing.derived(private, "self")


def advertise(client: Node, step: str, payloads: Tree) -> tuple[State, Tensor]:
    """The keys follow from the payloads, so a replayed step never masks other ones alike."""
    seed = client.secret_key("secure aggregation", step, digest(payloads)).digest
    kept = {"step": step, "seed": seed.hex(), "payloads": payloads}
    public = b"".join(sharing.public_of(_private(kept, which)) for which in (CIPHER, PAIR, SELF))
    custody, signature = client.context.custody, bytes(SIGNATURE)
    if custody:
        signature = custody.sign(_signed(step, client.name, public))
    return kept, as_rows([public + signature], ADVERT)[0]


def share(client: Node, kept: State, roll: Tree, sizes: Sizes) -> tuple[State, Tensor]:
    name, names, custody = client.name, roll["names"], client.context.custody
    adverts = by_name(names, roll["adverts"])
    if name not in adverts or len(adverts) != len(names) or len(names) != sizes.neighbours + 1:
        raise Refused("it was given too few neighbours")
    if len({key_in(keys, PAIR) for keys in adverts.values()}) < len(names):
        raise Refused("two of its neighbours have one key")
    for other, keys in adverts.items():
        text = _signed(kept["step"], other, keys[:-SIGNATURE])
        if custody and not custody.verify(other, text, keys[-SIGNATURE:]):
            raise Refused(f"the keys that came as those of {other} lack that site's signature")
    _once(client, kept, "share", (names, roll["adverts"][:, :-SIGNATURE], tuple(sizes)))
    stream = Keystream(sharing.derived(bytes.fromhex(kept["seed"]), "polynomials"))
    both = (
        sharing.split(_private(kept, k), len(names), sizes.shares, stream) for k in (PAIR, SELF)
    )
    publics = {other: key_in(keys, CIPHER) for other, keys in adverts.items()}
    secrets = sharing.agreed(_private(kept, CIPHER), publics)
    sealed = [
        AESGCM(sharing.derived(secrets[other], name, other)).encrypt(_NONCE, pair + own, None)
        for other, pair, own in zip(names, *both, strict=True)
    ]
    learnt = {"roll": roll, "needed": sizes.shares, "secrets": as_rows([*secrets.values()], SIZE)}
    return kept | learnt, as_rows(sealed, SEALED)


def mask(client: Node, kept: State, post: Tree, vector: Vector) -> State:
    """Only with neighbours whose shares have come, so that every mask can be taken off again."""
    name, roll, sealed = client.name, kept["roll"], by_name(post["names"], post["shares"])
    secrets = by_name(roll["names"], kept["secrets"])
    if name not in sealed or sealed.keys() - secrets.keys() or len(sealed) < kept["needed"]:
        raise Refused("too few of its neighbours have shared their keys")
    try:
        held = [
            AESGCM(sharing.derived(secrets[other], other, name)).decrypt(_NONCE, each, None)
            for other, each in sealed.items()
        ]
    except InvalidTag:
        raise Refused("a neighbour's shares have been altered") from None
    _once(client, kept, "upload", (list(sealed), vars(vector.terms)))
    adverts = {
        n: keys for n, keys in by_name(roll["names"], roll["adverts"]).items() if n in sealed
    }
    masks = pair_masks(name, _private(kept, PAIR), adverts, vector.terms)
    vector.mask(masks | {self_mask(_private(kept, SELF)): True})
    remaining = {key: kept[key] for key in ("step", "seed", "needed")}
    return remaining | {"names": list(sealed), "held": as_rows(held, 2 * SIZE)}


def reveal(client: Node, kept: State, survivors: Sequence[str]) -> Tensor:
    """For each neighbour, one share: of its own mask if it has uploaded, or else of its pairs'."""
    held, alive = by_name(kept["names"], kept["held"]), set(survivors)
    if client.name not in alive or alive - held.keys() or len(alive) < kept["needed"]:
        raise Refused("too few of its neighbours are said to have uploaded")
    _once(client, kept, "reveal", sorted(alive))
    return as_rows([both[SIZE:] if n in alive else both[:SIZE] for n, both in held.items()], SIZE)


def noise_stream(kept: State) -> Keystream:
    return Keystream(sharing.derived(bytes.fromhex(kept["seed"]), "noise"))


def _private(kept: State, which: int) -> bytes:
    seed = bytes.fromhex(kept["seed"])
    return sharing.new_key(Keystream(sharing.derived(seed, "key", str(which))))


def _signed(step: str, name: str, public: bytes) -> bytes:
    return json.dumps(["fedloom secure aggregation", step, name, public.hex()]).encode()


def _once(client: Node, kept: State, stage: str, request: Any) -> None:
    """The coordinator chooses which state a site starts from. So the site keeps a log of its own,
    and gives no second answer that differs from the first.
    """
    if not (custody := client.context.custody):
        return
    # Two sums of one step could be subtracted, even if their values and so their keys differed.
    keys = "any" if stage == "reveal" else sharing.public_of(_private(kept, SELF)).hex()
    entry = {"step": kept["step"], "keys": keys, "stage": stage}
    asked = digest(request)
    if any(e.items() > entry.items() and e["asked"] != asked for e in custody.log.entries):
        raise Refused(f"it has answered another request to {stage} for this sum")
    custody.log.record(entry | {"asked": asked})
