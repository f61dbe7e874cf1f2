import numpy as np
import pytest
import torch
from support import NEED_LORA, engine_of, on_paper, points, run_small, small

from fedloom import FedAvg, InputError
from fedloom.engine.node import Node
from fedloom.engine.world import START
from fedloom.methods import METHODS, Gossip


def data_of(settings, name):
    return Node(small(settings).world, name, START, None).data


def test_labels_are_poisoned_at_the_attacker_alone():
    clean = data_of({}, "0").y
    assert torch.equal(data_of({"attack.kind": "label-flip"}, "0").y, 9 - clean)
    assert torch.equal(data_of({"attack.kind": "label-flip"}, "1").y, data_of({}, "1").y)
    drawn = [data_of({"attack.kind": "random-labels"}, "0").y for _ in range(2)]
    assert torch.equal(*drawn) and (drawn[0] == clean).float().mean() < 0.3


def test_a_backdoor_marks_a_corner_of_its_share_and_leaves_the_source_alone():
    attack = {"attack": {"kind": "backdoor", "target": 3, "share": 0.2}}
    world = small(attack).world
    before = world.dataset.digest()
    clean, poisoned = data_of({}, "0"), Node(world, "0", START, None).data
    changed = clean.x != poisoned.x
    marked = changed.flatten(1).any(1)
    assert marked.sum() == 10 and not changed[..., :6, :].any() and not changed[..., :6].any()
    assert torch.equal(poisoned.y, clean.y.where(~marked, 3))
    assert world.dataset.digest() == before


@pytest.mark.parametrize(
    ("attack", "sent"), [({"kind": "sign-flip"}, -1), ({"kind": "scale", "strength": 4}, 4)]
)
def test_a_change_is_flipped_or_scaled_as_an_update_and_as_weights(attack, sent):
    engine = on_paper(FedAvg(), [[2.0], [4.0]], {"attack": attack})
    engine.round()
    assert points(engine) == pytest.approx([(sent + 2) / 2])
    engine = on_paper(Gossip(), [[2.0], [4.0]], {"attack": attack})
    for _ in range(2):
        engine.round()
    assert points(engine)[1] == pytest.approx(((sent + 2) / 2 + 4) / 2)
    # The attacker's second change is from 1.5, the mean of 1 and 2, to 1.75.
    [letter] = engine.progress.mail["1"]["model"].values()
    assert letter.open()[0]["w"].item() == pytest.approx(1.5 + sent * 0.25)


def test_noise_has_half_of_each_tensors_deviation():
    alone = {"partition.clients": 1, "train.lr": 0, "attack.kind": "noise"}
    engine = engine_of(small(alone))
    engine.round()
    start = engine.world.model.initial["fc1.weight"]
    noise = engine.progress.states["server"].open()["method"]["weights"]["fc1.weight"] - start
    assert noise.std() / start.std() == pytest.approx(0.5, rel=0.1)


def test_a_backdoors_success_is_measured_beside_chance(tmp_path):
    settings = {"rounds": 10, "evaluate.every": 10, "train.lr": 0.3, "attack.kind": "backdoor"}
    attacked = run_small(tmp_path / "a", settings).summary
    control = run_small(tmp_path / "b", settings | {"attack.clients": []}).summary
    assert attacked["measures"]["backdoor_success"] > control["measures"]["backdoor_success"] + 0.5
    assert attacked["attack"] == {"kind": "backdoor", "clients": ["0"]}


@pytest.mark.parametrize(
    "name", [name for name in METHODS if name not in ("central", "glm", "cox", *NEED_LORA)]
)
def test_attacks_combine_with_every_method_or_are_refused(name):
    def fingerprint(attack):
        settings = {"method.name": name, "model.batch_norm": name == "fedbn", "attack": attack}
        engine = engine_of(small(settings | {"data.train_limit": 60, "rounds": 3}))
        for _ in range(3):
            engine.round()
        return [parcel.data() for parcel in engine.progress.states.values()]

    clean = fingerprint(None)
    assert fingerprint({"kind": "backdoor"}) != clean
    if name in (
        "local",
        "hfedsn",
        "hfedsn-counts",
        "hfedsn-mean",
        "fedproto",
        "ifca",
        "class-means",
        "local-lda",
    ):
        with pytest.raises(InputError, match="sends none"):
            fingerprint({"kind": "noise"})
    else:
        assert fingerprint({"kind": "noise"}) != clean


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"attack": {"kind": "noise", "clients": [9]}}, "no client '9'"),
        ({"attack": {"kind": "backdoor", "target": "cat"}}, "no class 'cat'"),
        ({"attack": {"kind": "label-flip", "strength": 2}}, "has none"),
        ({"attack.kind": "label-flip", "method.name": "central"}, "pools the data"),
    ],
)
def test_a_senseless_attack_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        small(settings)


def test_flat_features_and_several_labels_can_be_attacked(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 5))
    run = run_small(tmp_path, {"attack.kind": "backdoor"}, data=(x, (x[:, 0] > 0).astype(int)))
    assert 0 <= run.summary["measures"]["backdoor_success"] <= 1
    data = x, (x[:, :3] > 0).astype(int)
    clean, flipped = (
        Node(small({"attack": attack}, data=data).world, "0", START, None).data.y
        for attack in (None, {"kind": "label-flip"})
    )
    assert torch.equal(flipped, 1 - clean)
    with pytest.raises(InputError, match="one class for each"):
        small({"attack.kind": "backdoor"}, data=data)
