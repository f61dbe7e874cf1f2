"""Maximum likelihood by Newton's method, from sums over the clients' rows."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import torch
from pydantic import ConfigDict, NonNegativeFloat
from torch import Tensor

from fedloom.engine.contract import (
    Collect,
    Context,
    InputError,
    Method,
    Model,
    Net,
    Node,
    Phase,
    Predictor,
    State,
    Sum,
    Uploads,
)
from fedloom.methods.exact import diagnosis
from fedloom.methods.exact.design import Design

MAX_TERMS = 1000
_CONVERGED = 1e-14
"""The Newton decrement at which a step is a ten-millionth of a standard error."""
Sums = dict[str, Tensor]
Derivatives = tuple[Tensor, Tensor, Tensor]
"""The log-likelihood, its gradient, and the information matrix."""


class Linear:
    """x . slopes + offset. A tensor that is named after a family has the target's mean and
    deviation: the output is then that family's expected value, as a standard score.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)

    def __call__(self, x: Tensor) -> Tensor:
        output = x.flatten(1).double() @ self._tensors["slopes"] + self._tensors["offset"]
        for family, inverse_link in ("poisson", torch.exp), ("logistic", torch.sigmoid):
            if (scaling := self._tensors.get(family)) is not None:
                output = (inverse_link(output) - scaling[0]) / scaling[1]
        return output.float()

    def state_dict(self) -> Mapping[str, Tensor]:
        return self._tensors


