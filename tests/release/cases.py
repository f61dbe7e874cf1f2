"""The inputs, the experiments, and what is compared. Both versions of fedloom run this file."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits

import fedloom

QUIET = {"workers": 1, "device": "cpu", "progress": False}
ROUNDS, MORE_ROUNDS = 4, 5
SITES = "Lyon", "Oslo", "São Paulo"
METHODS = (
    *("fedavg", "local", "central", "fedprox", "scaffold", "fednova", "fedavgm", "fedadam"),
    *("fedyogi", "fedrs", "fedper", "fedrep", "fedbn", "ditto", "fedavg-finetune", "hierfavg"),
    *("hier-fedper", "hier-topk", "fedcams", "hfedsn", "hfedsn-counts", "gossip", "gossip-prior"),
    *("dispfl", "dfedpgp", "drdfl", "fedfbd", "fedfbd-sealed", "pkd", "class-bias", "focal"),
    *("reweighted", "fedgraph", "ifca", "fedproto"),
)
_DIGITS = {
    "rounds": ROUNDS,
    "clients_per_round": 5,
    "data": {"source": "digits", "train_limit": 120, "test_limit": 40},
    "partition": {"kind": "dirichlet", "clients": 6, "min_samples": 6, "local_test": 0.2},
    "model": {"name": "mlp", "hidden": [24]},
    "train": {"batch_size": 8},
    "evaluate": {"every": 2},
}
_TABLE = {"source": "visits.csv", "label": "outcome", "group": "site"}
_BY_SITE = {"partition": {"kind": "group"}, "clients_per_round": 3}
RUNS = {name: {"method": {"name": name}} for name in METHODS} | {
    "fedbn": {"method": {"name": "fedbn"}, "model": _DIGITS["model"] | {"batch_norm": True}},
    "privacy": {"privacy": {"clip": 0.5, "noise": 0.3}},
    "backdoor": {"attack": {"kind": "backdoor", "clients": [0, 1]}},
    "noise-attack": {"attack": {"kind": "noise", "clients": [2]}, "aggregate": {"kind": "krum"}},
    "trimmed-mean": {"aggregate": {"kind": "trimmed-mean"}},
    "top-k": {"compression": {"kind": "top-k", "share": 0.1}, "links": {}},
    "sign": {"compression": {"kind": "sign"}},
    "with-class-bias": {"class_bias": {}},
    "failures": {"failure_rate": 0.3},
    "schedule": {"train": {"batch_size": 8, "optimizer": "adam", "lr": 0.01, "schedule": "cosine"}},
    "reference": {"train": {"batch_size": 8, "trainer": "reference", "momentum": 0.9}},
    "table": {"data": _TABLE | {"ignore": ["visit"]}, **_BY_SITE},
    "table-with-id": {"data": _TABLE | {"id": "visit"}, **_BY_SITE},
    "multi-label": {"data": {"source": "multi-label.npz"}, "partition": {"clients": 6}},
    "one-hot": {"data": {"source": "one-hot.npz"}, "partition": {"clients": 6}},
    "convolutions": {"model": {"name": "cnn", "width": 8, "hidden": 16}},
    "own-model": {"model": {"name": "nets.py:Frozen", "hidden": 12}},
    "own-smooth": {"method": {"name": "smooth.py:Smooth", "share": 0.2}},
    "own-staged": {"method": {"name": "hooks.py:Staged"}},
    "own-personal": {"method": {"name": "hooks.py:Personal"}},
    "own-separate": {"method": {"name": "hooks.py:Separate"}},
}
"""By name, the tables that take the place of those of the small run on the digits."""
EXPORTS = (
    *("fedavg.safetensors", "hfedsn.safetensors", "fedfbd.safetensors", "table.safetensors"),
    *("multi-label.safetensors", "one-hot.safetensors", "own-model.pt2", "table.pt2"),
)
FORGETTING = {"fedfbd": "exact", "own-separate": "replace", "fedavg": "retrain"}
COMPARISON = {"methods": ["fedavg", "strong", "local"], "grid": {"train.epochs": [1, 2]}}
_COMPARED = {
    "rounds": 1,
    "variants": {"strong": {"method": {"name": "fedprox"}, "tune": {"method.mu": [0.1, 1.0]}}},
}
_ZOO = {
    "data": {"source": "digits", "train_limit": 300},
    "partition": {"kind": "modelnet-r", "clients": 8, "classes_per_client": 3},
    "embedding": {"backbone": "inputs"},
    "zoo": {"neighbours": 3, "release": ["shuffled"]},
}
_WORDING_AND_TIME = {"seconds", "notes", "verdict", "statement", "text", "runs", "failed"}


def write_inputs(folder, release):
    """The user's data and code. ``release`` is the released repository."""
    shutil.copytree(Path(__file__).with_name("own"), folder)
    shutil.copy(release / "examples/smooth.py", folder)
    digits, rng = load_digits(), np.random.default_rng(0)
    x, y = (15 * digits.images[:150]).astype(np.uint8), digits.target[:150]
    several = np.stack([y % 2, y > 4, y % 3 == 0], 1).astype(np.int64)
    np.savez(folder / "multi-label.npz", images=x, labels=several)
    np.savez(folder / "one-hot.npz", images=x, labels=np.eye(10, dtype=np.int64)[y])
    np.save(folder / "digits.npy", digits.images[-12:].astype(np.uint8))
    table = pd.DataFrame(
        {
            "visit": [f"V{number:03}" for number in range(150)],
            "site": rng.choice(SITES, 150),
            "age": np.where(rng.random(150) < 0.1, np.nan, rng.integers(20, 90, 150)),
            "dose": (y + rng.normal(size=150)).round(2),
            "ward": rng.choice(["north", "south", "east"], 150),
            "outcome": np.array(["well", "ill", "gone"])[y // 4],
        }
    )
    table.to_csv(folder / "visits.csv", index=False)
    table[:12].drop(columns="outcome").to_csv(folder / "new-visits.csv", index=False)


class Cases:
    """The calls, on the files that `write_inputs` wrote."""

    def __init__(self, inputs):
        self.inputs = inputs

    def experiment(self, name):
        tables = json.loads(json.dumps(_DIGITS | RUNS[name]))
        for table, key in ("data", "source"), ("model", "name"), ("method", "name"):
            if "." in (value := tables.get(table, {}).get(key, "")):
                tables[table][key] = str(self.inputs / value)
        return tables

    def run(self, name, out, rounds=ROUNDS, **settings):
        if name == "privacy" and not out.exists():
            out.mkdir(parents=True)
            (out / ".secret-key").write_bytes(bytes(32))
        return fedloom.run(
            self.experiment(name), out, overrides={"rounds": rounds} | settings, **QUIET
        )

    def samples(self, name):
        return self.inputs / ("new-visits.csv" if name.startswith("table") else "digits.npy")

    def predict(self, name, source):
        """``source`` is a run's folder or an exported file."""
        if source.suffix == ".pt2":
            return self._through_program(name, source)
        client = _owner(source) if source.is_dir() else None
        made = fedloom.predict(source, self.samples(name), client=client)
        lists = {key: list(getattr(made, key)) for key in ("ids", "labels", "classes")}
        return lists | {"probabilities": made.probabilities.tolist()}

    def _through_program(self, name, file):
        files = {"schema.json": ""}
        program = torch.export.load(file, extra_files=files).module()
        if name == "table":
            raw = torch.tensor([[30, 1.5, 0], [np.nan, 7, 2], [81, 4, np.nan]])
        else:
            raw = torch.from_numpy(np.load(self.samples(name)))[:, None].float()
        return {"schema": json.loads(files["schema.json"]), "probabilities": program(raw).tolist()}

    def export(self, run, file):
        return fedloom.export(run, file, client=_owner(run))

    def forget(self, name, run, out):
        return fedloom.forget(run, out, client=1, mode=FORGETTING[name], **QUIET)

    def extend(self, folder):
        more = {"rounds": MORE_ROUNDS}
        return fedloom.run(folder / "experiment.toml", folder, overrides=more, **QUIET)

    def compare(self, out, seeds):
        as_listed = {"tune_extend": 0} if "tune_extend" in fedloom.Experiment.model_fields else {}
        experiment = _DIGITS | _COMPARED | as_listed
        return fedloom.compare(experiment, out, seeds=seeds, **COMPARISON, **QUIET)

    def partition(self, out):
        return fedloom.partition(_DIGITS, out)

    def zoo(self, out):
        return fedloom.zoo(_ZOO, out, **QUIET)

    def audit(self, run, out):
        return fedloom.audit(run, out, steps=3, progress=False)

    @property
    def deployed(self):
        columns = [{"name": "age", "gaps": True}, {"name": "dose"}]
        schema = {"classes": ["gone", "ill", "well"], "shape": [3], "columns": columns}
        data = {"ignore": ["visit", "ward"], "schema": schema | {"mean": [5], "std": [6]}}
        return {"data": self.experiment("table")["data"] | data, "rounds": 2}

    def deploy(self, out):
        return fedloom.deploy(
            self.deployed, out, sites=SITES, address="127.0.0.1:8443", control_port=9193
        )


def _owner(folder):
    run = fedloom.Run(folder)
    return run.details["clients"][0] if run.summary["personal"] else None


def results(tree):
    """Plain data, without timings and sentences."""
    if isinstance(tree, dict):
        return {key: results(each) for key, each in tree.items() if key not in _WORDING_AND_TIME}
    return [results(each) for each in tree] if isinstance(tree, list | tuple) else tree


def of_run(run):
    """The fingerprint, the metrics of each round, and each message's size."""
    ledger = [json.loads(line) for line in (run.path / "ledger.jsonl").read_bytes().splitlines()]
    details = {key: each for key, each in run.details.items() if key != "panels"}
    files = {"summary": run.summary, "metrics": run.metrics, "details": details, "ledger": ledger}
    return results(files | {"receipt": run.receipt})


def of_comparison(comparison):
    return results(
        [
            [settings, cell.summary["seeds"], cell.summary["methods"]]
            + [
                fedloom.Run(cell.path / run).summary["fingerprint"]
                for method in cell.summary["methods"].values()
                for run in method["runs"]
            ]
            for settings, cell in comparison.cells()
        ]
    )


def of_zoo(zoo):
    def digest(weights):
        tensors = b"".join(weights[name].numpy().tobytes() for name in sorted(weights))
        return hashlib.sha256(tensors).hexdigest()

    return {"start": digest(zoo.start), "models": {name: digest(zoo[name]) for name in zoo}}


def of_deployment(folder):
    files = sorted(folder.rglob("deployment.json"))
    return {str(file.relative_to(folder)): json.loads(file.read_bytes()) for file in files}
