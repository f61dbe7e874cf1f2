"""Requests and replies as a site's log records them, and any party's log in words."""

from pathlib import Path
from typing import Any

from fedloom.engine.world import World
from fedloom.sites.gate import Terms
from fedloom.sites.logbook import Entry
from fedloom.sites.protocol import Recipe, Reply, Request

_MOST_LISTED = 100


def asked_in(request: Request) -> str:
    if step := request.step:
        return f"the step {step.step:.80} of round {step.clock[2]}"
    if request.score:
        return f"scores after round {request.score.rounds}"
    if request.describe:
        return f"a description of the columns, with counts under {request.describe} hidden"
    return "a check of the data"


def opening(recipe: Recipe, terms: Terms, data: Path) -> dict[str, Any]:
    """What is about to be loaded and read, also if the site then refuses the run."""
    asked = terms.experiment
    return {
        "job": recipe.digest(),
        **{key: Path(getattr(asked, key).name).name[:200] for key in ("method", "model")},
        **({"approved": terms.proposal.id} if terms.proposal else {}),
        "file": data.name,
    }


def left_in(reply: Reply, world: World) -> list[str]:
    """All that a reply tells of the site's data."""
    left = []
    if step := reply.step:
        for letter in step.letters[:_MOST_LISTED]:
            name, to = world.channels[letter.channel].name, letter.receivers
            whom = ", ".join(to) if len(to) < 4 else f"{len(to)} peers"
            left.append(f"{name} for {whom} ({len(letter.content):,} bytes)")
        left += ["further messages"] * (len(step.letters) > _MOST_LISTED)
        left += ["training losses"] * bool(step.losses)
        left += [f"the logged value {name:.80}" for name in step.logged]
        left += ["its privacy account"] * bool(step.spent)
    if score := reply.score:
        left += [f"statistics of scores on its {held} samples" for held in score.stats]
        further = {
            "metrics with intervals": score.own,
            "local metrics": score.local,
            "scores of further models": score.further,
            "scores of persistence": score.persistence,
            "its own model's hash": score.hash,
        }
        left += [words for words, sent in further.items() if sent]
    left += ["its number of training samples"] * (reply.samples is not None)
    return left + ["statistics of each column"] * bool(reply.profile)


def in_words(entry: Entry) -> str:
    """One line, whose texts may have come from another party."""
    rest: dict[str, Any] = {
        key: value
        for key, value in entry.items()
        if key not in ("time", "event", "hash", "sha256", "fedloom_log_format") and value != []
    }
    parts = [str(rest.pop(key)) for key in ("site", "run") if key in rest]
    sizes = [f"{rest.pop(key):,} bytes" for key in ("down", "up") if type(rest.get(key)) is int]
    parts += [f"{key}: {_listed(value)}" for key, value in rest.items()]
    time = str(entry["time"])[:19].replace("T", " ")
    return f"{time} UTC  {entry['event']!s:12}  {'; '.join(parts + sizes)}".rstrip()


def _listed(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_listed(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value[:12])) + f" and {len(value) - 12} more" * (len(value) > 12)
    return str(value)
