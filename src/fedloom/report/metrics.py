"""How each figure of merit is named and written."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    scale: int = 100

    @property
    def label(self) -> str:
        return f"{self.title}, %" if self.scale == 100 else self.title

    @property
    def change(self) -> str:
        return "Difference, points" if self.scale == 100 else "Difference"

    def number(self, value: float | None, sign: str = "") -> str:
        if value is None or math.isnan(value):
            return "n/a"
        return f"{self.scale * value:{sign}.{1 if self.scale == 100 else 3}f}"

    def interval(self, difference: dict[str, Any]) -> str:
        mean, low, high = (self.number(difference[key], "+") for key in ("mean", "low", "high"))
        return mean if difference["low"] is None else f"{mean} [{low}, {high}]"


ACCURACY = Metric("accuracy", "Accuracy")
LOCAL = Metric("local_accuracy", "Local accuracy")
WORST = Metric("worst_class_accuracy", "Worst class")
AUC = Metric("auc", "AUC", 1)
PRECISION = Metric("average_precision", "Average precision", 1)
METRICS = {metric.key: metric for metric in (ACCURACY, LOCAL, WORST, AUC, PRECISION)}
