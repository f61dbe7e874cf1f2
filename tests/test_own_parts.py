"""Parts that users write: their order, their steps and their state."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import ledger_of, on_paper, points, run_small, small
from test_sites import Relay

from fedloom import FedAvg, InputError, Part, Phase, Sum, Total
from fedloom.engine.world import Pace


@pytest.fixture
def bounded(tmp_path):
    guide = (Path(__file__).parents[1] / "docs/guides/parts.md").read_text(encoding="utf-8")
    (tmp_path / "bounded.py").write_text(re.search(r"```python\n(# bounded.*?)```", guide, re.S)[1])
    return lambda norm: {"parts": [{"name": f"{tmp_path}/bounded.py:Bounded", "norm": norm}]}


def test_the_guides_part_on_paper(bounded):
    engine = on_paper(FedAvg(), [[1], [12]], bounded(2))
    engine.round()
    assert points(engine) == pytest.approx([(0.5 + 2) / 2])


def test_a_parts_state_is_saved_and_its_messages_are_counted(tmp_path, bounded):
    on_disk = {"strict": True, "pace": Pace(checkpoint_seconds=0, memory_budget=0, wave=1)}
    run_small(tmp_path / "run", bounded(0.01), on_disk)
    run = run_small(tmp_path / "run", bounded(0.01) | {"rounds": 3}, workers=2)
    assert run.summary["clipped_updates"] == 4 * 3
    assert sum(line["channel"] == "counts" for line in ledger_of(run)) == 4


def test_a_parts_steps_run_at_sites(tmp_path, bounded, monkeypatch):
    monkeypatch.setattr("fedloom.api.write_report", lambda run: None)
    relay = Relay(tmp_path)
    ours, local = relay.run(bounded(0.01)).summary, relay.locally(bounded(0.01)).summary
    assert ours["clipped_updates"] == local["clipped_updates"] == 3 * 2
    assert ours["fingerprint"] == local["fingerprint"] and ours["bytes"] == local["bytes"]


class Adds(Part):
    order = "mask"

    def encode(self, node, message, state):
        return replace(message, payload=message.payload + 100)

    def decode(self, node, total, state):
        return Total(total.sum - 100 * total.weight, total.weight, total.count)


class Doubles(Part):
    def encode(self, node, message, state):
        return replace(message, payload=message.payload * 2)

    def decode(self, node, total, state):
        return Total(total.sum / 8, total.weight, total.count)


def test_parts_encode_in_order_and_decode_in_reverse():
    engine = on_paper(FedAvg(), [[4], [12]], parts=(Adds(), Doubles()))
    engine.round()
    assert points(engine) == pytest.approx([4 * 2 / 8])


class Noisy(FedAvg):
    def train(self, client):
        yield from super().train(client)
        client.log("drawn", random.random())


class Before(Part):
    def around(self, phase, net):
        return [Phase(self.train, phase.nodes), phase]

    def train(self, node):
        node.log("before", random.random())


def test_added_phases_leave_the_methods_randomness_as_it_was():
    plain, added = (
        on_paper(Noisy(), [[4], [12]], parts=parts).round() for parts in ((), (Before(),))
    )
    assert "before" in added and added["drawn"] == plain["drawn"]


class Clashes(Part):
    update = Sum()


class Unordered(Part):
    order = "first"


class Compresses(Doubles):
    order = "compress"


@pytest.mark.parametrize(
    ("settings", "parts", "cause"),
    [
        ({"aggregate.kind": "median"}, [Adds()], "cannot go with Adds"),
        ({}, [Doubles(), Doubles()], "Doubles: the run has this part already"),
        ({}, [Clashes()], "a channel named 'update'"),
        ({}, [Unordered()], "one of attack, transform, clip, compress, mask"),
        ({"privacy": {}}, [Compresses()], r"remove \[Compresses\]"),
    ],
)
def test_parts_that_cannot_go_together_are_refused(settings, parts, cause):
    with pytest.raises(InputError, match=cause):
        small(settings, parts=tuple(parts))
