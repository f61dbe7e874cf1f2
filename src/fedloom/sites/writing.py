"""Writing a deployment, and changing its sites: a folder for each party, and their commands."""

import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fedloom.data.labels import fold
from fedloom.errors import InputError, require_extra
from fedloom.experiment.assemble import Given
from fedloom.experiment.settings import Experiment
from fedloom.files import write_atomically
from fedloom.runtimes.addresses import can_be_reached, parse_address
from fedloom.settings import suggest
from fedloom.sites.assembly import at_coordinator, declared_schema
from fedloom.sites.certificates import (
    as_flower_lists_it,
    check_server_files,
    node_keys,
    server_files,
)
from fedloom.sites.deployment import (
    MAKES_KEY,
    MANIFEST,
    Coordinator,
    Member,
    read_deployment,
    read_public_key,
)
from fedloom.sites.identity import PEERS, peers_file
from fedloom.sites.logbook import Logbook
from fedloom.sites.policy import POLICY, TEMPLATE

MAX_SITES = 1000
Files = dict[Path, bytes]
_README = """\
# Deployment

Every party needs the same fedloom, with the extra `flower`.

## The coordinator

On the machine that sites reach as {address}, in this folder:

    fedloom serve coordinator

Once the sites are up, on the same machine and as the same user:

    fedloom status coordinator
    fedloom run {file} --runtime flower --address coordinator --out runs/first

## The sites

Give each site its own folder under `sites`, by a private channel, and then delete your copy. In it,
`deployment.json` is the agreement on what may be read, and `policy.toml` has the site's own
conditions. With its own data in the place of DATA, each site runs:

{sites}

With `--check` added, that command first tests the connection and the data. A site whose folder
came without `node.key` then makes one, and sends `node.key.pub` to the coordinator, who runs:

    fedloom deploy {file} --out . --add NAME --key node.key.pub

In its folder, a site can see what waits for its approval, and what has left it:

    fedloom approve .
    fedloom log .

## Services

With `--systemd` added, each `serve` command above prints a unit that keeps it running.
"""


class Certificates(NamedTuple):
    """From an organisation's own authority."""

    authority: Path
    certificate: Path
    key: Path


def write_deployment(
    experiment: Experiment,
    file: str,
    out: Path,
    sites: Sequence[str],
    address: str,
    control: int,
    own_keys: bool,
    given: Certificates | None,
) -> None:
    require_extra("A deployment", "flower", "flwr")
    host, port = parse_address(address, "the coordinator, as the sites will reach it")
    if not can_be_reached(host):
        raise InputError(
            f"--address: no site can reach {host}. Give the coordinator's own name or address, "
            "which goes into its certificate."
        )
    if not 0 < control < 1 << 16 or control == port:
        raise InputError("--control-port: give a port from 1 to 65535 other than that of --address")
    folders = _folders(_tidy(sites))
    agreement = _agreement(experiment, list(folders))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(
            f"--out: {out} is in use, and its keys would be lost. Choose a new folder, or change "
            "its sites with --add and --remove."
        )
    if given:
        check_server_files(host, *given)
        if b"PRIVATE KEY" in given.authority.read_bytes():
            raise InputError("--authority: this goes to every site, so it must hold no private key")
    own = [path.read_bytes() for path in given] if given else server_files(host)
    keys = {name: f"keys/{folder}.pub" for name, folder in folders.items()}
    coordinator = Coordinator(Path("coordinator"), address, control, keys)
    names = "ca.crt", "server.crt", "server.key"
    files = {coordinator.folder / name: content for name, content in zip(names, own, strict=True)}
    public: dict[str, bytes] = {}
    for name in folders:
        site, key = _site_files(coordinator, name, agreement, own[0], own_keys)
        files |= site
        public |= {name: key} if key else {}
    files |= _shared_files(coordinator, public, list(folders), file)
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.absolute().parent) as scratch:
            _write(Path(scratch, "new"), files)
            Path(scratch, "new").replace(out)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None