class Newton(Method):
    """The first round counts the rows and finds their means. Each later one is a Newton step.

    The server reads only sums, whose shapes follow from the schema. Clients sum over all terms,
    centred at their means, and the server chooses the terms that are estimated.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    ridge: NonNegativeFloat = 0.0
    """Adds ridge / 2 times the squared standardised coefficients to the mean loss of a row."""
    reference: dict[str, str] = {}  # noqa: RUF012
    """By column, the category that the others are compared with. By default, the first."""

    needs_network: ClassVar[bool] = False
    repeats_sums: ClassVar[bool] = True
    """A round that lacks a client is repeated, so under secure aggregation it releases nothing."""
    defaults: ClassVar[Mapping[str, Any]] = {
        "rounds": 50,
        "data.test_share": 0,
        "data.schema.dtype": "float64",
    }

    totals = Sum()
    request = Collect()
    derivatives = Sum()

    def outcomes(self, context: Context, x: Tensor, y: Tensor) -> Sums:
        """A client's sums of its targets, for `check_outcomes`."""
        raise NotImplementedError

    def check_outcomes(self, context: Context, totals: Sums) -> None:
        raise NotImplementedError

    def differentiate(self, context: Context, x: Tensor, y: Tensor, beta: Tensor) -> Derivatives:
        raise NotImplementedError

    def is_quadratic(self, context: Context) -> bool:
        """Whether the first step reaches the maximum."""
        return False

    def review(self, net: Net) -> list[str]:
        names = [term.name for term in Design(net.context).terms]
        if len(names) - 1 > MAX_TERMS:
            raise InputError(
                f"method.name: an exact fit takes up to {MAX_TERMS:,} numbers and categories, and "
                f"the inputs have {len(names) - 1:,}. Choose some in data.inputs."
            )
        for name in (name for name in names if names.count(name) > 1):
            raise InputError(f"data: two coefficients would be called '{name}'. Rename the column.")
        sampled = (net.context.cohort_size or len(net.clients)) < len(net.clients)
        return ["An exact fit needs every client, so clients_per_round is not used."] * sampled

    def server_state(self, server: Node) -> State:
        zeros = torch.zeros(len(Design(server.context).terms), dtype=torch.float64)
        return {"beta": zeros, "centre": zeros, "decrements": [], "repeated": 0}

    def uploads(self, client: Node) -> Uploads:
        design = Design(client.context)
        x = torch.zeros(0, len(design.terms), dtype=torch.float64)
        y, gaps = x.new_zeros(0, 2), torch.zeros(len(design.columns), dtype=torch.int64)
        return {
            self.totals: self._totals(client.context, x, y, gaps, 0),
            self.derivatives: self._derivatives(client.context, x, y, x.sum(0)),
        }

    def round(self, net: Net) -> list[Phase]:
        if "totals" not in net.state:
            return [Phase(self.count, net.clients), Phase(self.centre, net.server)]
        return [
            Phase(self.broadcast, net.server),
            Phase(self.measure, net.clients),
            Phase(self.update, net.server),
        ]

    def done(self, net: Net) -> bool:
        return "covariance" in net.state

    def count(self, client: Node) -> None:
        x, y, gaps = Design(client.context).complete_rows(client.data)
        totals = self._totals(client.context, x, y, gaps, len(client.data))
        client.send(self.totals, client.parent, totals)

    def _totals(self, context: Context, x: Tensor, y: Tensor, gaps: Tensor, rows: int) -> Sums:
        counts = {"rows": len(x), "incomplete": rows - len(x), "sites": int(len(x) > 0)}
        sums = {key: torch.tensor(value) for key, value in counts.items()}
        return sums | {"gaps": gaps, "x": x.sum(0)} | self.outcomes(context, x, y)

    def centre(self, server: Node) -> None:
        if (totals := self.sum_of_all(server, self.totals)) is None:
            return
        design = Design(server.context)
        if not totals["rows"]:
            raise InputError(
                "No row has a value for every input, and an exact fit uses complete rows only. "
                f"Leave out some of the columns with gaps: {gaps_in_words(design, totals)}."
            )
        self.check_outcomes(server.context, totals)
        centre = totals["x"] / totals["rows"]
        centre[0] = 0
        references = design.references(self.reference, totals["x"])
        server.state.update(totals=totals, centre=centre, references=references)

    def sum_of_all(self, server: Node, channel: Sum) -> Sums | None:
        """A sum that lacks a client belongs to other data, so then the round is repeated."""
        total = server.total(channel)
        if total is None or total.count < len(server.children):
            server.state["repeated"] += 1
            return None
        return dict(total.sum)

    def broadcast(self, server: Node) -> None:
        server.send(self.request, server.children, (server.state["centre"], server.state["beta"]))

    def measure(self, client: Node) -> None:
        centre, beta = client.receive(self.request)
        x, y, _ = Design(client.context).complete_rows(client.data)
        sums = self._derivatives(client.context, x - centre, y, beta)
        client.send(self.derivatives, client.parent, sums)

    def _derivatives(self, context: Context, x: Tensor, y: Tensor, beta: Tensor) -> Sums:
        likelihood, gradient, information = self.differentiate(context, x, y, beta)
        upper = information[_upper(len(beta))]
        squares = x.square().sum(0)
        return {"likelihood": likelihood, "gradient": gradient, "upper": upper, "squares": squares}

    def update(self, server: Node) -> None:
        if (sums := self.sum_of_all(server, self.derivatives)) is None:
            return
        state, design = server.state, Design(server.context)
        beta, decrements = state["beta"], state["decrements"]
        information = beta.new_zeros(len(beta), len(beta))
        information[_upper(len(beta))] = sums["upper"]
        information += information.triu(1).T
        if not decrements:
            self._choose_terms(state, sums["squares"], information)
        places, penalty = state["places"], self._penalty(state)
        information = (information + penalty.diag())[places][:, places]
        gradient = (sums["gradient"] - penalty * beta)[places]
        objective = float(sums["likelihood"] - penalty @ beta.square() / 2)
        quadratic = self.is_quadratic(server.context)
        if not decrements:
            diagnosis.refuse_collinear(design, places, information)
        # A step that overshoots is halved. Near the maximum, a fall is only rounding.
        elif objective < state["objective"] and decrements[-1] > 0.01 and not quadratic:
            state["step"] = state["step"] / 2
            state["beta"] = beta - state["step"]
            return
        if (inverse := _inverse(information)) is not None:
            step = torch.zeros_like(beta).index_copy(0, torch.tensor(places), inverse @ gradient)
            decrements = [*decrements, float(gradient @ step[places])]
            state.update(beta=beta + step, step=step, objective=objective, decrements=decrements)
        if inverse is None or not (self.ridge or quadratic or _is_bounded(objective, decrements)):
            raise diagnosis.separation(diagnosis.moving(design, state["step"], state["spread"]))
        if decrements[1:] if quadratic else decrements[-1] < max(_CONVERGED, 1e-24 * decrements[0]):
            state.update(covariance=inverse, likelihood=float(sums["likelihood"]))

    def _choose_terms(self, state: State, squares: Tensor, information: Tensor) -> None:
        """All but the reference categories, and the terms that never vary."""
        state["spread"] = spread = (squares / state["totals"]["rows"]).sqrt()
        varies = (spread > 1e-13 * state["centre"].abs()) & (information.diag() > 0)
        varies[list(state["references"].values())] = False
        state["places"] = varies.nonzero()[:, 0].tolist()
        if not state["places"]:
            raise InputError(
                "No input varies among the rows of a site that are at risk together, so there is "
                "nothing to estimate. Choose other inputs, or larger sites in data.group."
            )

    def _penalty(self, state: State) -> Tensor:
        penalty: Tensor = self.ridge * state["totals"]["rows"].item() * state["spread"].square()
        penalty[0] = 0
        return penalty

    def linear_predictor(self, server: Node) -> Sums:
        state = server.state
        slopes, offset = Design(server.context).on_scaled_inputs(state["beta"], state["centre"])
        return {"slopes": slopes[:, None], "offset": offset[None]}

    def predictor(self, node: Node) -> Predictor:
        return Linear(self.linear_predictor(node))

    def rebuild(self, model: Model, state_dict: Mapping[str, Tensor]) -> Predictor:
        return Linear(state_dict)


def _upper(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()


def _inverse(information: Tensor) -> Tensor | None:
    """Scaled to a unit diagonal first, so that the columns' units cost no digits."""
    scale = information.diag().rsqrt().outer(information.diag().rsqrt())
    factor, failed = torch.linalg.cholesky_ex(information * scale)
    return None if failed or not scale.isfinite().all() else torch.cholesky_inverse(factor) * scale


def _is_bounded(likelihood: float, decrements: list[float]) -> bool:
    """False once it is plain that the likelihood has its maximum at infinity.

    A likelihood above one half predicts every outcome. And near a true maximum the decrement is
    squared by each step, whereas on the way to infinity it only shrinks by a factor of about e.
    """
    slow = all(after > 0.2 * before for before, after in pairwise(decrements[-4:]))
    spent = len(decrements) > 4 and decrements[-1] < min(1e-3, 1e-6 * decrements[0])
    return not (likelihood > -math.log(2) or (slow and spent))


def gaps_in_words(design: Design, totals: Sums) -> str:
    pairs = sorted(zip(totals["gaps"].tolist(), design.columns, strict=True), reverse=True)
    return ", ".join(f"'{name}' lacks {count:,}" for count, name in pairs[:12] if count)
