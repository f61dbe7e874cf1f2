"""From a user's files to a model that they can use: init, run, predict and export."""

import csv
import io
import json
import shutil
import tomllib

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from pytest import approx
from support import SMALL, SMALL_FILE, run_small, small
from torch import nn

import fedloom
from fedloom import InputError
from fedloom.methods import Gossip, Local

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def journey(cli, data, new, *options):
    """The README's three commands. Gives the experiment, the summary and the predictions."""
    for command in (
        ("init", data, *options),
        ("run", "experiment.toml", "--out", "run", "--set", "rounds=8", "--set", "train.lr=0.01"),
        ("predict", "run", new),
    ):
        status, output, errors = cli(*command)
        assert status == 0, errors
    with open("experiment.toml", "rb") as file, open("run/summary.json") as summary:  # noqa: PTH123
        return tomllib.load(file), json.load(summary), list(csv.DictReader(io.StringIO(output)))


def write_table(path, rows=200):
    lines = ["Patient ID,Hospital,Age,Smoker,Diagnosis"]
    for row in range(rows):
        age, smoker = RNG.integers(20, 90), RNG.choice(["yes", "no"])
        ill = "=ill" if age > 55 or smoker == "yes" else "sain é"
        lines.append(
            f"p{row // 2},{['Lyon', 'Oslo'][row % 4 // 2]},{'' if row == 5 else age},{smoker},{ill}"
        )
    path.write_text("\n".join(lines), encoding="utf-8")


def test_a_table_with_sites(cli, home):
    write_table(home / "patients.csv")
    (home / "new.csv").write_text("smoker;age\nno;25,5\nYes;30\nno;85\nno;\n")
    experiment, summary, rows = journey(cli, "patients.csv", "new.csv")
    assert experiment["partition"] == {"kind": "group"}
    assert (summary["clients"], summary["scaling"]) == (2, "fixed")
    assert [row["label"] for row in rows[:3]] == ["sain é", "'=ill", "'=ill"]
    assert list(rows[0]) == ["id", "label", "p_=ill", "p_sain é"]
    errors = cli("run", "experiment.toml", "--out", "other", "--set", "data.ignore=age")[2]
    assert "'age' is an input in data.schema.columns" in errors
    assert cli("export", "run", "--out", "model.pt2")[0] == 0
    described = {"schema.json": ""}
    program = torch.export.load("model.pt2", extra_files=described).module()
    assert [c["name"] for c in json.loads(described["schema.json"])["columns"]] == ["Age", "Smoker"]
    cells = torch.tensor([[25.5, 0], [30, 1], [85, 0], [torch.nan, 0]])
    assert program(cells)[:, 0].tolist() == approx([float(row["p_=ill"]) for row in rows], abs=1e-5)


def test_a_tables_computed_encoding_is_saved_with_the_run(home):
    write_table(home / "patients.csv")
    data = {
        "source": "patients.csv",
        "label": "diagnosis",
        "group": "hospital",
        "ignore": ["patient id"],
    }
    run = fedloom.run({"data": data, "train": {"epochs": 5}}, "run", progress=False)
    assert run.summary["scaling"] == "computed from all clients"
    assert run.details["schema"]["mean"][0] == approx(55, abs=5)
    assert set(run.details["schema"]["mean"][1:]) == {0}
    (home / "patients.csv").unlink()
    (home / "new.csv").write_text("Age,Smoker\n25,no\n85,no\n")
    assert fedloom.predict(run, "new.csv", client="lyon").labels == ["sain é", "=ill"]


def draw(path, bright):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = RNG.integers(0, 60, (*RNG.integers(14, 20, 2), 3), np.uint8)
    pixels[..., bright] += 180
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize("listed", [False, True])
def test_image_files_in_folders_or_listed_in_a_table(cli, home, listed):
    lines = ["file,label"]
    for row in range(60):
        name = f"pictures/{['red', 'green'][row % 2]}/{row}.{['png', 'JPG', 'png'][row % 3]}"
        draw(home / name, row % 2)
        lines.append(f"{name},{['red', 'green'][row % 2]}")
    (home / "list.csv").write_text("\n".join(lines))
    draw(home / "new/a.png", 0)
    draw(home / "new/more/b.jpeg", 1)
    _, _, rows = journey(cli, "list.csv" if listed else "pictures", "new")
    assert [(row["id"], row["label"]) for row in rows] == [
        ("a.png", "red"),
        ("more/b.jpeg", "green"),
    ]
    assert fedloom.predict("run", "new/a.png").labels == ["red"]


def test_sensor_windows_with_a_client_for_each_subject(cli):
    labels = np.arange(120) % 2
    windows = RNG.normal(size=(120, 32, 3)) * (1 + 4 * labels[:, None, None]) + 9.8
    np.savez(
        "watch.npz",
        features=windows.astype(np.float16),
        labels=labels,
        groups=1600 + np.arange(120) // 30,
    )
    experiment, summary, rows = journey(cli, "watch.npz", "watch.npz")
    assert (experiment["model"]["name"], summary["clients"], summary["trainer"]) == (
        "cnn1d",
        4,
        "stacked",
    )
    assert np.mean([int(row["label"]) for row in rows] == labels) > 0.95


def test_init_never_overwrites(cli, home):
    (home / "experiment.toml").write_text("mine")
    assert cli("init", "digits")[0] == 2
    assert (home / "experiment.toml").read_text() == "mine"


