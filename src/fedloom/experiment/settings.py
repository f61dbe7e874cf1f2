"""An experiment: every setting of a run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt

from fedloom import usercode
from fedloom.data.settings import DataSettings
from fedloom.embeddings.settings import EmbeddingSettings
from fedloom.engine.devices import ClockSettings, LinkSettings
from fedloom.engine.method import Method
from fedloom.engine.parts import Part
from fedloom.engine.topology import TopologySettings
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import EvaluateSettings
from fedloom.experiment.description import pooled_columns
from fedloom.methods import METHODS
from fedloom.models.catalogue import ModelSettings
from fedloom.models.lora import AdapterSettings
from fedloom.partitions.settings import PartitionSettings
from fedloom.parts.attacks import Attack
from fedloom.parts.class_bias import BiasFit
from fedloom.parts.compression import Compression
from fedloom.parts.failures import Failures
from fedloom.parts.label_prior import AddPrior
from fedloom.parts.privacy import Privacy
from fedloom.parts.robust import Aggregate
from fedloom.parts.secure import SecureAggregation
from fedloom.settings import Settings, look_up, parse
from fedloom.tasks.choice import TaskSettings
from fedloom.training.requests import TrainSettings

PARTS = "aggregate", "attack", "compression", "privacy", "secure_aggregation", "failure_rate"
"""The keys that switch parts on."""
TUNING_KEYS = "tune_extend", "tune_seed", "tune_sampler", "tune_validation"
"""With ``tune_budget``, the keys that say how ``[tune]`` is searched."""
MAX_ROUNDS, MAX_TUNING_RUNS = 10_000_000, 10_000
_LARGEST_FLOAT32 = 3.4e38


class MethodSettings(Settings):
    """Further keys are the method's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str = "fedavg"
    """A built-in method, or a class of your own, as in mine.py:MyMethod."""

    def build(self) -> Method:
        if usercode.names_a_file(self.name):
            kind = usercode.load("method.name", self.name)
            if not (isinstance(kind, type) and issubclass(kind, Method)):
                raise InputError(f"method.name: {self.name} must be a subclass of fedloom.Method")
        elif self.name == pooled_columns.NAME:
            kind = pooled_columns.PooledColumns
        else:
            kind = look_up("method.name", self.name, METHODS)
        method: Method = parse(kind, self.model_extra or {}, "method")
        for key, value in () if usercode.names_a_file(self.name) else method:
            if isinstance(value, float) and value > _LARGEST_FLOAT32:
                raise InputError(f"method.{key}: should be at most 3.4e38, the limit of float32")
        return method


class PartSettings(Settings):
    """One of ``[[parts]]``. Further keys are the part's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str
    """A class of your own, as in mine.py:MyPart."""

    def build(self) -> Part:
        kind = usercode.load("parts.name", self.name)
        if not (isinstance(kind, type) and issubclass(kind, Part)):
            raise InputError(f"parts.name: {self.name} must be a subclass of fedloom.Part")
        part: Part = parse(kind, self.model_extra or {}, "parts")
        return part


class ZooSettings(Settings):
    """The ``[zoo]`` table."""

    variants: tuple[str, ...] = ()
    """Kinds of partition, each of which gives partition.clients models. By default, the file's."""
    neighbours: Annotated[int, Field(gt=0, le=1000)] = 10
    """Of each model in the graph."""
    release: tuple[Literal["shuffled", "private"], ...] = ()
    """Copies to pass on: with shuffled ids, or also with clipping and noise."""
    epsilon: Annotated[float, Field(gt=0, le=1e6)] = 8.0
    """private: for each client's whole data."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """private: the chance that epsilon does not hold."""
    clip: PositiveFloat = 1.0
    """private: the largest L2 norm of a model's change from the start."""


