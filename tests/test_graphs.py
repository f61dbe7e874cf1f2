"""Graphs, peers that come and go, and the methods that only average."""

import json
import math

import pytest
import torch
from pytest import approx
from support import engine_of, ledger_of, on_paper, points, run_small, small, state_of

import fedloom
from fedloom import InputError
from fedloom.engine.graphs import mixing_rate, read_links
from fedloom.methods import DRDFL, DFedPGP, DisPFL, Gossip, GossipPrior

GOSSIP = {"method.name": "gossip"}
TRIANGLE_WITH_A_TAIL = {"0": ("1", "2"), "1": ("0", "2"), "2": ("0", "1", "3"), "3": ("2",)}


def graph_of(settings):
    return small(GOSSIP | settings).world.topology.neighbours


def test_a_random_regular_graph_is_regular_and_keyed():
    settings = {"partition.clients": 12, "topology": {"graph": "random-regular", "degree": 3}}
    graph = graph_of(settings)
    assert {len(its) for its in graph.values()} == {3}
    assert all(a in graph[b] for a, its in graph.items() for b in its)
    assert graph == graph_of(settings) != graph_of(settings | {"seed": 1})


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n1,2\n2,0\n2,3\n",
        '\ufeffOur links, 2024\r\nFrom;To\r\n"0"; 1\r\n;\r\n\r\n1;2;\r\n2;0\r\n3;2\r\n0;1',
        "# by networkx\n0 1 {}\n1  2 {}\n0 2 {}\n2 3 {}\n",
        "source\ttarget\n0\t1\n1\t2\n2\t0\n2\t3\n3\t3\n",
    ],
)
def test_an_edge_list_as_people_save_it(tmp_path, text):
    (tmp_path / "links.csv").write_bytes(text.encode())
    assert graph_of({"topology.graph": tmp_path / "links.csv"}) == TRIANGLE_WITH_A_TAIL


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,1\n1,7\n", "line 2: there is no client '7'"),
        ("7,1\n", "line 1: there is no client '7'"),
        ("0,1,0.5\n", "with no weight"),
        ("a,b\n", "no line"),
    ],
)
def test_a_bad_edge_list_names_its_line(tmp_path, text, cause):
    (tmp_path / "links.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        graph_of({"topology.graph": tmp_path / "links.csv"})


@pytest.mark.parametrize(
    ("topology", "cause"),
    [
        ({"graph": [[0, 1], [2, 3]]}, "nothing from '0' can reach '2'"),
        ({"graph": [[0, 1], [1, 2], [2, 3]], "directed": True}, "from '1' can reach '0'"),
        ({"graph": "random-regular"}, "4 peers cannot have 4 neighbours"),
        ({"joins": {"9": 2}}, "no client '9'"),
        ({"joins": {"1": 3}, "leaves": {"1": 3}}, "before its first round"),
        ({"leaves": dict.fromkeys("0123", 2)}, "round 2 has no client"),
    ],
)
def test_a_graph_that_cannot_work_is_refused(topology, cause):
    with pytest.raises(InputError, match=cause):
        graph_of({"topology": topology})


def test_the_ring_closes_around_those_who_are_absent(tmp_path):
    settings = {"rounds": 4, "topology": {"joins": {"1": 3}, "leaves": {"3": 4}}}
    run = run_small(tmp_path, GOSSIP | settings)
    links = [
        " ".join(line["from"] + line["to"] for line in ledger_of(run) if line["round"] == round)
        for round in (1, 2, 3, 4)
    ]
    assert links == ["02 23 30", "01 02 23 30", "01 12 20 30", "01 12 20"]
    assert run.details["graph"]["links"] == {"0": ["1"], "1": ["2"], "2": ["0"]}
    assert run.summary["measures"]["newcomer_accuracy"] == run.details["client_accuracy"]["1"]
    assert "3" not in run.details["client_accuracy"]


def test_excluded_clients_leave_the_others_in_their_places():
    settings = {"partition.exclude": [2], "topology.graph": [[0, 1], [1, 2], [2, 3]]}
    assert graph_of(settings) == {"0": ("1",), "1": ("0", "3"), "3": ("1",)}
    settings = {"partition.exclude": [0], "method.name": "hierfavg", "topology.edges": [1, 3]}
    assert small(settings).world.topology.children["server"] == ("edge-1",)


def test_a_newcomer_starts_from_what_it_hears():
    engine = on_paper(Gossip(), [[8], [0]], {"topology.joins": {"1": 2}})
    engine.round()
    engine.round()
    assert points(engine) == approx([6, 2])


def test_peers_that_come_and_go_conform():
    topology = {"graph": "two-way-ring", "joins": {"1": 3}, "leaves": {"4": 2}}
    fedloom.check_method(DFedPGP(), {"topology": topology})


def test_mixing_rates_on_paper():
    ring = graph_of({"partition.clients": 20})
    assert mixing_rate(ring, "equal") == approx(math.cos(math.pi / 20))
    assert mixing_rate(ring, 0.99) ** 300 == approx(0.865, abs=1e-3)
    assert mixing_rate(graph_of({"topology.graph": "complete"}), "equal") == approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("method", "graph"),
    [
        (DRDFL(alpha=0.7, width=2, hidden=8, latent=4), "ring"),
        (Gossip(), "two-way-ring"),
        (DFedPGP(), [[0, 1], [1, 2], [2, 0], [2, 3], [3, 4], [4, 5]]),
    ],
)
def test_with_training_off_disagreement_decays_at_the_mixing_rate(tmp_path, method, graph):
    # One round of training sets the peers apart. Then the rate falls to nothing.
    train = {"schedule": "step", "lr_decay": 1e-30, "lr_decay_every": 1, "batch_size": 64}
    settings = {"rounds": 24, "partition.clients": 6, "topology.graph": graph, "train": train}
    run = run_small(
        tmp_path, settings | {"evaluate.every": 8, "data.test_limit": 20}, method=method
    )
    assert run.details["graph"]["mixing_rates"]
    for name, rate in run.details["graph"]["mixing_rates"].items():
        earlier, later = (run.metrics[at][f"disagreement_{name}"] for at in (15, 23))
        assert (later / earlier) ** (1 / 8) == approx(rate, rel=5e-3)


