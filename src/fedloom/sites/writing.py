"""Writing a deployment: a folder for the coordinator, one for each site, and their commands."""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from fedloom.data.labels import fold
from fedloom.errors import InputError
from fedloom.experiment.assemble import Given
from fedloom.experiment.settings import Experiment
from fedloom.runtimes.addresses import can_be_reached, is_loopback, parse_address, require_extra
from fedloom.sites.assembly import at_coordinator
from fedloom.sites.deployment import FORMAT, MANIFEST, MARK, OFFLINE, Coordinator, Member, Party
from fedloom.sites.identity import PEERS, peers_file

MAX_SITES = 1000
_NODE_CALLS = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
_APP = """\
[project]
name = "fedloom-relay"
version = "1.0.0"
description = "Carries fedloom's messages"
license = ""

[tool.flwr.app]
publisher = "fedloom"

[tool.flwr.app.components]
serverapp = "relay:server"
clientapp = "relay:client"

[tool.flwr.app.config]
door = ""
"""
_RELAY = """\
from fedloom.sites import apps

client = apps.client
server = apps.server
"""
_NGINX = """\
# Sites reach the SuperLink through this alone. Its control API, on the same port, runs code for
# anyone who reaches it, so each of the nodes' calls is passed by its exact path, and nothing else.
daemon off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    server_tokens off;
    # Nothing is buffered on disk.
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    proxy_request_buffering off;
    proxy_buffering off;
    proxy_http_version 1.1;
    # Flower sends chunks of 5 MiB.
    client_max_body_size 16m;
    proxy_ssl_verify on;
    proxy_ssl_name localhost;
    proxy_ssl_trusted_certificate ca.crt;
    server {{
        listen {listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        location / {{ return 403; }}
{locations}
    }}
}}
"""
_README = """\
# Deployment

Every party needs the same fedloom, with the extra `flower`. The coordinator also needs nginx.

## The coordinator

On the machine that sites reach as {address}, in this folder:

    fedloom serve coordinator

Once the sites are up, on the same machine and as the same user:

    fedloom run {file} --runtime flower --address coordinator --out runs/first

## The sites

Give each site its own folder under `sites`, by a private channel: it holds the site's key. Then
delete your copy. With its own data in the place of DATA, each site runs:

{sites}

## What these commands start

Each program runs in its party's folder, with these variables:

    FLWR_HOME=flower {variables}

`fedloom serve coordinator` starts:

{coordinator}

`fedloom run` submits the app. A site's `fedloom serve` starts a node. DOOR is a new Unix socket, by
which the app reaches fedloom, and PORT is a free one:

{apps}
"""


def write_deployment(
    experiment: Experiment, file: str, out: Path, sites: Sequence[str], address: str, control: int
) -> None:
    require_extra("flwr", "flower")
    host, port = parse_address(address, "the coordinator, as the sites will reach it")
    if not can_be_reached(host):
        raise InputError(
            f"--address: no site can reach {host}. Give the coordinator's own name or address, "
            "which goes into its certificate."
        )
    if not 0 < control < 1 << 16 or control == port:
        raise InputError("--control-port: give a port from 1 to 65535 other than that of --address")
    folders = _folders([" ".join(name.split()) for name in sites])
    assembly = at_coordinator(experiment, Given(), list(folders))
    table, schema = assembly.experiment.table(defaults=True), assembly.world.dataset.schema
    # This schema says how the task reads labels, so a site checks its data without the task's code.
    table["data"]["schema"] = schema.model_dump(mode="json", exclude_none=True)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"--out: {out} is in use, and its keys would be lost. Choose a new folder."
        )
    keys = {name: f"keys/{folder}.pub" for name, folder in folders.items()}
    coordinator = Coordinator(Path("coordinator"), address, control, keys)
    settings = {"seed": table["seed"], "data": table["data"]}
    members = [Member(Path("sites", f), address, name, settings) for name, f in folders.items()]
    files = _files(coordinator, members, host, port)
    files[Path("README.md")] = _readme(coordinator, members, file).encode()
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.absolute().parent) as scratch:
            for name, content in files.items():
                (path := Path(scratch, "new", name)).parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600 if path.suffix == ".key" else 0o644)
                path.write_bytes(content)
            Path(scratch, "new").replace(out)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None


def _folders(names: list[str]) -> dict[str, str]:
    if not 1 <= len(names) <= MAX_SITES:
        raise InputError(f"--sites: name from 1 to {MAX_SITES} sites, as in --sites Lyon,Oslo")
    if len(set(map(fold, names))) < len(names):
        raise InputError("--sites: a site is named twice")
    folders: dict[str, str] = {}
    for number, name in enumerate(names):
        if not (0 < len(name) <= 100 and name.isprintable()):
            raise InputError(
                f"--sites: a name needs 1 to 100 printable characters, not {name!r:.40}"
            )
        folder = re.sub(r"\W+", "-", fold(name)).strip("-")[:40] or "site"
        folders[name] = folder + f".{number}" * (folder in folders.values())
    return folders


def _files(
    coordinator: Coordinator, members: list[Member], host: str, port: int
) -> dict[Path, bytes]:
    from fedloom.sites.certificates import node_keys, server_files

    authority, certificate, key = server_files(host)
    upstream = f"https://127.0.0.1:{coordinator.control_port}"
    paths = (f"/v1/fleet/{call}" for call in _NODE_CALLS)
    nginx = _NGINX.format(
        listen=f"{host.lower().replace('localhost', '127.0.0.1')}:{port}"
        if is_loopback(host)
        else port,
        locations="\n".join(
            f"        location = {p} {{ proxy_pass {upstream}{p}; }}" for p in paths
        ),
    )
    own = {
        "server.crt": certificate,
        "server.key": key,
        "nginx.conf": nginx.encode(),
        "app/pyproject.toml": _APP.encode(),
        "app/relay.py": _RELAY.encode(),
    }
    files = {coordinator.folder / name: content for name, content in own.items()}
    for member in members:
        private, public = node_keys()
        files[member.folder / "node.key"] = private
        files[coordinator.folder / coordinator.sites[member.name]] = public
    parties: list[Party] = [coordinator, *members]
    keys = {name: files[coordinator.folder / file] for name, file in coordinator.sites.items()}
    for party in parties:
        files[party.folder / PEERS] = peers_file(keys)
        fields = {name: value for name, value in asdict(party).items() if name != "folder"}
        files[party.folder / MANIFEST] = json.dumps({MARK: FORMAT} | fields, indent=2).encode()
        files[party.folder / "ca.crt"] = authority
    return files


def _shell_word(text: str) -> str:
    """On one line. Unprintable characters need the $'...' quoting of bash and zsh."""
    if text.isprintable():
        return shlex.quote(text)
    spelt = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in os.fsencode(c))
        for c in text
    )
    return f"$'{''.join(spelt)}'"


def _readme(coordinator: Coordinator, members: list[Member], file: str) -> str:
    def block(*commands: list[str]) -> str:
        return "\n".join(f"    {shlex.join(command)}" for command in commands)

    return _README.format(
        address=coordinator.address,
        file=_shell_word("./" * file.startswith("-") + file),
        sites=block(
            *(["fedloom", "serve", str(each.folder), "--data", "DATA"] for each in members)
        ),
        variables=" ".join(f"{name}={value}" for name, value in OFFLINE.items()),
        coordinator=block(
            coordinator.superlink(), *coordinator.registrations(), coordinator.nginx()
        ),
        apps=block(coordinator.submission("DOOR"), members[0].supernode("DOOR", "PORT")),
    )
