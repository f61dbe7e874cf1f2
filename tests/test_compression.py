"""Smaller uploads, the baselines on a hierarchy, and link speeds."""

import math

import pytest
import torch
from pytest import approx
from support import ledger_of, on_paper, points, run_small, small, state_of
from torch import nn

import fedloom
from fedloom import InputError
from fedloom.engine.codec import decode, encode, encoded_size, settled
from fedloom.engine.compressed import Signs, Sparse
from fedloom.methods import FedAvg, FedCams, FedPer, HierFedPer, HierTopK


class Drifts(FedAvg):
    """Every update is (3, -2, 1, 0)."""

    def train(self, client):
        start = client.receive(self.model)
        client.send(self.update, client.parent, start * 0 + torch.tensor([3.0, -2, 1, 0]))


class Four(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return x * self.w[:2]


@pytest.mark.parametrize(
    ("compression", "expected"),
    [
        ({"kind": "top-k", "share": 0.25}, [[3, 0, 0, 0], [3, -4, 0, 0], [9, -4, 0, 0]]),
        ({"kind": "top-k", "share": 0.25, "error_feedback": False}, [[3, 0, 0, 0], [6, 0, 0, 0]]),
        # The second time, (4.5, -2.5, 0.5, -1.5) is owed, with a mean size of 2.25.
        ({"kind": "sign"}, [[1.5, -1.5, 1.5, 1.5], [3.75, -3.75, 3.75, -0.75]]),
    ],
)
def test_compression_and_error_feedback_on_paper(compression, expected):
    engine = on_paper(Drifts(), [[1]], {"compression": compression}, Four())
    for weights in expected:
        engine.round()
        assert state_of(engine)["weights"]["w"].tolist() == weights


@pytest.mark.parametrize(("kept", "place_bits"), [(0, 0), (640, 640 * 16), (32_000, 65_536)])
def test_sparse_messages_pay_for_their_places(kept, place_bits):
    tensor = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    chosen = torch.arange(65_536) % 2 == 0
    chosen[2 * kept :] = False
    sparse = Sparse.of(tensor, chosen)
    assert 0 < len(encode(sparse)) - (4 * kept + place_bits // 8) < 320
    assert torch.equal(decode(encode(sparse)), tensor * chosen.view(256, 256))
    for coded in (sparse, Signs.of(tensor)):
        assert encoded_size(coded) == len(encode(coded))
        assert torch.equal(settled(coded)[0], decode(encode(coded)))


def test_both_tiers_compress_their_uploads_and_nobody_the_broadcast(tmp_path):
    run = run_small(tmp_path, {"model.hidden": [500]}, method=HierTopK())
    dense = 4 * run.summary["parameters"]
    for line in ledger_of(run):
        share = {"model": 1, "update": 0.01 * (32 + 15) / 32}[line["channel"]]
        assert line["bytes"] == approx(share * dense, abs=700)


def test_sending_everything_changes_nothing_and_buffers_always_go_whole(tmp_path):
    whole = run_small(tmp_path / "a", {"compression": {"kind": "top-k", "share": 1}})
    assert whole.summary["fingerprint"] == run_small(tmp_path / "b").summary["fingerprint"]
    network = nn.Sequential(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 2))
    engine = on_paper(FedAvg(), [[1, 3], [4, 8]], {"compression.kind": "top-k"}, network)
    engine.round()
    assert points(engine, "0.running_var") == approx([5])


def test_fedcams_never_lets_its_second_moment_fall():
    # One number's scaled sign is the number itself.
    method = FedCams(server_lr=4, beta1=0.5, beta2=0.75)
    engine = on_paper(method, [[8], [8]])
    engine.round()
    assert points(engine) == approx([4 * 2 / math.sqrt(4)])
    engine = on_paper(method, [[5], [5]])
    engine.round()
    engine.round()
    # The changes are 2.5 and 0.5, so v goes from 1.5625 down to 1.23, and the first is used.
    assert points(engine) == approx([4 + 4 * (0.625 + 0.25) / 1.25])


def test_fedper_on_uneven_edges_is_fedper(tmp_path):
    flat = run_small(tmp_path / "a", method=FedPer())
    tiered = run_small(tmp_path / "b", {"topology.edges": [3, 1]}, method=HierFedPer())
    assert tiered.summary["loss"] == approx(flat.summary["loss"], rel=1e-5)


def test_fedper_with_top_k_on_a_hierarchy_takes_only_settings():
    fedloom.check_method(
        HierFedPer(cloud_every=2), {"compression": {"kind": "top-k", "share": 0.2}}
    )


def test_error_feedback_cannot_join_privacy():
    with pytest.raises(InputError, match="plain sum"):
        small({"privacy": {}, "compression.kind": "sign"})


def test_link_speeds_turn_bytes_into_time_without_training_again(tmp_path):
    settings = {"method.name": "hierfavg", "topology.edges": [3, 1]}
    first = run_small(tmp_path, settings)
    megabits, seconds = 8 * ledger_of(first)[0]["bytes"] / 1e6, first.summary["seconds"]
    links = {"client_up": 1, "client_down": 2, "edge_up": 4, "edge_down": 8, "latency_ms": 100}
    summary = run_small(tmp_path, settings | {"links": links}).summary
    assert summary["transfer_seconds"]["client_up"] == approx(2 * (megabits + 0.1))
    assert summary["transfer_seconds"]["total"] == approx(2 * (1.875 * megabits + 0.4))
    assert summary["seconds"] == seconds
