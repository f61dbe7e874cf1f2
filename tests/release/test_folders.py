"""What the release wrote opens and goes on, and new work has the same results."""

import json
import os
import runpy
from contextlib import closing
from pathlib import Path

import pytest
from processes import Processes
from safetensors import safe_open

import fedloom
from fedloom import write_report
from fedloom.runtimes.addresses import free_port

from . import corrected
from .cases import (
    EXPORTS,
    FORGETTING,
    METHODS,
    MORE_ROUNDS,
    RUNS,
    of_comparison,
    of_deployment,
    of_run,
    of_zoo,
    results,
)
from .sameness import same

pytestmark = [pytest.mark.release, pytest.mark.usefixtures("no_reports")]


def reports(folder):
    (folder / "report.html").unlink(missing_ok=True)
    assert "</html>" in write_report(folder).read_text(encoding="utf-8")


def test_the_two_sides_are_other_code_and_every_released_method_is_a_case(released):
    assert Path(released.expected["imported"]).is_relative_to(released.folder)
    assert not Path(fedloom.__file__).is_relative_to(released.folder)
    entries = released.expected["interface"]
    assert {e.split()[1] for e in entries if e.startswith("methods ")} == set(METHODS)
    assert corrected.NEW_RUNS.keys() <= RUNS.keys()


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_has_the_same_fingerprint_and_traffic(released, tmp_path, name):
    settings = {"train.all_kernels": False} if name in corrected.ROUNDING else {}
    then, run = released.expected[name], released.cases.run(name, tmp_path / "run", **settings)
    if name in corrected.NEW_RUNS:
        assert run.summary["fingerprint"] != then["finished"]["summary"]["fingerprint"]
    elif name in corrected.LESS_TRAFFIC:
        summary = then["finished"]["summary"]
        assert run.summary["fingerprint"] == summary["fingerprint"]
        assert run.summary["bytes"]["total"] < summary["bytes"]["total"]
        same(then["predictions"], released.cases.predict(name, run.path))
    else:
        same(then["finished"], of_run(run))
        same(then["predictions"], released.cases.predict(name, run.path))


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_predicts_and_goes_on(released, old, name):
    then, cases, folder = released.expected[name], released.cases, old(f"finished/{name}")
    same(then["finished"], of_run(fedloom.Run(folder)))
    same(then["predictions"], cases.predict(name, folder))
    reports(folder)
    same(then["finished"], of_run(cases.run(name, folder)))
    same(then["extended"], of_run(cases.run(name, folder, MORE_ROUNDS)))


@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_resumes_from_its_checkpoint(released, old, name):
    then, folder = released.expected[name], old(f"unfinished/{name}")
    begun = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    run = released.cases.run(name, folder)
    same(then["finished"], of_run(run))
    same(then["predictions"], released.cases.predict(name, folder))
    # A run that had started afresh would have the same results, but other timings.
    assert [line["seconds"] for line in run.metrics[:2]] == [line["seconds"] for line in begun[:2]]


@pytest.mark.parametrize("file", EXPORTS)
def test_an_export_predicts_and_is_written_the_same(released, old, tmp_path, file):
    then, cases, name = released.expected[file], released.cases, Path(file).stem
    files = (
        released.folder / "exports" / file,
        cases.export(old(f"finished/{name}"), tmp_path / file),
    )
    for each in files:
        same(then, cases.predict(name, each))
    if file.endswith(".safetensors"):
        opened = [safe_open(each, "np") for each in files]
        theirs, ours = (
            {key: f.get_tensor(key).tobytes() for key in list(f.keys())} for f in opened
        )
        assert ours == theirs
        assert opened[0].metadata().keys() <= opened[1].metadata().keys()
        assert ("mask_seed" in opened[1].metadata()) == (name == "hfedsn")


@pytest.mark.parametrize("name", FORGETTING)
def test_a_forgotten_run_opens_goes_on_and_is_written_the_same(released, old, tmp_path, name):
    then, cases = released.expected[f"forgotten {name}"], released.cases
    folder = old(f"forgotten/{name}")
    assert then["finished"]["receipt"]
    same(then["finished"], of_run(fedloom.Run(folder)))
    same(then["predictions"], cases.predict(name, folder))
    reports(folder)
    same(then["extended"], of_run(cases.extend(folder)))
    same(then["finished"], of_run(cases.forget(name, old(f"finished/{name}"), tmp_path / "new")))


