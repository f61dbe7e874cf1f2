"""A model's tensors by name, with the arithmetic that update rules are written in."""

import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor

Operand = Mapping[str, Tensor] | Tensor | float


class Weights(dict[str, Tensor]):
    """Named tensors. Arithmetic goes name by name, and never changes an operand.

    The result has the left operand's names. ``a | b`` takes ``b``'s tensors where it has them.
    """

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        """The function of each tensor."""
        return Weights({name: function(tensor) for name, tensor in self.items()})

    def only(self, names: Container[str]) -> "Weights":
        """The tensors with these names."""
        return Weights({name: tensor for name, tensor in self.items() if name in names})

    def without(self, names: Container[str]) -> "Weights":
        """The tensors with other names."""
        return Weights({name: tensor for name, tensor in self.items() if name not in names})

    def _with(self, other: Operand, function: Callable[[Tensor, Any], Tensor]) -> "Weights":
        if isinstance(other, Mapping):
            return Weights({name: function(tensor, other[name]) for name, tensor in self.items()})
        return Weights({name: function(tensor, other) for name, tensor in self.items()})

    def __add__(self, other: Operand) -> "Weights":
        return self._with(other, operator.add)

    def __sub__(self, other: Operand) -> "Weights":
        return self._with(other, operator.sub)

    def __mul__(self, other: Operand) -> "Weights":
        return self._with(other, operator.mul)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Weights":
        return self._with(other, operator.truediv)

    def __neg__(self) -> "Weights":
        return self.map(operator.neg)

    def __or__(self, other: Mapping[str, Tensor]) -> "Weights":  # type: ignore[override]
        return Weights({**self, **other})

    __ior__ = __or__  # type: ignore[assignment]
