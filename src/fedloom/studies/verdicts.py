"""A comparison's verdict, in sentences."""

from collections.abc import Iterator
from typing import Any

from fedloom.report.metrics import Metric, Metrics
from fedloom.report.text import NEEDS, REFERENCES, seconds, size
from fedloom.studies.intervals import in_unit, paired_gaps
from fedloom.studies.judging import Results, Test
from fedloom.studies.significance import MOST_SEEDS
from fedloom.tasks.forms import split_form

_PHRASES = {
    "better": "is better than",
    "worse": "is worse than",
    "identical": "has exactly the result of",
    "one seed": "has one seed, and so no interval, against",
}


def in_words(key: str) -> str:
    form, name = split_form(key)
    metric = Metric(name, form=form)
    return metric.words.replace("worst class", "worst-class accuracy", metric.share)


def verdict(
    methods: dict[str, Results], needs: dict[str, Any], metrics: Metrics, seeds: int
) -> list[str]:
    sentences, costed = [], set[str]()
    for name, need in needs.items():
        parts = _best(need, methods, metrics.by_key[need["metric"]], need["best"] not in costed)
        sentences.append(f"{NEEDS[name]}: {' '.join(parts)}")
        costed.add(need["best"])
    if seeds == 1:
        sentences.append(
            "With one seed, no difference can be told from noise. Use --seeds 3 or more."
        )
    baseline, *others = methods
    sentences += [_against(name, baseline, methods, metrics) for name in others]
    sentences += (_two_tests(need, baseline, methods) for need in needs.values())
    for name, results in methods.items():
        if results["exploded"]:
            worst = max(loss for loss in results["loss"] if loss is not None)
            sentences.append(
                f"{name} has probably diverged: its loss reached {worst:.3g}. It is neither tested "
                "nor ranked. Try a lower learning rate."
            )
        if count := len(results["failed"]):
            sentences.append(
                f"{name} diverged with {count} of {seeds} seeds, which its results leave out. It "
                "is not ranked."
            )
    return list(dict.fromkeys(filter(None, sentences)))


def _best(
    need: dict[str, Any], methods: dict[str, Results], metric: Metric, with_cost: bool
) -> Iterator[str]:
    best, lead, words = need["best"], need["lead"], in_words(metric.key)
    if lead is None:
        yield f"{best} is the only contender, with {words} {metric.text(need['value'])}."
    else:
        most = "highest" if metric.higher_is_better else "lowest"
        yield f"{best} has the {most} {words}, {metric.text(need['value'])}."
        if lead["finding"] == "better":
            yield "It is better than every other contender."
        elif lead["finding"] == "identical":
            yield f"{lead['over']} has exactly the same result."
        elif lead["finding"] == "inconclusive":
            record = _record(lead, methods[best], methods[lead["over"]], metric)
            yield f"Its lead over {lead['over']} is inconclusive. {record}"
    if with_cost:
        transfer = need["transfer_seconds"]
        sending = f", with {seconds(transfer)} to send" if transfer else ""
        time = seconds(need["seconds"])
        yield f"A run sends {size(need['bytes'])} and trains for {time}{sending}."
    if references := [f"{n} has {metric.text(value)}" for n, value in need["references"].items()]:
        yield f"For reference, {' and '.join(references)}."


def _against(name: str, baseline: str, methods: dict[str, Results], metrics: Metrics) -> str:
    ours = methods[name]
    test, finding = ours["against_baseline"], ours["against_baseline"]["finding"]
    if finding == "no local data":
        return (
            f"{name} is not judged against {baseline}: personalised models are made for each "
            "client's own data, and no client has test samples. Set partition.local_test = 0.2."
        )
    if finding == "diverged":
        return ""
    if finding in ("no result", "rival diverged"):
        return f"{name} cannot be compared with {baseline}, for want of runs that did not diverge."
    metric = metrics.by_key[test["metric"]]
    gap = in_unit(test, metric)
    # The difference of any other metric names it.
    where = f" in {in_words(metric.key)}" * metric.share
    if reason := REFERENCES.get(ours["role"]):
        return f"{name} is a reference line, as {reason}. Against {baseline}{where}: {gap}."
    if finding != "inconclusive":
        return f"{name} {_PHRASES[finding]} {baseline}{where}: {gap}."
    record = _record(test, ours, methods[baseline], metric)
    corrected = " The interval is not corrected for testing several methods, and the finding is."
    clear = test["low"] > 0 or test["high"] < 0
    if clear and test["low"] + 1e-9 * abs(test["mean"]) >= test["mean"]:
        corrected = " Equal gaps give no estimate of the noise, so only their signs count."
    return f"{name} against {baseline} is inconclusive{where}: {gap}. {record}{corrected * clear}"


def _two_tests(need: dict[str, Any], baseline: str, methods: dict[str, Results]) -> str:
    """A pair that is tested both as a lead and against the baseline can get two answers."""
    lead = need["lead"]
    if not lead or baseline not in (pair := {need["best"], lead["over"]}):
        return ""
    [other] = pair - {baseline}
    test = methods[other]["against_baseline"]
    if test["metric"] != lead["metric"] or test["seeds_needed"] == lead["seeds_needed"]:
        return ""
    return (
        f"The two tests of {other} and {baseline} differ in their corrections. The lead's is for "
        "the contenders alone, and the other's is for all methods, with any reference lines."
    )


def _record(test: Test, ours: Results, theirs: Results, metric: Metric) -> str:
    """How the seeds went, and how many it would take."""
    count, needed = test["seeds"], test["seeds_needed"]
    record = f"It won {test['won']} of {count} seeds"
    if count in (test["won"], test["lost"]):
        least = min(map(abs, paired_gaps(ours[metric.key], theirs[metric.key])))
        margin = metric.signed({"mean": least, "low": None, "high": None})[0].lstrip("+")
        way = "won" if test["won"] else "lost"
        seeds = "both seeds" if count == 2 else f"all {count} seeds"
        record = f"It {way} {seeds}, by at least {margin}{' points' * metric.share}"
    if needed is None:
        return f"{record}, and {MOST_SEEDS:,} seeds would not settle so small a gap."
    return f"{record}, and about {needed} seeds would settle it."