class SiteSettings(Settings):
    """The ``[sites]`` table, for ``--runtime flower``."""

    deadline: Annotated[float, Field(gt=0, le=30 * 86400)] = 600.0
    """Seconds that sites have to answer. A straggler is left out of the rest of the round."""
    quorum: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the sites that were asked which must answer. With fewer, the run stops."""
    rejoin: Annotated[float, Field(ge=0, le=30 * 86400)] = 300.0
    """Further seconds for which the run waits for a site that was offline at its deadline."""
    largest_message: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """In megabytes. By default, 16 times the model, and at least 67."""


class Experiment(Settings):
    """The content of an experiment file. Its tables can be given as dicts."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds all randomness, apart from secret noise."""
    rounds: Annotated[int, Field(gt=0, le=MAX_ROUNDS)] = 20
    """Of all stages together."""
    clients_per_round: PositiveInt | None = None
    """By default, all."""
    failure_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that a client which is drawn does not report in that round."""
    task: TaskSettings | None = None
    data: DataSettings = Field(default_factory=DataSettings)
    partition: PartitionSettings = Field(default_factory=PartitionSettings)
    embedding: EmbeddingSettings | None = None
    model: ModelSettings = Field(default_factory=ModelSettings)
    adapter: AdapterSettings | None = None
    train: TrainSettings = Field(default_factory=TrainSettings)
    method: MethodSettings = Field(default_factory=MethodSettings)
    topology: TopologySettings = Field(default_factory=TopologySettings)
    evaluate: EvaluateSettings = Field(default_factory=EvaluateSettings)
    aggregate: Aggregate = Field(default_factory=Aggregate)
    compression: Compression = Field(default_factory=Compression)
    privacy: Privacy | None = None
    secure_aggregation: SecureAggregation | None = None
    attack: Attack | None = None
    class_bias: BiasFit | None = None
    label_prior: AddPrior | None = None
    own_parts: tuple[PartSettings, ...] | None = Field(None, alias="parts")
    zoo: ZooSettings | None = None
    links: LinkSettings | None = None
    clock: ClockSettings | None = None
    sites: SiteSettings | None = None
    variants: dict[str, dict[str, Any]] | None = None
    """Names for compare's methods, each with overrides of anything above, and its own tune."""
    tune: dict[str, Any] | None = None
    """For compare: lists or ranges of values by dotted key, to choose from on validation data."""
    tune_budget: Annotated[int, Field(gt=0, le=MAX_TUNING_RUNS)] | None = None
    """Tuning runs for each method. By default, as many as the longest list of candidates."""
    tune_extend: Annotated[int, Field(ge=0, le=100)] | None = None
    """Further values that each method may try past the ends of its lists. By default, 4."""
    tune_seed: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    """The first seed of the tuning runs. By default, the first of the comparison."""
    tune_sampler: Literal["grid", "optuna"] | None = None
    """By default, optuna for a method that has a range, and otherwise grid."""
    tune_validation: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share that each client holds out in the tuning runs only. The others train on it too."""

    @property
    def trains_head_alone(self) -> bool:
        return self.model.pretrained and self.adapter is not None and self.adapter.kind == "head"

    def parts(self) -> tuple[Part, ...]:
        failures = Failures(rate=self.failure_rate) if self.failure_rate else None
        rule = None if self.aggregate.kind == "mean" else self.aggregate
        compression = None if self.compression.kind == "none" else self.compression
        finishing = self.class_bias, self.label_prior
        privacy = self.privacy and self.privacy.part()
        every = (
            failures,
            self.attack,
            privacy,
            compression,
            rule,
            *finishing,
            self.secure_aggregation,
        )
        return tuple(part for part in every if part is not None)

    def table(self, *, defaults: bool) -> dict[str, Any]:
        """As plain data, with or without the keys that were left out."""
        return self.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude_unset=not defaults
        )


def finishing_parts() -> list[type[Part]]:
    """The parts with a table of their own that a finished run may gain, change or lose."""
    kinds = (
        kind for each in Experiment.model_fields.values() for kind in get_args(each.annotation)
    )
    return [kind for kind in kinds if getattr(kind, "afterwards", ())]


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = isinstance(value, Mapping) and value
        flat |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat
