"""Fine-tuning through transformers and peft, on tiny random models."""

import json
import pickle
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from pytest import approx
from support import ledger_of
from tiny_models import WORDS, pictures, sentences, tiny

import fedloom
from fedloom import InputError
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import read_experiment
from fedloom.models.base import base_tensors
from fedloom.runtimes import children
from fedloom.runtimes.packing import for_a_cluster, for_this_machine

TEXTS = list(sentences().text[:5])
slow = pytest.mark.slow


def world_of(lab, *which, **overrides):
    return assemble(read_experiment(lab.experiment(*which), overrides), Given()).world


def as_the_readme_says(folder, monkeypatch, **inputs):
    """With these inputs in the place of the example's first line."""
    loading, using = re.findall(
        "```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL
    )
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    monkeypatch.chdir(folder)
    exec(loading + using.partition("\n")[2], inputs)
    return inputs


def test_only_the_adapter_is_trained_sent_and_saved(lab):
    run = lab.run(rounds=8, train__epochs=4, partition__kind="iid")
    # Rank 2 on four square layers, and on two of 16 by 32; then the head.
    count = 2 * (4 * (16 + 16) + 2 * (16 + 32)) + 3 * 17
    assert run.summary["parameters"] == count and run.summary["accuracy"] > 0.8
    for name in "start.safetensors", "model.safetensors":
        saved = safetensors.torch.load_file(run.path / name)
        assert sum(t.numel() for t in saved.values() if t.is_floating_point()) == count
    assert 4 * count < run.summary["bytes"]["total"] / (2 * 3 * 8) < 4 * count + 2000
    pinned = json.loads((run.path / "run.json").read_text())["settings"]["model"]["sha256"]
    assert bytes(saved["base_sha256"].tolist()).hex() == pinned
    assert fedloom.predict(run, ["soup and bread", "rain and snow"]).labels == ["food", "sky"]


EXPORTS = [
    ("bert", "topic", "lora", False, {}),
    ("distilbert", "cost", "head", False, {}),
    ("vit", "pictures", "lora", False, {"model__size": 16, "adapter__head_scale": 10}),
    pytest.param("bert", "cost", "lora", True, {"adapter__head_scale": 3}, marks=slow),
    pytest.param("bert", "topic", None, False, {}, marks=slow),
    pytest.param("bert", "topic", "lora", False, {"method__name": "ffa-lora"}, marks=slow),
    pytest.param(
        "bert",
        "topic",
        "lora",
        False,
        {"method__name": "class-bias", "partition__validation": 0.3},
        marks=slow,
    ),
    pytest.param("distilbert", "topic", "lora", False, {"adapter__targets": ["q_lin"]}, marks=slow),
    pytest.param("masked", "topic", "lora", False, {}, marks=slow),
    pytest.param("gpt2", "topic", "lora", False, {"method__name": "fedex-lora"}, marks=slow),
    pytest.param("gpt2", "topic", "head", True, {}, marks=slow),
    pytest.param("resnet", "pictures", "lora", False, {}, marks=slow),
    pytest.param("resnet", "pictures", "lora", True, {"method__name": "fedex-lora"}, marks=slow),
    pytest.param("resnet", "pictures", "head", False, {}, marks=slow),
]


@pytest.mark.parametrize(("kind", "what", "adapter", "merge", "overrides"), EXPORTS)
def test_an_export_gives_the_runs_outputs(lab, monkeypatch, kind, what, adapter, merge, overrides):
    run, images = lab.run(kind, what, adapter, **overrides), pictures()["train_images"][:5]
    ours = fedloom.predict(run, images if what == "pictures" else TEXTS)
    folder = fedloom.export(run, lab.folder / "out", merge=merge)
    whole = merge or not adapter or "fedex-lora" in overrides.values()
    assert (folder / "model.safetensors").exists() == whole
    theirs = as_the_readme_says(
        folder, monkeypatch, texts=TEXTS, images=list(map(Image.fromarray, images))
    )
    logits = theirs["logits"].detach()
    if what == "cost":
        assert logits[:, 0].tolist() == approx(ours.columns["cost"].tolist(), rel=1e-5)
    else:
        assert logits.softmax(1).numpy() == approx(ours.probabilities, abs=1e-4)
        assert tuple(theirs["model"].config.id2label.values()) == ours.classes
    with pytest.raises(InputError, match="exists already"):
        fedloom.export(run, folder)


