"""Privacy between real sites, whose coordinator may replay, alter or substitute messages."""

import json
from contextlib import nullcontext

import pandas as pd
import pytest
from consortium import SITES
from pytest import approx
from test_sites import Relay, expect_same

import fedloom
from fedloom import RunError
from fedloom.engine.codec import decode, encode
from fedloom.experiment.assemble import Given
from fedloom.experiment.description.masked import masked_profiles
from fedloom.experiment.description.writing import to_describe
from fedloom.experiment.file import read_experiment
from fedloom.experiment.hosts import Host
from fedloom.parts.secure import sharing
from fedloom.sites.certificates import node_keys
from fedloom.sites.host import SiteHost
from fedloom.sites.identity import PEERS, Identity, peers_file
from fedloom.sites.protocol import Reply, Request

MASKED, RECORDS = {"secure_aggregation": {}}, {"privacy.level": "record"}
FIVE = (*SITES, "Accra", "Pune")


def relay_of(folder, names=SITES):
    relay, keys = Relay(folder), {name: node_keys() for name in names}
    for name, (private, _) in keys.items():
        (folder / "keys" / name).mkdir(parents=True)
        (folder / "keys" / name / "node.key").write_bytes(private)
        (folder / "keys" / name / PEERS).write_bytes(peers_file({n: k[1] for n, k in keys.items()}))
        if name not in SITES:
            (folder / f"{name}.csv").write_bytes((folder / "Oslo.csv").read_bytes())
    relay.names = names
    relay.restart()
    return relay


def asked(relay, step, site="Lyon"):
    requests = (Request.unpack(data) for name, data, _ in relay.seen if name == site)
    return [each for each in requests if each.step and each.step.step == step]


def again(relay, request, channel, change, site="Lyon"):
    """The site's letters for this request, with one message changed, after it has restarted."""
    payload, weight = decode(request.step.inbox[channel]["server"])
    inbox = {channel: {"server": encode((change(payload), weight))}}
    changed = request.model_copy(update={"step": request.step.model_copy(update={"inbox": inbox})})
    relay.restart()
    reply = Reply.unpack(relay.sites[site].answer(changed.pack()))
    return reply.problem or reply.step.letters


@pytest.mark.parametrize("method", ["fedavg", pytest.param("glm", marks=pytest.mark.slow)])
def test_sites_give_a_local_runs_result_and_send_no_loss(tmp_path, method):
    relay, settings = relay_of(tmp_path), MASKED | {"method.name": method}
    if method == "glm":
        settings |= {"task.kind": "regression", "data.schema.classes": None, "rounds": 5}
        settings |= {"data.schema.target_mean": [0], "data.schema.target_std": [1]}
        settings |= {"data.schema.targets": ["digit"], "method.ridge": 0.1}
        ours, plain = relay.run(settings), relay.locally(settings | {"secure_aggregation": None})
        for name, own in ours.summary["coefficients"].items():
            assert own["estimate"] == approx(plain.summary["coefficients"][name]["estimate"], 1e-9)
    else:
        expect_same(relay.run(settings), relay.locally(settings))
    replies = [step for _, _, data in relay.seen if (step := Reply.unpack(data).step)]
    assert not any(each.losses or each.logged for each in replies)
    assert "do not declare" not in relay.notes.text


def test_no_site_gives_both_kinds_of_share_also_after_a_restart(tmp_path, caplog):
    relay = relay_of(tmp_path, FIVE)
    relay.run(MASKED | {"rounds": 1})
    [request] = asked(relay, "reveal_shares")
    assert len(again(relay, request, "unmasking", lambda names: names[::-1])) == 1
    assert again(relay, request, "unmasking", lambda names: [n for n in names if n != "Oslo"]) == []
    assert "it has answered another request to reveal" in caplog.text


def test_no_site_uses_its_masks_twice(tmp_path):
    relay = relay_of(tmp_path, FIVE)
    relay.run(MASKED | {"rounds": 1})
    [request] = asked(relay, "upload_masked")

    def fewer(post):
        return post | {"names": post["names"][1:], "shares": post["shares"][1:]}

    def rescaled(post):
        return post | {
            "terms": post["terms"] | {"scales": dict.fromkeys(post["terms"]["scales"], 1.0)}
        }

    assert [again(relay, request, "encrypted_shares", each) for each in (fewer, rescaled)] == [
        [],
        [],
    ]


