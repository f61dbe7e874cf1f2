"""Names with control characters and markup, in the files and lines that fedloom writes."""

import csv
import io
import os
import subprocess
from pathlib import Path

import networkx
import pytest
import torch
from markdown_it import MarkdownIt

from fedloom.errors import InputError
from fedloom.report import tables
from fedloom.report.blocks import Table
from fedloom.report.records import Comparison
from fedloom.report.text import outcome
from fedloom.runtimes.addresses import parse_address
from fedloom.sites.deployment import Coordinator
from fedloom.sites.writing import _folders, _readme
from fedloom.zoos.graph import write_graph

NAMES = ["a\x1b[2J", "a\r=2+2", "a\n# b", "a\n```\n`b`", "it's\\\n$(b)", "a\u2028b", "a\udce9"]


def test_graphml_is_valid_and_keeps_every_node_apart(tmp_path):
    ids = [*NAMES, "a\\x1b[2J", "<é>&\x00\ufffe"]
    who = torch.arange(len(ids)).roll(1)[:, None]
    write_graph(tmp_path / "g.graphml", [{"id": i} for i in ids], torch.ones(len(ids), 1), who)
    graph = networkx.read_graphml(tmp_path / "g.graphml")
    assert len(graph) == len(graph.edges) == len(ids)
    assert {"a\n# b", "a\r=2+2", "<é>&\\x00\\ufffe"} <= set(graph)


@pytest.mark.parametrize("file", [*NAMES, "`b` c.toml"])
def test_the_deployments_command_names_the_file_on_one_line(file):
    def blocks(file, site):
        [(name, folder)] = _folders([site]).items()
        coordinator = Coordinator(Path("coordinator"), "host:1", 2, {name: f"keys/{folder}.pub"})
        return MarkdownIt().parse(_readme(coordinator, file).encode().decode())

    odd, plain = blocks(file, "``` $(x) <b>"), blocks("e.toml", "x b")
    run, add = (a.content for a, b in zip(odd, plain, strict=True) if a.content != b.content)
    for command in run.removeprefix("fedloom status coordinator\n"), add:
        assert command.count("\n") == 1
        script = 'fedloom() { printf %s "$2"; }; ' + command
        assert subprocess.check_output(["bash", "-c", script]) == os.fsencode(file)


@pytest.mark.parametrize("text", ["host\n# b:1", "host:1\n", "`host`:1"])
def test_an_address_cannot_hold_markup(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        parse_address(text, "the coordinator")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_in_its_cell_or_line(name):
    summary = {"methods": {name: {"runs": []}}, "baseline": name}
    text = tables._csv([({name: name}, Comparison(Path(), summary))])
    assert len(list(csv.reader(io.StringIO(text, newline=None)))) == 2
    for write in tables.as_markdown, tables.as_latex:
        odd, plain = (write(Table([each], [[each]], "", [0])) for each in (name, "a"))
        assert len(odd.splitlines()) == len(plain.splitlines())
        assert odd.replace("\n", "").isprintable()
    run = dict.fromkeys(("rounds", "accuracy", "local_accuracy", "worst_class_accuracy"), 1)
    run |= {"per_class_accuracy": [1], "classes": [name], "measures": {}, "bytes": {"total": 1}}
    assert outcome(run).isprintable()
