"""One site's side of a run. Its data, its states and its personal model never leave it."""

import hashlib
import json
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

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
from fedloom.runtimes.local import repeatable
from fedloom.sites.assembly import at_site
from fedloom.sites.custody import SiteCustody
from fedloom.sites.identity import Identity
from fedloom.sites.protocol import (
    VERSION,
    Posted,
    Recipe,
    Rejected,
    Reply,
    Request,
    ScoreOrder,
    ScoreReply,
    Spent,
    StepOrder,
    StepReply,
)
from fedloom.sites.reading import SiteData

_CHECKED = b"fedloom sha256 "
"""Starts a state's or a reply's file, before its checksum. The oldest files have neither."""
_OWN_PROBLEMS = r"data|model\.name|method\.name|task|states|privacy|secure_aggregation"
_GUARDS = "privacy", "secure_aggregation"
_STATES = re.compile(r"([0-9]+)-[0-9a-f]+(\.reply)?")


def _write_checked(path: Path, data: bytes) -> None:
    write_atomically(path, _CHECKED + hashlib.sha256(data).digest() + data)


def _read_checked(path: Path) -> bytes | None:
    """``None`` if the file is missing or damaged."""
    content = path.read_bytes() if path.is_file() else b""
    if not content.startswith(_CHECKED):
        return content or None
    checksum, data = content[len(_CHECKED) :][:32], content[len(_CHECKED) + 32 :]
    return data if hashlib.sha256(data).digest() == checksum else None


@dataclass(frozen=True)
class _Open:
    recipe: str
    folder: Path
    experiment: Experiment
    world: World

    def state(self, name: str | None) -> Parcel | None:
        if name is None:
            return None
        if (data := _read_checked(self.folder / "states" / name)) is None:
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
    ) -> None:
        """``identity`` is the folder with the site's key and the list of its peers' keys."""
        self._identity = identity
        self._name, self._data, self._runs = name, data, runs.absolute()
        self._device, self._note = device, note
        self._open: _Open | None = None

    def answer(self, data: bytes) -> bytes:
        ticket = "0" * 32
        try:
            request = Request.unpack(data)
            ticket = request.ticket
            if request.version != VERSION:
                raise Rejected("it comes from another version of fedloom")
            with repeatable(self._device):
                return self._reply(request).pack()
        except Rejected as error:
            self._note(problem := f"The coordinator's message was dropped: {error}")
        except InputError as error:
            self._note(str(error))
            key = re.match(rf"((?:{_OWN_PROBLEMS})(\.\w+)*):", str(error))
            problem = f"It reports a problem with {key[1] if key else 'its data'}"
        except Exception as error:
            self._note(traceback.format_exc())
            problem = f"It failed with {type(error).__name__}"
        return Reply(ticket=ticket, problem=f"{problem:.300}. Its own output says more").pack()

    def _reply(self, request: Request) -> Reply:
        run, ticket = self._opened(request), request.ticket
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
        if self._open and (self._open.folder, self._open.recipe) == (path, digest):
            return self._open
        self._open, folder, saved = None, RunFolder(path), path / "recipes" / digest
        if request.recipe is None and not saved.is_file():
            raise InputError(f"states: {path} has been lost. Restore it.")
        recipe = request.recipe or Recipe.unpack(saved.read_bytes())
        if request.recipe is None and recipe.digest() != digest:
            raise InputError(f"states: {saved} is damaged. The coordinator will send it again.")
        for each in saved.parent, path / "states":
            each.mkdir(parents=True, exist_ok=True)
        experiment, world = at_site(recipe, path, self._name, self._data)
        digests = {"data": world.dataset.digest()}
        record = folder.record() or folder.start(
            {"settings": experiment.table(defaults=True), "digests": digests}
        )
        if record["digests"] != digests:
            raise InputError(f"data: {self._data.path} has changed since the run in {path} began.")
        began = read_experiment({k: own for k, own in record["settings"].items() if k in _GUARDS})
        if any(getattr(began, key) != getattr(experiment, key) for key in _GUARDS):
            raise InputError(f"privacy: the run in {path} began with other settings of privacy")
        write_atomically(saved, recipe.pack())
        world = replace(world, secret=folder.secret(), device=self._device)
        records = experiment.privacy and experiment.privacy.level == "record"
        if records and NONE_HELD_OUT in world.dataset.notes:
            raise InputError(f"privacy: {SCORED_IN_THE_CLEAR}")
        if records or experiment.secure_aggregation:
            masks = experiment.secure_aggregation
            signs = Identity.read(self._identity, self._name) if masks else None
            world = replace(world, custody=SiteCustody(path, signs, self._note))
        samples = len(world.clients.train[self._name])
        self._note("\n".join([*world.notes, f"Taking part in {path} with {samples:,} samples."]))
        self._open = _Open(digest, path, experiment, world)
        return self._open

    def _step(self, run: _Open, order: StepOrder) -> StepReply:
        """An order that comes twice gets the same reply, and leaves the same one state."""
        world, states, name = run.world, run.folder / "states", order.result
        if earlier := _read_checked(answered := states / f"{name}.reply"):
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
        for file in list(states.iterdir()):
            if (own := _STATES.fullmatch(file.name)) and (own[2] or int(own[1]) < order.keep_from):
                file.unlink()
        if outcome.state is not None:
            _write_checked(states / name, outcome.state.data())
        _write_checked(answered, reply.pack())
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
