"""What methods and parts give to evaluation, to the report and to unlearning."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedloom.engine.node import State
from fedloom.engine.predictor import Predictor, as_module

LOCAL = "local"
"""Among a personalised method's further predictors, the one for a client's own data."""


@dataclass(frozen=True)
class Panel:
    """A section of a run's report. It is plain data, and shows whichever fields are filled."""

    title: str
    text: str = ""
    curves: Sequence[str] = ()
    """Names that steps have logged, to plot by round."""
    table: Sequence[Sequence[str | float]] = ()
    """Its first row is the header."""
    heatmap: Sequence[Sequence[float | None]] = ()
    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    points: Mapping[str, Sequence[tuple[float, float, int]]] = field(default_factory=dict)
    """Scatter plots by title. A point is x, y and a class."""
    pictures: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Rows of samples, channels first. One with no channels is a heat map over the first row."""


@dataclass(frozen=True)
class Alternative:
    """A further model to evaluate, which is built only when its turn comes."""

    build: Callable[[], Any]
    """Returns a `Predictor`."""
    classes: Sequence[int] = ()
    """If any, it is scored on these classes' samples, and chooses among these alone."""


@dataclass(frozen=True)
class Report:
    """What a method or a part adds to a finished run's results."""

    summary: Mapping[str, Any] = field(default_factory=dict)
    """Further keys for ``summary.json``."""
    panels: Sequence[Panel] = ()
    """Further sections of the report."""
    notes: Sequence[str] = ()
    """For the run to tell, after its own."""


@dataclass(frozen=True)
class Forgotten:
    """The server's state without a client, what that cost, and plain data for the receipt."""

    state: State
    """The server's state without the client."""
    text: str
    """What was done, for the user."""
    evidence: Mapping[str, Any]
    """For the receipt."""


Predictors = Mapping[str, Predictor | Alternative]


def as_alternatives(predictors: Predictors) -> dict[str, Alternative]:
    """Each builds a module in evaluation mode."""

    def lazy(given: Predictor | Alternative) -> Alternative:
        if isinstance(given, Alternative):
            return Alternative(lambda: as_module(given.build()), given.classes)
        return Alternative(lambda: as_module(given))

    return {name: lazy(given) for name, given in predictors.items()}
