"""Text from tables and JSON Lines, its tokens, and networks that read its bytes."""

import gzip
import json
import tomllib
import unicodedata

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from tiny_models import sentences

import fedloom
from fedloom import InputError
from fedloom.data.text import as_texts, next_tokens, token_fields
from fedloom.experiment.clients import split_data
from fedloom.experiment.file import read_experiment
from fedloom.experiment.starter.writing import write_starter
from fedloom.models.tokens import Tokeniser
from fedloom.tasks.task import UNSCORED
from fedloom.training.reference import ReferenceTrainer

START = END = 256
ROLES = {"text": "text", "label": "topic"}


def read(path, **data):
    data = {"source": str(path), "test_share": 0, **data}
    return split_data(read_experiment({"data": data, "partition": {"clients": 1}}))[0]


def as_lines(table):
    return table.to_json(orient="records", lines=True, force_ascii=False)


def test_json_lines_give_the_samples_of_a_csv_file(tmp_path):
    table = sentences(30).assign(text=lambda t: t.text + ',\n"né" \u2028 too')
    table.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "t.jsonl").write_bytes(
        ("\ufeff" + as_lines(table)).replace("}\n", "}\r\n\n").encode()
    )
    (tmp_path / "t.NDJSON.gz").write_bytes(gzip.compress(as_lines(table).encode()))
    wanted = read(tmp_path / "t.csv", **ROLES).train
    assert sorted(wanted.inputs[:][:, 0]) == sorted(table.text)
    (tmp_path / "mac.jsonl").write_bytes(unicodedata.normalize("NFD", as_lines(table)).encode())
    for name in "t.jsonl", "t.NDJSON.gz", "mac.jsonl":
        found = read(tmp_path / name, **ROLES).train
        assert (found.inputs[:] == wanted.inputs[:]).all() and (found.labels == wanted.labels).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "line 31 is not JSON"),
        ("[1, 2]", "line 31 is no object"),
        ("[" * 100_000, "line 31 is not JSON"),
        ('{"text": "\\ud800", "topic": "sky"}', "no character"),
        ('{"text": ["a"], "topic": "sky"}', "'text'"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "t.jsonl").write_text(as_lines(sentences(30)) + line, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.jsonl", **ROLES)


def test_columns_are_joined_and_rows_without_a_response_are_reported(tmp_path):
    rows = [("Add", "1 and 2", "3"), ("Greet", None, "Hi"), ("Wait", "", None)]
    lines = (json.dumps(dict(zip("qca", row, strict=True))) for row in rows)
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    dataset = read(tmp_path / "t.jsonl", text=["q", "c"], response="a")
    assert sorted(dataset.train.inputs[:].tolist()) == [["Add\n\n1 and 2", "3"], ["Greet", "Hi"]]
    assert any("1 of the 3 rows" in note and "line 3" in note for note in dataset.notes)


def test_only_the_response_is_scored_and_a_long_prompt_loses_its_start():
    texts = as_texts(["a", "abcdefgh"], ["x", "xy"])
    tokens, first, cut = Tokeniser().to_model(texts, 8, answered=True)
    assert cut == 1
    assert tokens.tolist() == [[START, *b"a\n\nx", END, -1, -1], [*b"fgh\n\nxy", END]]
    assert next_tokens(tokens, first).tolist() == [
        [*[UNSCORED] * 3, *b"x", END, *[UNSCORED] * 3],
        [*[UNSCORED] * 4, *b"xy", END, UNSCORED],
    ]


def test_a_batch_is_padded_to_its_own_longest_text():
    tokens, cut = Tokeniser().to_classify(as_texts(["a", "abc", "abcdefgh"]), 6)
    assert (tokens.shape, cut) == ((3, 6), 1)
    assert token_fields(tokens[:2])["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]


def started(tmp_path, table, overrides=None):
    table.to_csv(tmp_path / "t.csv", index=False)
    said = write_starter(str(tmp_path / "t.csv"), tmp_path / "e.toml", overrides or {})
    return said, tomllib.loads((tmp_path / "e.toml").read_text(encoding="utf-8"))


def test_init_finds_text_and_suggests_a_model_that_it_does_not_fetch(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    said, file = started(tmp_path, sentences().rename(columns={"topic": "label"}))
    assert (file["data"]["text"], file["adapter"]["kind"]) == ("text", "lora")
    assert file["model"]["name"].startswith("hf:") and "the first run downloads" in said


def test_init_finds_instructions_and_responses(tmp_path):
    text = sentences().text
    table = pd.DataFrame({"Instruction": text, "Context": "", "Response": text[::-1].values})
    table.loc[::2, "Context"] = text
    data = started(tmp_path, table)[1]["data"]
    assert (data["text"], data["response"]) == (["Instruction", "Context"], "Response")


def run(tmp_path, data, **settings):
    experiment = {
        "data": {"source": str(tmp_path / "t.csv"), **data},
        "model": {"name": "lstm", "hidden": 32},
        "train": {"optimizer": "adam", "lr": 0.03, "epochs": 3},
        "evaluate": {"every": 100},
    }
    return fedloom.run(experiment | settings, tmp_path / "run", workers=1, progress=False)


def test_an_lstm_learns_to_go_on_from_a_speakers_characters(tmp_path):
    lines = {"line": ["to be or not", "once more"] * 30, "speaker": list("abc") * 20}
    pd.DataFrame(lines).to_csv(tmp_path / "t.csv", index=False)
    data = {"text": "line", "group": "speaker"}
    trained = run(tmp_path, data, rounds=12, task={"kind": "language-model"})
    assert trained.summary["perplexity"] == approx(np.exp(trained.summary["loss"]))
    assert trained.summary["perplexity"] < 1.5
    assert list(fedloom.predict(trained, ["to b", "onc"]).columns["response"]) == [
        "e or not",
        "e more",
    ]


def test_a_texts_class_does_not_depend_on_its_batch_and_cuts_are_reported(tmp_path):
    sentences().to_csv(tmp_path / "t.csv", index=False)
    trained = run(tmp_path, ROLES | {"max_length": 24}, rounds=1, partition={"clients": 2})
    assert any("are cut to 24 tokens" in note for note in trained.summary["notes"])
    alone, padded = (fedloom.predict(trained, ["soup", *more]) for more in ([], ["rain " * 9]))
    assert alone.probabilities[0] == approx(padded.probabilities[0], abs=1e-6)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"text": "topic", "label": "topic"}, {}, "also the label"),
        ({"response": "text"}, {}, "needs a column of prompts"),
        ({"text": "txet", "label": "topic"}, {}, "Did you mean 'text'"),
        (ROLES, {"model": {"name": "mlp"}}, "the inputs are text"),
    ],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, data, settings, message):
    sentences().to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=message):
        run(tmp_path, data, **settings)


