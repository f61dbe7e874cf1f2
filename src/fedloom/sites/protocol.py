"""What the coordinator and a site say to each other. Both check all that they read."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fedloom.data.profile import Profile
from fedloom.engine.codec import CodecError, decode, encode
from fedloom.evaluation.by_site import SiteResult
from fedloom.evaluation.scoring import Held
from fedloom.experiment.settings import Experiment
from fedloom.settings import parse

VERSION = 3


class Rejected(Exception):
    """The text completes "Its message was dropped: ..."."""


class Refused(Exception):
    """The text completes "It refuses: ...", and quotes none of the site's data."""


class Waiting(Exception):
    """The text is the id of what the site's people have yet to approve."""


def _from_tensor(value: Any) -> Any:
    is_bytes = torch.is_tensor(value) and value.dtype == torch.uint8
    return value.numpy().tobytes() if is_bytes else value


def _with_tensors(value: Any) -> Any:
    if isinstance(value, bytes):
        return torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    if isinstance(value, dict):
        return {key: _with_tensors(each) for key, each in value.items()}
    return type(value)(map(_with_tensors, value)) if isinstance(value, list | tuple) else value


Bytes = Annotated[bytes, BeforeValidator(_from_tensor)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32,64}$")]
StateName = Annotated[str, Field(pattern=r"^[0-9]{1,12}-[0-9a-f]{32}$")]
Text = Annotated[str, Field(max_length=400)]
Count = Annotated[int, Field(ge=0, lt=1 << 40)]
Steps = Annotated[float, Field(ge=0, lt=1 << 40)]
Figure = Annotated[float, Field(gt=-1e100, lt=1e100)]
"""Small enough that many can be added up."""


class Form(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", defer_build=True)

    def pack(self) -> bytes:
        return encode(_with_tensors(self.model_dump()))

    def digest(self) -> str:
        return hashlib.sha256(self.pack()).hexdigest()[:32]

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(decode(data, most_values=0))
        except CodecError:
            raise Rejected("it is not in fedloom's format") from None
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise Rejected(f"its field '{where:.80}' is not as it should be") from None


class Recipe(Form):
    """All that a site builds its world from, apart from its data."""

    settings: str
    first_rounds: Count
    roster: list[str]
    names: list[str]
    code: dict[Annotated[str, Field(pattern=r"^[a-z]+(-[0-9]+)?$")], dict[str, Bytes]]
    start: Bytes

    def experiment(self) -> Experiment:
        """Reading the settings opens no file, and loads no code."""
        return parse(Experiment, json.loads(self.settings))


class StepOrder(Form):
    recipe: Digest
    clock: tuple[Text, Count, Count]
    method: Count
    step: str
    repeat: Count
    arguments: str
    """`Steps.arguments`, as JSON."""
    inbox: dict[str, dict[str, Bytes]]
    state: StateName | None
    """The state to start from. A site never changes one: it writes another beside it."""
    keep_from: Count
    """No checkpoint names a state of an earlier round."""

    @property
    def result(self) -> str:
        """The name of the state that this step leaves."""
        return f"{self.clock[2]}-{self.digest()}"


class Scored(Form):
    """A model of the server's, and the classes that it chooses among, if not all."""

    model: Bytes
    classes: list[Count]


class ScoreOrder(Form):
    rounds: Count
    last: bool
    models: dict[str, Scored]
    """The predictor has the name "". If there is none, the site scores its own."""
    state: StateName | None
    published: Bytes


class Request(Form):
    """With no order, it asks the site to check its data."""

    version: int = VERSION
    ticket: Digest
    """Random, and seen by one site alone, so that no other can answer in its name."""
    run: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,80}$")]
    recipe_digest: Digest
    recipe: Recipe | None = None
    step: StepOrder | None = None
    score: ScoreOrder | None = None
    describe: Annotated[int, Field(ge=1, lt=1 << 40)] | None = None
    """Asks for the site's profile, with counts under this hidden."""
    missed: Annotated[list[Count], Field(max_length=100)] = []
    """The rounds that have gone on without the site since its last answer."""


class Posted(Form):
    channel: Count
    """A position in `channels_of`."""
    receivers: list[str]
    content: Bytes


class Spent(Form):
    """A site's account of its DP-SGD."""

    rate: Annotated[float, Field(gt=0, le=1)]
    noise: Annotated[float, Field(gt=0, lt=1e100)]
    steps: Steps
    round: Steps
    in_round: Steps
    allowed: Steps | None = None
    at_most: Steps | None = None


class StepReply(Form):
    read: list[str]
    logged: Annotated[dict[Text, Figure], Field(max_length=100)]
    losses: Annotated[list[Figure], Field(max_length=10_000)]
    finite: bool
    has_state: bool
    letters: Annotated[list[Posted], Field(max_length=10_000)]
    trainers: dict[Literal["stacked", "reference", "vectorised", "compiled"], Text]
    spent: Spent | None = None


class ScoreReply(Form):
    stats: dict[Held, Bytes]
    """Encoded, as `Task.sent` gives them."""
    local: dict[Held, dict[Text, Figure]]
    further: dict[str, Bytes]
    hash: Digest | None
    own: SiteResult | None = None
    """At the last evaluation, the site's metrics with their intervals."""
    persistence: dict[Held, Bytes] = {}
    """At the last evaluation of a forecaster, the statistics of repeating the latest label."""


class Reply(Form):
    ticket: Digest
    problem: Text = ""
    """It never quotes the site's data. The site's own output has the full cause."""
    waiting: Annotated[str, Field(pattern=r"^[0-9a-f]{0,64}$")] = ""
    """The id of what the site's people have yet to approve."""
    samples: Count | None = None
    step: StepReply | None = None
    score: ScoreReply | None = None
    profile: Profile | None = None
