"""Each command of a deployment's parties as one Python call."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedloom.data.filenames import readable, recordable
from fedloom.data.labels import fold
from fedloom.errors import InputError
from fedloom.experiment.file import ExperimentLike, read_experiment
from fedloom.report.text import printable
from fedloom.sites import serving, writing
from fedloom.sites.approval import Approvals, Proposal
from fedloom.sites.deployment import Member, read_deployment
from fedloom.sites.logbook import Log, Logbook


def deploy(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    sites: Sequence[str] = (),
    address: str = "",
    control_port: int = 9093,
    overrides: Mapping[str, Any] | None = None,
    own_keys: bool = False,
    authority: Path | str | None = None,
    certificate: Path | str | None = None,
    certificate_key: Path | str | None = None,
    add: Sequence[str] = (),
    remove: Sequence[str] = (),
    key: Path | str | None = None,
) -> Path:
    """Write the folders of a coordinator and its sites. Returns the file that has their commands.

    ``address`` is where the sites will reach the coordinator, as HOST:PORT. With ``own_keys``,
    each site makes its key itself. ``authority``, ``certificate`` and ``certificate_key`` are PEM
    files from an organisation's own certificate authority. ``add`` and ``remove`` change the sites
    of the deployment in ``out``, and ``key`` is the public key of the one site that is added.
    """
    named = str(Path(experiment).absolute()) if isinstance(experiment, Path | str) else "FILE"
    file, folder, settings = (
        readable(named),
        recordable(out),
        read_experiment(experiment, overrides),
    )
    sites, add, remove = (n.split(",") if isinstance(n, str) else n for n in (sites, add, remove))
    given = [Path(each) for each in (authority, certificate, certificate_key) if each]
    if len(given) not in (0, 3):
        raise InputError("Give --authority, --certificate and --certificate-key together.")
    if not (add or remove or key):
        own = writing.Certificates(*given) if given else None
        writing.write_deployment(
            settings, file, folder, sites, address, control_port, own_keys, own
        )
        return Path(out) / "README.md"
    old = writing.read_coordinator(folder)
    known = {fold(name) for name in (*old.sites, *add)}
    if given or address not in ("", old.address) or not known.issuperset(map(fold, sites)):
        raise InputError(
            "--add and --remove change nothing else. Leave out --sites, --address and certificates."
        )
    public = Path(key) if key else None
    writing.change_deployment(settings, file, folder, add, remove, public, own_keys)
    return Path(out) / "README.md"


def serve(
    folder: Path | str,
    *,
    data: Path | str | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    approval: str | None = None,
    check: bool = False,
    systemd: bool = False,
) -> None:
    """Run a deployment's coordinator, or one of its sites on ``data``, until interrupted.

    ``overrides`` says how a site's table is written, as in ``{"data.encoding": "cp1252"}``.
    ``approval`` is none, code or every-run, and the site's folder remembers it. ``check`` only
    tests whether a site is ready, and ``systemd`` only prints a unit for this call.
    """
    if check and systemd:
        raise InputError("Give either --check or --systemd.")
    serving.serve(
        Path(folder),
        None if data is None else Path(data),
        overrides or {},
        device,
        approval,
        "check" if check else "systemd" if systemd else "serve",
        lambda text: print(printable(text), flush=True),
    )


def approve(folder: Path | str, id: str | None = None, *, refuse: bool = False) -> list[Proposal]:
    """The runs that wait for a site's approval, or with ``id`` the one that this call decides.

    Each has an ``id``, its ``settings``, and its ``code`` by file.
    """
    if not isinstance(party := read_deployment(Path(folder)), Member):
        raise InputError(f"{folder} is the coordinator's folder. Each site approves in its own.")
    if id is None and refuse:
        raise InputError("--refuse: give the id of what to refuse")
    approvals = Approvals(party.folder)
    return approvals.waiting() if id is None else [approvals.decide(id, refuse)]


def log(folder: Path | str) -> Log:
    """A party's audit log: its ``entries``, and a ``fault`` if it was edited."""
    return Logbook(read_deployment(Path(folder)).folder).read()


def status(folder: Path | str) -> dict[str, Any]:
    """At the coordinator, which sites are connected. At a site, its own state."""
    return serving.status(Path(folder))
