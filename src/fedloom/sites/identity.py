"""The keys by which sites know each other, so that the coordinator cannot stand between them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from fedloom.engine.custody import SIGNATURE
from fedloom.errors import InputError

PEERS = "peers.txt"
"""Format 1: OpenSSH public keys, one to a line, each with its site's name as the comment."""
_HEADER = "# fedloom_peers_format 1"
_HALF = SIGNATURE // 2


def peers_file(keys: Mapping[str, bytes]) -> bytes:
    lines = (" ".join([*key.decode().split()[:2], name]) for name, key in sorted(keys.items()))
    return "\n".join([_HEADER, *lines, ""]).encode()


def describe_peers(folder: Path, name: str) -> str:
    try:
        return (
            f"The sites' keys have the fingerprint {Identity.read(folder, name).fingerprint}. "
            "Before secure aggregation, compare it with the other sites' directly."
        )
    except InputError as error:
        return f"Secure aggregation is not ready. {str(error).partition(': ')[2]}"


@dataclass(frozen=True)
class Identity:
    own: ec.EllipticCurvePrivateKey
    peers: dict[str, ec.EllipticCurvePublicKey]

    @classmethod
    def read(cls, folder: Path | None, name: str) -> "Identity":
        remedy = f"Copy {PEERS} from the coordinator's folder, where `fedloom serve` writes it."
        if folder is None or not (folder / PEERS).is_file():
            raise InputError(
                f"secure_aggregation: This site has no list of the sites' keys. {remedy}"
            )
        peers: dict[str, Any] = {}
        try:
            own: Any = serialization.load_ssh_private_key((folder / "node.key").read_bytes(), None)
            for line in map(str.strip, (folder / PEERS).read_text("utf-8-sig").splitlines()):
                if line and not line.startswith("#"):
                    kind, key, site = line.split(maxsplit=2)
                    peers[site] = serialization.load_ssh_public_key(f"{kind} {key}".encode())
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            problem = f"{folder / PEERS} or node.key cannot be read ({error})"
            raise InputError(f"secure_aggregation: {problem}. {remedy}") from None
        if not all(isinstance(key, ec.EllipticCurvePublicKey) for key in peers.values()):
            raise InputError(f"secure_aggregation: {folder / PEERS} has a key that is not ECDSA.")
        if peers.get(name) != own.public_key():
            raise InputError(
                f"secure_aggregation: {folder / PEERS} lacks this site's key. {remedy}"
            )
        return cls(own, peers)

    @property
    def fingerprint(self) -> str:
        form = serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        listed = peers_file({name: key.public_bytes(*form) for name, key in self.peers.items()})
        return hashlib.sha256(listed).digest()[:16].hex(" ", 2)

    def sign(self, text: bytes) -> bytes:
        """The same text gets the same signature (RFC 6979), so a replayed step is the same too."""
        signature = self.own.sign(text, ec.ECDSA(hashes.SHA384(), deterministic_signing=True))
        return b"".join(number.to_bytes(_HALF) for number in utils.decode_dss_signature(signature))

    def verify(self, site: str, text: bytes, signature: bytes) -> bool:
        numbers = map(int.from_bytes, (signature[:_HALF], signature[_HALF:]))
        try:
            self.peers[site].verify(
                utils.encode_dss_signature(*numbers), text, ec.ECDSA(hashes.SHA384())
            )
        except (KeyError, InvalidSignature):
            return False
        return True
