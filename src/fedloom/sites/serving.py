"""What a party does in its folder: serve, check, and look at its state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedloom.errors import InputError, require_extra
from fedloom.runtimes.addresses import answers
from fedloom.sites.approval import MODES, Approvals
from fedloom.sites.control import Control
from fedloom.sites.deployment import Coordinator, Member, read_deployment
from fedloom.sites.gate import Gate
from fedloom.sites.identity import PEERS, describe_peers
from fedloom.sites.logbook import Logbook
from fedloom.sites.policy import Lifetime, Policy
from fedloom.sites.reading import SiteData
from fedloom.sites.systemd import unit

Note = Callable[[str], None]
_APPROVING = {
    "none": "Warning: this site runs any code that the coordinator sends, without approval. Such "
    "code can read all that this account can. To change that, give --approval code.",
    "code": "This site runs fedloom's own methods and models, and other code once it is approved.",
    "every-run": "This site takes part in a run once that is approved.",
}


def serve(
    folder: Path,
    data: Path | None,
    overrides: Mapping[str, Any],
    device: str,
    approval: str | None,
    action: str,
    note: Note,
) -> None:
    """``action`` is serve, which lasts until it is interrupted, check or systemd."""
    require_extra("A deployment", "flower", "flwr")
    party = read_deployment(folder)
    if isinstance(party, Member) == (data is None):
        raise InputError(
            "--data: name this site's data" if data is None else "--data: the coordinator has none"
        )
    if overrides and data is None:
        raise InputError("--set: this is for a site. The coordinator gives it to `fedloom run`.")
    if data is None and (approval or action == "check"):
        raise InputError(f"--{'approval' if approval else 'check'}: this is for a site's folder")
    if approval is not None and (approval := approval.strip().lower()) not in MODES:
        raise InputError(f"--approval: choose none, code or every-run, not '{approval}'")
    own = SiteData(data.absolute(), overrides) if data else None
    if approval and action == "serve":
        with _serving(party.folder):
            Approvals(party.folder).choose(approval)
    if action == "systemd":
        note(unit(party, own.path if own else None, overrides, device, approval))
    elif isinstance(party, Coordinator):
        from fedloom.sites.coordinating import coordinate

        with suppress(KeyboardInterrupt):
            coordinate(party, note)
    elif own and action == "check":
        _check(party, own, note)
    elif own:
        with suppress(KeyboardInterrupt), _serving(party.folder):
            _take_part(party, own, device, note)


def status(folder: Path) -> dict[str, Any]:
    party = read_deployment(folder)
    if isinstance(party, Coordinator):
        if not answers("127.0.0.1", party.control_port):
            return {"serving": False, "sites": {}}
        with closing(Control(party)) as control:
            return {"serving": True, "sites": control.status()}
    serving, approvals, policy = True, Approvals(party.folder), Policy.read(party.folder)
    with suppress(InputError), _serving(party.folder):
        serving = False
    events = [each["event"] for each in Logbook(party.folder).read().entries]
    latest = [each for each in events if each in ("started", "connected", "disconnected")][-1:]
    return {
        "site": party.name,
        "serving": serving,
        "connected": serving and latest == ["connected"],
        "approval": approvals.mode or "none",
        "waiting": [each.id for each in approvals.waiting()],
        "epsilon": Lifetime(party.folder).epsilon(policy.delta),
        "policy": policy.model_dump(exclude={"fedloom_policy_format"}),
    }


def _check(member: Member, data: SiteData, note: Note) -> None:
    from fedloom.sites.readiness import findings

    member.prepare_files(note)
    found = findings(member, data)
    for subject, verdict, text in found:
        note(f"{subject:12} {verdict:12} {text}")
    if failed := [each.subject for each in found if each.verdict == "failed"]:
        raise InputError(f"This site is not ready. See above for: {', '.join(failed)}.")
    note("This site is ready.")


def _take_part(member: Member, data: SiteData, device: str, note: Note) -> None:
    from fedloom.runtimes.devices import choose_device, keep_freed_memory
    from fedloom.sites.fleet import OWN_VERSION
    from fedloom.sites.link import Link
    from fedloom.sites.node import Node
    from fedloom.sites.readiness import data_notes
    from fedloom.sites.site import Site

    keep_freed_memory()
    folder, gate, place = member.folder, Gate(member, data), choose_device(device, note)
    member.prepare_files(note)
    if (folder / PEERS).is_file():
        note(describe_peers(folder, member.name))
    for text in *data_notes(member, data), _APPROVING[gate.mode]:
        note(text)
    policy = Policy.read(folder).model_dump(exclude={"fedloom_policy_format"}, exclude_none=True)
    site = Site(member.name, data, folder / "runs", place, note, folder, gate)
    with closing(Link(member)) as link:
        terms = {"approval": gate.mode, "data": str(data.path), "policy": policy}
        gate.log.add("started", version=OWN_VERSION, **terms)
        try:
            Node(link, member.address, gate.log, note).serve(site.answer)
        finally:
            gate.log.add("stopped")


@contextmanager
def _serving(folder: Path) -> Iterator[None]:
    try:
        lock = FileLock(folder / ".serve.lock").acquire(timeout=0.2)
    except Timeout:
        raise InputError(f"{folder} is being served already. Stop that first.") from None
    with lock:
        yield
