"""A site's own conditions, from the file ``policy.toml`` in its folder."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fedloom.data.dataset import Dataset
from fedloom.data.tables.features import unknown_counts
from fedloom.engine.releases import COPIES, ReleaseLog
from fedloom.errors import InputError, RunError
from fedloom.experiment.settings import Experiment
from fedloom.parts.accounting import joint_epsilon
from fedloom.settings import Settings, parse
from fedloom.sites.protocol import Refused

POLICY = "policy.toml"
TEMPLATE = """\
# This site's own conditions. They apply from its next request on, and the coordinator cannot
# change them. Remove the # before a line to use it.
fedloom_policy_format = 1

# The fewest samples that the site trains on.
min_samples = 10

# The fewest held-out samples that it sends scores of.
min_scored = 1

# A description of its columns hides smaller counts than this.
min_count = 5

# The largest share of a column's rows whose category may be one that the agreement lacks.
max_unknown = 0.2

# Send updates only under the masks of secure aggregation.
# secure_aggregation = true

# Train only with record-level privacy, and spend at most this over all runs together.
# epsilon = 8.0
# delta = 1e-5
"""


class Policy(Settings):
    fedloom_policy_format: Literal[1] = 1
    min_samples: PositiveInt = 10
    min_scored: PositiveInt = 1
    min_count: PositiveInt = 5
    max_unknown: Annotated[float, Field(ge=0, le=1)] = 0.2
    secure_aggregation: bool = False
    epsilon: PositiveFloat | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5

    @classmethod
    def read(cls, folder: Path) -> "Policy":
        path = folder / POLICY
        try:
            return parse(cls, tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {})
        except (OSError, ValueError, InputError) as error:
            raise InputError(f"policy: {path} cannot be used: {error}") from None

    def check_run(self, experiment: Experiment) -> None:
        if self.secure_aggregation and not experiment.secure_aggregation:
            raise Refused("its policy demands [secure_aggregation]")
        if self.epsilon and not (experiment.privacy and experiment.privacy.level == "record"):
            raise Refused('its policy demands [privacy] with level = "record"')

    def check_data(self, dataset: Dataset, samples: int) -> None:
        if samples < self.min_samples:
            raise InputError(
                f"policy.min_samples: this site has {samples:,} to train on, and {POLICY} asks for "
                f"{self.min_samples:,}. So few are easily told apart. Add data, or lower it there."
            )
        for note in dataset.notes:
            unknown, rows = unknown_counts(note)
            # A few held-out rows say little of a column.
            if rows >= samples and (share := unknown / rows) > self.max_unknown:
                raise InputError(
                    f"policy.max_unknown: {note} That is {share:.0%} of the column. Translate the "
                    "values with --set data.recode.COLUMN.VALUE=AGREED, or name them in "
                    f"data.missing, or raise max_unknown in {POLICY}."
                )


class Lifetime:
    """Every step of DP-SGD that a site has taken, in whichever run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "privacy"
        self._log: ReleaseLog | None = None

    def epsilon(self, delta: float) -> float:
        return joint_epsilon(_history(self._open().entries), delta) if self._folder.exists() else 0

    def spend(self, entry: dict[str, Any], policy: Policy) -> None:
        """A replay of what is in the log costs nothing."""
        log = self._open()
        if policy.epsilon and entry not in log.entries:
            history = _history([*log.entries, entry])
            if joint_epsilon(history, policy.delta, enough=policy.epsilon) > policy.epsilon:
                raise Refused(f"this step would pass its lifetime epsilon of {policy.epsilon:g}")
        log.record(entry)

    def _open(self) -> ReleaseLog:
        if not self._folder.exists():
            (draft := self._folder.with_name(".privacy")).mkdir(exist_ok=True)
            ReleaseLog.create(draft, {}, ())
            draft.rename(self._folder)
        try:
            self._log = self._log or ReleaseLog(self._folder, 0, lambda repaired: None)
        except RunError:
            raise InputError(
                f"privacy: {self._folder / COPIES[0]} and its copy are damaged, so what this site "
                "has spent is unknown. Restore one of them."
            ) from None
        return self._log


def _history(entries: list[dict[str, Any]]) -> list[tuple[float, float, int]]:
    steps = Counter[tuple[float, float]]()
    for each in entries:
        steps[each["noise"], each["rate"]] += each["steps"]
    return [(noise, rate, count) for (noise, rate), count in steps.items() if count]
