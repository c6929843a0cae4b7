"""R's files, as `r/make.R` has R write them, Feather, and durations in every source that has them."""

from datetime import timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from chirho_mediation.errors import DataError
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table

R = Path(__file__).parent / "r"
GAP = np.nan


def labels(column):
    return [None if np.isnan(value) else column.label(value) for value in column.values]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", [31, GAP, 45, 52, 38, 61]),
        ("score", [1.5, 2.25, GAP, -4, GAP, 0.125]),
        ("smokes", [1, 0, GAP, 1, 0, 0]),
        ("ward", [1, 2, GAP, 1, 2, 3]),
        ("mood", [1, 2, GAP, 3, GAP, 2]),
        ("stay", [7, 14, GAP, 3.5, 21, 28]),
        ("wait", [0.5, 1, 1.5, GAP, 0.25, 2]),
        ("scaled", [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]),
        ("row", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_numbers_in_a_tibble(name, values):
    np.testing.assert_allclose(read_table(R / "study.rds", [name])[name].values, values)


def test_levels_in_a_tibble():
    names = ["arm", "pain", "dose", "region", "town", "sex", "id", "score"]
    table = read_table(R / "study.rds", names, Reading(identifiers=("id",)))
    assert labels(table["arm"]) == ["placebo", "drug", "drug", None, "placebo", "drug"]
    assert table["arm"].levels == ("placebo", "drug")
    assert not table["arm"].ordered
    assert table["pain"].levels == ("low", "mid", "high")
    assert table["pain"].ordered
    assert table["dose"].levels == ("5", "10", "20")
    assert labels(table["region"]) == ["NA", "EU", None, "NA", "EU", "EU"]
    assert labels(table["town"]) == ["Århus", "Köln", None, "Oslo", "Oslo", "Århus"]
    assert labels(table["sex"]) == ["male", "female", "female", None, "male", "female"]
    assert labels(table["id"]) == ["9007199254740993", "9007199254740992", None, "3", "3", "4"]
    assert table["score"].description == "Pain score"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seen", "dates or times, such as '2020-01-31"),
        ("at", "dates or times, such as '2020-01-31 12:00"),
        ("time", "a column of its own"),
        ("notes", "a column of its own"),
    ],
)
def test_r_columns_that_are_no_variable(name, message):
    with pytest.raises(DataError, match=message):
        read_table(R / "study.rds", [name])


def test_a_workspace_gives_the_data_frame_that_has_the_columns():
    path = R / "workspace.RData"
    assert read_table(path, ["x", "m", "y"])["y"].values.tolist() == [5, 7, 6, 9]
    assert read_table(path, ["x", "y"], Reading(sheet="before"))["y"].values.tolist() == [1.5, 2.5, 4, 3]
    with pytest.raises(DataError, match="data frames 'before', 'after' all have .* sheet="):
        read_table(path, ["x", "y"])
    with pytest.raises(DataError, match="no data frame 'befor'.*did you mean 'before'"):
        read_table(path, ["x", "y"], Reading(sheet="befor"))


def test_the_rows_inside_a_fitted_model_are_not_taken_for_data():
    with pytest.raises(DataError, match="no data frame, only an object of class lm"):
        read_table(R / "model.rds", ["x", "y"])


@pytest.mark.parametrize("name", ["a.rds", "a.feather"])
@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n", (R / "study.rds").read_bytes()[:300]], ids=len)
def test_a_damaged_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match="cannot read"):
        read_table(tmp_path / name, ["x"])


def test_feather_reads_as_its_data_frame(tmp_path):
    frame = pd.DataFrame(
        {
            "grade": pd.Categorical(["low", "high", None, "low"], ["low", "high"], ordered=True),
            "count": pd.array([1, None, 3, 4], "Int64"),
            "flag": [True, False, None, True],
            "other": [[1], [], [2, 3], None],
        }
    )
    frame.to_feather(tmp_path / "a.feather")
    table = read_table(tmp_path / "a.feather", ["grade", "count", "flag"])
    assert table.digest() == read_table(frame, ["grade", "count", "flag"]).digest()
    assert labels(table["grade"]) == ["low", "high", None, "low"]
    assert table["grade"].ordered


def sheet_of(path, cells):
    book = openpyxl.Workbook()
    for row in [("id", "stay"), *enumerate(cells)]:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("form", ["frame", "objects", "arrow", "parquet", "feather", "xlsx"])
def test_a_duration_is_a_number_of_days(tmp_path, form):
    stays = [timedelta(hours=36), None, timedelta(days=400), timedelta(hours=3), timedelta(hours=27)]
    source = pd.DataFrame({"id": range(5), "stay": stays})
    if form == "objects":
        source["stay"] = pd.Series(stays, dtype=object)
    elif form == "arrow":
        source["stay"] = pd.Series(stays, dtype="duration[s][pyarrow]")
    elif form == "xlsx":
        source = sheet_of(tmp_path / "a.xlsx", stays)
    elif form != "frame":
        getattr(source, f"to_{form}")(tmp_path / f"a.{form}")
        source = tmp_path / f"a.{form}"
    table = read_table(source, ["stay"])
    np.testing.assert_allclose(table["stay"].values, [1.5, GAP, 400, 0.125, 1.125])
    assert "numbers of days" in table.notes[0].message


def test_durations_among_plain_numbers_are_refused(tmp_path):
    with pytest.raises(DataError, match="a duration on row 2, but a plain number on row 3"):
        read_table(sheet_of(tmp_path / "a.xlsx", [timedelta(hours=36), 30, 12]), ["stay"])
