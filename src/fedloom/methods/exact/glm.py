"""Generalised linear models with canonical links (Nelder and Wedderburn, 1972)."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import field_validator
from torch import Tensor

from fedloom.engine.contract import Context, InputError, Net, Node, Report
from fedloom.methods.exact.inference import Wording, report_fit
from fedloom.methods.exact.newton import Derivatives, Newton, Sums

_SYNONYMS = {"gaussian": "linear", "normal": "linear", "binomial": "logistic", "logit": "logistic"}
_LARGEST_LOG = 200
"""Keeps a step that overshoots finite, so that the server can halve it."""


class GLM(Newton):
    """Linear, logistic or Poisson regression, equal to the fit on the pooled rows."""

    family: Literal["linear", "logistic", "poisson"] | None = None
    """By default, logistic for two classes and linear for a regression task."""

    tasks: ClassVar[tuple[str, ...] | None] = ("single-label", "regression")

    @field_validator("family", mode="before")
    @classmethod
    def _spelt(cls, name: Any) -> Any:
        return _SYNONYMS.get(name.lower(), name.lower()) if isinstance(name, str) else name

    @property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        numbers = self.family in ("linear", "poisson")
        return {**Newton.defaults, **({"task.kind": "regression"} if numbers else {})}

    def _family(self, context: Context) -> str:
        return self.family or ("logistic" if context.task.classes else "linear")

    def is_quadratic(self, context: Context) -> bool:
        return self._family(context) == "linear"

    def review(self, net: Net) -> list[str]:
        task, family = net.context.task, self._family(net.context)
        if task.classes and (len(task.classes) != 2 or family != "logistic"):
            raise InputError(
                f"method.family: the label has {len(task.classes):,} classes. Logistic regression "
                'needs two, and the linear and poisson families need task.kind = "regression".'
            )
        if len(task.targets) > 1:
            raise InputError("data.label: glm fits one outcome at a time. Name one column.")
        return super().review(net)

    def outcomes(self, context: Context, x: Tensor, y: Tensor) -> Sums:
        y, family = y[:, 0], self._family(context)
        invalid = (y < 0) | (y != y.round()) | ((y > 1) & (family == "logistic"))
        return {"y": y.sum(), "invalid": invalid.sum() * (family != "linear")}

    def check_outcomes(self, context: Context, totals: Sums) -> None:
        family, rows = self._family(context), int(totals["rows"])
        if invalid := int(totals["invalid"]):
            allowed = "0 or 1" if family == "logistic" else "a count: a whole number from 0"
            raise InputError(
                f"method.family: in {family} regression, '{context.task.targets[0]}' must be "
                f"{allowed}, and in {invalid:,} of the {rows:,} rows it is not."
            )
        if family != "linear" and totals["y"] in (0, rows * (family == "logistic")):
            raise InputError(
                f"data.label: all {rows:,} complete rows have the same outcome, so there is "
                "nothing to estimate. There must be rows with an event, and rows without."
            )

    def differentiate(self, context: Context, x: Tensor, y: Tensor, beta: Tensor) -> Derivatives:
        y, eta, family = y[:, 0], x @ beta, self._family(context)
        if family == "linear":
            residual, weight = y - eta, torch.ones_like(y)
            likelihood = -residual.square() / 2
        elif family == "logistic":
            sign = 2 * y - 1
            residual, weight = sign * (-sign * eta).sigmoid(), eta.sigmoid() * (-eta).sigmoid()
            likelihood = F.logsigmoid(sign * eta)
        else:
            eta = eta.clamp(max=_LARGEST_LOG)
            weight = eta.exp()
            residual, likelihood = y - weight, y * eta - weight - (y + 1).lgamma()
            if not beta.any():
                # From zero, a step would overshoot large counts. So the first starts from each
                # count's own logarithm, and from a likelihood that any result betters.
                weight, likelihood = y + 0.1, torch.full_like(y, -1e25)
                residual = weight * weight.log() + y - weight
        return likelihood.sum(), x.T @ residual, (x.T * weight) @ x

    def linear_predictor(self, server: Node) -> Sums:
        tensors, task = super().linear_predictor(server), server.task
        if task.classes:
            return {name: F.pad(tensor, (1, 0)) for name, tensor in tensors.items()}
        mean, std = scaling = torch.tensor(task.scaling, dtype=torch.float64)
        if (family := self._family(server.context)) == "linear":
            return {"slopes": tensors["slopes"] / std, "offset": (tensors["offset"] - mean) / std}
        return tensors | {family: scaling}

    def report(self, run: Net) -> Report:
        task, family, state = run.context.task, self._family(run.context), run.state
        outcome = f"the class '{task.classes[1]}'" if task.classes else f"'{task.targets[0]}'"
        against = f" against '{task.classes[0]}'" if task.classes else ""
        ratio = {"linear": None, "logistic": "odds_ratio", "poisson": "rate_ratio"}[family]
        wording = Wording(family, f"{family.title()} regression of {outcome}{against}", ratio)
        if family != "linear" or "covariance" not in state:
            return report_fit(run, state, wording, self.ridge)
        rows, squares = int(state["totals"]["rows"]), -2 * state["likelihood"]
        freedom = rows - len(state["places"])
        variance = squares / freedom if freedom > 0 else math.nan
        likelihood = -rows / 2 * (math.log(2 * math.pi * squares / rows) + 1) if squares else None
        scaled = state | {"covariance": state["covariance"] * variance, "likelihood": likelihood}
        return report_fit(run, scaled, replace(wording, freedom=freedom), self.ridge)
