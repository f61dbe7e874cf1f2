"""Local steps, AdamW, gradient clipping and a task's own loss, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from bench import FAST, Bench
from support import engine_of, run_small, small
from torch import nn

from fedloom.errors import InputError
from fedloom.keys import Key
from fedloom.tasks.classification import SingleLabel
from fedloom.training.requests import TrainSettings
from fedloom.training.trainer import Trainer

SIZES = [20, 3, 16, 41, 8]


def network():
    return nn.Sequential(nn.Linear(6, 21), nn.ReLU(), nn.Linear(21, 3))


def plain(bench, client, train, loss=F.cross_entropy, pull=0):
    module = bench.model.build(bench.model.initial * (1 + client / 50))
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[train.get("optimizer", "sgd")]
    optimizer = kind(module.parameters(), lr=0.02, weight_decay=train.get("weight_decay", 0))
    epochs = (bench.data[client].shuffled(Key()(client)("epoch", n)) for n in range(train["steps"]))
    for batch in [each for epoch in epochs for each in epoch.batches(8)][: train["steps"]]:
        optimizer.zero_grad()
        gap = sum(weight.square().sum() for weight in module.parameters())
        (loss(module(batch.x), batch.y) + pull / 2 * gap).backward()
        nn.utils.clip_grad_norm_(module.parameters(), train.get("clip_norm", torch.inf))
        optimizer.step()
    return dict(module.state_dict())


@pytest.mark.parametrize(
    ("train", "backend"),
    [
        ({"steps": 7}, FAST),
        ({"steps": 2, "kernels": False}, "vectorised"),
        ({"steps": 5, "optimizer": "adamw", "weight_decay": 2.0}, FAST),
        ({"steps": 5, "optimizer": "adamw", "weight_decay": 2.0, "kernels": False}, "vectorised"),
        ({"steps": 5, "optimizer": "adamw", "weight_decay": 2.0, "clip_norm": 0.7}, "vectorised"),
        ({"steps": 7, "clip_norm": 0.7, "weight_decay": 0.1}, "vectorised"),
    ],
)
@pytest.mark.parametrize("pull", [0, 0.3])
def test_all_trainers_follow_pytorch(train, backend, pull):
    bench = Bench((6,), network, sizes=SIZES)
    extras = {"anchor": bench.model.initial * 0, "pull": pull} if pull else {}
    for client, trained in bench.check(train | {"epochs": 1}, lambda _: extras).items():
        assert trained.steps == train["steps"]
        wanted = plain(bench, client, train, pull=pull)
        torch.testing.assert_close(dict(trained.weights), wanted, rtol=1e-3, atol=2e-5)
    assert backend in bench.trainer.used


class Whole(SingleLabel):
    """As with risk sets, a sample's share depends on the rest of its client's batch."""

    per_sample = False

    def loss(self, output, y):
        return F.cross_entropy(output - output.logsumexp(0), y)


class Focal(SingleLabel):
    def losses(self, output, y):
        return super().losses(output, y) ** 2


@pytest.mark.parametrize("task", [Whole(3), Focal(3)])
def test_a_tasks_own_loss_is_not_compiled_and_sees_one_clients_batch(task):
    bench, train = Bench((6,), network, sizes=SIZES), {"steps": 4, "epochs": 1}
    bench.trainer = Trainer(bench.model, task, torch.device("cpu"))
    for client, trained in bench.check(train).items():
        wanted = plain(bench, client, train, task.loss)
        torch.testing.assert_close(dict(trained.weights), wanted, rtol=1e-3, atol=2e-5)
    assert "cross-entropies" in bench.trainer.used["vectorised"]


def test_a_loss_that_draws_numbers_runs_one_client_at_a_time():
    class Noisy(SingleLabel):
        def losses(self, output, y):
            return super().losses(output + torch.randn_like(output), y)

    bench = Bench((6,), network, sizes=SIZES)
    bench.trainer = Trainer(bench.model, Noisy(3), torch.device("cpu"))
    bench.fit()
    assert bench.trainer.used == {"reference": "the task's loss draws random numbers"}


def test_a_methods_own_epochs_take_the_place_of_steps(monkeypatch):
    engine = engine_of(small({"method.name": "fedrep", "method.head_epochs": 3, "train.steps": 2}))
    steps, serve = set(), engine.world.trainer.serve

    def noting(orders):
        answers = serve(orders)
        steps.update(each.steps for each in answers)
        return answers

    monkeypatch.setattr(engine.world.trainer, "serve", noting)
    engine.round()
    sizes = map(len, engine.world.clients.train.values())
    assert steps == {2} | {3 * -(-size // 16) for size in sizes}
    assert TrainSettings(epochs=4).overridden({"steps": 9}).steps == 9
    with pytest.raises(InputError, match="takes the place of"):
        small({"train.steps": 2, "train.epochs": 2})


NO_KERNELS = "the kernels are for Linux on x86-64, with AVX2 or AVX-512"


@pytest.mark.parametrize(
    ("train", "trainer", "backend", "reason"),
    [
        ({}, "stacked", FAST, "" if FAST == "compiled" else NO_KERNELS),
        ({"train.clip_norm": 1}, "stacked", "vectorised", "the kernels do not clip gradients"),
        ({"train.trainer": "reference"}, "reference", "reference", 'train.trainer is "reference"'),
    ],
)
def test_the_summary_has_the_plan(tmp_path, train, trainer, backend, reason):
    summary = run_small(tmp_path, train).summary
    assert (summary["trainer"], summary["plan"]) == (
        trainer,
        {"backend": backend, "reason": reason},
    )
