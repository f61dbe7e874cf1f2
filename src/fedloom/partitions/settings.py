"""The ``[partition]`` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from fedloom.settings import Settings, key_error

Share = Annotated[float, Field(ge=0, lt=1)]
MAX_COUNT = 10**9
Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]
Size = Annotated[int, Field(ge=0, le=MAX_COUNT)]
_POSITIONS = {"modelnet-r": 0, "modelnet-d": 1, "modelnet-s": -1, "modelnet-dial": None}


class PartitionSettings(Settings):
    kind: str = "iid"
    """How the samples are partitioned among the clients."""
    clients: Count = 10
    """The number of clients."""
    alpha: PositiveFloat = 0.5
    """The Dirichlet concentration. The smaller it is, the more non-IID the clients are."""
    min_samples: Count = 2
    """Clients that drew fewer are topped up from the largest."""
    classes_per_client: Count = 2
    """The number of classes that a client holds. By default, 15 in ModelNet's kinds."""
    shards_per_client: Count = 2
    """The number of shards that a client holds."""
    samples_per_client: Count = 60
    """The samples that each client draws."""
    balanced: bool = False
    """Every client gets exactly as many samples of each of its classes. The rest are not used."""
    samples_per_class: Count | None = None
    """The training samples of each of its classes. By default 400, or as many as there are."""
    test_per_class: Size = 70
    """The most test samples of each, for local_accuracy."""
    clusters: Count | None = None
    """Of classes, by k-means. By default, as many as classes_per_client."""
    pooled_clusters: Size = 3
    """The nearest clusters that S pools with a client's own."""
    even: bool = False
    """Make the clusters equal in size, and prefer the classes that have been used least."""
    disjoint: bool = False
    """No two clients share a training sample."""
    set_aside: bool = False
    """validation and local_test are shares of each class, on which no client trains."""
    dial: Annotated[float, Field(ge=-1, le=1)] = 0.0
    """From -1, which is S, through R to 1, which is D."""
    planted: Size = 0
    """The number of groups of clients that disagree. It goes with any kind."""
    plant: Literal["labels", "rotations"] = "labels"
    """Each group has its own permutation of the labels, or its own turn of the images."""
    file: str | None = None
    """A JSON or .npz file, relative to the experiment file."""
    local_test: Share = 0.0
    """The share of each client's samples that is held out for local_accuracy."""
    validation: Share = 0.0
    """The share of each client's samples that is held out for tuning."""
    seed: NonNegativeInt | None = None
    """Fixes the split. By default each seed of the experiment draws its own."""
    exclude: tuple[str | int, ...] = ()
    """Clients to leave out. The others keep their names and their data."""
    withdrawn: tuple[str | int, ...] = ()
    """Like exclude, but their rows are dropped from every split, and need no longer be there."""

    @property
    def is_modelnet(self) -> bool:
        return self.kind.strip().lower() in _POSITIONS

    @property
    def position(self) -> float:
        """On the dial."""
        fixed = _POSITIONS[self.kind.strip().lower()]
        return self.dial if fixed is None else fixed

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, table: Any) -> Any:
        if isinstance(table, dict) and str(table.get("kind")).strip().lower() in _POSITIONS:
            table = {"classes_per_client": 15} | table
        return (
            {"local_test": 0.2} | table
            if isinstance(table, dict) and table.get("planted")
            else table
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.local_test + self.validation >= 1:
            raise key_error("local_test", "with validation, it leaves nothing to train on")
        particular = self.model_fields_set & {
            "alpha",
            "file",
            "classes_per_client",
            "shards_per_client",
            "samples_per_client",
        }
        if particular and "kind" not in self.model_fields_set:
            raise key_error("kind", f"say which kind '{min(particular)}' is meant for")
        if self.dial and not (self.is_modelnet and self.position == self.dial):
            raise key_error("dial", 'this is for kind = "modelnet-dial"')
        if self.set_aside and not self.is_modelnet:
            raise key_error("set_aside", "this is for ModelNet's kinds, whose clients overlap")
        return self
