"""What a site's people have approved. The site hashes it itself, before any of it is loaded."""

import hashlib
import json
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.experiment.code import named_files
from fedloom.experiment.settings import Experiment
from fedloom.files import write_json
from fedloom.sites.logbook import Logbook
from fedloom.sites.protocol import Recipe, Refused, Request, Waiting

MODES = "none", "code", "every-run"
FORMAT, MARK = 1, "fedloom_approval_format"
_STATES = "waiting", "approved", "refused"
_MOST_WAITING, _MOST_CODE, _SHORT_ID = 100, 1 << 22, 12


@dataclass(frozen=True)
class Proposal:
    """A run, or the code of runs, that a site is asked to approve."""

    sha256: str
    covers: str
    """``code``: these files and classes in any run. ``every-run``: this run as it is."""
    run: str
    sites: list[str]
    settings: dict[str, Any]
    code: dict[str, str]
    """By path, as Python will read it."""

    @property
    def id(self) -> str:
        return self.sha256[:_SHORT_ID]


def proposal_of(mode: str, request: Request, recipe: Recipe, asked: Experiment) -> Proposal | None:
    """``None`` if there is nothing to approve."""
    settings = asked.table(defaults=True)
    names = named_files(settings)
    if mode == "none" or (mode == "code" and not names and not recipe.code):
        return None
    files = {f"{s}/{name}": text for s, own in recipe.code.items() for name, text in own.items()}
    if sum(map(len, files.values())) > _MOST_CODE:
        raise Refused(f"its code is over {_MOST_CODE >> 20} MiB, which nobody can review")
    try:
        code = {name: decode_source(text) for name, text in files.items() if name.endswith(".py")}
    except (SyntaxError, ValueError, LookupError):
        code = {}
    if code.keys() != files.keys():
        raise Refused("it can approve only Python source, and was sent another file")
    hashes = {name: hashlib.sha256(text).hexdigest() for name, text in files.items()}
    # Each description has a new name, and is approved by what it hides.
    purpose = request.describe or request.run
    settings |= {"describe": {"minimum": request.describe}} if request.describe else {}
    whole = [purpose, hashlib.sha256(recipe.pack()).hexdigest()] if mode == "every-run" else []
    digest = hashlib.sha256(json.dumps([names, hashes, *whole], sort_keys=True).encode())
    return Proposal(digest.hexdigest(), mode, request.run, recipe.names, settings, code)


class Approvals:
    """A proposal is a file, which moves between the folders waiting, approved and refused."""

    def __init__(self, site: Path) -> None:
        self._folder, self._log = site / "approvals", Logbook(site)

    @property
    def mode(self) -> str | None:
        """``None`` if it was never chosen."""
        if not self._folder.exists():
            return None
        if (mode := _read(self._folder / "mode.json").get("mode")) not in MODES:
            raise InputError(f"approval: {self._folder / 'mode.json'} is damaged. Give --approval.")
        return str(mode)

    def choose(self, mode: str) -> None:
        for state in _STATES:
            (self._folder / state).mkdir(parents=True, exist_ok=True)
        write_json(self._folder / "mode.json", {MARK: FORMAT, "mode": mode})

    def require(self, proposal: Proposal) -> None:
        waiting, approved, refused = (self._path(state, proposal.sha256) for state in _STATES)
        if refused.exists():
            raise Refused(f"its people have refused {proposal.id}")
        if approved.exists():
            return
        if not waiting.exists():
            if len(list(waiting.parent.glob("*.json"))) >= _MOST_WAITING:
                raise Refused(f"{_MOST_WAITING} proposals already wait for its approval")
            write_json(waiting, {MARK: FORMAT} | vars(proposal))
        raise Waiting(proposal.id)

    def waiting(self) -> list[Proposal]:
        paths = sorted(self._folder.glob("waiting/*.json"), key=lambda path: path.stat().st_mtime)
        return list(map(_proposal, paths))

    def decide(self, id: str, refuse: bool) -> Proposal:
        """An earlier decision can be changed."""
        id = id.strip().lower()
        every = (path for state in _STATES for path in self._folder.glob(f"{state}/*.json"))
        found = [path for path in every if path.stem.startswith(id)]
        if len(id) < _SHORT_ID or len(found) != 1:
            ids = ", ".join(each.id for each in self.waiting()) or "none"
            problem = "begins several hashes. Give the whole one" if found[1:] else "is no proposal"
            raise InputError(f"'{id}' {problem}. Those that wait: {ids}.")
        proposal, state = _proposal(found[0]), "refused" if refuse else "approved"
        self._log.add("decision", decision=state, run=proposal.run, sha256=proposal.sha256)
        found[0].replace(self._path(state, proposal.sha256))
        return proposal

    def _path(self, state: str, digest: str) -> Path:
        return self._folder / state / f"{digest}.json"


def _proposal(path: Path) -> Proposal:
    try:
        return Proposal(**_read(path))
    except TypeError:
        raise InputError(f"{path} is damaged. Delete it, and the site will ask again.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        table = dict(json.loads(path.read_bytes()))
        later = table.pop(MARK) > FORMAT
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return {}
    if later:
        raise InputError(f"approval: {path} was written by a later fedloom. Upgrade fedloom.")
    return table
