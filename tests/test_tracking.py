"""Tracking services get each round once, whatever happens to the run or to them."""

import json
import os
import re
import struct
import sys
import threading
from contextlib import suppress

import psutil
import pytest
from support import SMALL, SMALL_FILE, Notes, run_small
from wandb_server import wandb_server

import fedloom
from fedloom import InputError
from fedloom.engine.world import Pace
from fedloom.errors import Diverged
from fedloom.report.tracking import TRACKERS, tracked
from fedloom.report.tracking.tracker import Tracker


class Killed(BaseException):
    pass


class Killer(Notes):
    def __init__(self, last):
        super().__init__()
        self.last = last

    def round(self, line):
        if line["round"] == self.last:
            raise Killed


def launch(out, service, rounds, killed_in=None, **world):
    with suppress(Killed), tracked(notes := Killer(killed_in), [service], out) as observer:
        run_small(out, {"rounds": rounds}, world, observer)
    assert "has stopped" not in notes.text, notes.text
    return notes.text


def eventful(out, service):
    """A run that is killed twice, extended and reused. Returns what its log must hold."""
    launch(out, service, 5, killed_in=4, pace=Pace(checkpoint_seconds=1000))
    launch(out, service, 5, killed_in=4, pace=Pace(checkpoint_seconds=0))
    launch(out, service, 5)
    # These rounds are checkpointed and never sent.
    run_small(out, {"rounds": 6})
    launch(out, service, 7)
    assert "Nothing is left to do" in launch(out, service, 7)
    run = fedloom.Run(out)
    return run, [(line["round"], pytest.approx(line["loss"])) for line in run.metrics]


def scalars(folder, tag):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    events = reader.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


def test_tensorboard_has_each_round_once_and_nothing_stays_open(tmp_path):
    pytest.importorskip("tensorboard")
    threads = set(threading.enumerate())
    run, expected = eventful(tmp_path, "tensorboard")
    assert set(threading.enumerate()) <= threads
    assert not [f for f in psutil.Process(os.getpid()).open_files() if "tfevents" in f.path]
    assert scalars(tmp_path, "loss") == expected
    assert scalars(tmp_path, "final/loss") == [(7, pytest.approx(run.summary["loss"]))]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--tensorboard"], ["--track", "TensorBoard"]])
def test_the_flags(tmp_path, cli, flags):
    (file := tmp_path / "e.toml").write_text(SMALL_FILE)
    assert cli("run", file, "--out", tmp_path / "a", "--workers", 1, *flags)[0] == 0
    assert len(scalars(tmp_path / "a", "accuracy")) == 2


@pytest.fixture
def flaky(monkeypatch):
    class Flaky(Tracker):
        service, place, steps, fails = "Flaky", "memory", [], False

        def open(self, run):
            return max(self.steps, default=0)

        def log(self, rounds):
            if self.fails and self.steps:
                raise ConnectionError("the server is down")
            self.steps += rounds

        def close(self, rounds, results):
            pass

    monkeypatch.setitem(TRACKERS, "flaky", Flaky)
    return Flaky


def test_a_service_that_fails_costs_no_training_and_catches_up(tmp_path, flaky):
    flaky.fails = True
    with tracked(notes := Notes(), ["flaky"], tmp_path) as observer:
        assert run_small(tmp_path, {"rounds": 3}, observer=observer).summary["rounds"] == 3
    assert flaky.steps == [1] and notes.text.count("the server is down") == 1
    flaky.fails = False
    launch(tmp_path, "flaky", 3)
    assert flaky.steps == [1, 2, 3]


