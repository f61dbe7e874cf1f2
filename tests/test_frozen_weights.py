"""Frozen weights are held once, and never sent or checkpointed."""

import pickle

import pytest
import safetensors.torch
import torch
from bench import FAST, Bench
from support import engine_of, ledger_of, run_small, small
from torch import nn

from fedloom.engine.codec import encoded_size
from fedloom.errors import InputError
from fedloom.methods.fedavg import FedAvg
from fedloom.models.model import Model
from fedloom.training.trainer import Trainer


class Tuned(nn.Module):
    """A base whose BatchNorm stays in evaluation mode, beneath two layers that train."""

    def __init__(self, inputs=64, outputs=10, wide=600):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Sequential(nn.Flatten(), nn.Linear(inputs, wide), nn.BatchNorm1d(wide))
        self.base.requires_grad_(False)
        self.middle, self.head = nn.Linear(wide, 4), nn.Linear(4, outputs)

    def train(self, mode=True):
        super().train(mode)
        self.base.eval()
        return self

    def forward(self, x):
        return self.head(self.middle(self.base(x).relu()).tanh())


TRAINED = ["middle.weight", "middle.bias", "head.weight", "head.bias"]


def model_of(module, shape=(64,), outputs=10):
    return Model(module, shape, outputs).without_frozen()


def test_a_message_has_the_trainable_weights_and_no_checkpoint_has_the_base(tmp_path):
    module = Tuned()
    run = run_small(tmp_path / "held", model=module)
    sent = run_small(tmp_path / "sent", {"model.send_frozen": True}, model=module)
    trainable = encoded_size({name: module.state_dict()[name] for name in TRAINED})
    sizes = [line["bytes"] for line in ledger_of(run) if line["round"]]
    assert sizes and all(trainable <= size < trainable + 100 for size in sizes)
    # Statistics that are held apart keep a model from the compiled trainer, which rounds otherwise.
    assert [each.summary["plan"]["backend"] for each in (run, sent)] == ["vectorised", FAST]
    models = (safetensors.torch.load_file(each.path / "model.safetensors") for each in (run, sent))
    torch.testing.assert_close(*models, rtol=0, atol=1e-6)
    alike = [
        run_small(tmp_path / str(s), {"model.send_frozen": s, "train.kernels": False}, model=module)
        for s in (False, True)
    ]
    assert alike[0].summary["fingerprint"] == alike[1].summary["fingerprint"]
    assert any("are frozen" in note for note in run.summary["notes"])

    def holders(folder):
        row = module.base[1].weight[7].numpy().tobytes()
        return {f.name for f in folder.rglob("*") if f.is_file() and row in f.read_bytes()}

    assert holders(run.path) == {"start.safetensors", "model.safetensors"} < holders(sent.path)
    module.load_state_dict(safetensors.torch.load_file(run.path / "model.safetensors"))


def test_every_copy_shares_the_storage_also_after_pickling():
    first = model_of(Tuned())
    for model in first, pickle.loads(pickle.dumps(first)):
        assert list(model.initial) == TRAINED and not model.buffers
        assert "base.2.running_var" in model.frozen
        assert list(model.start) == list(Model(Tuned(), (64,), 10).initial)
        built = model.build(model.start.map(torch.clone)).state_dict()
        assert all(built[name].data_ptr() == t.data_ptr() for name, t in model.frozen.items())


def test_other_values_for_a_frozen_weight_reach_only_that_copy():
    model = model_of(Tuned())
    other = model.start + 1
    loaded = model.build()
    loaded.load_state_dict(other, strict=False)
    for module in model.build(other), loaded:
        assert module.base[1].weight.equal(other["base.1.weight"])
    assert model.frozen["base.1.weight"].equal(Tuned().base[1].weight)


def test_a_weight_that_moves_without_a_gradient_is_not_frozen():
    class Averaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = nn.Linear(64, 10), nn.Linear(64, 10).requires_grad_(False)
            self.teacher.load_state_dict(self.student.state_dict())

        def forward(self, x):
            if self.training:
                self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
            return self.student(x) + self.teacher(x)

    assert list(model_of(Averaged()).frozen) == ["teacher.bias"]


@pytest.mark.parametrize(("through_data", "strict"), [(True, True), (False, False)])
def test_a_write_is_noticed(through_data, strict):
    class Writes(FedAvg):
        def fit(self, client, weights):
            weight = client.model.build().base[1].weight
            (weight.data if through_data else weight).mul_(0.5)
            return super().fit(client, weights)

    engine = engine_of(small(world={"strict": strict}, model=Tuned(wide=1100), method=Writes()))
    with pytest.raises(InputError, match=r"frozen weight 'base\.1\.weight' was changed"):
        engine.round()


def dense():
    return nn.Sequential(nn.Linear(6, 20).requires_grad_(False), nn.ReLU(), nn.Linear(20, 3))


@pytest.mark.parametrize(
    ("build", "train", "backend"),
    [
        (dense, {}, FAST),
        (dense, {"kernels": False}, "vectorised"),
        (lambda: Tuned(6, 3, 20), {"momentum": 0.5}, "vectorised"),
        (lambda: Tuned(6, 3, 20), {"trainer": "reference"}, "reference"),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_the_trainers_give_what_they_give_with_every_weight_sent(build, train, backend, named):
    bench = Bench((6,), build, sizes=[20, 9, 17])
    whole, held = bench.model, bench.model.without_frozen()

    def extras(client):
        own = whole.initial * (1 + client / 50)
        return {"weights": own if named and client != 1 else own.only(held.initial)}

    wanted = bench.fit(None, train, extras)
    bench.trainer = Trainer(held, bench.task, torch.device("cpu"))
    for client, trained in bench.fit(None, train, extras).items():
        torch.testing.assert_close(trained.weights, wanted[client].weights)
    assert backend in bench.trainer.used
    held.check_frozen(thorough=True)


@pytest.mark.parametrize("trainer", ["stacked", "reference"])
@pytest.mark.parametrize("last", [nn.Identity, nn.Tanh])
def test_training_does_not_copy_the_base(trainer, last):
    def build():
        base = nn.Sequential(nn.Linear(600, 500), nn.ReLU()).requires_grad_(False)
        return nn.Sequential(base, nn.Linear(500, 3), last())

    bench = Bench((600,), build, sizes=[4, 4, 4])
    bench.model = bench.model.without_frozen()
    bench.trainer = Trainer(bench.model, bench.task, torch.device("cpu"))
    bench.fit(None, {"trainer": trainer})
    with torch.profiler.profile(profile_memory=True) as profile:
        bench.fit(None, {"trainer": trainer})
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 600 * 500


@pytest.mark.parametrize("train", [{}, {"kernels": False}, {"trainer": "reference"}])
def test_training_only_a_frozen_body_moves_nothing(train):
    bench = Bench((6,), dense, sizes=[9, 12])
    bench.model = bench.model.without_frozen()
    bench.trainer = Trainer(bench.model, bench.task, torch.device("cpu"))
    trained = bench.fit(None, train, lambda _: {"trainable": bench.model.body})[0]
    torch.testing.assert_close(trained.weights, bench.model.initial, rtol=0, atol=0)
