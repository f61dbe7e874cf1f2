"""Results in words."""

import json
from collections.abc import Mapping
from typing import Any

REFERENCES = {"alone": "each client trains alone", "pooled": "it pools all the data"}
"""The roles of methods that are no contenders, and why."""
NEEDS = {
    "single_model": "Best single model",
    "own_data": "Best on clients' own data",
    "worst_class": "Best for the worst class",
    "worst_client": "Best for the worst client",
}


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:.1f}%"


def size(count: float) -> str:
    """Bytes, in powers of 1,000."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.3g} TB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def seconds(count: float) -> str:
    return f"{count:.3g} s" if count < 60 else duration(count)


def printable(text: str) -> str:
    """Users' names may hold a terminal's control codes."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """For a name within a line, a cell or a label."""
    return printable(text).replace("\n", " ")


def outcome(summary: dict[str, Any]) -> str:
    from fedloom.report.metrics import Metrics  # It loads PyTorch, which --help does not wait for.
    from fedloom.report.persistence import against_persistence

    results = {m.key: f"{m.words} {m.text(summary.get(m.key))}" for m in Metrics(summary).brief}
    if "worst_class_accuracy" in results and (each := summary.get("per_class_accuracy")):
        worst = each.index(summary["worst_class_accuracy"])
        results["worst_class_accuracy"] += f" ({summary['classes'][worst]})"
    attack = ""
    if attacked := summary.get("attack"):
        attack = f" Attack: {attacked['kind']} by {', '.join(attacked['clients']) or 'nobody'}."
    if (success := summary["measures"].get("backdoor_success")) is not None:
        attack += f" The backdoor works on {percent(success)} of the other classes' samples."
    took = summary.get("simulated_seconds")
    attack = (f" Simulated time: {seconds(took)}." if took else "") + attack
    baseline = against_persistence(summary)
    return one_line(
        f"After {summary['rounds']} rounds: {', '.join(results.values())}, "
        f"{size(summary['bytes']['total'])} sent.{attack} {baseline}".rstrip()
    )


def skew(summary: dict[str, Any]) -> str:
    measures = summary["skew"]
    return (
        f"{len(summary['clients']):,} clients hold {measures['smallest']:,} to "
        f"{measures['largest']:,} samples (median {measures['median']:,g}, Gini "
        f"{measures['size_gini']:.2f}), and {measures['classes_per_client']:.1f} of "
        f"{len(summary['classes'])} {one_line(summary.get('strata', 'classes'))} on average.\n"
        f"Their label shares are {measures['label_distance']:.2f} from the overall ones in total "
        f"variation, where chance alone gives {measures['label_distance_by_chance']:.2f}."
    )


def setting(value: Any) -> str:
    """A setting's value, as `--set` would take it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def description_verdict(summary: Mapping[str, Any], most: int = 12) -> list[str]:
    if masked := summary.get("masked_sites"):
        return [
            f"{summary['rows']:,} rows at {masked:,} sites. Only their masked sums were read, so "
            "the sites are not compared. Quantiles are estimated from a histogram."
        ]
    found, small = summary["findings"], len(summary["small_sites"])
    sites = len(summary["sites"]) + small * summary["small_sites_pooled"]
    lines = [
        f"{summary['rows']:,} rows at {sites:,} site{'s' * (sites > 1)}. "
        + (f"Findings to check: {len(found):,}." if found else "No site stands out."),
        *(each["text"] for each in found[:most]),
    ]
    if found[most:]:
        lines.append(f"The other {len(found) - most:,} are under findings in summary.json.")
    if small:
        where = "only in" if summary["small_sites_pooled"] else "in none of"
        few = f"Sites with under {summary['minimum']} rows"
        lines.append(f"{few} count {where} the pooled statistics: {small:,}.")
    return lines