def change_deployment(
    experiment: Experiment,
    file: str,
    out: Path,
    add: Sequence[str],
    remove: Sequence[str],
    key: Path | None,
    own_keys: bool,
) -> None:
    """The other sites keep their keys, and a running coordinator notices by itself."""
    old = read_coordinator(out)
    known, add = {fold(name): name for name in old.sites}, _tidy(add)
    for name in (name for name in _tidy(remove) if fold(name) not in known):
        raise InputError(f"--remove: there is no site '{name}'. {suggest(name, old.sites)}")
    gone = {known[fold(name)] for name in _tidy(remove)}
    if key and len(add) != 1:
        raise InputError("--key: this is one site's public key, so give it with one --add NAME")
    for name in (name for name in add if known.get(fold(name)) in gone):
        raise InputError(f"--add: {name} is also to be removed. To replace its key, give --key.")
    for name in (name for name in add if fold(name) in known and not key):
        raise InputError(f"--add: {name} is a site already. To replace its key, give --key.")
    new = [name for name in add if fold(name) not in known]
    kept = {name: path for name, path in old.sites.items() if name not in gone}
    if not (kept or new):
        raise InputError("--remove: a deployment needs at least one site")
    taken = {Path(path).stem for path in old.sites.values()} | {p.name for p in out.glob("sites/*")}
    folders = _folders([*kept, *new])
    for name in new:
        spare = (f"{folders[name]}.{number}" for number in range(len(taken) + 1))
        taken.add(folder := next(each for each in (folders[name], *spare) if each not in taken))
        kept[name] = f"keys/{folder}.pub"
    coordinator, files = replace(old, folder=Path("coordinator"), sites=kept), Files()
    public = {name: own for name, own in old.keys().items() if name not in gone}
    agreement = _agreement(experiment, [*old.sites, *new]) if new else {}
    for name in new:
        authority, makes = (old.folder / "ca.crt").read_bytes(), own_keys or bool(key)
        site, made = _site_files(coordinator, name, agreement, authority, makes)
        files |= {path: own for path, own in site.items() if not (key and path.name == MAKES_KEY)}
        public |= {name: made} if made else {}
    if key:
        public[name := known.get(fold(add[0]), add[0])] = read_public_key(key)
        if len(set(map(as_flower_lists_it, public.values()))) < len(public):
            raise InputError(f"--key: {key} is the key of another site than {name}")
    here = [name for name in kept if name in new or (out / _folder_of(coordinator, name)).is_dir()]
    try:
        _write(out, files | _shared_files(coordinator, public, here, file))
        for name in gone:
            (old.folder / old.sites[name]).unlink(missing_ok=True)
        Logbook(old.folder).add("sites", added=add, removed=sorted(gone))
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None


def read_coordinator(out: Path) -> Coordinator:
    found = (out / "coordinator").is_dir() and read_deployment(out / "coordinator")
    if not isinstance(found, Coordinator):
        raise InputError(f"--out: give the folder that `fedloom deploy` wrote. {out} is none.")
    return found


def _agreement(experiment: Experiment, sites: list[str]) -> dict[str, Any]:
    assembly = at_coordinator(experiment, Given(), sites)
    table, schema = assembly.experiment.table(defaults=True), declared_schema(assembly.experiment)
    # This schema says how the task reads labels, so a site checks its data without the task's code.
    table["data"]["schema"] = schema.model_dump(mode="json", exclude_none=True)
    return {"seed": table["seed"], "data": table["data"]}


def _tidy(names: Sequence[str]) -> list[str]:
    return [" ".join(name.split()) for name in names]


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


def _folder_of(coordinator: Coordinator, name: str) -> Path:
    return Path("sites", Path(coordinator.sites[name]).stem)


def _site_files(
    coordinator: Coordinator, name: str, agreement: dict[str, Any], authority: bytes, own_key: bool
) -> tuple[Files, bytes | None]:
    """With the site's public key, unless it makes its own."""
    member = Member(_folder_of(coordinator, name), coordinator.address, name, agreement)
    private, public = (b"", None) if own_key else node_keys()
    files = {MANIFEST: member.manifest(), "ca.crt": authority, POLICY: TEMPLATE.encode()}
    files[MAKES_KEY if own_key else "node.key"] = private
    return {member.folder / name: content for name, content in files.items()}, public


def _shared_files(
    coordinator: Coordinator, public: Mapping[str, bytes], here: list[str], file: str
) -> Files:
    """What changes with the list of sites. ``here`` are those whose folders are at hand."""
    files = {coordinator.folder / coordinator.sites[name]: key for name, key in public.items()}
    for folder in coordinator.folder, *(_folder_of(coordinator, name) for name in here):
        files[folder / PEERS] = peers_file(public)
    files[Path("README.md")] = _readme(coordinator, file).encode()
    # This comes last, because a running coordinator reads the keys when it changes.
    return files | {coordinator.folder / MANIFEST: coordinator.manifest()}


def _write(root: Path, files: Files) -> None:
    for name, content in files.items():
        # A party's folder is for its owner alone.
        (root / name.parent.parent).mkdir(parents=True, exist_ok=True)
        (root / name.parent).mkdir(0o700 if name.parent.parts else 0o777, exist_ok=True)
        if name.suffix == ".key":
            (root / name).touch(0o600)
            (root / name).write_bytes(content)
        else:
            write_atomically(root / name, content)


def _shell_word(text: str) -> str:
    """On one line. Unprintable characters need the $'...' quoting of bash and zsh."""
    if text.isprintable():
        return shlex.quote(text)
    spelt = (
        c if c.isprintable() and c not in "'\\" else "".join(f"\\x{b:02x}" for b in os.fsencode(c))
        for c in text
    )
    return f"$'{''.join(spelt)}'"


def _readme(coordinator: Coordinator, file: str) -> str:
    folders = (str(_folder_of(coordinator, name)) for name in coordinator.sites)
    commands = (["fedloom", "serve", f, "--data", "DATA", "--approval", "code"] for f in folders)
    return _README.format(
        address=coordinator.address,
        file=_shell_word("./" * file.startswith("-") + file),
        sites="\n".join(f"    {shlex.join(command)}" for command in commands),
    )
