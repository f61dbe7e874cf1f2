import io
import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedloom.data.prepare import prepare
from fedloom.data.schema import Column, Schema
from fedloom.data.settings import DataSettings
from fedloom.data.tables import suggest_settings, table_inputs, table_source
from fedloom.errors import InputError
from fedloom.keys import Key

CLEAN = """\
id,site,âge,blood_count,colour,part,label
a,Lyon,61.5,1200,red,train,bénin
b,Nîmes,,2400000,blue,train,malin
c,Lyon,-0.25,30,,train,malin
d,NA,40,4,red,train,bénin
e,Nîmes,7,5,green,test,malin
f,Lyon,8,,blue,test,bénin
"""
KEYS = {"label": "label", "group": "site", "split": "part", "id": "id"}
TRAIN = [[61.5, 0, 1200, 0, 1], [np.nan, 1, 2.4e6, 1, 0], [-0.25, 0, 30, 0, 0], [40, 0, 4, 0, 1]]
TEST = [[7, 0, 5, 0, 0], [8, 0, np.nan, 1, 0]]
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SCHEMA = Schema(columns=(Column(name="x", gaps=True), Column(name="c", categories=("1", "b"))))


@pytest.fixture
def save(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def load(table, **keys):
    settings = DataSettings(**{"label": "label"} | keys)
    return prepare(table_source(table, settings), settings, Key())


def check_clean(data):
    np.testing.assert_array_equal(data.train.inputs, np.float32(TRAIN), strict=True)
    np.testing.assert_array_equal(data.test.inputs, np.float32(TEST), strict=True)
    assert data.classes == ("bénin", "malin")
    assert data.train.labels.tolist() == [0, 1, 1, 0]
    assert data.train.groups.tolist() == ["Lyon", "Nîmes", "Lyon", "NA"]


def column(save, *cells, separator=";", **keys):
    """The numbers of a table with one input column."""
    rows = [f"{cell}{separator}{n % 2}{separator}train" for n, cell in enumerate(cells)]
    text = "\n".join(
        [separator.join(["x", "label", "part"]), *rows, f"{separator}0{separator}test"]
    )
    return load(save(text), split="part", **keys).train.inputs[:, 0].tolist()


def test_the_encoding_is_fitted_to_training_rows_alone(save):
    data = load(save(CLEAN), **KEYS)
    check_clean(data)
    assert data.schema.columns == (
        Column(name="âge", gaps=True),
        Column(name="blood_count"),
        Column(name="colour", categories=("blue", "red")),
    )
    assert "1 of 2 rows, read as empty: green" in data.notes[0]


SAVED = {
    "decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "title": 'Study "A, 2024;;;;;;\nlabel;diagnosis\n\n' + GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "index": "," + HEADER + "".join(f"\n{n},{row}" for n, row in enumerate(BODY.split())),
    "header": HEADER.upper().replace(",", " , ").replace("_", " ") + "\n" + BODY,
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "padded quotes": "\n".join('"' + r.replace(",", '" , "') + '" ' for r in CLEAN.split()),
    "thousands": GERMAN.replace("1200", "1.200").replace("2400000", "2.400.000"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "hard spaces": GERMAN.replace("2400000", "2\u202f400\xa0000").replace("-", "\u2212"),
    "words for empty": CLEAN.replace("Nîmes,,", "Nîmes,NA,").replace("8,,", "8,?,"),
    "spellings": CLEAN.replace("c,Lyon", "c, LYON").replace("4,red", "4,Red"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(save, text):
    check_clean(load(save(text), **KEYS))
    assert suggest_settings(save(text), DataSettings())["label"].lower() == "label"


def test_format_keys(save):
    text = "label:site:part:id\n" + GERMAN.replace(";", ":").replace("8::", "8:-999,0:")
    keys = {"separator": ":", "header_line": 2, "encoding": "cp1252", "missing": ["-999"]}
    check_clean(load(save(text.encode("cp1252")), decimal=",", **keys, **KEYS))


def test_parquet_and_frames_agree_with_text(save, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values=[""])
    frame = frame.assign(smoker=[True, False] * 3, grade=[1.0, 2.5, None] * 2, none=None)
    frame["site"] = frame["site"].astype(pd.CategoricalDtype(["unused", "NA", "Lyon", "Nîmes"]))
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=2)
    forms = save(frame.to_csv()), tmp_path / "t.parquet", frame, frame.set_index("id")
    data = [load(form, categorical=["grade"], **KEYS) for form in forms]
    assert len({each.digest() for each in data}) == 1
    assert [c.categories for c in data[0].schema.columns[3:]] == [("false", "true"), ("1", "2.5")]


@pytest.mark.parametrize(
    ("cells", "keys", "numbers"),
    [
        (["1.250", "2.500"], {"decimal": "."}, [1.25, 2.5]),
        (["1.250", "2.500"], {"decimal": ","}, [1250, 2500]),
        (["1.250", "2.500"], {"separator": ","}, [1.25, 2.5]),
        (["1,250", "0,125"], {}, [1.25, 0.125]),
        (["1,250", "1,000.5"], {}, [1250, 1000.5]),
        (["+1E3", ".5", "2.", "1'000"], {}, [1000, 0.5, 2, 1000]),
    ],
)
def test_numbers(save, cells, keys, numbers):
    assert column(save, *cells, **keys) == numbers


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["7", "1.234"], r"line 3: column 'x' holds '1.234'.*data.decimal"),
        (["7", "1,234"], r"line 3: column 'x' holds '1,234'.*data.decimal"),
        (["1.5", "2.5", "3,5"], r"line 4.*'3,5'.*data.decimal"),
        (["1", "12 kg", "3"], r"line 3.*'12 kg'.*data.missing.*data.categorical or data.ignore"),
        (["1", "<5"], r"line 3.*'<5'.*not a number"),
        (["1", "10²"], r"line 3.*not a number"),
        (["4%", "5%", "4%"], r"line 2.*'4%'.*not a number"),
        (["low"] * 5 + ["1.5", "2.5"], r"line 2.*'low'.*not a number"),
        (["1", "-Inf"], r"line 3.*finite"),
        (["1", "1e39"], r"line 3.*float32"),
        (["2024-01-02", "2024-01-02T10:00"], r"line 2.*dates.*data.ignore"),
        (["01.02.2024", "3 Feb 2024"], r"line 2.*dates.*data.ignore"),
        ([f"p{n}" for n in range(12)], r"line 2.*data.id.*data.ignore"),
    ],
)
def test_a_doubtful_column_is_refused(save, cells, message):
    with pytest.raises(InputError, match=message):
        column(save, *cells)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,label\n1,a\n\n2,\n", "table.csv, line 4: column 'label' is empty"),
        ('x,label\n1,"a\nb"\n2,NaN\n', "line 4.*needs a label"),
        ("x,label\n1,0\n2,NA\n3,1\n", "line 3.*needs a label"),
        ("x,label\n1,a\n2\n3,b\n", "line 3: 2 columns.*has 1"),
        ("x,label\n1,a\n2,5,b\n3,b\n", "line 3: 2 columns.*has 3"),
        ('x,label\n1,a\n2,"b\n3,a\n', "line 3: a quote is not closed"),
        ("x,X ,label\n1,2,a\n", "line 1: two columns are named 'X'"),
        ("x,lable\n1,a\n", "data.label.*Did you mean 'lable'"),
        ("x,label\n", "no rows"),
        ("", "is empty"),
        ("label\na\nb\na\n", "no column with values"),
        ("x,label\n" + "".join(f"1,{n}.5\n" for n in range(30)), "labels name classes"),
        ("x,label\n1,a\n2,é\n".encode("cp1252"), "line 3.*data.encoding"),
        ("x,label\n1,a\n".encode("utf-16-le"), "line 1.*data.encoding"),
        (b"PK\x03\x04", "workbook.*CSV"),
        ("x," * 100_001 + "label\n", "100,000 columns"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_faulty_file_is_refused(save, content, message):
    with pytest.raises(InputError, match=message):
        load(save(content))


def test_faults_of_groups_splits_and_typed_tables(save):
    with pytest.raises(InputError, match=r"line 5: column 'site' is empty.*data\.group"):
        load(save(CLEAN.replace("NA", "")), **KEYS)
    with pytest.raises(InputError, match=r"line 6.*'later'.*train, val or test"):
        load(save(CLEAN.replace("test", "later")), **KEYS)
    frame = pd.DataFrame({"x": [1, np.inf], "label": [0, 1]})
    with pytest.raises(InputError, match=r"row 1: column 'x' holds 'inf'"):
        load(save(frame.to_parquet(), "t.parquet"))
    with pytest.raises(InputError, match=r"t\.parquet is damaged"):
        load(save(frame.to_parquet()[:-20], "t.parquet"))
    for cells in ([[1], [2]], pd.to_datetime(["2024-01-02"] * 2)):
        with pytest.raises(InputError, match=r"column 'x'.*data\.ignore"):
            load(frame.assign(x=cells))


def test_limits(save):
    with (path := save("")).open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(InputError, match="the limit is 4 GiB"):
        load(path)
    rows = np.arange(300_000)
    frame = pd.DataFrame({"x": rows % 10_001, "label": rows % 2})
    with pytest.raises(InputError, match="10,001 categories"):
        load(frame, categorical=["x"])
    with pytest.raises(InputError, match=r"10,000 from column 'x'.*the limit is 8 GiB"):
        load(frame.assign(x=rows % 10_000), categorical=["x"])


def test_labels(save):
    assert load(save("x,label\n1,1\n2,1.0\n3,10\n4,2.00\n")).classes == ("1", "2", "10")
    assert load(save("x,label\n1,None\n2,NA\n3,mild\n")).classes == ("mild", "NA", "None")
    path = save("x,A,b,part\n1,yes,0,train\n2,FALSE,1.0,train\n3,1,true,test\n")
    data = load(path, label=["b", "a"], split="part")
    assert (data.classes, data.schema.task) == (("b", "a"), "multi-label")
    assert data.train.labels.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(InputError, match="line 3: column 'x' holds '2', but must be 0 or 1"):
        load(path, label=["b", "x"])


def test_a_patient_stays_on_one_side():
    rows = np.arange(40)
    patients = [f"{'pP'[n % 2]}{n // 4}" for n in rows]
    frame = pd.DataFrame({"x": rows, "patient": patients, "label": rows % 2})
    data = load(frame, keep_together="patient")
    assert np.unique(data.test.inputs // 4, return_counts=True)[1].tolist() == [4, 4]


def test_declared_columns_are_used_as_they_are(save):
    columns = [{"name": "Colour", "categories": ["red", "pink"]}, {"name": "âge"}]
    settings = DataSettings(**KEYS).model_copy(update={"declared": Schema(columns=columns)})
    data = prepare(table_source(save(CLEAN), settings), settings, Key())
    np.testing.assert_array_equal(data.train.inputs[:2], [[1, 0, 61.5], [0, 0, np.nan]])
    assert [c.name for c in data.schema.columns] == ["Colour", "âge"]


@pytest.mark.parametrize(
    "text", ["x,c\n1.5,1\n", "C;label;X\n1,0;;1,5", "Title\n\nc:x\n1:1,5\n", "x,c\n1.500,1\n"]
)
def test_rows_to_predict_may_be_saved_another_way(save, text):
    settings = DataSettings(label="label", id="id", separator=":", header_line=3, decimal=",")
    ids, inputs, _ = table_inputs(save(text), settings, SCHEMA)
    assert (ids, inputs.tolist()) == (["0"], [[1.5, 0, 1, 0]])


def test_ids_gaps_and_new_categories_in_rows_to_predict(save):
    settings = DataSettings(id="id")
    ids, inputs, notes = table_inputs(save("c,ID,x\nB,007,NA\nz,8,2\n"), settings, SCHEMA)
    assert ids == ["007", "8"]
    np.testing.assert_array_equal(inputs, [[np.nan, 1, 0, 1], [2, 0, 0, 0]])
    assert notes[0].endswith("1 of 2 rows, read as empty: z.")
    single = Schema(columns=(Column(name="x"),))
    assert table_inputs(save("x\n1,5\n2,5\n"), settings, single)[1].tolist() == [[1.5], [2.5]]
    with pytest.raises(InputError, match="no column 'c'"):
        table_inputs(save("x\n1\n"), settings, SCHEMA)


def test_a_table_of_images(save, tmp_path):
    (tmp_path / "scans").mkdir()
    for n in range(3):
        Image.new("L", (4, 4), 10 * n).save(tmp_path / "scans" / f"{n}.png")
    text = "file,label,split\nscans/0.png,a,test\nscans\\1.png,b,train\nscans/2.png,a,train\n"
    keys = suggest_settings(save(text), DataSettings())
    assert keys == {"label": "label", "split": "split", "image": "file"}
    data = load(save(text), **keys)
    assert (data.schema.bits, data.train.inputs[:][:, 0, 0, 0].tolist()) == (8, [10, 20])
    ids, inputs, _ = table_inputs(save("file\nscans/2.png"), DataSettings(**keys), data.schema)
    assert (ids, inputs.shape, inputs.max()) == (["scans/2.png"], (1, 1, 4, 4), 20)
    with pytest.raises(InputError, match=r"line 4: column 'file' holds 'scans/9\.png'"):
        load(save(text.replace("2.png", "9.png")), **keys)


def test_suggested_settings_load(save):
    header = "Record ID,Hospital,patient_id,seen,remark,lipid,Diagnosis\n"
    rows = [f"{n},h{n % 2},{n // 2},2024-01-{n + 1:02},note {n},{n},d{n % 3}\n" for n in range(20)]
    path = save(header + "".join(rows))
    keys = suggest_settings(path, DataSettings())
    assert keys == {
        "label": "Diagnosis",
        "group": "Hospital",
        "keep_together": "patient_id",
        "id": "Record ID",
        "ignore": ["seen", "remark"],
    }
    assert load(path, **keys).schema.columns == (Column(name="lipid"),)
    serial = save("visit date,x,y\n45296,1,0\n45337,2,1\n45376,3,1\n", "serial.csv")
    assert suggest_settings(serial, DataSettings()) == {"label": "y", "ignore": ["visit date"]}
    assert "group" not in suggest_settings(path, DataSettings(label="hospital"))
    with pytest.raises(InputError, match="--label with one of: a, b"):
        suggest_settings(save("a,b\n1,2\n"), DataSettings())
