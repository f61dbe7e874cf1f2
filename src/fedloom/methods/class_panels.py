"""Tables for the methods that trade accuracy between classes."""

from fedloom.engine.contract import Net


def in_percent(share: float | None) -> str | float:
    return "n/a" if share is None else round(100 * share, 1)


def class_changes(net: Net, alternative: str) -> list[list[str | float]]:
    """Each class's test accuracy, with that model and with the predictor."""
    old, new = (net.results[name]["per_class_accuracy"] for name in (alternative, "predictor"))
    rows: list[list[str | float]] = [
        [name, in_percent(a), in_percent(b), in_percent(None if a is None else b - a)]
        for name, a, b in zip(net.classes, old, new, strict=True)
    ]
    return [["Class", "Before, %", "After, %", "Change, points"], *rows]
