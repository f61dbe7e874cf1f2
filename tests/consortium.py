"""Three sites, each with a table of its own, and the same rows pooled for a local run."""

import pandas as pd
import tomli_w
from sklearn.datasets import load_digits

import fedloom

SITES = "Lyon", "Oslo", "São Paulo"
PAPERS = {
    "fedavg": {},
    "hfedsn": {},
    "drdfl": {},
    "fedfbd": {},
    "pkd": {"method.warmup_rounds": 0, "method.expert_rounds": 1},
    "fedgraph": {"rounds": 1},
}


def write_consortium(folder, sites=SITES):
    """Returns the experiment file. Oslo's table has no column of sites."""
    digits = load_digits()
    table = pd.DataFrame(digits.data[:150, 2::4], columns=[f"p{i}" for i in range(16)])
    table["digit"] = digits.target[:150] % 4
    places = (row * row % 7 % 3 if sites == SITES else row % len(sites) for row in range(150))
    table["site"] = [sites[place] for place in places]
    table.to_csv(folder / "all.csv", index=False)
    for name, rows in table.groupby("site"):
        rows.drop(columns=["site"] * (name == "Oslo")).to_csv(folder / f"{name}.csv", index=False)
    columns = [{"name": f"p{i}"} for i in range(16)]
    schema = {"classes": list("0123"), "shape": [16], "mean": [5], "std": [6], "columns": columns}
    experiment = {
        "rounds": 2,
        "data": {"source": "all.csv", "label": "digit", "group": "site", "schema": schema},
        "model": {"name": "mlp", "hidden": [12]},
        "train": {"batch_size": 16},
        "evaluate": {"every": 100},
    }
    (folder / "experiment.toml").write_text(tomli_w.dumps(experiment))
    return folder / "experiment.toml"


def run_locally(file, out, overrides):
    return fedloom.run(file, out, overrides=overrides, workers=1, progress=False)
