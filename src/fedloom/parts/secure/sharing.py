"""Keys, and Shamir's sharing of them."""

import json
import math
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedloom.keystream import Keystream

SIZE = 32
"""The bytes of a key, and of a share."""
PRIME = 2**256 - 189


def new_key(stream: Keystream) -> bytes:
    """It is a number of the field, so that it can be shared."""
    return _as_bytes(int.from_bytes(stream.bytes(2 * SIZE)) % PRIME)


def public_of(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agreed(private: bytes, publics: Mapping[str, bytes]) -> dict[str, bytes]:
    """The secret that this key has with each of the others."""
    own = X25519PrivateKey.from_private_bytes(private)
    return {n: own.exchange(X25519PublicKey.from_public_bytes(key)) for n, key in publics.items()}


def derived(secret: bytes, *purpose: str) -> bytes:
    return HKDF(SHA256(), SIZE, None, json.dumps(purpose).encode()).derive(secret)


def split(secret: bytes, holders: int, needed: int, stream: Keystream) -> list[bytes]:
    """The values at 1, 2, ... of a random polynomial that has the secret at 0."""
    terms = [int.from_bytes(new_key(stream)) for _ in range(needed - 1)] + [int.from_bytes(secret)]
    shares = []
    for place in range(1, holders + 1):
        value = 0
        for term in terms:
            value = (value * place + term) % PRIME
        shares.append(_as_bytes(value))
    return shares


def joined(shares: Mapping[int, bytes]) -> bytes:
    """The secret, from shares by their places in `split`'s list."""
    places, secret = [place + 1 for place in shares], 0
    for own, share in zip(places, shares.values(), strict=True):
        others = [place for place in places if place != own]
        below = math.prod(place - own for place in others)
        secret += int.from_bytes(share) * math.prod(others) * pow(below, -1, PRIME)
    return _as_bytes(secret % PRIME)


def _as_bytes(number: int) -> bytes:
    return number.to_bytes(SIZE)
