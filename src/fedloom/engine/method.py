"""The contract between a method and the engine."""

import re
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, dataclass_transform

from pydantic import ConfigDict, Field, PydanticUserError
from torch import Tensor, nn

from fedloom.engine.channels import Channel
from fedloom.engine.codec import Tree
from fedloom.engine.compatibility import ReleasedHooks
from fedloom.engine.net import Net
from fedloom.engine.node import Node
from fedloom.engine.node import State as State
from fedloom.engine.predictor import Predictor, as_network
from fedloom.engine.reports import Predictors, Report
from fedloom.engine.topology import Layout
from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.models.model import Model
from fedloom.settings import Settings, parse
from fedloom.training.requests import Request, TrainSettings

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(Settings)

Step = Generator[Request, Any, None]
"""The return type of a step that yields requests."""
Uploads = dict[Channel, Tree]
_UNANNOTATED = "model-field-missing-annotation", "model-field-overridden"


class Wait(NamedTuple):
    channel: Channel
    count: int  # type: ignore[assignment]
    timeout: float | None
    discount: Callable[[int], float] | None


class Phase:
    """Each of ``nodes`` runs ``step(node, **arguments)``. Messages arrive when all have ended.

    The arguments are the coordinator's instructions: strings, numbers, and lists, tuples and dicts
    of them. They arrive as they were given. Tensors must be sent as messages, which are counted.
    """

    def __init__(
        self, step: Callable[..., Step | None], nodes: str | Iterable[str], /, **arguments: Any
    ) -> None:
        self.step, self.arguments = step, arguments
        self.nodes = (nodes,) if isinstance(nodes, str) else tuple(nodes)
        self.wait: Wait | None = None

    def after(
        self,
        channel: Channel,
        count: int,
        timeout: float | None = None,
        discount: Callable[[int], float] | None = None,
    ) -> Self:
        """In an asynchronous method, each node first waits for ``count`` uploads on ``channel``.

        It waits at most ``timeout`` simulated seconds, and only for what is on its way. Each
        payload on that channel is multiplied by ``discount`` of its staleness in rounds.
        """
        if count < 1 or (timeout is not None and not timeout >= 0):
            raise ValueError("after() needs a count of at least 1, and no negative timeout")
        self.wait = Wait(channel, count, timeout, discount)
        return self


@dataclass(frozen=True)
class Stage:
    """Some rounds of one method. Its name and the round within it key the randomness.

    Stages of one name count their rounds together, and share one learning-rate schedule.
    """

    name: str
    rounds: int
    method: "Method"


@dataclass_transform(kw_only_default=True, field_specifiers=(Field,))
class _TypedSettings(ModelMetaclass):
    """Explains a setting that has no annotation, in the place of pydantic's error."""

    def __new__(
        cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any
    ) -> type:
        try:
            # Pydantic would take this frame's variables for those around the class.
            options["__pydantic_reset_parent_namespace__"] = False
            return super().__new__(cls, name, bases, namespace, **options)
        except PydanticUserError as error:
            found = re.search(r"[`'](\w+)", error.message)
            if not found or error.code not in _UNANNOTATED:
                raise
            key, kind = found[1], type(namespace.get(found[1])).__name__
            raise InputError(
                f"{name}.{key}: a setting needs a type annotation, as in `{key}: {kind} = ...`. "
                f"For a constant, write `{key}: ClassVar = ...`."
            ) from None


class Actor(Settings, metaclass=_TypedSettings):
    """A method or a part: its class attributes may be channels, and its methods steps."""

    model_config = ConfigDict(ignored_types=(Channel,))

    @classmethod
    def _hint(cls, key: str) -> str:
        return super()._hint(key) if cls.model_fields else f"{cls.__name__} has no settings."