@pytest.mark.parametrize(("kind", "prompt"), [("gpt2", "<end> {}"), ("llama", "<user> {} <bot>")])
def test_a_language_model_is_scored_on_responses_as_transformers_would(
    lab, monkeypatch, kind, prompt
):
    run = lab.run(kind, "reply", rounds=6, data__test_share=0)
    theirs = as_the_readme_says(fedloom.export(run, lab.folder / "out"), monkeypatch, text=TEXTS[0])
    model, losses = theirs["model"], []
    prompts = [[*map(WORDS.index, prompt.format(t).split())] for t in sentences().text]
    for ids, topic in zip(prompts, sentences().topic, strict=True):
        response = [WORDS.index(topic), WORDS.index("<end>")]
        labels = torch.tensor([[-100] * len(ids) + response])
        losses.append(model(torch.tensor([ids + response]), labels=labels).loss.item())
    assert run.summary["perplexity"] == approx(np.exp(np.mean(losses)), rel=1e-4)
    assert run.summary["loss"] == approx(np.mean(losses), rel=1e-4)
    assert theirs["ids"] == prompts[0]
    ours = fedloom.predict(run, TEXTS, max_tokens=3).columns["response"]
    for ids, response in zip(prompts, ours, strict=False):
        new = model.generate(torch.tensor([ids]), max_new_tokens=3, eos_token_id=4)[0, len(ids) :]
        assert response == theirs["reader"].decode(new, skip_special_tokens=True)


def test_the_heads_features_are_computed_once(lab, monkeypatch):
    first = lab.run("bert", "topic", "head")
    monkeypatch.setattr("fedloom.experiment.encoding.for_features", None)
    assert lab.run("bert", "topic", "head").summary["fingerprint"] == first.summary["fingerprint"]
    assert first.summary["parameters"] == 3 * 17


def test_a_new_head_reads_the_first_token_and_not_the_old_pooler(lab):
    model = world_of(lab).model
    network, x = model.build().eval(), model.probe(2)
    first = network.network.bert(**x).last_hidden_state[:, 0]
    torch.testing.assert_close(network(x), network.network.classifier(first.tanh()))


def test_a_scaled_head_starts_alike_and_takes_longer_steps(lab):
    def logits(**own):
        one_step = {"rounds": 1, "train__steps": 1, "partition__clients": 1}
        run = lab.run(**one_step, adapter__alpha=1e-9, **own)
        logs = np.log(fedloom.predict(run, TEXTS).probabilities)
        return logs - logs.mean(1, keepdims=True)

    start = logits(train__lr=0, adapter__head_scale=5)
    assert logits(adapter__head_scale=5) - start == approx(5 * (logits() - start), abs=1e-4)


def weights_of(run):
    return safetensors.torch.load_file(run.path / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        ({"train__micro_batch_size": 5}, 1e-5),
        pytest.param({"model__checkpointing": True}, 1e-6, marks=slow),
        pytest.param({"model__dtype": "bfloat16"}, 0.02, marks=slow),
    ],
)
def test_saving_memory_does_not_change_what_is_learnt(lab, change, tolerance):
    # Responses of different lengths weigh differently in a batch.
    sgd = {
        "train__optimizer": "sgd",
        "train__lr": 0.1,
        "data__text": "topic",
        "data__response": "text",
    }
    plain, saving = (weights_of(lab.run("llama", "reply", **sgd, **own)) for own in ({}, change))
    assert max(t.abs().max() for name, t in plain.items() if "lora_B" in name) > 0.02
    for name, tensor in plain.items():
        assert saving[name].dtype == tensor.dtype
        torch.testing.assert_close(saving[name], tensor, atol=tolerance, rtol=0)


