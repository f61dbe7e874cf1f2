import gc
import json

import pytest
import torch
from hypothesis import HealthCheck, settings
from tiny_models import Lab

from fedloom.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    """Otherwise each full garbage collection walks through all that has been imported."""
    gc.freeze()


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit status, output and errors."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture(autouse=True)
def quick_figures(request, monkeypatch):
    """Rendering a report's figures takes seconds, so only the tests that are marked do it."""
    if not request.node.get_closest_marker("renders"):
        monkeypatch.setattr("fedloom.report.page._save", lambda *_: {"png": "", "width": 1})


@pytest.fixture
def lab(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_DATA", str(tmp_path / "cache"))
    return Lab(tmp_path_factory.getbasetemp() / "models", tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a very small DINOv2."""
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=12, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]})
    )
    return str(folder)
