"""The engine's invariants, as checks. Each raises `AssertionError`, or says what it found."""

import json
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedloom.conformance.trial import Crash, CrashAtSecondSave, Trial
from fedloom.conformance.watched import TOLERANCE
from fedloom.engine.world import Pace
from fedloom.experiment.hosts import Host
from fedloom.experiment.results import Run
from fedloom.experiment.runner import execute
from fedloom.keys import Key, seeded

_MOST_NUMBERS = 200
"""In a phase's arguments. That is room for a matrix over the clients, and not for a model."""


def _expect(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def only_messages_cross_nodes(trial: Trial) -> str:
    _expect(
        trial.is_plain(trial.run(trial.assembly(strict=True))),
        "The result changes when each node gets its own copy of everything. Does a step change a "
        "tensor in place, or keep something outside node.state?",
    )
    return "Passed: only messages cross between nodes."


def every_byte_is_counted(trial: Trial) -> str:
    """Against the messages themselves, which are encoded as they leave their nodes."""
    watched = trial.watched
    wire, logged = watched.wire, Counter[tuple[int, str, str, str]]()
    for line in watched.lines:
        logged[line["round"], line["channel"], line["from"], line["to"]] += line["bytes"]
    for link in sorted(wire.sent.keys() | logged.keys()):
        _expect(
            wire.sent[link] == logged[link],
            "In round {}, on '{}' from {} to {}, ".format(*link)
            + f"{wire.sent[link]:,} bytes were sent, and the log has {logged[link]:,}.",
        )
    for channel, sender, receiver in sorted(wire.arrived - {link[1:] for link in logged}):
        raise AssertionError(
            f"A message on '{channel}' from {sender} reached {receiver} uncounted."
        )
    for step, numbers in wire.instructions.items():
        _expect(
            numbers <= _MOST_NUMBERS,
            f"The arguments of the phase {step} hold {numbers:,} numbers, which are not counted "
            "as communication. Send them as a message.",
        )
    run = trial.plain
    lines = [json.loads(line) for line in (run.path / "ledger.jsonl").read_bytes().splitlines()]
    scaling = sum(line["bytes"] for line in lines if not line["round"])
    nodes = run.details["bytes_by_node"].values()
    totals = [sum(line["bytes"] for line in lines), run.summary["bytes"]["total"]]
    totals += [sum(node[side] for node in nodes) for side in ("sent", "received")]
    # Secret sampling gives each run other clients, and so other traffic.
    totals += [] if trial.assembly().experiment.privacy else [wire.sent.total() + scaling]
    _expect(len(set(totals)) == 1, f"The run's totals of bytes disagree: {totals}")
    return f"Passed: the communication log has each of the {wire.sent.total():,} bytes sent."


def randomness_is_keyed(trial: Trial) -> str:
    with seeded(Key()("another state of the global generators")):
        # With overrides, even empty ones, the model is built anew under these generators.
        other = trial.run(trial.assembly({}, pace=Pace(wave=2)), workers=2)
    _expect(
        trial.is_plain(other),
        "The result depends on the workers, or on a global generator. Draw from node.key, "
        "net.rng or the batch, and keep all state in node.state.",
    )
    reseeded = trial.run(trial.assembly({"seed": 1})).summary["fingerprint"]
    _expect(reseeded != trial.plain.summary["fingerprint"], "The seed changes nothing.")
    return "Passed: the result depends on the seed, and not on workers or global generators."


def state_is_explicit(trial: Trial) -> str:
    """The run crashes again and again, also within phases, with all that can be on disk there."""
    folder, pace = trial.folder(), Pace(checkpoint_seconds=0, memory_budget=0, wave=3)
    while not (folder / "summary.json").exists():
        with suppress(Crash):
            execute(trial.assembly(pace=pace), folder, CrashAtSecondSave(), Host(1))
    _expect(
        trial.is_plain(Run(folder)),
        "A resumed run ends differently. Is something kept outside node.state?",
    )
    return "Passed: an interrupted run resumes to the same result."


def more_rounds_go_on(trial: Trial) -> str:
    more = {"rounds": trial.plain.summary["rounds"] + 2}
    finished, interrupted = trial.folder(), trial.folder()
    shutil.copytree(trial.plain.path, finished, dirs_exist_ok=True)
    with suppress(Crash):
        pace = Pace(checkpoint_seconds=0)
        execute(trial.assembly(pace=pace), interrupted, CrashAtSecondSave(), Host(1))
    runs = [trial.run(trial.assembly(more), folder=folder) for folder in (finished, interrupted)]
    _expect(
        len({(run.summary["fingerprint"], run.summary["bytes"]["total"]) for run in runs}) == 1,
        "A finished run that is extended differs from one that was never finished. Is something "
        "kept outside node.state?",
    )
    return "Passed: a finished run goes on for more rounds."


def fast_path_equals_plain(trial: Trial) -> str:
    """Request by request, because over a run rounding can tip a sampled bit, and then grow."""
    trainer = trial.watched.trainer
    gap = max(trainer.gaps, default=0.0)
    _expect(gap < TOLERANCE, f"The two trainers disagree, by up to {gap:.2%} of a client's update.")
    if "reference" in trainer.used:
        reason = trainer.used["reference"] or "train.trainer asks for it"
        return f"Note: the reference trainer is used, because {reason}."
    if not trainer.gaps:
        return "Note: no step yields Fit, so the clients train one at a time."
    return f"Passed: the fast trainer agrees with the reference on {len(trainer.gaps)} requests."


def held_out_data_decides_nothing(trial: Trial) -> str:
    """The test set and the clients' test shares get other labels and inputs."""
    world = trial.assembly().world
    train, test = world.dataset.train, world.dataset.test
    inputs, labels = train.inputs[:].copy(), train.labels.copy()
    for rows in world.clients.local_test.values():
        inputs[rows], labels[rows] = train.inputs[:1], train.labels[0]
    dataset = replace(
        world.dataset,
        train=replace(train, inputs=inputs, labels=labels),
        test=replace(test, labels=np.roll(test.labels, 1, 0)),
    )
    other = trial.run(trial.assembly({"evaluate.every": 1}, dataset=dataset)).summary
    same = other["fingerprint"] == trial.plain.summary["fingerprint"]
    _expect(same, "The model depends on test data, or on when it is evaluated.")
    return "Passed: test data has no influence on the model."


def training_lowers_the_loss(trial: Trial) -> str:
    experiment = trial.assembly().experiment
    if experiment.attack or experiment.privacy:
        return "Note: under an attack or privacy noise, the training loss is not checked."
    losses = trial.watched.losses
    course, changes = ", ".join(f"{loss:.3f}" for loss in losses), np.diff(losses)
    # One rise proves nothing: a predictor may start elsewhere, or a stage may rescale it.
    rising = (changes > 0).sum() > max(1, (changes < 0).sum())
    _expect(
        not (rising and losses[-1] > losses[0]),
        f"The loss on the training data rises from round to round: {course}. Does an update have "
        "the wrong sign, or is train.lr too high?",
    )
    if losses[-1] < losses[0]:
        return f"Passed: the training loss falls from {losses[0]:.3f} to {losses[-1]:.3f}."
    return f"Note: the training loss does not fall in these few rounds: {course}."


def plain_loops_train_in_training_mode(trial: Trial) -> str:
    """Only a note, because a teacher or a Fisher matrix rightly uses evaluation mode."""
    return "".join(
        f"Note: the step {step} takes gradients through a module in evaluation mode, where "
        "dropout is off and BatchNorm learns no statistics. To train it, call "
        "model.build(weights).train().\n"
        for step in sorted(trial.watched.in_evaluation_mode)
    ).strip()


CHECKS: tuple[Callable[[Trial], str], ...] = (
    only_messages_cross_nodes,
    every_byte_is_counted,
    randomness_is_keyed,
    state_is_explicit,
    more_rounds_go_on,
    fast_path_equals_plain,
    held_out_data_decides_nothing,
    training_lowers_the_loss,
    plain_loops_train_in_training_mode,
)