def test_checkpointing_keeps_fewer_activations(lab):
    def kept(on):
        model, sizes = world_of(lab, "llama", "reply", **{"model.checkpointing": on}).model, []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            model.build().train()(model.probe(8))
        return sum(sizes)

    assert kept(True) < kept(False) / 2


def test_every_copy_and_every_worker_shares_one_base(lab):
    world = world_of(lab, "gpt2", "reply", **{"model.dtype": "bfloat16"})
    name = "network.transformer.wte.weight"
    own, network = world.model.base[name], world.model.build()
    assert own.dtype == torch.bfloat16
    assert base_tensors(network)[name].data_ptr() == own.data_ptr()
    assert network.network.lm_head.weight.data_ptr() == own.data_ptr()
    data, buffers = for_a_cluster(world, cloudpickle)
    assert pickle.loads(data, buffers=buffers).model.base[name].data_ptr() == own.data_ptr()
    spawned = pickle.loads(for_this_machine(world, cloudpickle, lab.folder)).model
    assert spawned.build()(x := spawned.probe(2)).equal(network(x))
    assert own.nbytes in [np.load(file).nbytes for file in lab.folder.glob("*.npy")]


@slow
def test_workers_and_resuming_keep_the_fingerprint(lab, monkeypatch):
    noisy = {"adapter__dropout": 0.2, "rounds": 3}
    wanted = lab.run(**noisy).summary["fingerprint"]
    lab.run(out="resumed", **noisy | {"rounds": 1})
    assert lab.run(out="resumed", workers=2, **noisy).summary["fingerprint"] == wanted
    monkeypatch.setattr(children, "may_fork", lambda: False)
    spawned = lab.run(workers=2, **noisy).summary
    assert spawned["fingerprint"] == wanted and "One worker" not in str(spawned["notes"])


def copy_of(lab, kind="bert"):
    return Path(shutil.copytree(tiny(kind, lab.root)[3:], lab.folder / "base"))


