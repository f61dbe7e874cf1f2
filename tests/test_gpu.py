"""What a GPU must do. Each test also runs on the CPU, which checks the test where there is none."""

import pytest
import torch
from bench import FAST
from safetensors.torch import load_file
from support import SMALL
from torch import nn

import fedloom
from fedloom.data.dataset import Split
from fedloom.embeddings import cache
from fedloom.embeddings.backbones import Backbone

pytestmark = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)


class Sequences(nn.Module):
    """Reads an image's rows."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(8, 10)

    def forward(self, x):
        y = self.layer(x.flatten(1, 2))
        return self.head((y[0] if isinstance(self.layer, nn.LSTM) else y).mean(1))


def convolutional(norm):
    layers = nn.Conv2d(1, 8, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


MODELS = {
    "batch-norm": lambda: convolutional(nn.BatchNorm2d(8)),
    "group-norm": lambda: convolutional(nn.GroupNorm(2, 8)),
    "lstm": lambda: Sequences(nn.LSTM(8, 8, batch_first=True)),
    "encoder": lambda: Sequences(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
}
# Large enough to be kept in the GPU's memory.
DATA = (
    torch.rand(6000, 1, 8, 8, generator=torch.Generator().manual_seed(0)),
    torch.arange(6000) % 10,
)


def trained(out, device, build, **overrides):
    torch.manual_seed(0)
    experiment = {"rounds": 2, "partition": {"clients": 4}, "train": {"steps": 3, "lr": 0.05}}
    options = {"overrides": overrides, "device": device, "progress": False}
    run = fedloom.run(experiment, out, data=DATA, model=build(), **options)
    assert run.summary["device"] == device
    return run


def weights_of(run):
    return load_file(run.path / "model.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_the_fast_trainer_runs_equals_the_reference_and_resumes_exactly(tmp_path, device, name):
    fast = trained(tmp_path / "fast", device, MODELS[name])
    plain = trained(tmp_path / "plain", device, MODELS[name], **{"train.trainer": "reference"})
    expected = FAST if (device, name) == ("cpu", "group-norm") else "vectorised"
    assert [run.summary["plan"]["backend"] for run in (fast, plain)] == [expected, "reference"]
    torch.testing.assert_close(weights_of(fast), weights_of(plain), atol=1e-4, rtol=1e-3)
    trained(tmp_path / "resumed", device, MODELS[name], rounds=1)
    resumed = trained(tmp_path / "resumed", device, MODELS[name])
    assert resumed.summary["fingerprint"] == fast.summary["fingerprint"]


@pytest.mark.parametrize(
    "name", ["fedprox", "scaffold", "fedproto", "drdfl", "hfedsn", "fedfbd", "pkd"]
)
def test_a_method_scores_as_on_the_cpus_reference_trainer(tmp_path, device, name):
    settings = {"method.name": name, "rounds": 6} | (
        {"topology.edges": 2} if name == "hfedsn" else {}
    )
    ours, plain = (
        fedloom.run(
            SMALL, tmp_path / trainer, overrides=settings | {"train.trainer": trainer}, device=place
        )
        for trainer, place in (("stacked", device), ("reference", "cpu"))
    )
    assert ours.summary["trainer"] == "stacked" and ours.summary["device"] == device
    # A GPU draws other noise.
    assert ours.summary["accuracy"] == pytest.approx(plain.summary["accuracy"], abs=0.1)


def test_dp_sgd_trains_on_the_device(tmp_path, device):
    schema = {"classes": list("0123456789"), "shape": [1, 8, 8], "mean": [0], "std": [1]}
    private = {"privacy": {"level": "record", "noise": 1.0, "clip": 1.0}, "data.schema": schema}
    run = trained(tmp_path, device, MODELS["group-norm"], **private)
    assert run.summary["trainer"] == "stacked" and run.summary["privacy"]["epsilon"] > 0


def test_embeddings_are_the_cpus(tmp_path, monkeypatch, device, tiny):
    monkeypatch.setenv("FEDLOOM_DATA", str(tmp_path))
    images, labels = (255 * DATA[0][:60]).byte(), DATA[1][:60].numpy()
    backbone, pixels = Backbone("backbone", tiny, 56), images / 255
    with cache.embedding_on(torch.device(device)):
        vectors = cache.embed(backbone, Split(images.numpy(), labels), torch.arange(60).numpy(), 8)
    torch.testing.assert_close(torch.from_numpy(vectors), backbone(pixels), atol=1e-4, rtol=1e-3)
