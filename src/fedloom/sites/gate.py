"""All that stands between a request and a site's data: agreement, policy and approval."""

from dataclasses import dataclass
from typing import Any

from fedloom.engine.world import World
from fedloom.evaluation.scoring import held_kinds, held_samples
from fedloom.experiment.settings import Experiment
from fedloom.sites.agreement import check_agreed, check_same_split, check_self_contained
from fedloom.sites.approval import Approvals, Proposal, proposal_of
from fedloom.sites.client_steps import finishes_at_clients
from fedloom.sites.deployment import Member
from fedloom.sites.logbook import Logbook
from fedloom.sites.policy import Lifetime, Policy
from fedloom.sites.protocol import Recipe, Refused, Request
from fedloom.sites.reading import SiteData

_NO_FINISHING = "its lifetime epsilon does not cover training after the last round"


@dataclass(frozen=True)
class Terms:
    """What a run asks of the site. Working them out loads none of the run's code."""

    experiment: Experiment
    proposal: Proposal | None


class Gate:
    def __init__(self, member: Member, data: SiteData) -> None:
        self.folder, self._data, self._name = member.folder, data, member.name
        self.agreed = data.experiment(member.settings, member.name)
        self.log, self._approvals = Logbook(member.folder), Approvals(member.folder)
        self._lifetime, self.mode = Lifetime(member.folder), self._approvals.mode or "none"

    def terms(self, request: Request, recipe: Recipe) -> Terms:
        sent = recipe.experiment()
        check_self_contained(sent)
        asked = self._data.experiment(sent, self._name)
        check_agreed(self.agreed.data, asked.data)
        return Terms(asked, proposal_of(self.mode, request, recipe, sent))

    def admit(self, request: Request, terms: Terms) -> None:
        """For every request, so that a stricter policy or a refusal applies at once."""
        policy = Policy.read(self.folder)
        policy.check_run(terms.experiment)
        if request.describe and request.describe < policy.min_count:
            raise Refused(f"its policy demands a --minimum of at least {policy.min_count}")
        if policy.epsilon:
            check_same_split(self.agreed, terms.experiment)
            if request.step and request.step.clock[0] == "finish":
                raise Refused(_NO_FINISHING)
        if terms.proposal:
            self._approvals.require(terms.proposal)

    def check_world(self, world: World) -> None:
        policy = Policy.read(self.folder)
        policy.check_data(world.dataset, len(world.clients.train[self._name]))
        scored = (held_samples(world, held) for held in held_kinds(world))
        if any(0 < len(each) < policy.min_scored for each in scored):
            raise Refused(f"its policy demands {policy.min_scored} held-out samples or more")
        if policy.epsilon and world.finishes and finishes_at_clients(world):
            raise Refused(_NO_FINISHING)

    def spend(self, entry: dict[str, Any]) -> None:
        self._lifetime.spend(entry, Policy.read(self.folder))
