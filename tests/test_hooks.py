"""The merged hooks, the released ones beside them, and the guide's examples."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import on_paper, points, run_small, small
from test_methods_on_any_task import REGRESSION, numbers
from test_sites import Relay

import fedloom
from fedloom import Alternative, Collect, FedAvg, InputError, Panel, Phase, Report
from fedloom.experiment.settings import MethodSettings
from fedloom.methods import DRDFL, PKD, GossipPrior, HierFAvg

BRIEF = "accuracy", "auc", "worst_class_accuracy"


def from_the_guide(folder, name):
    """Writes the example, and gives the name that an experiment uses for it."""
    file = name.partition(":")[0]
    guide = (Path(__file__).parents[1] / "docs/guides/own-method.md").read_text(encoding="utf-8")
    (folder / file).write_text(re.search(rf"```python\n(# {file}.*?)```", guide, re.S)[1])
    return f"{folder}/{name}"


def titles(run):
    return [panel["title"] for panel in run.details["panels"]]


def test_the_guides_server_momentum_on_paper(tmp_path):
    name = from_the_guide(tmp_path, "proximal.py:ProximalMomentum")
    engine = on_paper(MethodSettings(name=name).build(), [[4], [12]])
    engine.round()
    engine.round()
    # The mean updates are 4 and 2, and the second step is 2 + 0.5 * 4.
    assert points(engine) == pytest.approx([8])


def test_the_guides_personalised_method_on_paper(tmp_path):
    name = from_the_guide(tmp_path, "interpolated.py:Interpolated")
    engine = on_paper(MethodSettings(name=name).build(), [[4], [12]])
    engine.round()
    assert points(engine) == pytest.approx([3, 5])


def test_a_predictor_that_is_no_module_is_scored_and_hashed(tmp_path):
    name, data = from_the_guide(tmp_path, "ridge.py:Ridge"), numbers()
    settings = REGRESSION | {"rounds": 1, "method.name": name}
    run = run_small(tmp_path / "a", settings, data=data)
    (x, y), (new, truth) = data["train"], data["test"]
    x, ones = np.c_[x, np.ones(len(x))], np.c_[new, np.ones(len(new))]
    wanted = 50 + ones @ np.linalg.solve(x.T @ x + np.eye(4), x.T @ (y - 50))
    assert run.summary["rmse"] == pytest.approx(np.sqrt(np.mean((wanted - truth) ** 2)), 1e-4)
    other = run_small(tmp_path / "b", settings | {"method.penalty": 9.0}, data=data)
    assert other.summary["fingerprint"] != run.summary["fingerprint"]


def test_a_predictor_that_is_no_module_predicts_and_is_exported(tmp_path):
    class OnClasses(type(MethodSettings(name=from_the_guide(tmp_path, "ridge.py:Ridge")).build())):
        tasks = None

        def measure(self, client):
            x = torch.cat([client.data.x, torch.ones(len(client.data), 1)], 1).double()
            client.send(
                self.moments, client.parent, (x.T @ x, x.T @ torch.eye(2)[client.data.y].double())
            )

    data = {side: (x, (y > 50).astype(int)) for side, (x, y) in numbers().items()}
    settings, method = {"rounds": 1, "data": {"schema": {"mean": [0], "std": [1]}}}, OnClasses()
    run, (x, y) = run_small(tmp_path / "run", settings, data=data, method=method), data["test"]
    wanted = fedloom.predict(run, x, method=method).probabilities
    assert (wanted.argmax(1) == y).mean() == run.summary["accuracy"] > 0.9
    file = fedloom.export(run, tmp_path / "model.safetensors", method=method)
    assert (fedloom.predict(file, x, method=method).probabilities == wanted).all()
    with pytest.raises(InputError, match="pass the method"):
        fedloom.predict(file, x)
    program = torch.export.load(fedloom.export(run, tmp_path / "model.pt2", method=method))
    assert program.module()(torch.from_numpy(x)).numpy() == pytest.approx(wanted, abs=1e-6)


def test_a_method_for_regression_alone_is_checked_on_it(tmp_path, capsys):
    fedloom.check_method(MethodSettings(name=from_the_guide(tmp_path, "ridge.py:Ridge")).build())
    assert "the training loss falls" in capsys.readouterr().out


def test_sites_score_a_predictor_that_is_no_module(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.api.write_report", lambda run: None)
    relay, name = Relay(tmp_path), from_the_guide(tmp_path, "ridge.py:Ridge")
    schema = {"targets": ["digit"], "target_mean": [1.5], "target_std": [1], "classes": None}
    settings = {"rounds": 1, "task.kind": "regression", "method.name": name}
    settings |= {f"data.schema.{key}": value for key, value in schema.items()}
    ours, local = relay.run(settings).summary, relay.locally(settings).summary
    assert ours["fingerprint"] == local["fingerprint"]
    assert ours["rmse"] == pytest.approx(local["rmse"])


class Merged(FedAvg):
    def predictors(self, node, last):
        return {"start": node.model.build(), "pair": Alternative(node.model.build, (0, 1))}

    def report(self, run):
        client, samples = run.example() or (None, ())
        panels = [Panel("Plain"), *[Panel("Shown", f"{len(samples)}")] * bool(client)]
        return Report({"start": run.results["start"]["accuracy"]}, panels)


def test_released_hooks_extend_and_replace_their_share_of_the_merged_ones(tmp_path):
    class Extends(Merged):
        def facts(self, net):
            return {"twice": 2 * super().facts(net)["start"]}

        def panels(self, net):
            return [Panel("Mine"), *super().panels(net)]

        def alternatives(self, server, last):
            inherited = super().alternatives(server, last)
            return {"start": inherited["start"], "again": inherited["start"]}

    class Hides(Merged):
        def exhibits(self, client, samples):
            assert super().exhibits(client, samples[:7]) == [Panel("Shown", "7")]
            return []

    merged, extends, hides = (
        run_small(tmp_path / kind.__name__, method=kind()) for kind in (Merged, Extends, Hides)
    )
    assert titles(merged) == ["Plain", "Shown"] and titles(hides) == ["Plain"]
    assert titles(extends) == ["Mine", "Plain", "Shown"]
    assert (
        extends.summary["twice"] == 2 * merged.summary["start"] and "start" not in extends.summary
    )
    assert merged.summary["measures"].keys() == {"pair_accuracy", *(f"start_{m}" for m in BRIEF)}
    assert extends.summary["measures"].keys() == {
        f"{n}_{m}" for n in ("start", "again") for m in BRIEF
    }


@pytest.mark.parametrize("base", [PKD, DRDFL, GossipPrior])
def test_a_subclass_reaches_a_built_ins_answers_through_the_released_hooks(tmp_path, base):
    class Through(base):
        def facts(self, net):
            return super().facts(net)

        def panels(self, net):
            return super().panels(net)

        def exhibits(self, client, samples):
            return super().exhibits(client, samples)

        def alternatives(self, server, last):
            return super().alternatives(server, last)

        def local_predictor(self, node):
            return super().local_predictor(node)

    settings = {"rounds": 1, "partition.clients": 2, "train.trainer": "reference"}
    settings["data.train_limit"] = 60
    plain, through = (
        run_small(tmp_path / str(place), settings, method=kind())
        for place, kind in enumerate((base, Through))
    )
    assert titles(plain) == titles(through) != []
    for key in "fingerprint", "measures", "groups", "local_accuracy":
        assert plain.summary.get(key) == through.summary.get(key)


def test_a_step_or_a_channel_may_have_the_name_of_a_merged_hook(tmp_path):
    class Older(Merged):
        predictors = Collect()

        def finish(self, net):
            return [Phase(self.report, net.clients), Phase(self.rebuild, net.server)]

        def report(self, client):
            client.send(self.predictors, client.parent, 1)

        def rebuild(self, server):
            server.state["heard"] = len(server.collect(self.predictors))

        def facts(self, net):
            return {"heard": net.state["heard"]}

    assert run_small(tmp_path, method=Older()).summary["heard"] == 4


def test_a_hook_that_hides_a_step_is_refused():
    class Hiding(HierFAvg):
        def report(self, run):
            return Report()

    with pytest.raises(TypeError, match="use facts and panels"):
        on_paper(Hiding(), [[1], [2]]).round()


def test_a_personalised_predictor_that_would_not_be_scored_is_refused(tmp_path):
    class Several(GossipPrior):
        def predictors(self, node, last):
            return {"other": node.model.build()}

    with pytest.raises(InputError, match="only 'local' is scored, not 'other'"):
        run_small(tmp_path, {"rounds": 1}, method=Several())


def test_only_a_method_with_forget_forgets():
    assert small({"method.name": "fedfbd"}).world.method.forgets() and not FedAvg().forgets()
