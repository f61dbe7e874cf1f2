import json
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from importlib.metadata import version

import pytest
import torch
from support import SMALL, SMALL_FILE, run_small, small
from torch import nn

import fedloom
import fedloom.api
from fedloom.models.catalogue import ModelSettings

NET = """\
from torch import nn
from sizes import HIDDEN

class Net(nn.Sequential):
    def __init__(self, input_shape, outputs, hidden=()):
        super().__init__(nn.Flatten(), nn.LazyLinear(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text(SMALL_FILE)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_fills_its_folder_and_opens_no_connection(cli, file, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None, raising=False)
    out = tmp_path / "out"
    status, output, errors = cli("run", file, "--out", out, "--set", "train.lr=0.2")
    assert status == 0
    assert re.search(r"round 2/2  accuracy [\d.]+%  0:00:00 left", errors)
    assert "\x1b" not in errors
    assert str(out / "report.html") in output
    saved = tomllib.loads((out / "experiment.toml").read_text())
    assert (saved["train"]["lr"], saved["train"]["epochs"], saved["seed"]) == (0.2, 1, 0)
    record = json.loads((out / "run.json").read_text())
    assert (record["fedloom_format"], record["versions"]["torch"]) == (2, version("torch"))
    again = fedloom.run(out / "experiment.toml", tmp_path / "again", progress=False)
    assert again.summary["fingerprint"] == fedloom.Run(out).summary["fingerprint"]
    assert again.summary["trainer"] == "stacked"


def test_a_terminal_gets_a_progress_bar(cli, file, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(r"━.*accuracy [\d.]+%.* left", cli("run", file, "--out", tmp_path / "out")[2])


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("round=3", "round: unknown key. Did you mean 'rounds'?"),
        ("Rounds=3", "Did you mean 'rounds'?"),
        ("lr=0.1", "lr: unknown key. Did you mean 'train.lr'?"),
        ("train.batchsize=3", "train.batchsize: unknown key. Did you mean 'batch_size'?"),
        ("method.mu=1", "method.mu: unknown key"),
        ("model.widht=1", "model.widht: unknown key"),
        ("method.name=fedavgg", "method.name: 'fedavgg' is not known. Did you mean 'fedavg'?"),
        ("model.name=lenet", "Did you mean 'lenet5'?"),
        ("partition.kind=dirichelt", "Did you mean 'dirichlet'?"),
        ("topology.graph=rnig", "topology.graph"),
        ("method=fedavg", "method: should be a table"),
        ("rounds=0", "rounds: should be greater than 0, not 0"),
        ("rounds=true", "rounds: this is not a switch"),
        ("rounds=2.5", "rounds: should be a valid integer"),
        ("train.lr=nan", "train.lr: should be a finite number"),
        ("train.lr=0,1", "train.lr: should be a valid number"),
        ("train.optimizer=lion", "train.optimizer: should be 'sgd', 'adam' or 'adamw'"),
        ("topology.edges=-1", "topology.edges: should be greater than 0"),
        ("partition.local_test=1", "partition.local_test: should be less than 1"),
        ("partition.alpha=0.1", "partition.kind: say which kind 'alpha' is meant for"),
        ("partition.clients=201", "partition.clients"),
        ("clients_per_round=5", "clients_per_round: 5 is more than the 4 clients"),
        ("data.source=nowhere.npz", "data.source: there is no file"),
        ("model.name=nets.py:Net", "model.name: there is no file"),
        ("model.head=fc9", "model.head: there is no layer 'fc9'"),
        ("rounds.every=1", "rounds.every"),
        ("rounds", "--set takes key=value"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(
    cli, file, tmp_path, assignment, message
):
    status, _, errors = cli("run", file, "--out", tmp_path / "out", "--set", assignment)
    assert (status, message in errors) == (2, True), errors
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("5", "5 edges are more than the 4 clients"),
        ("[1, 2]", "add up to 3 clients, not 4"),
        ("{north = [0, 1], south = [2]}", "client '3' is under no edge"),
        ("{north = [0, 1], south = [1, 2, 3]}", "listed twice"),
        ("{north = [0, 1, 2, 3], south = []}", "an edge needs clients"),
    ],
)
def test_bad_edges_are_refused(cli, file, tmp_path, edges, message):
    settings = "--set", "method.name=hierfavg", "--set", f"topology.edges={edges}"
    status, _, errors = cli("run", file, "--out", tmp_path / "out", *settings)
    assert (status, message in errors) == (2, True), errors


def test_broken_toml_is_shown_with_its_line(cli, file, tmp_path):
    file.write_text("rounds = 2\n[train]\nlr = 0,1\n")
    status, _, errors = cli("run", file, "--out", tmp_path / "out")
    assert status == 2
    assert "line 3" in errors
    assert "lr = 0,1" in errors


def test_a_file_as_windows_saves_it_gives_the_same_run(file, tmp_path):
    clean = fedloom.run(file, tmp_path / "a", progress=False)
    text = (
        SMALL_FILE.replace("mlp", "MLP").replace("digits", "Digits") + '[method]\nname = "FedAvg"'
    )
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert (
        fedloom.run(file, tmp_path / "b", progress=False).summary["fingerprint"]
        == clean.summary["fingerprint"]
    )


def test_running_again_resumes_extends_or_refuses(cli, file, tmp_path):
    out = tmp_path / "out"
    cli("run", file, "--out", out)
    before = contents(out)
    assert "Nothing is left to do" in cli("run", file, "--out", out, "--workers", 1)[2]
    for assignment, message in [
        ("train.lr=0.3", "train.lr was 0.05 and is now 0.3"),
        ("method.name=local", "method.name was fedavg and is now local"),
        ("rounds=1", "already reached round 2"),
        ("train.lrr=1", "unknown key"),
    ]:
        status, _, errors = cli("run", file, "--out", out, "--set", assignment)
        assert (status, message in errors) == (2, True), errors
    assert cli("run", file, "--out", out, "--restart", "--set", "train.lrr=1")[0] == 2
    assert contents(out) == before
    moved = out.rename(tmp_path / "moved")
    errors = cli("run", file, "--out", moved, "--set", "rounds=4", "--set", "evaluate.every=2")[2]
    assert "going on after round 2" in errors
    straight = fedloom.run(file, out, overrides={"rounds": 4}, progress=False)
    assert fedloom.Run(moved).summary["fingerprint"] == straight.summary["fingerprint"]
    (moved / "notes.txt").write_text("mine")
    assert cli("run", file, "--out", moved, "--set", "train.lr=0.3", "--restart")[0] == 0
    assert len(fedloom.Run(moved).metrics) == 2
    assert (moved / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_never_written(cli, file, tmp_path):
    for out in (tmp_path, file):
        assert cli("run", file, "--out", out, "--restart")[0] == 2
    assert contents(tmp_path) == {file: SMALL_FILE.encode()}


def test_a_folder_from_a_later_version_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"fedloom_format": 99}')
    with pytest.raises(fedloom.InputError, match="Upgrade fedloom"):
        run_small(tmp_path)


def test_changed_data_is_refused(tmp_path):
    data = small().world.dataset
    run_small(tmp_path, data=data)
    data.train.inputs[7, 0, 3, 3] ^= 1
    with pytest.raises(fedloom.InputError, match="the data changed"):
        run_small(tmp_path, data=data)


def test_users_code_may_move_but_not_change(cli, tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "nets.py").write_text(NET)
    (home / "sizes.py").write_text("HIDDEN = 8\n")
    (home / "e.toml").write_text(SMALL_FILE.replace('"mlp"', '"nets.py:Net"'))
    assert cli("run", home / "e.toml", "--out", tmp_path / "out")[0] == 0
    home = shutil.move(home, tmp_path / "elsewhere")
    assert cli("run", home / "e.toml", "--out", tmp_path / "out", "--set", "rounds=3")[0] == 0
    assert fedloom.Run(tmp_path / "out").summary["trainer"] == "stacked"
    (home / "sizes.py").write_text("HIDDEN = 16\n")
    status, _, errors = cli("run", home / "e.toml", "--out", tmp_path / "out")
    assert (status, "the model's code changed" in errors) == (2, True)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) if x.sum() > 0 else -x.flatten(1))


def test_a_run_says_when_it_uses_the_reference_trainer(tmp_path, capsys):
    module = Branching(64, 10)
    before = module.weight.clone()
    run = fedloom.run(fedloom.Experiment(**SMALL), tmp_path, model=module)
    assert run.summary["trainer"] == "reference"
    assert (
        "reference trainer is used, because the model branches on a tensor"
        in capsys.readouterr().err
    )
    assert torch.equal(module.weight, before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_a_missing_gpu_is_refused(cli, file, tmp_path):
    status, _, errors = cli("run", file, "--out", tmp_path / "out", "--device", "cuda")
    assert (status, "no CUDA device" in errors) == (2, True)


def test_list_shows_everything_with_its_settings(cli):
    output = cli("list")[1]
    for text in ("fedproto", "cloud_every = 1: Rounds", "resnet18", "alpha = 0.5", "digits"):
        assert text in output


def test_help_does_not_load_pytorch():
    code = "import sys, fedloom.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_models_have_their_published_sizes():
    def parameters(shape, outputs, **settings):
        return sum(p.numel() for p in ModelSettings(**settings).build(shape, outputs).parameters())

    assert parameters((1, 28, 28), 10, name="lenet5") == 61_706
    assert parameters((1, 28, 28), 10, name="mlp") == 199_210
    assert parameters((1, 28, 28), 10, name="cnn") == 1_663_370
    assert parameters((3, 224, 224), 1000, name="resnet18", stem="imagenet") == 11_689_512


def test_an_edit_to_a_function_that_a_method_calls_is_noticed(tmp_path):
    scope = {"__name__": "notebook", "FedAvg": fedloom.FedAvg}
    exec("class Mine(FedAvg):\n def descend(self, state, change): return scaled(change)", scope)
    exec("def scaled(change): return change * 2", scope)
    run_small(tmp_path, method=scope["Mine"]())
    exec("def scaled(change): return change * 3", scope)
    with pytest.raises(fedloom.InputError, match="the method's code changed"):
        run_small(tmp_path, method=scope["Mine"]())


class Careless(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)).squeeze()


def test_a_model_is_tried_on_one_sample_before_training(tmp_path):
    with pytest.raises(fedloom.InputError, match=r"into \(1, 10\).* gave \(10,\)"):
        run_small(tmp_path, model=Careless(64, 10))


@pytest.mark.parametrize("value", ["1", "[1]", '["1"]'])
def test_one_value_serves_for_a_list(cli, file, tmp_path, value):
    cli("partition", file, "--out", tmp_path / "out", "--set", f"partition.exclude={value}")
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["clients"] == ["0", "2", "3"]
