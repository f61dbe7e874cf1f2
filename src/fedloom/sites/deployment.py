"""The folders of a deployment: the coordinator's, and one for each site."""

import json
import ssl
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.files import write_atomically
from fedloom.sites.certificates import as_flower_lists_it, node_keys, public_key_of

FORMAT, MARK, MANIFEST = 1, "fedloom_deployment_format", "deployment.json"
CONTROL_KEY = "control.key"
"""The secret by which a run is known to its coordinator. Each start draws another."""
MAKES_KEY = ".makes-its-key"
"""Marks the folder of a site that has yet to make its own key."""
KEY_KIND = "an ECDSA key with no passphrase. Make one with: ssh-keygen -t ecdsa -b 384 -N ''"


@dataclass(frozen=True)
class Party:
    folder: Path
    address: str
    """Where sites reach the coordinator."""

    def manifest(self) -> bytes:
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        return json.dumps({MARK: FORMAT} | fields, indent=2).encode()


@dataclass(frozen=True)
class Coordinator(Party):
    control_port: int
    sites: dict[str, str]
    """By name, the file of its public key."""

    def keys(self) -> dict[str, bytes]:
        """The public keys by site. A site that makes its own may not have sent it yet."""
        paths = {name: self.folder / file for name, file in self.sites.items()}
        return {name: read_public_key(path) for name, path in paths.items() if path.exists()}

    def names_by_key(self) -> dict[bytes, str]:
        names: dict[bytes, str] = {}
        for name, key in self.keys().items():
            if (first := names.setdefault(as_flower_lists_it(key), name)) != name:
                raise InputError(f"The sites {first} and {name} have the same key")
        return names


@dataclass(frozen=True)
class Member(Party):
    name: str
    settings: dict[str, Any]
    """The agreement: what the site's data is checked against, and all that a run may read."""

    def prepare_files(self, note: Callable[[str], None]) -> None:
        """Check the key and the certificate. A site that is to make its own key does so here."""
        key, public = self.folder / "node.key", self.folder / "node.key.pub"
        if made := (self.folder / MAKES_KEY).exists() and not key.exists():
            key.touch(0o600)
            key.write_bytes(node_keys()[0])
        (self.folder / MAKES_KEY).unlink(missing_ok=True)
        for name in (name for name in ("node.key", "ca.crt") if not (self.folder / name).is_file()):
            raise InputError(f"{self.folder} has no {name}. Copy the site's whole folder.")
        try:
            if (own := public_key_of(key.read_bytes())) is None:
                raise InputError(f"{key} is not {KEY_KIND}")
            if not (public.exists() and public.read_bytes().startswith(own)):
                write_atomically(public, own + b"\n")
            ssl.create_default_context(cafile=self.folder / "ca.crt")
        except OSError as error:
            file = error.filename or self.folder / "ca.crt"
            raise InputError(f"{file} cannot be read: {error.strerror}") from None
        if made:
            note(f"This site has made its key. Send {public} to the coordinator. It is no secret.")


def read_public_key(path: Path) -> bytes:
    try:
        as_flower_lists_it(key := path.read_text("utf-8-sig").strip().encode())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else f"it must be that of {KEY_KIND}"
        raise InputError(f"{path} is no OpenSSH public key: {cause}") from None
    return key


def read_deployment(folder: Path) -> Coordinator | Member:
    try:
        table = dict(json.loads((folder / MANIFEST).read_bytes()))
        if table.pop(MARK) > FORMAT:
            raise InputError(f"{folder} was written by a later fedloom. Upgrade fedloom.")
        return (Coordinator if "sites" in table else Member)(folder.absolute(), **table)
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no {MANIFEST}. Give `coordinator`, or a site's folder under `sites`, "
            "as `fedloom deploy` wrote them."
        ) from None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{folder / MANIFEST} cannot be read: {error}") from None
