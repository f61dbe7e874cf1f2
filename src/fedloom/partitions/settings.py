"""The ``[partition]`` table."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedloom.settings import Settings, key_error

Share = Annotated[float, Field(ge=0, lt=1)]


class PartitionSettings(Settings):
    kind: str = "iid"
    """How the samples are dealt out."""
    clients: PositiveInt = 10
    """The number of clients."""
    alpha: PositiveFloat = 0.5
    """The Dirichlet concentration. Smaller is more skewed."""
    min_samples: PositiveInt = 2
    """Clients that drew fewer are topped up from the largest."""
    classes_per_client: PositiveInt = 2
    """The number of classes that a client holds."""
    shards_per_client: PositiveInt = 2
    """The number of shards that a client holds."""
    balanced: bool = False
    """Every client gets exactly as many samples of each of its classes. The rest are not used."""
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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.local_test + self.validation >= 1:
            raise key_error("local_test", "with validation, it leaves nothing to train on")
        particular = self.model_fields_set & {
            "alpha",
            "file",
            "classes_per_client",
            "shards_per_client",
        }
        if particular and "kind" not in self.model_fields_set:
            raise key_error("kind", f"say which kind '{min(particular)}' is meant for")
        return self