def test_a_base_that_has_changed_is_refused(lab):
    folder = copy_of(lab)
    run = lab.run(model__name=f"hf:{folder}", rounds=1, out="run")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file({n: t + 1 for n, t in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(InputError, match="are not those of the run's base"):
        fedloom.predict(run, TEXTS)
    with pytest.raises(InputError, match=r"holds another run: model\.sha256"):
        lab.run(model__name=f"hf:{folder}", out="run")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": 1 << 20}, r"weights of \S+ need [\d,.]+ GB, and this machine has"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}}, "code of its own"),
        ({"num_hidden_layers": 2}, "lacks weights"),
        ({}, "Pickled weights can run code"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(lab, config, message):
    folder = copy_of(lab)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    (folder / "mine.py").write_text("raise SystemExit")
    if not config:
        (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        lab.run(model__name=f"hf:{folder}")


@pytest.mark.parametrize(
    ("which", "overrides", "message"),
    [
        (("masked", "reply"), {}, "must be causal"),
        (("bert", "reply"), {}, "no causal language model"),
        (("bert", "pictures"), {}, "cannot be used|no image processor"),
        (("vit", "topic"), {}, "has no tokeniser"),
        (("gpt2", "reply", "head"), {}, "gets no new head"),
        (("gpt2", "reply"), {"adapter__head_scale": 2}, "gets no new head"),
        (("vit", "pictures"), {"train__group_by_length": True}, "that reads text"),
        (("bert", "topic", None), {"model__dtype": "bfloat16"}, "for a frozen base"),
        ((), {"adapter__targets": ["querry"]}, "Did you mean 'query'"),
        ((), {"data__max_length": 33}, "at most 32 tokens"),
        ((), {"model__name": "lstm"}, "adapter: this is for a pretrained model"),
        ((), {"model__name": "hf:./nowhere"}, "there is no config.json"),
        ((), {"model__hidden": 3}, "model.hidden"),
        (("bert", "topic", "head"), {"method__name": "ffa-lora"}, "a rule for LoRA"),
    ],
)
def test_what_does_not_go_together_is_refused(lab, which, overrides, message):
    with pytest.raises(InputError, match=message):
        lab.run(*which, **overrides)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_the_hubs_refusals_are_explained(lab, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(lab.folder / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), Hub) as server, socket.socket() as closed:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        closed.bind(("127.0.0.1", 0))
        for name, port, message in (
            ("lab/gated", server.server_port, "is gated. Accept its terms"),
            ("lab/wrong", server.server_port, "is not on the Hugging Face hub"),
            ("lab/away", closed.getsockname()[1], "the hub cannot be reached"),
        ):
            monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
            with pytest.raises(InputError, match=message):
                lab.run(model__name=f"hf:{name}")
        server.shutdown()


@slow
@pytest.mark.parametrize(
    "overrides",
    [
        *({"method__name": name} for name in ("fedprox", "scaffold", "fedadam", "fedper", "ditto")),
        *({"method__name": name} for name in ("gossip", "hierfavg", "moon", "fedproto", "ifca")),
        {"compression__kind": "top-k", "compression__share": 0.3},
        {"aggregate__kind": "median"},
    ],
    ids=str,
)
def test_adapters_work_with_other_methods_and_parts(lab, overrides):
    before = lab.run(rounds=1, train__lr=0).summary["loss"]
    sgd = {"train__optimizer": "sgd", "train__lr": 0.1, "partition__kind": "iid"}
    run = lab.run(rounds=6, **sgd, **overrides)
    assert run.summary["loss"] < before
    assert max(line["bytes"] for line in ledger_of(run)) < 30 * 4 * run.summary["parameters"]


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "what", "overrides"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "topic", {"adapter__head_scale": 10}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "reply", {}),
        ("facebook/dinov2-small", "pictures", {"model__size": 28}),
    ],
)
def test_published_models_learn_and_export(lab, monkeypatch, name, what, overrides):
    settings = {"model__name": f"hf:{name}", "partition__kind": "iid", "train__lr": 0.003}
    run = lab.run("bert", what, **settings, train__batch_size=8, train__steps=3, **overrides)
    assert run.summary["accuracy"] > 0.6
    assert (
        sum(file.stat().st_size for file in run.path.rglob("*"))
        < 60 * run.summary["parameters"] + 1e6
    )
    images = pictures()["train_images"][:5]
    inputs = {"texts": TEXTS, "text": TEXTS[0], "images": list(map(Image.fromarray, images))}
    theirs = as_the_readme_says(fedloom.export(run, lab.folder / "out"), monkeypatch, **inputs)
    if what == "reply":
        new = theirs["tokens"][:3]
        ours = fedloom.predict(run, TEXTS[:1], max_tokens=3).columns["response"]
        assert list(ours) == [theirs["reader"].decode(new, skip_special_tokens=True)]
    else:
        ours = fedloom.predict(run, images if what == "pictures" else TEXTS).probabilities
        assert theirs["logits"].detach().softmax(1).numpy() == approx(ours, abs=1e-4)


@slow
def test_adapters_are_masked_and_train_by_dp_sgd(lab):
    plain, masked = (lab.run(rounds=1, **own) for own in ({}, {"secure_aggregation": {}}))
    torch.testing.assert_close(weights_of(masked), weights_of(plain), atol=1e-6, rtol=0)
    classes = {"data__schema__classes": ["food", "sky", "sport"]}
    private = lab.run(rounds=1, privacy__level="record", **classes).summary
    assert len(private["privacy"]["clients"]) == 3 and private["privacy"]["epsilon"] > 0