def test_a_comparison_opens_and_takes_another_seed(released, old):
    folder = old("comparison")
    opened = fedloom.Comparison(folder, json.loads((folder / "summary.json").read_bytes()))
    same(released.expected["comparison"], of_comparison(opened))
    reports(folder)
    runs = list(folder.rglob("seed-*/summary.json"))
    more = released.cases.compare(folder, 2)
    same(released.expected["comparison with another seed"], of_comparison(more))
    assert runs and all(file.exists() for file in runs)


def test_a_split_is_written_the_same_into_its_folder(released, old):
    same(released.expected["split"], results(released.cases.partition(old("split")).summary))


def test_a_zoo_opens_resumes_and_is_built_the_same(released, old, tmp_path):
    then, folder = released.expected, old("zoo")
    same(then["zoo"], of_zoo(fedloom.Zoo(folder)))
    release, models = then["zoo release"]
    same(models, of_zoo(fedloom.Zoo(released.folder / release)))
    reports(folder)
    next((folder / "models").iterdir()).unlink()
    for zoo in map(released.cases.zoo, (folder, tmp_path / "new")):
        same(then["zoo"], of_zoo(zoo))
        same(then["zoo summary"], results(zoo.summary))


def test_an_audit_opens_and_finds_the_same(released, old):
    reports(folder := old("audit"))
    again = released.cases.audit(old("finished/fedavg"), folder)
    same(released.expected["audit"], results(again.summary))


def test_the_commands_take_a_released_run(released, old, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fedloom, "write_report", write_report)
    folder, then = old("finished/table"), released.expected["table"]
    status, output, _ = cli("predict", folder, released.cases.samples("table"))
    header, *rows = (line.split(",") for line in output.splitlines())
    assert (status, header) == (0, ["id", "label", "p_gone", "p_ill", "p_well"])
    assert [row[1] for row in rows] == then["predictions"]["labels"]
    assert cli("report", folder)[0] == 0 and (folder / "report.html").exists()
    assert cli("export", folder, "--out", tmp_path / "model.safetensors")[0] == 0
    more = "--set", f"rounds={MORE_ROUNDS}", "--workers", 2, "--device", "cpu"
    assert cli("run", folder / "experiment.toml", "--out", folder, *more)[0] == 0
    same(then["extended"], of_run(fedloom.Run(folder)))


def test_a_deployment_is_written_the_same(released, tmp_path):
    folder = released.cases.deploy(tmp_path / "deployment").parent
    same(released.expected["deployment"], of_deployment(folder))


def test_a_deployments_app_still_imports(old):
    """`test_a_released_deployment_serves` runs its parties."""
    names = runpy.run_path(old("deployment") / "coordinator/app/relay.py")
    assert {"client", "server"} <= names.keys()


def test_a_released_deployment_serves(released, old, tmp_path):
    folder, inputs, port = old("deployment"), released.cases.inputs, free_port()
    for manifest in folder.rglob("deployment.json"):
        ports = {"address": f"127.0.0.1:{port}", "control_port": free_port()}
        table = json.loads(manifest.read_bytes())
        manifest.write_text(json.dumps({key: ports.get(key, own) for key, own in table.items()}))
    with closing(Processes(tmp_path, os.environ)) as processes:
        processes.fedloom("serve", folder / "coordinator").says("Ready")
        data = "--data", inputs / "visits.csv"
        sites = [processes.fedloom("serve", each, *data) for each in folder.glob("sites/*")]
        place = {"runtime": "flower", "address": folder, "progress": False}
        run = fedloom.run(released.cases.deployed, tmp_path / "run", **place)
    assert all("Warning: this site runs any code" in site.text for site in sites)
    local = fedloom.run(released.cases.deployed, tmp_path / "local", workers=1, progress=False)
    assert run.summary["fingerprint"] == local.summary["fingerprint"]
