"""The tutorials' files are written and their commands run as the pages give them, but shortened."""

import os
import re
import socket
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from processes import Command
from tiny_models import tiny

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))
from peers import offline  # noqa: E402

pytestmark = pytest.mark.docs
TUTORIALS = ROOT / "docs" / "tutorials"
SHORTER = {
    r'(rounds"?( = |=|: ))\d+': r"\g<1>2",
    r"seeds([ =])3": r"seeds\g<1>2",
    "^fedloom init tumours.csv": r"\g<0> --set rounds=2",
}


def shortened(text, **others):
    for pattern, replacement in (SHORTER | others).items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("hospitals", ["cholesterol", "unit", "Odds ratio", "protected from the coordinator"]),
        ("first-comparison", ["Best single model", "central (reference)"]),
        ("new-method", ["Passed", "Clipped"]),
        ("language-model", ["perplexity", "adapter"]),
    ],
)
def test_a_tutorial_runs_and_draws_its_picture(tmp_path, name, said):
    page = (TUTORIALS / f"{name}.md").read_text(encoding="utf-8")
    own = {"127.0.0.1:8443": f"127.0.0.1:{free_port()} --control-port {free_port()}"}
    if "hf:" in page:
        own["hf:distilbert/distilgpt2"] = tiny("gpt2", tmp_path)
        own["--max-tokens 30"] = "--max-tokens 2"
    script = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", shortened(page, **own), re.DOTALL):
        if language == "sh":
            script += text
        else:
            (tmp_path / text.split()[1]).write_text(text, encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = os.environ | offline.prepare(tmp_path) | {"PATH": path}
    command = Command(["bash", "-ec", script], tmp_path / "output.log", cwd=tmp_path, env=settings)
    try:
        command.succeeds()
    finally:
        command.crash()
    assert [words for words in said if words.lower() not in command.text.lower()] == []
    picture = re.findall(r"figures/[\w.-]+\.png", page)[-1]
    assert list(tmp_path.glob(f"runs/*/{picture}"))


def test_the_notebook_shows_progress_a_table_and_the_report(tmp_path):
    text = (TUTORIALS / "first-comparison.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(text, as_version=4)
    for cell in notebook.cells:
        cell.source = shortened(cell.source)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    _, run, comparison, report = (
        [each.get("data", {}).get("text/html", "") for each in cell.outputs]
        for cell in notebook.cells
        if cell.cell_type == "code"
    )
    for shown in run, comparison:
        [bar] = [each for each in shown if each.startswith("<progress")]
        assert 'value="2" max="2"' in bar and "<table" in shown[-1]
    assert report[0].startswith("<iframe sandbox") and "Best single model" in report[0]
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    assert not [each for each in outputs if each.get("name") == "stderr"]


def test_the_example_for_users_of_flower_runs(tmp_path, monkeypatch):
    page = (ROOT / "docs/guides/from-flower.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["run"].summary["rounds"] == 10
