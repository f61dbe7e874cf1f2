"""All that is fixed for the length of a run, and the same in every worker."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from fedloom.engine.channels import Channel
from fedloom.engine.context import Context
from fedloom.engine.environment import START as START
from fedloom.engine.environment import Clock as Clock
from fedloom.engine.environment import Environment
from fedloom.engine.environment import Pace as Pace
from fedloom.engine.guards import Guard
from fedloom.engine.method import Method, Phase, Stage, channels_of, family
from fedloom.engine.net import Net
from fedloom.engine.parts import ORDER, Part
from fedloom.errors import InputError


@dataclass(frozen=True, eq=False, kw_only=True)
class World(Environment):
    """The run context: an environment, with the method and the parts that run in it."""

    method: Method
    stages: tuple[Stage, ...]
    parts: tuple[Part, ...] = ()
    """They are sorted into the order in which they act."""

    def __post_init__(self) -> None:
        if self.method.tasks is not None and self.dataset.task.name not in self.method.tasks:
            raise InputError(_unsuited(self.method, self.dataset.task.name))
        for method in self.methods:
            method.check(self.model, self.train)
        if self.parts:
            self._check_parts()

    @cached_property
    def methods(self) -> list[Method]:
        return family(self.method, self.stages)

    @cached_property
    def actors(self) -> list[Method | Part]:
        """All that have steps. A job names one by its position here."""
        return [*self.methods, *self.parts]

    @cached_property
    def guards(self) -> list[Guard]:
        return [part for part in self.parts if isinstance(part, Guard)]

    @cached_property
    def channels(self) -> list[Channel]:
        return channels_of(self.actors)

    @property
    def context(self) -> Context:
        return Context(self)

    @property
    def finishes(self) -> bool:
        """Whether any phases can follow the last round."""
        own = type(self.method).finish is not Method.finish
        return own or any(part.overrides("finish") for part in self.parts)

    @property
    def personalises(self) -> bool:
        """Whether there is one global model, and parts adapt it to each client at the end."""
        return not self.method.personal and any(p.overrides("personalise") for p in self.parts)

    def clock(self, overall: int) -> tuple[Clock, Method]:
        """Where a round falls, and whose round it is."""
        place, within = 0, overall
        while place < len(self.stages) - 1 and within > self.stages[place].rounds:
            place, within = place + 1, within - self.stages[place].rounds
        stage = self.stages[place]
        earlier = sum(each.rounds for each in self.stages[:place] if each.name == stage.name)
        return Clock(stage.name, earlier + within, overall), stage.method

    def finishing_phases(self, net: Net) -> list[Phase]:
        return [*self.method.finish(net), *(p for part in self.parts for p in part.finish(net))]

    def _check_parts(self) -> None:
        for part in (part for part in self.parts if part.order not in ORDER):
            raise InputError(f"{part.label()}: its order must be one of {', '.join(ORDER)}")
        parts = tuple(sorted(self.parts, key=lambda part: ORDER.index(part.order)))
        object.__setattr__(self, "parts", parts)
        # States are saved under their part's class name, and messages under their channel's name.
        kinds = Counter(type(part).__name__ for part in parts)
        for part in parts:
            if kinds[type(part).__name__] > 1:
                raise InputError(f"{part.label()}: the run has this part already. Give it once")
            others = {c.name for c in channels_of(a for a in self.actors if a is not part)}
            if taken := others & {channel.name for channel in channels_of([part])}:
                raise InputError(
                    f"{part.label()}: the method or another part has a channel named "
                    f"'{min(taken)}' too. Rename one of them"
                )
            part.check(self.context)
        for channel in self.channels:
            acting = [part for part in parts if part.accepts(channel)]
            for rule in (part for part in acting if part.overrides("combine")):
                for other in acting:
                    if other is not rule and (other.overrides("combine") or other.order == "mask"):
                        raise InputError(
                            f"{rule.label()}: it must be alone in reading each message on "
                            f"'{channel.name}', so it cannot go with {other.label()}"
                        )


def _unsuited(method: Method, task: str) -> str:
    name, tasks = type(method).__name__, method.tasks or ()
    if tasks == ("single-label",):
        cause = "it is built on each sample having one class"
    else:
        cause = f"it is declared only for {' and '.join(tasks)} tasks"
    built_in = type(method).__module__.startswith("fedloom.")
    return (
        f"method.name: {name} cannot learn a {task} task, because {cause}. Choose a method for any "
        "task, such as the default. `fedloom list` marks those that need classes"
        + ("" if built_in else ". If yours needs none, set `tasks = None` in its class")
    )
