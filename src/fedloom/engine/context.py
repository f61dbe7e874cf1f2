"""What every node may know of the run. It holds no samples."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fedloom.data.labels import find_class
from fedloom.data.schema import Schema
from fedloom.engine.channels import Channel
from fedloom.engine.codec import Tree
from fedloom.engine.environment import Environment
from fedloom.engine.hooks import hook
from fedloom.engine.predictor import Predictor, as_module, outline_of, rebuilt
from fedloom.engine.releases import ReleaseLog
from fedloom.engine.topology import Names
from fedloom.keys import Key
from fedloom.models.biased import biased
from fedloom.models.ensemble import Ensemble
from fedloom.partitions.clients import find_clients


class Context:
    """The facts of a run that never change. Nodes and `Net` have it as ``context``."""

    def __init__(self, world: Environment) -> None:
        self._world = world
        self.method: Any = world.method
        self.parts: Sequence[Any] = world.parts
        """In the order in which they act."""
        self.model, self.task = world.model, world.dataset.task
        self.schema: Schema = world.dataset.schema
        self.inferred: Sequence[str] = world.dataset.learnt
        """The keys of the schema that were inferred from the clients' data."""
        self.clients: Names = world.topology.clients
        self.children: Mapping[str, Names] = world.topology.children
        """By the name of the server and of each edge."""
        self.cohort_size = world.cohort_size
        self.releases: ReleaseLog | None = world.releases
        """In a private run, the log that takes each noisy release before any node sees it."""
        self.custody = world.custody
        self.rounds: int = sum(stage.rounds for stage in world.stages)
        """Of the first launch."""

    @property
    def channels(self) -> list[Channel]:
        """The method's and the parts'."""
        return self._world.channels

    def key(self, *purpose: str | int) -> Key:
        """Randomness that depends on the seed and the purpose alone."""
        return self._world.key(*purpose)

    def secret_key(self, *purpose: str | int) -> Key:
        """Like `key`, but the seed does not give it away. Each machine may have its own."""
        return self._world.secret(*purpose)

    def find_clients(self, setting: str, names: Iterable[str | int]) -> list[str]:
        """The clients that a setting names. An unknown name raises `InputError`."""
        return find_clients(setting, names, self._world.clients.everyone)

    def find_class(self, setting: str, name: str | int) -> int:
        """The number of the class that a setting names. An unknown name raises `InputError`."""
        return find_class(setting, name, self._world.dataset.classes)

    def ensemble(self, members: Iterable[Predictor], vote: bool = False) -> nn.Module:
        """The mean of the members' predictions, or their vote, as the task defines those."""
        return Ensemble(map(as_module, members), self.task, vote)

    def biased(self, predictor: Predictor, bias: Tensor) -> nn.Module:
        """The predictor with a number added to each output."""
        return biased(self.model, as_module(predictor), bias)

    def pack(self, predictor: Predictor) -> Tree:
        """A predictor as the payload of a message. A frozen weight is sent as its name."""
        module, frozen = as_module(predictor), self.model.frozen
        names = {_storage(tensor): name for name, tensor in frozen.items()}
        tensors = {key: names.get(_storage(t), t) for key, t in module.state_dict().items()}
        return outline_of(module), tensors

    def unpack(self, payload: Tree) -> nn.Module:
        outline, frozen = payload[0], self.model.frozen
        tensors = {key: frozen[t] if isinstance(t, str) else t for key, t in payload[1].items()}
        return rebuilt(outline, tensors, self.model, self.task, hook(self.method, "rebuild"))


def _storage(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
