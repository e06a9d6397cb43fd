"""The CSV file of a batch's results."""

import csv
import os
import re

import pytest
from entries import snapshot
from report_entries import ODD_NAMES

import fe_tuner
from fe_tuner.cli.csv_file import write_csv


def through_csv(path, rows):
    write_csv(path, rows)
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_csv_has_every_column_and_plain_values(tmp_path):
    rows = [{"name": 'a, "b"\nc', "time": -1.5, "note": None}, {"tried": -3, "name": "d", "note": ["x", (1, 2)]}]
    assert through_csv(tmp_path / "r.csv", rows) == [
        ["name", "time", "note", "tried"],
        ['a, "b"\nc', "-1.5", "", ""],
        ["d", "", "x; 1; 2", "-3"],
    ]
    assert through_csv(tmp_path / "r.csv", []) == []


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_csv_formulas_stay_text(tmp_path, text):
    rows = [{text: text}, {text: [text, "b"]}]
    assert through_csv(tmp_path / "r.csv", rows) == [[f"'{text}"], [f"'{text}"], [f"'{text}; b"]]


def test_csv_keeps_odd_names_and_tells_excel_its_encoding(tmp_path):
    lines = through_csv(tmp_path / "r.csv", [{"name": name} for name in [*ODD_NAMES, "\udcff"]])
    assert [name.removeprefix("'") for (name,) in lines] == ["name", *ODD_NAMES, "\\udcff"]
    assert (tmp_path / "r.csv").read_bytes().startswith(b"\xef\xbb\xbfname\r\n")
    assert os.listdir(tmp_path) == ["r.csv"]


@pytest.mark.parametrize("name", ["file/r.csv", "folder", "pipe"])
def test_an_unwritable_csv_is_our_error(tmp_path, name):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    before = snapshot(tmp_path)
    with pytest.raises(fe_tuner.ArgumentError, match=re.escape(f"cannot write {tmp_path / name}")):
        write_csv(tmp_path / name, [{"a": 1}])
    assert snapshot(tmp_path) == before
