"""What a stated epsilon rests on: a schema that is public, and a record of every release."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.data.catalogue import in_catalogue
from fedloom.data.prepare import NONE_HELD_OUT
from fedloom.engine.releases import COPIES, ReleaseLog
from fedloom.engine.world import World
from fedloom.errors import RunError
from fedloom.experiment.checkpoints import Checkpoints
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.settings import Experiment

SCORED_IN_THE_CLEAR = (
    "With nothing held out, the training samples would be scored, with no noise. Set "
    "data.test_share above 0."
)


def leaks(experiment: Experiment, world: World) -> str:
    """What shapes the model and was inferred from the clients' data, with the remedy, or ""."""
    data, dataset = experiment.data, world.dataset
    schema, declared = dataset.schema, data.declared
    source = data.source if isinstance(data.source, str) else ""
    records = experiment.privacy and experiment.privacy.level == "record"
    if records and NONE_HELD_OUT in dataset.notes:
        return SCORED_IN_THE_CLEAR
    if records and (np.bincount(np.concatenate([*world.clients.train.values()])) > 1).any():
        return (
            "Some samples are at several clients, and would spend the budget of each. Choose a "
            "partition whose clients do not overlap."
        )
    if not len(dataset.train) or (in_catalogue(source) and not schema.unscaled):
        # Sites agree on a declared schema beforehand, and a published data set's is public.
        return ""
    keys = list(dataset.learnt)
    # Image files are resized to their median size, in colour or at 16 bits if any one is.
    if (schema.bits or schema.embedded) and (data.image or not Path(source).is_file()):
        keys += [key for key in ("shape", "bits") if getattr(declared, key) is None]
    # Rows of 0 and 1 are one-hot classes, unless any client has a row with more labels or none.
    in_rows = schema.task == "multi-label" or any("as one-hot" in note for note in dataset.notes)
    keys += ["task"] * (in_rows and data.one_hot and declared.task is None)
    keys += schema.unscaled
    found = []
    if keys:
        found.append(
            f"The model's {', '.join(keys)} would be inferred from the clients' data, and would "
            f"give it away. Declare {', '.join(f'data.schema.{key}' for key in keys)}, from public "
            "knowledge."
        )
    if data.train_limit and experiment.partition.kind == "group":
        found.append(
            "data.train_limit draws from all clients at once, so one client's data decides which "
            "rows the others train on. Remove this key."
        )
    return " ".join(found)


def check_secret(
    folder: RunFolder, checkpoints: Checkpoints, simulated_dp_sgd: bool, note: Callable[[str], None]
) -> None:
    """Of a private run that has begun, and whose key is about to be replaced if it is lost."""
    if not (fault := folder.secret_fault()):
        return
    if simulated_dp_sgd:
        raise RunError(
            f"{fault}, so steps that are repeated would spend budget uncounted. Restore it from a "
            "copy, or start again with --restart."
        )
    if checkpoints.progress.cursor:
        raise RunError(
            f"{fault}, and it has chosen the clients of a round that is half done. Restore it from "
            "a copy, or start again with --restart."
        )
    note(f"{fault}. A new key is drawn, so any round that is repeated spends more budget.")


def release_log(
    folder: RunFolder, record: dict[str, Any], checkpoints: Checkpoints, note: Callable[[str], None]
) -> ReleaseLog:
    """A private run's log. It is begun only where none can have been lost."""
    files, old = folder.files, record["fedloom_format"] == 1
    progress, least = checkpoints.progress, checkpoints.notebook.releases
    there = any(name in files.sums or (folder.path / name).exists() for name in COPIES)
    if not (there or least or (progress.rounds and not old)):
        kept_key, earlier = not folder.secret_fault(), 0
        # On one machine with the same key, a repeated round gives the very same release.
        if old and ("sites" in record["digests"] or not kept_key):
            unfinished = not (folder.path / "summary.json").exists()
            earlier = max(progress.rounds, _last_logged(folder.path)) + unfinished
        header = {"first_noise_by_round": kept_key, "begun_after": earlier}
        entries = ({"round": number, "sum": None} for number in range(1, earlier + 1))
        ReleaseLog.create(folder.path, header, entries)
    log = ReleaseLog(folder.path, least, note)
    if not files.sums.keys() >= set(COPIES):
        files.update(dict.fromkeys(COPIES))
    return log


def _last_logged(path: Path) -> int:
    last = 0
    with suppress(FileNotFoundError, ValueError, KeyError):
        for line in (path / "metrics.jsonl").read_bytes().splitlines():
            last = json.loads(line)["round"]
    return last
