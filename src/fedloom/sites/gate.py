"""All that stands between a request and a site's data: agreement, policy and approval."""

from dataclasses import dataclass
from typing import Any

from fedloom.data.dataset import Dataset
from fedloom.experiment.settings import Experiment
from fedloom.sites.agreement import check_agreed, check_same_split, check_self_contained
from fedloom.sites.approval import Approvals, Proposal, proposal_of
from fedloom.sites.deployment import Member
from fedloom.sites.logbook import Logbook
from fedloom.sites.policy import Lifetime, Policy
from fedloom.sites.protocol import Recipe, Refused, Request
from fedloom.sites.reading import SiteData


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

    def terms(self, run: str, recipe: Recipe) -> Terms:
        sent = recipe.experiment()
        check_self_contained(sent)
        asked = self._data.experiment(sent, self._name)
        check_agreed(self.agreed.data, asked.data)
        return Terms(asked, proposal_of(self.mode, run, recipe, sent))

    def admit(self, request: Request, terms: Terms) -> None:
        """For every request, so that a stricter policy or a refusal applies at once."""
        policy = Policy.read(self.folder)
        policy.check_run(terms.experiment)
        if policy.epsilon:
            check_same_split(self.agreed, terms.experiment)
            if request.step and request.step.clock[0] == "finish":
                raise Refused("its lifetime epsilon does not cover training after the last round")
        if terms.proposal:
            self._approvals.require(terms.proposal)

    def check_data(self, dataset: Dataset, samples: int) -> None:
        Policy.read(self.folder).check_data(dataset, samples)

    def spend(self, entry: dict[str, Any]) -> None:
        self._lifetime.spend(entry, Policy.read(self.folder))
