"""Paired differences over seeds."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

Values = Sequence[float | None]


def paired_difference(values: Values, baseline: Values) -> dict[str, Any]:
    """The mean of value - baseline, and Student's 95% interval, over the seeds that have both."""
    from scipy.special import stdtrit

    gaps = [a - b for a, b in zip(values, baseline, strict=True) if a is not None and b is not None]
    count = len(gaps)
    if count < 2:
        return {"mean": gaps[0] if gaps else None, "low": None, "high": None, "seeds": count}
    mean = statistics.fmean(gaps)
    reach = float(stdtrit(count - 1, 0.975)) * statistics.stdev(gaps) / math.sqrt(count)
    return {"mean": mean, "low": mean - reach, "high": mean + reach, "seeds": count}


def finding(difference: dict[str, Any]) -> str:
    if difference["seeds"] < 2:
        return "one seed" if difference["seeds"] else "no result"
    if difference["low"] == difference["high"] == 0:
        return "identical"
    return (
        "better" if difference["low"] > 0 else "worse" if difference["high"] < 0 else "within noise"
    )


def in_points(difference: dict[str, Any]) -> str:
    if difference["mean"] is None:
        return "no result"
    mean = f"{100 * difference['mean']:+.2f} points"
    if difference["low"] is None:
        return mean
    return (
        f"{mean} (95% interval {100 * difference['low']:+.2f} to {100 * difference['high']:+.2f})"
    )
