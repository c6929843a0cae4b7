"""Values do not change as they are read."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import chirho_mediation as cm
from chirho_mediation.study.contrast import choose_contrasts
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.question import Question
from chirho_mediation.study.rows import read_columns
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table
from tests.studies import mixed

ROLES = {"treatment": "x", "mediators": "m", "outcome": "y"}
LONG = [900_000_000_000_000_001 + i for i in range(4)]


def saved(frame, path):
    writer = {".csv": "to_csv", ".xlsx": "to_excel", ".parquet": "to_parquet"}[path.suffix]
    getattr(frame, writer)(path, index=False)
    return path


@pytest.mark.parametrize("naming", [{"cluster": "site"}, {"equations": {"y": "x + m + (1 | site)"}}])
@pytest.mark.parametrize(
    ("sites", "suffix"),
    [
        *((["2.1", "2.10", "2.100", "3"], suffix) for suffix in (".csv", ".xlsx", ".parquet", None)),
        *((list(map(str, LONG)), suffix) for suffix in (".csv", ".xlsx")),
        *(
            (pd.array([*LONG, None], kind), suffix)
            for kind in ("Int64", "UInt64")
            for suffix in (".parquet", None)
        ),
        (np.array(LONG), None),
        (["7", "07", "007", "7a"], ".csv"),
        (["1e2", "100", "10e1", "NA", "5"], ".csv"),
    ],
)
def test_identifiers_stay_apart(tmp_path, naming, sites, suffix):
    frame = pd.concat([pd.DataFrame({"x": 1.5, "site": sites})] * 6, ignore_index=True)
    source = saved(frame, tmp_path / f"t{suffix}") if suffix else frame
    assert len(read_columns(source, ["x", "site"], Options.checked(ROLES | naming))["site"].distinct) == 4


def test_identifiers_that_were_rounded_are_refused(tmp_path):
    frame = pd.DataFrame({"site": np.array(LONG, float)})
    (tmp_path / "t.csv").write_text("site\n2.02401E+17\n2.02402E+17\n")
    for source in (frame, saved(frame, tmp_path / "t.xlsx"), tmp_path / "t.csv"):
        with pytest.raises(cm.DataError, match="last digits are lost"):
            read_table(source, ["site"], Reading(identifiers=("site",)))


def test_plain_identifiers_are_the_same_in_every_format(tmp_path):
    frame, reading = pd.DataFrame({"x": 1, "site": [10, 9, np.nan, 2, 9]}), Reading(identifiers=("site",))
    sources = [frame, *(saved(frame, tmp_path / name) for name in ("t.csv", "t.xlsx"))]
    assert len({read_table(source, ["site"], reading).digest() for source in sources}) == 1


@pytest.mark.parametrize(
    ("groups", "shown"),
    [
        (np.array([0.1, 0.7], np.float32), ["0.1", "0.7"]),
        (np.array([1 / 3, 2 / 3]), ["0.333333333333333", "0.666666666666667"]),
        (np.array(["4.1", "4.10"]), ["4.1", "4.10"]),
        (np.array(LONG[:2]), list(map(str, LONG[:2]))),
    ],
)
def test_by_finds_each_group(groups, shown):
    data = mixed(100).assign(part=np.repeat(groups, [40, 60]))
    found = cm.batch(data, **ROLES, by="part", draws=100).query("effect == 'te'")
    assert (found.group.tolist(), found.rows.tolist()) == (shown, [40, 60])


def test_by_with_varied_sheets_and_totals(tmp_path):
    data = mixed(100)[["x", "m", "y"]]
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for sheet, parts in {"one": ["north", "south"], "two": ["south", "west"]}.items():
            total = pd.DataFrame([{**data.sum(), "part": "Total"}])
            pd.concat([data.assign(part=np.repeat(parts, [40, 60])), total]).to_excel(
                book, sheet_name=sheet, index=False
            )
    found = cm.batch(tmp_path / "t.xlsx", **ROLES, by="part", vary={"sheet": ["one", "two"]}, draws=100)
    assert found.query("effect == 'te'")[["sheet", "group", "rows"]].to_numpy().tolist() == [
        ["one", "north", 40],
        ["one", "south", 60],
        ["two", "south", 40],
        ["two", "west", 60],
    ]


@pytest.mark.parametrize("word", ["NA", "null", "N/A"])
def test_a_category_is_a_level(tmp_path, word):
    frame = pd.DataFrame({"zone": pd.Categorical([word, "EU", None, word], [word, "EU"])})
    for source in (frame, saved(frame, tmp_path / "t.parquet")):
        np.testing.assert_array_equal(read_table(source, ["zone"])["zone"].values, [0, 1, np.nan, 0])


def test_a_gap_keeps_the_order_of_stata_labels(tmp_path):
    frame = pd.DataFrame(
        {"state": pd.array([1, None, 0, 1], "Int8"), "grade": pd.array([3, 1, None, 2], "Int32")}
    )
    labels = {"state": {0: "well", 1: "ill"}, "grade": {1: "low", 2: "fair", 3: "best"}}
    frame.to_stata(tmp_path / "t.dta", value_labels=labels, write_index=False)
    table = read_table(tmp_path / "t.dta", list(frame))
    assert (table["state"].levels, table["state"].is_indicator) == (("well", "ill"), True)
    assert (table["grade"].levels, table["grade"].ordered) == (("low", "fair", "best"), True)


def labelled(tmp_path, labels, write=pyreadstat.write_sav, name="t.sav"):
    write(pd.DataFrame({"v": list(labels) * 3}), str(tmp_path / name), variable_value_labels={"v": labels})
    return read_table(tmp_path / name, ["v"])["v"]


@pytest.mark.parametrize(
    ("name", "write"), [("t.dta", pyreadstat.write_dta), ("t.sav", pyreadstat.write_sav)]
)
def test_codes_stay_apart(tmp_path, name, write):
    shared = labelled(tmp_path, {1: "never", 2: "some", 3: "some", 4: "often"}, write, name)
    assert shared.levels == ("never", "some (2)", "some (3)", "often")
    blank = labelled(tmp_path, {1: "never", 2: " ", 3: " ", 4: "often"}, write, name)
    assert (blank.kind, blank.distinct.tolist()) == ("number", [1, 2, 3, 4])


def test_text_codes_stay_apart(tmp_path):
    column = labelled(tmp_path, {"a": "other", "b": "other", "c": " ", "d": "NA"})
    assert set(column.levels) == {"other (a)", "other (b)", "c", "NA"}


@pytest.mark.parametrize(
    ("control", "treated", "expected"),
    [
        (2, 5, [("1", "4")]),  # no label is 5, so both are codes
        (1, 3, [("1", "3")]),  # no code is 1, so both are labels
        (2, [3, 5], [("1", "2"), ("1", "4")]),
        ("2", "3", [("2", "3")]),
        (5, "all", [("4", "1"), ("4", "2"), ("4", "3")]),
        (2, 3, "could be labels or codes"),
        (1, 5, "mixes labels and codes"),
    ],
)
def test_arms_are_all_labels_or_all_codes(tmp_path, control, treated, expected):
    column = labelled(tmp_path, {2: "1", 3: "2", 4: "3", 5: "4"})
    question = Question.checked({"control": control, "treated": treated})
    if isinstance(expected, str):
        with pytest.raises(cm.OptionError, match=expected):
            choose_contrasts(column, question)
    else:
        found = choose_contrasts(column, question)
        assert [(column.label(arms.control), column.label(arms.treated)) for arms in found] == expected
