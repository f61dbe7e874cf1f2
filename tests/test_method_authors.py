"""A method that is written in the obvious way does the obvious thing, or is refused in words."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from support import engine_of, on_paper, points, run_small, small, state_of

from fedloom import Collect, FedAvg, InputError, Method, Phase, RunError
from fedloom.engine.arguments import packed, unpacked
from fedloom.experiment.results import reserved
from fedloom.methods import FedProx
from fedloom.tasks import SingleLabel

ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "0", "dict"])
TREES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(ATOMS | st.tuples(ATOMS, ATOMS), inner)
    ),
    max_leaves=10,
)


@given(TREES)
def test_arguments_survive_the_text_that_goes_to_sites(value):
    text = json.dumps(packed("step", {"a": value}))
    assert repr(unpacked(json.loads(text))) == repr({"a": value})


def passing(**arguments):
    class Passes(Method):
        def round(self, net):
            return [Phase(self.keep, net.clients, **arguments)]

        def keep(self, client, **got):
            client.state["got"] = repr(got)

    return on_paper(Passes(), [[1]])


def test_arguments_arrive_as_they_were_given():
    engine = passing(a=(1, 2), b={0: "x", "0": [(3,)]}, c=np.float64(0.5))
    engine.round()
    assert state_of(engine, "0")["got"] == "{'a': (1, 2), 'b': {0: 'x', '0': [(3,)]}, 'c': 0.5}"


@pytest.mark.parametrize("value", [{1}, np.int64(1), np.zeros(2), range(3), {"w": torch.ones(1)}])
def test_other_arguments_are_refused_by_name(value):
    with pytest.raises(TypeError, match="the argument 'b' of the phase keep holds a"):
        passing(a=1, b=[value]).round()


@pytest.fixture(scope="module")
def plain_loop():
    guide = (Path(__file__).parents[1] / "docs/guides/own-method.md").read_text()
    [code] = (c for c in re.findall(r"```python\n(.*?)```", guide, re.S) if "class PlainLoop" in c)
    exec(code, names := {"__name__": __name__})
    return names["PlainLoop"]


def test_the_guides_plain_loop_trains_as_fit_does_with_batch_norm(plain_loop):
    settings = {"model.batch_norm": True, "train.batch_size": 50}
    engines = [engine_of(small(settings, method=kind())) for kind in (FedAvg, plain_loop)]
    for engine in engines:
        engine.round()
    torch.testing.assert_close(*map(state_of, engines))


@pytest.mark.parametrize("cohort", [10, 1])
def test_a_plain_loop_goes_on_without_its_nan_clients_as_fit_does(plain_loop, cohort):
    samples = [[math.nan]] * 3 + [[4.0]] * 7
    results = []
    for kind in FedAvg, plain_loop:
        engine = on_paper(kind(), samples, {"clients_per_round": cohort})
        left_out = [engine.round().get("left_out") for _ in range(60 // cohort)]
        results.append((left_out, points(engine)))
    assert {name for names in left_out for name in names or ()} == {"0", "1", "2"}
    assert results[1] == (results[0][0], approx(results[0][1]))


@pytest.mark.parametrize("plain", [False, True])
def test_a_step_that_does_not_train_cannot_hide_divergence(plain_loop, plain):
    class Greets(plain_loop if plain else FedAvg):
        hello = Collect()

        def round(self, net):
            return [Phase(self.greet, net.clients), *super().round(net)]

        def greet(self, client):
            client.send(self.hello, client.parent, len(client.data))

    with pytest.raises(RunError, match="diverged in round 1"):
        on_paper(Greets(), [[math.nan]] * 4).round()


def test_a_value_logged_under_one_of_the_runs_names_is_kept_beside_it(tmp_path):
    settings = {"partition.validation": 0.2, "attack": {"kind": "backdoor", "clients": []}}
    plain = run_small(tmp_path / "plain", settings).metrics[-1]
    names = (reserved(SingleLabel(10)) | plain.keys()) - {"train_loss"}

    class Logs(FedAvg):
        def fit(self, client, start):
            for name in names:
                client.log(name, -1)
            return super().fit(client, start)

    line = run_small(tmp_path / "logs", settings, method=Logs()).metrics[-1]
    assert line | {"seconds": 0} == plain | {"seconds": 0} | {f"logged_{n}": -1 for n in names}


@pytest.mark.parametrize("base", [Method, FedAvg, FedProx])
def test_a_setting_without_an_annotation_is_explained(base):
    with pytest.raises(InputError, match=r"Mine\.mu: .* as in `mu: float = "):

        class Mine(base):
            personal = False
            mu = 0.1


def test_a_setting_for_a_method_that_has_none_names_the_method():
    with pytest.raises(InputError, match=r"method\.mu: unknown key\. FedAvg has no settings"):
        small({"method.mu": 1})