def test_predictions_and_exports_are_the_model_that_was_evaluated(home):
    settings = {"model": {"name": "resnet18", "width": 2}, "train": {"lr": 0.01, "batch_size": 25}}
    run, test = run_small(home / "run", settings), small(settings).world.dataset.test
    predicted = fedloom.predict(run, test.inputs)
    assert np.mean(predicted.probabilities.argmax(1) == test.labels) == run.summary["accuracy"]
    program = torch.export.load(fedloom.export(run, "model.pt2")).module()
    for count in (1, 100):
        ours = program(torch.from_numpy(test.inputs[:count])).detach()
        assert np.allclose(ours, predicted.probabilities[:count], atol=1e-5)
    content = (home / "model.pt2").read_bytes()
    assert b"/fedloom/" not in content
    weights = safetensors.torch.load_file(fedloom.export(run, "model.safetensors"))
    torch.testing.assert_close(weights, safetensors.torch.load_file("run/model.safetensors"))


@pytest.mark.parametrize("method", [Local(), Gossip()])
def test_a_personal_model_needs_its_client(home, method):
    settings = {"partition.kind": "dirichlet", "partition.local_test": 0.3, "clients_per_round": 1}
    run, world = run_small(home / "run", settings, method=method), small(settings).world
    for name, rows in world.clients.local_test.items():
        own = world.dataset.train[rows]
        right = (
            fedloom.predict(run, own.inputs, client=int(name)).probabilities.argmax(1) == own.labels
        )
        assert right.mean() == run.details["client_accuracy"][name]
    with pytest.raises(InputError, match="Choose one with --client: 0, 1, 2, 3"):
        fedloom.export(run, "model.pt2")
    with pytest.raises(InputError, match="there is no client '4'"):
        fedloom.predict(run, own.inputs, client=4)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.zeros((2, 9, 9), np.uint8), r"\(9, 9\), but the model takes \(1, 8, 8\)"),
        (np.zeros((2, 8, 8)), "raw pixels of uint8"),
        (np.zeros((0, 8, 8), np.uint8), "no samples"),
        ("absent.npz", "no file or folder"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(home, inputs, cause):
    with pytest.raises(InputError, match=cause):
        fedloom.predict(run_small(home / "run"), inputs)


NET = """\
from torch import nn

class Net(nn.Sequential):
    def __init__(self, input_shape, outputs, hidden, pixels=64):
        super().__init__(nn.Flatten(), nn.Linear(pixels, hidden[0]), nn.Linear(hidden[0], outputs))
"""


def test_a_moved_run_predicts_with_the_users_model_after_their_file_is_gone(home):
    (home / "nets.py").write_text(NET)
    (home / "e.toml").write_text(SMALL_FILE.replace("mlp", "nets.py:Net"))
    image = np.ones((8, 8), np.uint8)
    before = fedloom.predict(fedloom.run("e.toml", "run", progress=False), image)
    with pytest.raises(InputError, match=r"shape \(2, 1, 8, 8\).*2x64 and 784x16"):
        fedloom.run("e.toml", "other", overrides={"model.pixels": 784})
    (home / "nets.py").unlink()
    assert np.array_equal(
        fedloom.predict(shutil.move("run", "moved"), image).probabilities, before.probabilities
    )


def test_a_module_from_python_must_fit_and_is_asked_for_again(home):
    with pytest.raises(InputError, match=r"into \(2, 10\).* gave \(2, 7\)"):
        fedloom.run(SMALL, "run", model=nn.Sequential(nn.Flatten(), nn.Linear(64, 7)))
    module, image = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), np.ones((8, 8), np.uint8)
    run = run_small(home / "run", model=module)
    with pytest.raises(InputError, match="Pass it again"):
        fedloom.predict(run, image)
    module.load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    expected = module(torch.ones(1, 64) / 255).softmax(1).detach()
    assert np.allclose(fedloom.predict(run, image, model=module).probabilities, expected)


def test_starting_weights_are_adapted_or_refused(home):
    settings = {"name": "resnet18", "width": 2, "stem": "imagenet"}
    published = fedloom.Experiment(model=settings).model.build((3, 64, 64), 1000).state_dict()
    safetensors.torch.save_file(published, "published.safetensors")
    settings["weights"] = "published.safetensors"
    world = small({"model": settings}).world
    assert torch.equal(
        world.model.initial["layer4.1.conv2.weight"], published["layer4.1.conv2.weight"]
    )
    assert torch.equal(world.model.initial["conv1.weight"], published["conv1.weight"].sum(1, True))
    assert "The head, fc, starts afresh" in world.notes[0]
    with pytest.raises(
        InputError, match=r"\(2, 3, 7, 7\) in .* \(2, 1, 3, 3\) in the model.*imagenet"
    ):
        small({"model": settings | {"stem": "small"}})
    torch.save(published, "published.pt")
    with pytest.raises(InputError, match="Pickled weights are never loaded"):
        small({"model": settings | {"weights": "published.pt"}})


def test_weights_from_the_hub_are_asked_for_by_name(home, monkeypatch):
    import huggingface_hub

    trained, asked = run_small(home / "run").path / "model.safetensors", []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *name: asked.append(name) or trained
    )
    initial = small({"model.weights": "someone/net"}).world.model.initial
    assert asked == [("someone/net", "model.safetensors")]
    torch.testing.assert_close(dict(initial), safetensors.torch.load_file(trained))


def test_predict_reads_exported_weights_with_their_encoding(cli, home):
    write_table(home / "patients.csv")
    journey(cli, "patients.csv", "patients.csv")
    cli("export", "run", "--out", "model.safetensors")
    assert (
        cli("predict", "model.safetensors", "patients.csv")[:2]
        == cli("predict", "run", "patients.csv")[:2]
    )
    status, _, errors = cli("predict", "patients.csv", "patients.csv")
    assert (status, "neither a run folder nor" in errors) == (2, True)
