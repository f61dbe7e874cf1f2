"""A private run's statement: who is protected from whom, how well, and what is still visible."""

from typing import Any

from fedloom.engine.world import World
from fedloom.experiment.settings import Experiment
from fedloom.parts.secure.aggregator import FEWEST


def statement(experiment: Experiment, world: World, summary: dict[str, Any]) -> list[str]:
    privacy, masked = summary.get("privacy", {}), experiment.secure_aggregation
    records = privacy.get("level") == "record"
    lines = [_on_records(experiment, world, privacy)] if records else []
    lines += [_on_clients(privacy, bool(masked))] if privacy and not records else []
    if masked:
        who = "An edge server" if world.topology.edges else "The coordinator"
        lines.append(
            f"{who} reads only sums of at least {FEWEST} clients' messages, and of at least "
            f"{masked.threshold:.0%} of those with something to send. What only one client has, "
            "such as a rare class, stands alone in a sum. This holds if the protocol is followed, "
            "and it has had no outside audit."
        )
    if not privacy:
        lines.append(
            "There is no noise, and so no epsilon: the sums and the model can still give away "
            "samples, and sums over different clients can be subtracted. [privacy] bounds that."
        )
    visible = ["which clients took part and when", "how many samples each trains on"]
    if not masked:
        visible.append(
            "each client's " + ("noisy update" if records else "clipped update and loss")
        )
    elif not privacy:
        visible.append("the clients' mean loss")
    scored = "held-out samples" if experiment.data.test_share else "samples"
    visible += [f"each client's exact scores on its {scored}", "the schema"]
    lines.append(f"The coordinator still sees {', '.join(visible[:-1])}, and {visible[-1]}.")
    if privacy:
        outside = ["tuning", "other runs on the same data", "a schema that was computed from it"]
        personal = world.method.personal or world.personalises
        outside += ["personalised models and their scores"] * personal
        outside += ["the held-out samples"]
        lines.append(f"Epsilon does not cover {', '.join(outside[:-1])}, or {outside[-1]}.")
    if len(world.dataset.train):
        lines.append(
            "This run is a simulation, so this machine has all the data, and the run folder holds "
            "metrics of each client. Pass on only the exported model."
        )
    return lines


def _budget(privacy: dict[str, Any]) -> str:
    return f"ε = {privacy['epsilon']:.3g} and δ = {privacy['delta']:g}"


def _on_records(experiment: Experiment, world: World, privacy: dict[str, Any]) -> str:
    data = experiment.data
    unit = "window" if data.window else "sample"
    text = (
        f"Each training {unit} is protected from the coordinator, from the other clients and from "
        f"whoever gets the model, at {_budget(privacy)}."
    )
    if data.window:
        text += " Windows overlap, so one row is less well protected."
    if data.keep_together:
        text += f" The unit is the {unit}, and not the value of '{data.keep_together}'."
    return f"{text} For a person with k {unit}s, ε can be far more than k times as large."


def _on_clients(privacy: dict[str, Any], masked: bool) -> str:
    if not masked:
        return (
            f"Each client's whole data is protected from whoever gets the model, at "
            f"{_budget(privacy)}. It is not protected from the coordinator, which adds the noise."
        )
    return (
        "Each client's whole data is protected from the coordinator and from whoever gets the "
        f"model, at {_budget(privacy)}. The clients add the noise themselves, so each one that "
        "sides with the coordinator takes its share of the noise away."
    )
