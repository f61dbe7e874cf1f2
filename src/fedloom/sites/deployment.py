"""The folders of a deployment, and the commands that each party runs."""

import json
import os
import socket
import ssl
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.errors import InputError, RunError
from fedloom.runtimes.addresses import parse_address

FORMAT, MARK, MANIFEST = 1, "fedloom_deployment_format", "deployment.json"
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
"""Without these, Flower reports usage, looks for updates, and installs what an app names."""
_KEY_KIND = "an ECDSA key with no passphrase. Make one with: ssh-keygen -t ecdsa -b 384 -N ''"


@dataclass(frozen=True)
class Party:
    """Commands are run in ``folder``."""

    folder: Path
    address: str
    """Where sites reach the coordinator."""

    def environment(self) -> dict[str, str]:
        # Flower starts its other programs by name. Debian keeps nginx off a user's path.
        path = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), "/usr/sbin"]
        own = {"FLWR_HOME": str(self.folder / "flower"), "PATH": os.pathsep.join(path)}
        return os.environ | OFFLINE | own


@dataclass(frozen=True)
class Coordinator(Party):
    control_port: int
    sites: dict[str, str]
    """By name, the file of its public key."""

    def superlink(self) -> list[str]:
        """With no database: messages never rest on its disk, and each start reads the keys anew."""
        return (
            f"flower-superlink --host 127.0.0.1 --port {self.control_port} "
            "--ssl-ca-certfile ca.crt --ssl-certfile server.crt --ssl-keyfile server.key "
            "--enable-supernode-auth --disable-runtime-dependency-installation"
        ).split()

    def registrations(self) -> list[list[str]]:
        return [["flwr", "supernode", "register", key, "own"] for key in self.sites.values()]

    def nginx(self) -> list[str]:
        return ["nginx", "-p", "./", "-e", "stderr", "-c", "nginx.conf"]

    def submission(self, door: str) -> list[str]:
        return ["flwr", "run", "app", "own", "--run-config", f"door={json.dumps(door)}"]

    def call(self, command: list[str]) -> None:
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment(), capture_output=True, timeout=120
        )
        if done.returncode:
            said = (done.stdout + done.stderr).decode(errors="replace").strip()[-600:]
            raise RunError(f"`{' '.join(command[:3])}` failed: {said}")

    def names_by_key(self) -> dict[str, str]:
        from fedloom.sites.certificates import as_flower_lists_it

        names: dict[str, str] = {}
        for name, file in self.sites.items():
            try:
                key = as_flower_lists_it((self.folder / file).read_bytes())
            except (OSError, ValueError) as error:
                raise InputError(
                    f"{self.folder / file} is no OpenSSH public key: {error}"
                ) from None
            if names.setdefault(key, name) != name:
                raise InputError(f"The sites {names[key]} and {name} have the same key")
        return names


@dataclass(frozen=True)
class Member(Party):
    name: str
    settings: dict[str, Any]
    """What the site's data is checked against when it starts."""

    def supernode(self, door: str, port: int | str) -> list[str]:
        command = (
            f"flower-supernode --superlink {self.address} --root-certificates ca.crt "
            f"--auth-supernode-private-key node.key --host 127.0.0.1 --port {port} --node-config"
        )
        return [*command.split(), f"door={json.dumps(door)}"]

    def check_files(self) -> None:
        """Flower would only stop, which looks like a refusal by the coordinator."""
        from fedloom.sites.certificates import is_node_key

        for name in (name for name in ("node.key", "ca.crt") if not (self.folder / name).is_file()):
            raise InputError(f"{self.folder} has no {name}. Copy the site's whole folder.")
        try:
            if not is_node_key((self.folder / "node.key").read_bytes()):
                raise InputError(f"{self.folder / 'node.key'} is not {_KEY_KIND}")
            ssl.create_default_context(cafile=self.folder / "ca.crt")
        except OSError as error:
            file = error.filename or self.folder / "ca.crt"
            raise InputError(f"{file} cannot be read: {error.strerror}") from None

    def check_coordinator(self) -> None:
        """Silence is no mistake: the coordinator may start later."""
        host, port = parse_address(self.address, "the coordinator")
        context = ssl.create_default_context(cafile=self.folder / "ca.crt")
        try:
            with socket.create_connection((host, port), timeout=10) as link:
                context.wrap_socket(link, server_hostname=host).close()
        except (OSError, UnicodeError) as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                cause = getattr(error, "verify_message", "it does not speak TLS")
                raise InputError(
                    f"What answers at {self.address} does not match {self.folder / 'ca.crt'}: "
                    f"{cause.rstrip('.')}. Is the address right, and this folder of the same "
                    "deployment?"
                ) from None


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
