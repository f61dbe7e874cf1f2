"""One site's side of a run. Its data, its states and its personal model never leave it."""

import hashlib
import json
import re
import shlex
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fedloom.data.prepare import NONE_HELD_OUT
from fedloom.data.profile import cells, distinct_splits, profile_of, variables
from fedloom.engine.codec import decode, encode
from fedloom.engine.outputs import unpacked
from fedloom.engine.parcel import Parcel
from fedloom.engine.reports import Alternative
from fedloom.engine.steps import Steps, Turn
from fedloom.engine.world import Clock, World
from fedloom.errors import InputError
from fedloom.evaluation.by_site import site_result, tested_sites
from fedloom.evaluation.persistence import score_persistence
from fedloom.evaluation.predictors import Owner, hash_of
from fedloom.evaluation.scoring import (
    held_kinds,
    held_samples,
    held_shares,
    on_own_share,
    score,
    score_further,
)
from fedloom.experiment.budget import SCORED_IN_THE_CLEAR
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.reopen import save_site_model
from fedloom.experiment.settings import Experiment
from fedloom.files import write_atomically
from fedloom.keys import seeded
from fedloom.runtimes.devices import repeatable
from fedloom.sites.agreement import columns_read
from fedloom.sites.assembly import at_site
from fedloom.sites.client_steps import is_client_step
from fedloom.sites.custody import SiteCustody
from fedloom.sites.entries import asked_in, left_in, opening
from fedloom.sites.gate import Gate, Terms
from fedloom.sites.identity import Identity
from fedloom.sites.protocol import (
    VERSION,
    Posted,
    Recipe,
    Refused,
    Rejected,
    Reply,
    Request,
    ScoreOrder,
    ScoreReply,
    Spent,
    StepOrder,
    StepReply,
    Waiting,
)
from fedloom.sites.reading import SiteData
from fedloom.sites.states import prune, read_checked, write_checked

_OWN_PROBLEMS = r"data|model\.name|method\.name|task|states|privacy|secure_aggregation|policy"
_GUARDS = "privacy", "secure_aggregation"


def _check_unchanged(began: dict[str, Any], now: Experiment) -> None:
    """A run's states must mean the same from its first request to its last."""
    guards = read_experiment({key: own for key, own in began.items() if key in _GUARDS})
    if any(getattr(guards, key) != getattr(now, key) for key in _GUARDS):
        raise InputError("privacy: this run began with other settings of privacy")
    if Path(began["method"]["name"]).name != Path(now.method.name).name:
        raise Refused("this run began with another method")


@dataclass(frozen=True)
class _Open:
    recipe: str
    folder: Path
    experiment: Experiment
    world: World
    terms: Terms | None
    describes: int | None
    steps: set[tuple[int, str]] = field(default_factory=set)
    """Those that are known to be a client's."""

    def state(self, name: str | None) -> Parcel | None:
        if name is None:
            return None
        if (data := read_checked(self.folder / "states" / name)) is None:
            raise InputError(
                f"states: {self.folder} has lost the state {name}, or it is damaged. Restore it."
            )
        return Parcel(data=data)


