"""Tables with no header, with line breaks in their names, in workbooks, and in other formats."""

import datetime
import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from fedloom import InputError
from fedloom.data.loading import load_data, load_site_data
from fedloom.data.settings import DataSettings
from fedloom.data.tables import suggest_settings, table_inputs
from fedloom.keys import Key

HEADER = ["age", "dose", "sex", "label"]
ROWS = [[20 + n, None if n == 3 else 1.125 + n, "fm"[n % 2], n // 2 % 2] for n in range(10)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(rows, name="t.csv"):
    cells = (["" if cell is None else str(cell) for cell in row] for row in rows)
    Path(name).write_text("".join(",".join(row) + "\n" for row in cells))
    return Path(name)


def workbook(name="t.xlsx", **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return Path(name)


def load(path, **keys):
    return load_data(DataSettings(**{"label": "label"} | keys), Key(), path)


SHEETS = {
    "plain": [HEADER, *ROWS],
    "title and gaps": [["Study 7"], [], HEADER, *ROWS[:5], [], [" "], *ROWS[5:]],
    "margin": [[None, None, *row] for row in [["Study 7"], HEADER, *ROWS]],
    "numbers as text": [HEADER, *([str(a), b or "NA", f" {c}", float(d)] for a, b, c, d in ROWS)],
}


@pytest.mark.parametrize("rows", SHEETS.values(), ids=SHEETS)
def test_a_workbook_is_read_as_its_csv_is(rows):
    clean, path = load(text([HEADER, *ROWS])), workbook(notes=[["Read me"]], data=rows)
    assert load(path, decimal=",").digest() == clean.digest()
    assert suggest_settings(path, DataSettings()) == {"label": "label"}
    ours, theirs = (table_inputs(p, DataSettings(), clean.schema) for p in (path, Path("t.csv")))
    np.testing.assert_array_equal(ours[1], theirs[1])
    sites = [DataSettings(source=name, label="label") for name in ("t.xlsx", "t.csv")]
    assert len({load_site_data(settings, Key(), "Lyon").digest() for settings in sites}) == 1


def test_faults_of_workbooks():
    path = workbook(Lyon=[HEADER, *ROWS], Oslo=[HEADER, *ROWS[:5]])
    with pytest.raises(InputError, match=r"several sheets(.|\n)*--set data.sheet=Oslo"):
        load(path)
    assert load(path, sheet="oslo").source_rows == 5
    for cell, message in (("#DIV/0!", "not a number"), (datetime.date(2024, 1, 2), "not a number")):
        with pytest.raises(InputError, match=f"line 13: column 'age'.*{message}"):
            load(workbook(data=[["Title"], HEADER, *ROWS, [cell, 1, "f", 0]]))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="is damaged"):
        load(path)


@pytest.mark.parametrize("top", [[], [["Study 7"], []]])
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("save", [text, lambda rows: workbook(data=rows)])
def test_a_missing_header_is_named_and_no_row_is_lost(save, start, top):
    rows = ROWS[start:]
    named = load(text([HEADER, *rows], "named.csv"))
    path = save([*top, *rows])
    with pytest.raises(InputError, match=r"header missing(.|\n)*--set data.header=false"):
        suggest_settings(path, DataSettings())
    with pytest.raises(InputError, match="header missing"):
        load(path)
    data = load(path, header=False, label="4")
    assert [column.name for column in data.schema.columns] == ["1", "2", "3"]
    np.testing.assert_array_equal(data.train.inputs, named.train.inputs)
    with pytest.raises(InputError, match="the header is missing"):
        table_inputs(path, DataSettings(), named.schema)


def test_numbers_may_be_column_names():
    for header in (["2019", "2020", "label"], ["0", "1", "2"]):
        path = text([header, *([n, 2 * n, n % 2] for n in range(5, 15))])
        data = load(path, label=header[2])
        assert (data.source_rows, "header" in "".join(data.notes)) == (10, False)
    path = text([[400, 410, 7], *([n, 2 * n, n % 2] for n in range(10))])
    assert "header missing" in load(path, label="7").notes[0]
    assert "header missing" not in load(path, label="7", header=True).notes[0]


def test_rows_to_predict_follow_a_table_with_no_header():
    settings = DataSettings(header=False, label="1")
    schema = load_data(settings, Key(), text([[n % 2, n, 10 * n] for n in range(10)])).schema
    for rows in ([[1, 5, 50]], [[1, 5, 50, None]], [[5, 50]], [[1, 2, 3], [0, 5, 50]]):
        assert table_inputs(text(rows), settings, schema)[1].tolist() == [[5, 50]]
    with pytest.raises(InputError, match="1 columns and no header"):
        table_inputs(text([[5], [6]]), settings, schema)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("place", range(3))
def test_a_column_name_may_hold_a_line_break(place, ending):
    header, names = list(HEADER), HEADER[:3]
    header[place], names[place] = f'"weight{ending}(kg, net)"', "weight (kg, net)"
    path = text([["Study 7"], header, *ROWS])
    assert suggest_settings(path, DataSettings()) == {"label": "label"}
    data = load(path)
    assert ([column.name for column in data.schema.columns], data.source_rows) == (names, 10)


@pytest.mark.parametrize("name", ["t.json", "t.csv", "t"])
def test_another_format_gets_the_list_of_those_that_are_read(name):
    Path(name).write_text(json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS]))
    with pytest.raises(
        InputError, match=r"not read.*CSV, TSV, JSON Lines and Parquet.*\.xlsx.*\.npz"
    ):
        load(Path(name))


def test_inputs_names_the_only_columns_that_are_read():
    path = text([[*HEADER, "seen"], *([*row, "2024-01-02"] for row in ROWS)])
    ignored = load(path, ignore=["dose", "seen"])
    assert load(path, inputs=["Age", "sex"]).digest() == ignored.digest()
    assert suggest_settings(path, DataSettings(inputs="age")) == {"label": "label"}
    with pytest.raises(InputError, match=r"data\.inputs.*Did you mean 'age'"):
        load(path, inputs=["agee"])
    with pytest.raises(ValueError, match=r"'label' is also named in data\.label"):
        load(path, inputs=["age", "label"])
    with pytest.raises(InputError, match=r"data\.schema\.columns lists other columns"):
        load(path, inputs=["age"], schema={"columns": ignored.schema.columns})
