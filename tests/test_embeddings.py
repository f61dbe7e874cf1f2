import numpy as np
import pytest
import torch
from support import run_small, small

import fedloom
from fedloom import InputError
from fedloom.data.dataset import Split
from fedloom.embeddings import cache
from fedloom.embeddings.backbones import Backbone
from fedloom.embeddings.settings import EmbeddingSettings
from fedloom.embeddings.vectors import class_means
from fedloom.models.model import Model
from fedloom.models.pretrained import starting_weights
from fedloom.models.resnet import resnet50

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(60, 1, 8, 8), dtype=np.uint8), np.arange(60) % 3


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_DATA", str(tmp_path / "data"))


def scaled(pixels):
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def test_our_resnet50_equals_a_random_one_of_transformers(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    theirs = ResNetForImageClassification(ResNetConfig(num_labels=7)).eval()
    for name, tensor in theirs.state_dict().items():
        if "normalization" in name and tensor.is_floating_point():
            tensor.add_(0.1 * torch.rand_like(tensor))
    theirs.save_pretrained(tmp_path)
    pixels = torch.rand(2, 3, 48, 48)
    with torch.no_grad():
        pooled, logits = theirs.resnet(scaled(pixels)).pooler_output, theirs(scaled(pixels)).logits
        ours = Backbone("key", str(tmp_path), 48)(pixels)
        assert (ours - pooled.flatten(1)).norm() < 1e-4 * pooled.norm()
        model = Model(resnet50(3, 7, 64, "imagenet"), (3, 32, 32), 7)
        whole = model.build(starting_weights(str(tmp_path), model)[0])
        assert (whole(scaled(pixels)) - logits).norm() < 1e-4 * logits.norm()


@pytest.mark.weights
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small"])
def test_published_weights_give_the_features_that_transformers_does(name):
    from transformers import AutoModel

    pixels = torch.rand(2, 3, 224, 224)
    with torch.no_grad():
        wanted = AutoModel.from_pretrained(name)(scaled(pixels)).pooler_output.flatten(1)
    assert (Backbone("key", name, 224)(pixels) - wanted).norm() < 1e-4 * wanted.norm()


class Counting:
    identity, size = "counting", 224

    def __init__(self, limit=1000):
        self.seen, self.limit = 0, limit

    def __call__(self, pixels):
        if self.seen >= self.limit:
            raise KeyboardInterrupt
        self.seen += len(pixels)
        return pixels.flatten(1)[:, :5]


def test_a_stopped_pass_resumes_and_images_are_known_by_their_content(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CHUNK", 16)
    split, rows = Split(*IMAGES), np.arange(60)
    with pytest.raises(KeyboardInterrupt):
        cache.embed(Counting(40), split, rows, 8)
    resumed, reordered, mended = Counting(), Counting(), Counting()
    vectors = cache.embed(resumed, split, rows, 8)
    assert resumed.seen == 28 and vectors == pytest.approx(IMAGES[0].reshape(60, -1)[:, :5] / 255)
    assert (cache.embed(reordered, split[rows[::-1]], rows[:9], 8) == vectors[:-10:-1]).all()
    assert reordered.seen == 0
    next((tmp_path / "data").rglob("*.safetensors")).write_bytes(b"cut")
    assert (cache.embed(mended, split, rows, 8) == vectors).all() and 0 < mended.seen <= 16


def test_a_run_on_frozen_features_predicts_from_images(tmp_path, tiny):
    settings = {"embedding": {"backbone": tiny, "size": 42, "features": True}}
    data = {"train": IMAGES, "test": IMAGES}
    run = run_small(tmp_path / "run", settings | {"model": {"name": "linear"}}, data=data)
    assert run.summary["parameters"] == 13 * 3 and run.summary["scaling"] == "fixed"
    labels = np.array(fedloom.predict(run, IMAGES[0]).labels).astype(int)
    assert (labels == IMAGES[1]).mean() == pytest.approx(run.summary["accuracy"])


def test_frozen_features_keep_the_targets_and_their_scaling(tmp_path, tiny):
    schema = {"targets": ["age"], "target_mean": [1000], "target_std": [2]}
    settings = {"embedding": {"backbone": tiny, "size": 32, "features": True}}
    settings |= {"task.kind": "regression", "data.schema": schema}
    run = run_small(tmp_path / "run", settings, data=(IMAGES[0], IMAGES[1] + 999.5))
    assert schema.items() <= run.details["schema"].items()
    assert np.abs(fedloom.predict(run, IMAGES[0]).columns["age"] - 1000).max() < 100


def test_own_embeddings_follow_the_sources_rows_or_the_classes(tmp_path):
    dataset = small({"data.train_limit": 30}, data=IMAGES).world.dataset
    by_class = RNG.normal(size=(3, 4))
    for vectors in by_class, by_class[IMAGES[1]]:
        np.savez(tmp_path / "own.npz", Train_Embeddings=vectors)
        means = class_means(dataset, EmbeddingSettings(backbone=str(tmp_path / "own.npz")))
        assert means == pytest.approx(by_class)
    for bad, cause in (by_class[:2], "each of the 60 training"), (by_class * np.nan, "finite"):
        np.savez(tmp_path / "own.npz", train_embeddings=bad)
        with pytest.raises(InputError, match=cause):
            class_means(dataset, EmbeddingSettings(backbone=str(tmp_path / "own.npz")))


def test_a_backbone_that_cannot_be_had_names_the_remedy(tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    split = {"partition": {"kind": "modelnet-d", "classes_per_client": 2}}
    with pytest.raises(InputError, match=r"embedding.backbone.*cannot be fetched.*give its path"):
        small(split, data=IMAGES)
    with pytest.raises(InputError, match="your own embeddings"):
        small(split, data=(RNG.normal(size=(60, 4)), IMAGES[1]))
    experiment = {"partition": split["partition"] | {"kind": "modelnet-r"}}
    notes = fedloom.partition(experiment, tmp_path / "split", data=IMAGES).summary["notes"]
    assert "measures are left out" in notes[-1]
