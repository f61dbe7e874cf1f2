"""Real sites as the place where a command's runs take place."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fedloom.engine.ledger import Ledger
from fedloom.engine.runtime import Runtime
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import Evaluator
from fedloom.experiment.assemble import Assembly, Given
from fedloom.experiment.description.profiles import Profiles, merged, variables_of
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import SITE_NAME
from fedloom.experiment.hosts import Host, Launch, counted
from fedloom.experiment.inventory import Inventory
from fedloom.experiment.observer import Observer
from fedloom.experiment.settings import Experiment
from fedloom.sites.assembly import at_coordinator, declared_schema
from fedloom.sites.checks import checked_profile
from fedloom.sites.evaluation import SiteEvaluator
from fedloom.sites.exchange import Exchange, Relay
from fedloom.sites.membership import followed
from fedloom.sites.runtime import SiteRuntime


class SiteHost(Host):
    """``connect`` is called when the first run starts, and its relay serves all of them."""

    is_local = False

    def __init__(
        self, sites: list[str], connect: Callable[[], AbstractContextManager[Relay]]
    ) -> None:
        super().__init__(1, "cpu")
        self._sites, self._connect, self._stack = sites, connect, ExitStack()
        self._relay: Relay | None = None
        self._roster = sites
        """The sites of the run, of which some may since have left the deployment."""

    def going_on(self, experiment: Experiment, out: Path, observer: Observer) -> Experiment:
        experiment, self._roster = followed(experiment, out, self._sites, observer.note)
        return experiment

    def take_over(self, record: Mapping[str, Any]) -> list[str]:
        if "sites" not in record["digests"]:
            raise InputError("--runtime: this run was not on real sites. Leave the option out.")
        self._roster = json.loads(record["digests"]["sites"])
        return self._departed

    @property
    def _departed(self) -> list[str]:
        return [name for name in self._roster if name not in self._sites]

    def assemble(self, experiment: Experiment, given: Given) -> Assembly:
        return at_coordinator(experiment, given, self._roster)

    def profiles(
        self, experiment: Experiment, given: Given, minimum: int, out: Path, observer: Observer
    ) -> Profiles:
        # Sites build a network for every request, although this one does not use it.
        schema = declared_schema(experiment)
        name = "unet" if schema.extent else "lstm" if schema.is_text else "linear"
        assembly = self.assemble(read_experiment(experiment, {"model.name": name}), given)
        world, described = assembly.world, variables_of(experiment, assembly.world.dataset)
        ledger = Ledger(world.topology, {}, lambda line: None)
        launch = Launch(assembly.experiment, world, out, ledger, observer)
        sites, _ = Exchange(launch, self._connected(), f"describe-{secrets.token_hex(6)}").ask(
            {name: {"describe": minimum} for name in world.clients.names},
            lambda name, reply: checked_profile(reply.profile, described),
            0,
            "description",
            everyone=True,
        )
        return Profiles(described, sites, merged(described, sites))

    def _connected(self) -> Relay:
        self._relay = self._relay or self._stack.enter_context(self._connect())
        return self._relay

    @contextmanager
    def engaged(self, launch: Launch) -> Iterator[tuple[Runtime, Evaluator]]:
        relay = self._connected()
        words = re.sub(r"[^a-z0-9]+", "-", launch.out.absolute().name.lower()).strip("-")[:40]
        # The name stays when the folder moves, and a restart draws another.
        mark, files = (
            launch.world.secret("name at the sites").digest.hex()[:12],
            Inventory(launch.out),
        )
        saved = launch.out / SITE_NAME
        # A name that has a checksum outlives the key, because the sites' states are kept under it.
        if files.fault(SITE_NAME) or not (
            files.sums.get(SITE_NAME) or saved.read_bytes().endswith(mark.encode())
        ):
            files.write({SITE_NAME: f"{words or 'run'}-{mark}"})
        exchange = Exchange(launch, relay, saved.read_text(), self._departed)
        yield SiteRuntime(launch, exchange), SiteEvaluator(launch, exchange)

    def describe(self, runtime: Runtime) -> str:
        return counted(runtime.workers, "site")

    def close(self) -> None:
        self._stack.close()