class Method(Actor, ReleasedHooks):
    """Frozen settings, channels, and the steps that nodes run. All state lives in the nodes."""

    topology: ClassVar[Layout] = "star"
    """Who can send to whom."""
    personal: ClassVar[bool] = False
    """Whether each client has a model of its own. Otherwise the server has the one model."""
    tasks: ClassVar[tuple[str, ...] | None] = ("single-label", "multi-label")
    """The names of the tasks that it can learn, or ``None`` for any."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults for the experiment's settings, such as those of ``[train]``, by dotted key."""
    needs_network: ClassVar[bool] = True
    """If not, its predictor is its own, and ``[model]`` is not used."""
    asynchronous: ClassVar[bool] = False
    """Whether uploads stay on their way, across rounds, until a `Phase.after` waits for them."""
    contains_faults: ClassVar[bool] = False
    """Whether some clients can go on while others give NaN. Then only all failing stops a run."""
    afterwards: ClassVar[tuple[str, ...]] = ()
    """The settings that only finishing steps and predictors read. A run may go on with others."""

    def round(self, net: Net) -> list[Phase]:
        """The phases of one round."""
        raise NotImplementedError

    def done(self, net: Net) -> bool:
        """Whether the rounds so far are enough, as for a fit that has converged."""
        return False

    def stages(self, rounds: int) -> list[Stage]:
        """How to spend the rounds. Rounds that are added later extend the last stage."""
        return [Stage("train", rounds, self)]

    def finish(self, net: Net) -> list[Phase]:
        """Phases after the last round. A run that is extended goes on from before them."""
        return []

    def network(self, model: Model, key: Key) -> nn.Module | None:
        """A network to train in place of the user's, such as one with further modules."""
        return None

    def check(self, model: Model, train: TrainSettings) -> None:
        """Raise `InputError`, before any training, if the method cannot work with these."""

    def review(self, net: Net) -> list[str]:
        """Like `check`, for what depends on the clients. Returns warnings for the run to tell."""
        return []

    def shared(self, model: Model) -> tuple[str, ...]:
        """The names of the weights that clients' updates hold."""
        return tuple(model.initial)

    def uploads(self, client: Node) -> Uploads:
        """By channel, an example of what a client sends. Sites' messages are checked against it.

        ``client`` has its inbox, and neither data nor an earlier state. In an example, a ``range``
        stands for one of its numbers, and whole-number keys may be left out.
        """
        return {}

    def server_state(self, server: Node) -> State:
        """The server's state before its first step."""
        return {}

    def edge_state(self, edge: Node) -> State:
        """Likewise, an edge's."""
        return {}

    def client_state(self, client: Node) -> State:
        """A client's state before its first step."""
        return {}

    def publish(self, server: Node) -> Tree:
        """What clients' predictors need from the server. They find it in ``node.published``."""
        return None

    def predictor(self, node: Node) -> Predictor:
        """The model that a node's state stands for: inputs to the task's outputs."""
        return node.model.build(node.state["weights"])

    def predictors(self, node: Node, last: bool) -> Predictors:
        """By name, further models to score. ``last`` is true in the run's last evaluation.

        A personalised method may give just "local": a client's model for data like its own.
        """
        return {}

    def rebuild(self, model: Model, state_dict: Mapping[str, Tensor]) -> Predictor:
        """A predictor from its tensors, at a site or from an exported file.

        Ensembles and class biases are taken apart first, so it is called for each of their members.
        """
        return as_network(model, state_dict)

    def report(self, run: Net) -> Report:
        """What it adds to the finished run's summary and report."""
        return Report()

    def own_parts(self) -> Sequence[Any]:
        """The parts that every run of this method has."""
        return ()


def as_method(key: str, given: object) -> Method:
    """A class stands for its instance with the default settings."""
    if isinstance(given, type) and issubclass(given, Method):
        return parse(given, {}, given.__name__)
    if not isinstance(given, Method):
        raise InputError(f"{key}: give a fedloom.Method, not {given!r:.80}")
    return given


def family(method: Method, stages: Iterable[Stage]) -> list[Method]:
    """Every method whose steps a run can use: this one, its stages', and those in their fields."""
    found = [method, *(stage.method for stage in stages if stage.method != method)]
    for member in found:
        found += [v for _, v in member if isinstance(v, Method) and v not in found]
    return found


def channels_of(actors: Iterable[Actor]) -> list[Channel]:
    classes = dict.fromkeys(base for actor in actors for base in type(actor).__mro__)
    return [
        value for kind in classes for value in vars(kind).values() if isinstance(value, Channel)
    ]