def test_a_key_that_the_coordinator_substitutes_is_refused(tmp_path, caplog):
    relay = relay_of(tmp_path)
    relay.run(MASKED | {"rounds": 1})

    def substituted(roll):
        roll["adverts"][1, :32] = roll["adverts"].new_tensor(list(sharing.public_of(bytes(32))))
        return roll

    assert again(relay, asked(relay, "share_keys")[0], "public_keys", substituted) == []
    assert "those of Oslo lack that site's signature" in caplog.text


def test_a_site_with_no_list_of_keys_says_how_to_get_one(tmp_path):
    relay = relay_of(tmp_path)
    prints = {Identity.read(tmp_path / "keys" / name, name).fingerprint for name in SITES}
    (tmp_path / "keys/Oslo" / PEERS).unlink()
    with pytest.raises(RunError, match="Site Oslo: It reports a problem with secure_aggregation"):
        relay.run(MASKED)
    assert len(prints) == 1 and f"Copy {PEERS}" in str(relay.said)


@pytest.mark.parametrize("step", ["train", "share_keys", "upload_masked", "reveal_shares"])
def test_a_garbled_reply_counts_as_a_dropout(tmp_path, step):
    relay = relay_of(tmp_path, FIVE)

    def garbled(site, request, data):
        if site != "Oslo" or not request.step or request.step.step != step:
            return data
        reply = Reply.unpack(data)
        letters = [
            each.model_copy(update={"content": encode(([1], 1))}) for each in reply.step.letters
        ]
        return reply.model_copy(
            update={"step": reply.step.model_copy(update={"letters": letters})}
        ).pack()

    relay.meddle = garbled
    assert relay.run(MASKED | {"rounds": 1}).summary["secure_aggregation"]["withheld"] == 0


def test_a_site_counts_every_different_replay_against_its_budget(tmp_path):
    relay, settings = relay_of(tmp_path), RECORDS | {"privacy.epsilon": 4}
    run = relay.run(settings | MASKED)
    assert 3.96 <= run.summary["privacy"]["epsilon"] <= 4
    first = asked(relay, "train")[0]
    assert isinstance(again(relay, first, "model", lambda weights: weights), list)
    assert "privacy.epsilon" in again(relay, first, "model", lambda weights: weights * 2)
    log = (relay.run_of("Lyon") / "releases.jsonl").read_text().splitlines()
    steps = sum(json.loads(line).get("steps", 0) for line in log)
    assert steps == run.summary["privacy"]["clients"]["Lyon"]["steps"]


def test_a_site_does_not_score_the_samples_that_it_protects(tmp_path):
    relay = relay_of(tmp_path)
    with pytest.raises(RunError, match="problem with privacy"):
        relay.run(RECORDS | {"data.test_share": 0})


def test_a_masked_description_has_the_pooled_figures_and_no_sites(tmp_path):
    relay = relay_of(tmp_path)
    table = pd.read_csv(tmp_path / "all.csv")
    summary = fedloom.describe(
        relay.file, tmp_path / "out", overrides=MASKED, progress=False
    ).summary
    column = summary["columns"]["p0"]["pooled"]
    assert (summary["rows"], summary["sites"], summary["masked_sites"]) == (150, {}, 3)
    assert (column["mean"], column["sd"]) == approx((table.p0.mean(), table.p0.std()))
    assert column["quantiles"]["0.5"] == approx(table.p0.median(), abs=0.5)
    assert (
        summary["columns"]["digit"]["pooled"]["counts"]
        == table.digit.astype(str).value_counts().to_dict()
    )
    arguments = to_describe(read_experiment(relay.file, MASKED)), Given(), 5, relay.notes
    remote = masked_profiles(SiteHost(list(SITES), lambda: nullcontext(relay)), *arguments)
    assert remote == masked_profiles(Host(1, "cpu"), *arguments)
    assert not any(Reply.unpack(data).profile for _, _, data in relay.seen)


def test_a_site_keeps_to_the_privacy_that_its_run_began_with(tmp_path):
    relay = relay_of(tmp_path)
    relay.run(RECORDS | {"rounds": 1})
    first = Request.unpack(relay.seen[0][1])

    def problem(**changes):
        return Reply.unpack(
            relay.sites["Lyon"].answer(first.model_copy(update=changes).pack())
        ).problem

    assert not problem() and "privacy" in problem(describe=1)
    settings = json.loads(first.recipe.settings)
    for privacy in None, settings["privacy"] | {"clip": 2.0}:
        recipe = first.recipe.model_copy(
            update={"settings": json.dumps(settings | {"privacy": privacy})}
        )
        assert "problem with privacy" in problem(recipe=recipe, recipe_digest=recipe.digest())