def test_the_prior_is_in_the_local_predictor_and_the_export_alone(tmp_path):
    settings = {"partition.kind": "classes", "partition.classes_per_client": 3}
    run = run_small(tmp_path / "run", settings, method=GossipPrior())
    held = torch.tensor(run.details["class_counts"][0])
    fedloom.export(run, tmp_path / "0.safetensors", client=0)
    images = small().world.dataset.test.inputs[:, 0]
    for source in (run, tmp_path / "0.safetensors"):
        labels = fedloom.predict(source, images, client=0).probabilities.argmax(1)
        assert held[labels].all()
    assert "two predictors" in json.dumps(run.details["panels"])


def test_the_prior_on_paper():
    # With logits of 0, the shares already explain the labels, so there is nothing to learn.
    model = torch.nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.zeros(2)})
    for method, moved in (GossipPrior(floor=1e-9), 0), (Gossip(), 0.5 * 0.25):
        engine = on_paper(method, [[0] * 4], model=model, labels=[0, 0, 0, 1])
        engine.round()
        assert state_of(engine, "0")["weights"]["bias"][0] == approx(moved, abs=1e-6)


def test_dispfl_averages_each_weight_over_its_holders():
    own, mask = torch.tensor([[2.0, 2, 0]]), torch.tensor([[True, True, False]])
    letters = {"a": {"w": torch.tensor([[4.0, 0, 9]])}, "b": {"w": torch.tensor([[6.0, 0, 0]])}}
    mean = DisPFL().average(fedloom.Weights(w=own), fedloom.Weights(w=mask), letters)
    assert mean["w"].tolist() == [[4, 2, 0]]


def test_dispfl_moves_its_masks_at_one_density_and_sends_half():
    dense, sparse = (
        engine_of(small({"model.hidden": [64]}, method=m)) for m in (Gossip(), DisPFL())
    )
    masks = []
    for _ in range(2):
        dense.round()
        sparse.round()
        state = state_of(sparse, "0")
        masks.append(state["masks"]["fc1.weight"])
        assert masks[-1].float().mean() == 0.5
        assert not state["weights"]["fc1.weight"][~masks[-1]].any()
    assert not torch.equal(*masks)
    assert sparse.ledger.totals()["peer"] / dense.ledger.totals()["peer"] == approx(0.55, abs=0.03)


def test_push_sum_keeps_its_mass_and_its_heads_at_home():
    links = [[0, 1], [1, 2], [2, 3], [3, 0], [0, 2]]
    engine = engine_of(small({"topology": {"graph": links, "directed": True}}, method=DFedPGP()))
    for _ in range(3):
        engine.round()
    waiting = [inbox["body"][""].open() for inbox in engine.progress.mail.values()]
    kept = [state_of(engine, name)["mass"] for name in "0123"]
    assert sum(kept) + sum(mass for _, mass, _ in waiting) == approx(4)
    assert len(set(kept)) > 1
    assert {name for body, _, _ in waiting for name in body} == {"fc1.weight", "fc1.bias"}


def test_a_header_can_put_the_receiver_first(tmp_path):
    (tmp_path / "links.csv").write_text("Target,Source\n1,0\n")
    assert read_links(tmp_path / "links.csv", ("0", "1")) == [("0", "1")]
