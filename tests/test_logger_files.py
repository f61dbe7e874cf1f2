"""Tables as data loggers save them."""

import gzip

import pytest

from fedloom import InputError
from fedloom.data.settings import DataSettings
from fedloom.data.tables.read import read_table

LOG = "7,A,1.5,-2;\n7,A,2.5,-3;\n7,B,3.5,-4;\n"


def cells(path, content, **settings):
    path.write_bytes(content)
    table = read_table(path, DataSettings(**settings), (), training=True)
    return {name: table.text(name) for name in table.columns}


@pytest.mark.parametrize("ending", ["\n", "\r\n", " \n"])
def test_a_semicolon_may_end_each_line(tmp_path, ending):
    found = cells(tmp_path / "log.txt", LOG.replace("\n", ending).encode(), header=False)
    assert found == {
        "1": ["7"] * 3,
        "2": ["A", "A", "B"],
        "3": ["1.5", "2.5", "3.5"],
        "4": ["-2", "-3", "-4"],
    }


def test_one_column_of_decimal_commas_keeps_its_semicolons(tmp_path):
    assert cells(tmp_path / "x.csv", b"x;\n1,5;\n2,5;\n") == {"x": ["1,5", "2,5"]}


def test_gzip_is_unpacked_and_its_damage_is_named(tmp_path):
    packed = gzip.compress(f"who,what,x,y\n{LOG}".encode())
    assert cells(tmp_path / "log.csv.gz", packed)["y"] == ["-2", "-3", "-4"]
    for broken in packed[:-9], LOG.encode():
        with pytest.raises(InputError, match="is damaged, or is not a gzip file"):
            cells(tmp_path / "log.csv.gz", broken)
    with pytest.raises(InputError, match="format that is not read"):
        cells(tmp_path / "log.json.gz", packed)
