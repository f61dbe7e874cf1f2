"""What every reader gives: a source's splits, with their labels as the source writes them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fedloom.data.dataset import Dataset, Split
from fedloom.data.schema import Schema


@dataclass(frozen=True)
class Source:
    origin: str
    """How messages name it."""
    splits: dict[str, Split]
    """``train``, and perhaps ``val`` and ``test``. Labels are class numbers of shape (N,), names
    of shape (N,) as strings, or rows of 0 and 1 in a multi-label task."""
    schema: Schema = field(default_factory=Schema)
    """What the source itself says: the names of numbered classes or of the labels, the depth of
    images, a fixed scaling."""
    notes: tuple[str, ...] = ()
    """Choices that the reader made, for the run to tell."""
    superclasses: tuple[int, ...] = ()
    """For each class, the number of its published superclass."""
    finish: Callable[[Dataset], Dataset] = lambda dataset: dataset
    """Runs once the splits are final, so that an encoding can be fitted to training rows alone."""