def test_of_text_only_the_labels_are_described(tmp_path):
    sentences().to_csv(tmp_path / "t.csv", index=False)
    data = {"source": str(tmp_path / "t.csv"), "text": "text", "group": "site"}
    described = fedloom.describe({"data": data | ROLES}, tmp_path / "out", progress=False)
    assert list(described.summary["columns"]) == ["topic"]
    for own in {"data.response": "topic"}, {"task.kind": "language-model"}:
        with pytest.raises(InputError, match="has only text"):
            fedloom.describe({"data": data}, tmp_path / "other", overrides=own)


def test_batches_grouped_by_length_hold_every_text_once_and_come_in_random_order(
    tmp_path, monkeypatch
):
    texts = pd.DataFrame({"text": ["x" * n for n in range(1, 31)], "topic": list("ab") * 15})
    texts.to_csv(tmp_path / "t.csv", index=False)
    loss, seen = ReferenceTrainer._loss, []

    def noted(self, order, given, weights, samples, noise):
        seen.append((samples.x["attention_mask"].sum(1) - 1).tolist())
        return loss(self, order, given, weights, samples, noise)

    monkeypatch.setattr(ReferenceTrainer, "_loss", noted)
    train = {"batch_size": 4, "group_by_length": True}
    run(tmp_path, ROLES | {"test_share": 0}, rounds=1, partition={"clients": 1}, train=train)
    assert seen != sorted(seen) == [list(range(n, min(n + 4, 31))) for n in range(1, 31, 4)]