def test_the_rounds_before_a_divergence_are_logged(tmp_path, flaky):
    class Diverging(Notes):
        def round(self, line):
            if line["round"] == 4:
                raise Diverged("Training diverged.")

    with pytest.raises(Diverged), tracked(Diverging(), ["flaky"], tmp_path) as observer:
        run_small(tmp_path, {"rounds": 5}, observer=observer)
    assert flaky.steps == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "module", "words"),
    [
        ("tensorboard", "tensorboard.compat.proto.event_pb2", 'pip install "tensorboard'),
        ("mlflow", "mlflow.entities", 'pip install "alembic'),
        ("wandb", "wandb", 'pip install "wandb'),
        ("mlflw", "none", "mlflow"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, tmp_path, name, module, words):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=re.escape(words)):
        fedloom.run(SMALL, tmp_path / "a", track=[name])
    assert not list(tmp_path.iterdir())


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Whatever the developer's own settings are, nothing leaves this machine."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.chdir(tmp_path)
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def mlflow_runs():
    client = sys.modules["mlflow"].MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name("fedloom").experiment_id])


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_round_once(tmp_path, environment):
    run, expected = eventful(tmp_path / "a", "mlflow")
    client, [own] = mlflow_runs()
    history = client.get_metric_history(own.info.run_id, "loss")
    assert sorted((each.step, each.value) for each in history) == expected
    assert own.info.status == "FINISHED" and own.data.metrics["final/f1"] == run.summary["f1"]
    assert (own.data.params["rounds"], own.data.tags["rounds"]) == ("5", "7")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    moved = run.path.rename(tmp_path / "moved")
    launch(moved, "mlflow", 8)
    assert len(mlflow_runs()[1]) == 1
    fedloom.run(SMALL, moved, restart=True, track=["mlflow"], workers=1, progress=False)
    assert len(mlflow_runs()[1]) == 2


@pytest.mark.slow
def test_mlflow_takes_any_name_and_many_rounds(tmp_path, environment):
    from fedloom.report.tracking.tracker import Subject

    tracker, run = TRACKERS["mlflow"](), Subject(tmp_path, "1", "a", "a", {"edges.<é>": "x" * 9000})
    assert tracker.open(run) == 0
    tracker.log({n: {"../top 5% (é)": n, "loss": float("nan")} for n in range(1, 801)})
    assert tracker.open(run) == 800
    client, [own] = mlflow_runs()
    assert len(client.get_metric_history(own.info.run_id, "top 5_ _é_")) == 800


def offline_records(file):
    """The file has a header of 7 bytes, and then LevelDB's log format in blocks of 32 KiB."""
    record = sys.modules["wandb.proto.wandb_internal_pb2"].Record
    data, at, pieces = file.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record.FromString(pieces)
            pieces = b""


def offline_history(folder):
    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(offline_records(file))
    assert {each.WhichOneof("record_type") for each in records}.isdisjoint(("stats", "output_raw"))
    items = (each.history.item for each in records if each.HasField("history"))
    return [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in items]


@pytest.mark.slow
def test_wandb_offline_has_one_log_with_each_round_once(tmp_path, environment):
    _, expected = eventful(tmp_path / "a", "wandb")
    assert [(row["_step"], row["loss"]) for row in offline_history(tmp_path / "a")] == expected
    [core] = [child for child in psutil.Process().children() if "wandb-core" in child.name()]
    assert "--no-observability" in core.cmdline()


@pytest.mark.slow
def test_wandb_online_resumes_one_run(tmp_path, environment, monkeypatch):
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        _, expected = eventful(tmp_path / "a", "wandb")
        sys.modules["wandb"].teardown()
    [(name, lines)] = server.history.items()
    assert [(row["_step"], row["loss"]) for row in map(json.loads, lines)] == expected
    assert server.paths == {"/graphql", f"/files/lab/fedloom/{name}/file_stream"}


@pytest.mark.slow
def test_each_run_of_a_comparison_is_tracked_with_forked_workers(tmp_path, environment):
    options = {"methods": ["fedavg", "local"], "seeds": 2, "workers": 2, "progress": False}
    fedloom.compare(SMALL, tmp_path / "study", track=list(TRACKERS), **options)
    folders, runs = list(tmp_path.glob("study/runs/*/*")), mlflow_runs()[1]
    assert {run.info.run_name for run in runs} == {f"{f.parent.name}/{f.name}" for f in folders}
    assert len(runs) == 4 and {run.data.tags["group"] for run in runs} == {"study"}
    assert all(len(offline_history(f)) == len(scalars(f, "loss")) == 2 for f in folders)
