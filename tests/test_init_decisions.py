"""`init` says what it decided, asks where two readings are plausible, and warns of mistakes."""

import json
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import datasets

import fedloom
from fedloom import InputError
from fedloom.data.loading import load_data
from fedloom.data.settings import DataSettings
from fedloom.data.tables import suggest_settings
from fedloom.experiment.clients import split_data
from fedloom.experiment.file import read_experiment
from fedloom.keys import Key

ROWS = np.arange(120)
NOISE = np.random.default_rng(0).normal(size=(4, 120)).round(2)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(**columns):
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    return "t.csv"


def written():
    return tomllib.loads(Path("experiment.toml").read_text())


def warnings(data, **keys):
    notes = load_data(DataSettings(**keys), Key(), data).notes
    return "\n".join(note for note in notes if note.startswith("Warning"))


def answer(errors, choice):
    """The flags that a question gives for one of its answers."""
    [line] = [line for line in errors.splitlines() if line.startswith(f"  {choice}")]
    return shlex.split(line[line.index(": --") + 2 :])


def picture(path, shade=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(path)


def test_every_column_and_class_is_named(cli):
    file = table(
        id=ROWS,
        site=np.resize(["Lyon", "Oslo"], 120),
        seen="2024-01-02",
        age=NOISE[0],
        sex=np.resize(["f", "f", "m"], 120),
        diagnosis=np.resize(["ill", "well", "well", "well", "well"], 120),
    )
    status, output, _ = cli("init", file)
    assert status == 0
    assert output.splitlines()[1:10] == [
        "Columns:",
        "  label: diagnosis",
        "  group: site",
        "  id: id",
        "  ignore: seen",
        "  inputs, as numbers: age",
        "  inputs, as categories: sex",
        "Classes: ill (24), well (96)",
        "Clients: 2, one for each group: Lyon, Oslo",
    ]
    assert "Warning" not in output


def test_folders_are_named_and_an_unsorted_test_folder_is_refused():
    for n in range(12):
        picture(f"pictures/train/{['dark', 'light'][n % 2]}/{n}.png", 200 * (n % 2))
    picture("pictures/test/images/0.png")
    with pytest.raises(InputError, match="test/images is not named after a class"):
        fedloom.init("pictures")
    assert "1 of the 1 test samples are of classes that training lacks" in warnings("pictures")
    Path("pictures/test/images").rename("pictures/test/dark")
    assert "Folders:\n  split: test, train\n  class: dark, light\n" in fedloom.init("pictures")


def test_one_hot_labels_are_classes_unless_the_user_says_otherwise():
    inputs, classes = NOISE.T, ROWS % 3
    plain, hot = (
        load_data(DataSettings(), Key(), (inputs, y)) for y in (classes, np.eye(3)[classes])
    )
    assert hot.digest() == plain.digest()
    assert "one-hot" in hot.notes[0]
    several = DataSettings(schema={"task": "multi-label"})
    assert load_data(several, Key(), (inputs, np.eye(3)[classes])).train.labels.ndim == 2
    both = np.eye(3)[classes]
    both[5] = 1
    assert load_data(DataSettings(), Key(), (inputs, both)).schema.task == "multi-label"
    columns = table(x=NOISE[0], cat=ROWS % 2, dog=1 - ROWS % 2)
    data = load_data(DataSettings(label=["dog", "cat"]), Key(), columns)
    assert (data.schema.task, data.classes) == ("single-label", ("dog", "cat"))


@pytest.mark.parametrize("name", ["subject", "Participant ID", "writer"])
def test_subjects_become_clients(name):
    fedloom.init(table(**{name: ROWS // 20}, signal=NOISE[0], label=ROWS % 2))
    assert split_data(read_experiment("experiment.toml"))[1].names == tuple("012345")


@pytest.mark.parametrize("name", ["lesion_id", "StudyID", "patient"])
def test_repeated_ids_are_kept_together(name):
    things = [f"L{n}" for n in ROWS * 3 // 4]
    fedloom.init(table(**{name: things}, image_id=ROWS, size=NOISE[0], dx=ROWS // 4 % 2))
    assert written()["data"]["keep_together"] == name
    data, _ = split_data(read_experiment("experiment.toml"))
    assert len(data.test) and not set(data.test.together) & set(data.train.together)


@pytest.mark.parametrize("folder", ["", "images/", "images/part 1/"])
def test_an_image_is_found_by_its_name_without_the_ending(folder):
    names = [f"P_{n:04}" for n in range(10)]
    for n, name in enumerate(names):
        picture(f"{folder}{name}.{['png', 'BMP'][n % 2]}", 10 * n)
    fedloom.init(table(image_id=names, dx=["a", "b"] * 5))
    data, _ = split_data(read_experiment("experiment.toml"))
    assert (data.train.inputs[:][:, 0, 0, 0] == 10 * data.train.numbers).all()
    picture(f"{folder}P_0003.png")
    with pytest.raises(InputError, match=r"line 5.*may be .*P_0003\.BMP or .*P_0003\.png"):
        split_data(read_experiment("experiment.toml"))


@pytest.mark.parametrize(
    ("header", "label"),
    [
        ("survived,class,fare", None),
        ("left,category,pay", None),
        ("diagnosis,outcome,age", None),
        ("label,target,age", None),
        ("survived,label,fare", "label"),
        ("smoker,diagnosis,age", "diagnosis"),
        ("class,smoker,age", "class"),
        ("activity,hand,y", "activity"),
    ],
)
def test_it_asks_for_the_label_only_where_two_are_plausible(header, label):
    first, second, _ = names = header.split(",")
    file = Path(table(**dict(zip(names, [ROWS % 2, ROWS % 3, NOISE[0]], strict=True))))
    if label:
        assert suggest_settings(file, DataSettings())["label"] == label
    else:
        with pytest.raises(InputError) as error:
            suggest_settings(file, DataSettings())
        assert answer(str(error.value), f"'{first}'") == ["--label", first]
        assert answer(str(error.value), f"'{second}'") == ["--label", second]


def test_at_a_terminal_the_question_is_put(cli, monkeypatch):
    file = table(survived=ROWS % 2, **{"class": ROWS % 3}, fare=NOISE[0])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    replies = iter(["", "what", "2"])
    monkeypatch.setattr("builtins.input", lambda _: next(replies))
    assert (cli("init", file)[0], Path("experiment.toml").exists()) == (2, False)
    status, output, _ = cli("init", file)
    assert "2. 'survived' (0, 1): --label survived" in output
    assert (status, written()["data"]["label"]) == (0, "survived")


@pytest.mark.parametrize("values", [25 + 3 * (ROWS % 60), ROWS % 50 / 4, ROWS % 5 / 2])
@pytest.mark.parametrize("form", ["table", "arrays"])
def test_a_measurement_as_the_label_raises_the_question_of_regression(cli, values, form):
    np.savez("t.npz", features=NOISE.T, labels=values)
    file = table(x=NOISE[0], target=values) if form == "table" else "t.npz"
    status, _, errors = cli("init", file)
    assert (status, answer(errors, "Yes")) == (2, ["--set", "task.kind=regression"])
    assert cli("init", file, *answer(errors, "No"))[0] == 0
    assert len(written()["data"]["schema"]["classes"]) == len(set(values))
    assert "regression" not in "".join(split_data(read_experiment("experiment.toml"))[0].notes)


def test_run_warns_of_a_measurement_and_of_one_client():
    data = {"source": table(x=NOISE[0], y=25 + 3 * (ROWS % 60)), "label": "y"}
    settings = {"rounds": 1, "data": data, "partition": {"clients": 1}}
    fedloom.run(settings, "run", workers=1, progress=False)
    stored = "".join(json.dumps(json.loads(f.read_text())) for f in Path("run").glob("[sd]*.json"))
    assert "'y' has 60 different numbers in 120 rows" in stored
    assert "only one client" in stored
    assert "regression" not in warnings((NOISE.T, ROWS % 40))


@pytest.mark.parametrize(
    ("names", "alike"),
    [
        (["<=50K", ">50K", "<=50K."], True),
        (["benign", "malignant", "malignent"], True),
        (["no", "yes", "yes\u200b"], True),
        (["A+", "B", "A-"], False),
        (["stage I", "stage II", "stage III"], False),
        (["male", "typical", "atypical"], False),
    ],
)
def test_classes_that_differ_by_a_stray_character(names, alike):
    labels = [*names[:2] * 58, *names[2:] * 4]
    found = warnings(pd.DataFrame({"x": NOISE[0], "label": labels}), label="label")
    assert ("stray character" in found) == alike
    assert (repr(names[2]) in found) == alike


def test_groups_and_categories_that_differ_by_a_stray_character():
    sex, site = ["male.", *["male", "female"] * 59, "male"], ["St Mary", "St. Mary"] * 60
    frame = pd.DataFrame({"sex": sex, "site": site, "label": ROWS // 2 % 2})
    found = warnings(frame, label="label", group="site", test_share=0.01)
    assert "groups differ only by a stray character: 'St Mary' and 'St. Mary'" in found
    assert "categories of 'sex' differ only by a stray character: 'male' and 'male.'" in found


def test_a_row_of_units_is_left_out_with_a_warning():
    file = table(id=[None, *ROWS], weight=["kg", *NOISE[0]], label=[None, *ROWS % 2])
    assert "1 of the 121 rows have no label" in fedloom.init(file)
    assert (written()["data"]["id"], written()["data"]["schema"]["shape"]) == ("id", [1])


def trial(rows=600):
    """Two innocent inputs, and four outcomes with names that say nothing."""
    rng = np.random.default_rng(1)
    age = rng.normal(70, 10, rows).round()
    dead = rng.random(rows) < 1 / (1 + np.exp(-(age - 80) / 10))
    return pd.DataFrame(
        {
            "age": age,
            "sex": rng.choice(["f", "m"], rows),
            "a": dead,
            "b": dead | (rng.random(rows) < 0.5),
            "c": dead | (rng.random(rows) < 0.03),
            "d": np.where(dead, rng.integers(0, 180, rows), rng.integers(170, 400, rows)),
        }
    )


@pytest.mark.parametrize("label", "abcd")
def test_outcomes_that_give_each_other_away_are_named(label):
    others = ", ".join(name for name in "abcd" if name != label)
    assert f"(target leakage): {others}. " in warnings(trial(), label=label)


def test_the_remedy_for_a_leak_works(cli):
    frame = trial().astype({"a": float})
    frame.loc[7, "a"] = None
    frame.to_csv("t.csv", index=False)
    output = cli("init", "t.csv", "--label", "a", "--out", "first.toml")[1]
    assert "1 of the 600 rows have no label, and are left out. The first is in" in output
    [remedy] = [
        line.partition("again with")[2] for line in output.splitlines() if "leakage" in line
    ]
    status, output, _ = cli("init", "t.csv", "--label", "a", *shlex.split(remedy))
    assert (status, "leakage" in output) == (0, False)
    assert [column["name"] for column in written()["data"]["schema"]["columns"]] == ["age", "sex"]


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_strong_predictors_are_no_leaks_but_traces_of_the_label_are(name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    assert warnings(frame, label="target") == ""
    traces = {
        "code": (7 * frame.target + 3) % 10,
        "ward": [f"ward {'abcdefghij'[c]}{'xy'[n % 2]}" for n, c in enumerate(frame.target)],
        "treated": np.where(frame.target == 0, frame.index % 7, np.nan),
    }
    found = warnings(frame.assign(**traces), label="target")
    assert "(target leakage): code, ward, treated. " in found


def test_a_code_for_not_measured_is_named_and_can_be_declared_for_one_column(cli):
    chol = np.where(ROWS % 10, 240 + 40 * NOISE[0], 0)
    file = table(chol=chol, flag=ROWS // 7 % 2, label=ROWS // 3 % 2)
    output = cli("init", file, "--out", "first.toml")[1]
    [remedy] = [
        line.partition("again with")[2] for line in output.splitlines() if "is 0 in" in line
    ]
    assert "Warning" not in cli("init", file, *shlex.split(remedy))[1]
    assert written()["data"]["schema"]["columns"] == [
        {"name": "chol", "gaps": True},
        {"name": "flag"},
    ]


def test_help_is_plain_text(cli):
    output = cli("run", "--help")[1]
    assert "[required]" in output
    assert "\\[" not in output


def test_local_steps_replace_the_suggested_epochs_and_unsplit_rows_count_once(tmp_path):
    rows = "".join(f"{n % 7},{'ill' if n % 4 else 'well'}\n" for n in range(80))
    (file := tmp_path / "t.csv").write_text(f"age,diagnosis\n{rows}")
    overrides = {"train.steps": 5, "data.test_share": 0}
    said = fedloom.init(file, tmp_path / "e.toml", overrides=overrides)
    assert said.startswith("80 samples") and "Classes: ill (60), well (20)" in said
    written = (tmp_path / "e.toml").read_text()
    assert "steps = 5" in written and "epochs" not in written


def test_many_instructions_may_share_a_response(tmp_path):
    asked = "What is to be done with my thing number"
    rows = [f"{asked} {n}?,Please take it to the desk in room {n % 25}.\n" for n in range(100)]
    (file := tmp_path / "t.csv").write_text("instruction,response\n" + "".join(rows))
    assert "response: response" in fedloom.init(file, tmp_path / "e.toml")
