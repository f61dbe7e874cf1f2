"""How each figure of merit is named and written. All are fractions, and are shown in percent."""

import math
from dataclasses import dataclass
from typing import Any

CHANGE = "Difference, points"


@dataclass(frozen=True)
class Metric:
    key: str
    title: str

    @property
    def label(self) -> str:
        return f"{self.title}, %"


ACCURACY = Metric("accuracy", "Accuracy")
LOCAL = Metric("local_accuracy", "Local accuracy")
WORST = Metric("worst_class_accuracy", "Worst class")
AUC = Metric("auc", "AUC")
PRECISION = Metric("average_precision", "Average precision")
METRICS = {metric.key: metric for metric in (ACCURACY, LOCAL, WORST, AUC, PRECISION)}


def hundredths(fraction: float | None, form: str = ".1f") -> str:
    return "n/a" if fraction is None or math.isnan(fraction) else format(100 * fraction, form)


def interval(difference: dict[str, Any]) -> str:
    mean, low, high = (hundredths(difference[key], "+.2f") for key in ("mean", "low", "high"))
    return mean if difference["low"] is None else f"{mean} [{low}, {high}]"