class Site:
    def __init__(
        self,
        name: str,
        data: SiteData,
        runs: Path,
        device: torch.device,
        note: Callable[[str], None],
        identity: Path | None = None,
        gate: Gate | None = None,
    ) -> None:
        """``identity`` is the folder with the site's key and the list of its peers' keys."""
        self._identity, self._gate = identity, gate
        self._name, self._data, self._runs = name, data, runs.absolute()
        self._device, self._note = device, note
        self._open: _Open | None = None
        self._awaited = ""

    def answer(self, data: bytes) -> bytes:
        """The request is in the log before anything is done, and the reply before it leaves."""
        request, run = None, {}
        try:
            try:
                request = Request.unpack(data)
                run = {"run": request.run, "asks": asked_in(request)}
                run |= {"missed": str(request.missed)[1:-1]} if request.missed else {}
            finally:
                self._log("request", data, "down", **run)
            if request.version != VERSION:
                raise Rejected("it comes from another version of fedloom")
            if rounds := run.get("missed"):
                self._note(
                    f"The run {request.run} has gone on without this site in round {rounds}."
                )
            with repeatable(self._device):
                opened = self._opened(request)
                reply = self._reply(opened, request)
            read = {"file": self._data.path.name} | columns_read(opened.experiment.data)
            event, told = "reply", {"read": read, "left": left_in(reply, opened.world)}
        except Exception as error:
            reply = self._declined(error, request.ticket if request else "0" * 32)
            event = "waiting" if reply.waiting else "refusal"
            told = {"id": reply.waiting} if reply.waiting else {"reason": reply.problem}
        self._log(
            event, packed := reply.pack(), "up", **({"run": run["run"]} if run else {}), **told
        )
        return packed

    def _log(self, event: str, data: bytes, way: str, **fields: Any) -> None:
        if self._gate:
            size = {way: len(data), "sha256": hashlib.sha256(data).hexdigest()}
            self._gate.log.add(event, **fields, **size)

    def _declined(self, error: Exception, ticket: str) -> Reply:
        if isinstance(error, Waiting):
            if self._gate and self._awaited != str(error):
                folder = shlex.quote(str(self._gate.folder))
                self._note(f"A run waits for approval. To see it: fedloom approve {folder}")
            self._awaited = str(error)
            return Reply(ticket=ticket, waiting=str(error))
        if isinstance(error, Refused):
            self._note(f"This site refuses a request: {error}.")
            return Reply(ticket=ticket, problem=f"It refuses: {error!s:.300}")
        if isinstance(error, Rejected):
            self._note(problem := f"The coordinator's message was dropped: {error}")
        elif isinstance(error, InputError):
            self._note(str(error))
            key = re.match(rf"((?:{_OWN_PROBLEMS})(\.\w+)*):", str(error))
            problem = f"It reports a problem with {key[1] if key else 'its data'}"
        else:
            self._note("".join(traceback.format_exception(error)))
            problem = f"It failed with {type(error).__name__}"
        return Reply(ticket=ticket, problem=f"{problem:.300}. Its own output says more")

    def _reply(self, run: _Open, request: Request) -> Reply:
        ticket = request.ticket
        if request.step:
            return Reply(ticket=ticket, step=self._step(run, request.step))
        if request.score:
            with seeded(run.world.key("predict")):
                return Reply(ticket=ticket, score=self._score(run, request.score))
        if minimum := request.describe:
            if run.world.guards:
                raise InputError("privacy: a site of a private run does not describe its columns")
            dataset = run.world.dataset
            own = cells(distinct_splits(dataset), dataset.schema)
            self._note(f"The columns are described, with counts under {minimum} hidden.")
            return Reply(ticket=ticket, profile=profile_of(own, variables(dataset.schema), minimum))
        return Reply(ticket=ticket, samples=len(run.world.clients.train[self._name]))

    def _opened(self, request: Request) -> _Open:
        path, digest = self._runs / request.run, request.recipe_digest
        key = path, digest, request.describe
        if (run := self._open) and (run.folder, run.recipe, run.describes) == key:
            if self._gate and run.terms:
                self._gate.admit(request, run.terms)
                self._gate.check_world(run.world)
            return run
        self._open, folder, saved = None, RunFolder(path), path / "recipes" / digest
        if request.recipe is None and not saved.is_file():
            raise InputError(f"states: {path} has been lost. Restore it.")
        recipe = request.recipe or Recipe.unpack(saved.read_bytes())
        if recipe.digest() != digest:
            if request.recipe:
                raise Rejected("its job specification has not the hash that it claims")
            raise InputError(f"states: {saved} is damaged. The coordinator will send it again.")
        if record := folder.record():
            _check_unchanged(record["settings"], recipe.experiment())
        terms = None
        if self._gate:
            self._gate.admit(request, terms := self._gate.terms(request, recipe))
            self._gate.log.add("opened", run=request.run, **opening(recipe, terms, self._data.path))
        # Only from here on is anything of the run written, or any of its code loaded.
        for each in saved.parent, path / "states":
            each.mkdir(parents=True, exist_ok=True)
        experiment, world = at_site(recipe, path, self._name, self._data)
        samples = len(world.clients.train[self._name])
        if self._gate:
            self._gate.check_world(world)
        digests = {"data": world.dataset.digest()}
        record = record or folder.start(
            {"settings": experiment.table(defaults=True), "digests": digests}
        )
        if record["digests"] != digests:
            raise InputError(f"data: {self._data.path} has changed since the run in {path} began.")
        write_atomically(saved, recipe.pack())
        records = experiment.privacy and experiment.privacy.level == "record"
        # Under other settings, the same noise could be cancelled by subtracting two replies.
        secret = folder.secret()("job", digest) if records else folder.secret()
        world = replace(world, secret=secret, device=self._device)
        if records and NONE_HELD_OUT in world.dataset.notes:
            raise InputError(f"privacy: {SCORED_IN_THE_CLEAR}")
        if records or experiment.secure_aggregation:
            masks = experiment.secure_aggregation
            signs = Identity.read(self._identity, self._name) if masks else None
            world = replace(world, custody=SiteCustody(path, signs, self._gate, self._note))
        self._note("\n".join([*world.notes, f"Taking part in {path} with {samples:,} samples."]))
        self._open = _Open(digest, path, experiment, world, terms, request.describe)
        return self._open

    def _step(self, run: _Open, order: StepOrder) -> StepReply:
        """An order that comes twice gets the same reply, and leaves the same one state."""
        world, states, name = run.world, run.folder / "states", order.result
        if (step := (order.method, order.step)) not in run.steps:
            if not is_client_step(world, *step, Clock(*order.clock)):
                raise Refused(f"'{order.step:.60}' is not a client's step of this run's method")
            run.steps.add(step)
        if earlier := read_checked(answered := states / f"{name}.reply"):
            return StepReply.unpack(earlier)
        inbox = {
            channel: {sender: Parcel(data=data) for sender, data in letters.items()}
            for channel, letters in order.inbox.items()
        }
        turn, arguments = (
            Turn(0, self._name, run.state(order.state), inbox),
            json.loads(order.arguments),
        )
        job = Steps(
            Clock(*order.clock), order.method, order.step, order.repeat, arguments, 1, [turn]
        )
        [(outcome, letters)] = job.performed(world)
        job.collected(world, [(outcome, letters)])
        channels = world.channels
        reply = StepReply(
            read=sorted(outcome.read),
            logged={key: value for key, value in outcome.logged.items() if abs(value) < 1e100},
            losses=outcome.losses,
            finite=outcome.finite,
            has_state=outcome.state is not None,
            letters=[
                Posted(channel=channels.index(channel), receivers=list(to), content=encode(content))
                for channel, to, _, content in (letters if outcome.finite else ())
            ],
            trainers=world.trainer.used,  # type: ignore[arg-type]
            spent=Spent(**outcome.spent) if outcome.spent else None,
        )
        prune(states, order.keep_from)
        if outcome.state is not None:
            write_checked(states / name, outcome.state.data())
        write_checked(answered, reply.pack())
        self._note(f"Round {order.clock[2]}: {order.step} is done.")
        return reply

    def _keep(self, run: _Open, owner: Owner, rounds: int) -> None:
        save_site_model(run.folder, run.experiment, run.world, owner, rounds)
        self._note(f"This site's model is in {run.folder}, for predict and export.")

    def _score(self, run: _Open, order: ScoreOrder) -> ScoreReply:
        world, name, task = run.world, self._name, run.world.dataset.task
        built = {key: unpacked(world, decode(each.model)) for key, each in order.models.items()}
        predictor, local, digest = built.pop("", None), None, None
        if predictor is None:
            owner = Owner(name, run.state(order.state), Parcel(data=order.published))
            predictor, local = owner.predictor(world), owner.local_predictor(world)
            if order.last:
                digest = hash_of(world, owner)
                self._keep(run, owner, order.rounds)
        elif order.last and world.personalises:
            owner = Owner(name, run.state(order.state), Parcel((decode(order.models[""].model),)))
            local = owner.local_predictor(world)
            self._keep(run, owner, order.rounds)
        stats = {h: score(world, predictor, held_samples(world, h)) for h in held_kinds(world)}
        further = {
            key: score_further(world, Alternative(each.eval, order.models[key].classes), False)
            for key, each in built.items()
        }
        used, result = predictor if local is None else local, None
        if order.last and name in (tested := tested_sites(world))[1]:
            result = site_result(world, used, tested[0], tested[1][name], len(world.clients.names))
        return ScoreReply(
            stats={held: encode(task.sent(own)) for held, own in stats.items()},
            local={
                held: on_own_share(world, used, held, name, None)
                for held in stats
                if name in held_shares(world, held)
            },
            further={key: encode(task.sent(own)) for key, own in further.items() if own},
            hash=digest,
            own=result,
            persistence={
                held: encode(task.sent(own))
                for held in stats
                if order.last and (own := score_persistence(world, held))
            },
        )
