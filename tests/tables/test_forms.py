"""Each way of saving a table reads as the clean file does."""

import csv
import gzip
import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from chirho_mediation.errors import DataError
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table
from tests.studies import mediate

NAMES = ["arm", "blood pressure", "town", "cost"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    pressure = rng.normal(0, 20, 40).round(2)
    pressure[[3, 17]] = np.nan
    towns = rng.choice(["Århus", "None", "São Paulo"], 40)
    return pd.DataFrame(
        dict(zip(NAMES, [rng.integers(0, 2, 40), pressure, towns, rng.integers(5, 3e6, 40)], strict=True))
    )


def assert_reads_as(frame, source, **reading):
    table = read_table(source, NAMES, Reading(**reading))
    for name in ("arm", "blood pressure", "cost"):
        np.testing.assert_array_equal(table[name].values, frame[name])
    assert [table["town"].label(value).casefold() for value in table["town"].values] == list(
        frame.town.str.casefold()
    )
    assert len(table["town"].levels) == 3
    return table


def text(frame, **settings):
    return frame.to_csv(**{"index": False} | settings)


def restyled(frame, column, style, **settings):
    return text(frame.assign(**{column: frame[column].map(style, na_action="ignore")}), **settings)


def with_totals(frame, label, statistic="sum", first=False):
    row = pd.DataFrame(
        [{"id": label, **frame.agg(dict.fromkeys(["arm", "blood pressure", "cost"], statistic))}]
    )
    body = frame.assign(id=range(40))[["id", *NAMES]]
    return text(pd.concat([row, body] if first else [body, row]))


FORMS = {
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "tabs": lambda f: text(f, sep="\t"),
    "pipes": lambda f: text(f, sep="|"),
    "all quoted": lambda f: text(f, quoting=csv.QUOTE_ALL),
    "padded": lambda f: text(f, quoting=csv.QUOTE_NONNUMERIC).replace(",", ", "),
    "crlf": lambda f: text(f, lineterminator="\r\n"),
    "cr": lambda f: text(f, lineterminator="\r"),
    "crcrlf": lambda f: text(f, lineterminator="\r\r\n"),
    "bom": lambda f: text(f).encode("utf-8-sig"),
    "utf-16": lambda f: text(f, sep="\t").encode("utf-16"),
    "windows-1252": lambda f: text(f).encode("cp1252"),
    "titles": lambda f: 'Trial; wave 2, final\n"draft\n\nsep=,\narm,see protocol\n' + text(f),
    "blank rows": lambda f: text(f).replace("\n", "\n\n,,,\n  \n", 5),
    "trailing columns": lambda f: text(f).replace("\n", ",,\n"),
    "trailing separators in some rows": lambda f: text(f).replace("\n", ",\n", 7),
    "trailing separators in data rows": lambda f: text(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "unnamed index": lambda f: text(f, index=True),
    "row names from R": lambda f: text(
        f, index=True, index_label=False, sep="\t", quoting=csv.QUOTE_NONNUMERIC
    ),
    "names respelt": lambda f: text(f, header=[" ARM ", "Blood.Pressure", "tówn", "Cost\u00a0"]),
    "thousands": lambda f: restyled(f, "cost", "{:,}".format),
    "european thousands": lambda f: restyled(
        f, "cost", lambda x: f"{x:,} €".replace(",", "."), sep=";", decimal=","
    ),
    "spaced thousands": lambda f: restyled(f, "cost", lambda x: f"{x:,}".replace(",", "\u202f")),
    "accounting": lambda f: restyled(f, "blood pressure", lambda x: f"(${-x})" if x < 0 else f"${x}"),
    "percent and minus": lambda f: restyled(f, "blood pressure", lambda x: f"{x}%".replace("-", "−")),
    "one minus sign": lambda f: text(f).replace("-", "−", 1),
    "words for 0/1": lambda f: text(f.assign(arm=np.where(f.arm, ["Yes", "TRUE"] * 20, ["no ", "0"] * 20))),
    "letter case": lambda f: text(f.assign(town=f.town.where(f.index % 3 > 0, f.town.str.upper() + " "))),
    "a full stop and wide letters": lambda f: (
        text(f).replace("None", "None.", 1).replace("Paulo", "Ｐａｕｌｏ", 1)
    ),
    "fenced": lambda f: "```\n" + text(f) + "```\n",
    "unused mess": lambda f: text(
        pd.concat([f, *[pd.Series(['a,"b"\nc', np.inf] * 20, name="note")] * 2], axis=1)
    ),
    "footnote": lambda f: text(f) + "\nSource: the trial office\n",
    "footnote among the rows": lambda f: text(f[:9]) + "see the appendix\n" + text(f[9:], header=False),
    "footnote in two cells": lambda f: text(f) + "Note:,,towns are as of 2020,\n",
    "spaces": lambda f: text(f, sep=" ", na_rep="NA"),
    "spaces from R": lambda f: text(
        f.set_axis([f"r{i}" for i in f.index]),
        index=True,
        index_label=False,
        sep=" ",
        quoting=csv.QUOTE_NONNUMERIC,
    ),
    "aligned": lambda f: (
        text(f, sep="\t", na_rep="NA", quoting=csv.QUOTE_NONNUMERIC)
        .replace("\t", "   ")
        .replace("\n", " \n  ")
    ),
    "a title that has the names": lambda f: 'arm town cost "blood pressure"\n' + text(f),
    "two encodings": lambda f: text(f[:20]).encode() + text(f[20:], header=False).encode("cp1252"),
    "footnote with separators": lambda f: text(f) + "Source: the trial office,,,\n",
    "totals": lambda f: with_totals(f, "Total"),
    "totals and statistics": lambda f: with_totals(f, "Total N=40") + "N,40,38,40,40\n",
    "footnote with a comma": lambda f: text(f) + "Source: the trial office, 2020\n",
    "qualtrics": lambda f: text(f).replace(
        "\n", "\nArm?,BP?,Town?,Cost?\n" + ",".join(['"{""ImportId"":1}"'] * 4) + "\n", 1
    ),
    "totals first": lambda f: with_totals(f, "All sites", first=True),
    "unlabelled totals": lambda f: with_totals(f, ""),
    "unlabelled means": lambda f: with_totals(f, "", "mean"),
    "medians": lambda f: with_totals(f, "Median", "median"),
    **{gap: lambda f, gap=gap: text(f, na_rep=gap) for gap in ("NA", "N/A", "NaN", "NULL", ".", "#N/A", " ")},
}


@pytest.mark.parametrize("form", FORMS)
def test_text_forms(frame, tmp_path, form):
    content = FORMS[form](frame)
    (tmp_path / "é [1].csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    table = assert_reads_as(frame, tmp_path / "é [1].csv")
    found = {note.code for note in table.notes}
    assert ("summary_rows" in found) == any(
        word in form for word in ("footnote", "totals", "means", "medians", "qualtrics", "fenced")
    )
    assert ("levels_merged" in found) == (
        form in ("letter case", "words for 0/1", "a full stop and wide letters")
    )


def test_subtotals_are_left_out(frame, tmp_path):
    parts = []
    for start in (0, 20):
        part = frame[start : start + 20]
        parts += [part, pd.DataFrame([{**part.sum(numeric_only=True), "town": "Subtotal"}])]
    (tmp_path / "t.csv").write_text(text(pd.concat(parts)))
    assert_reads_as(frame, tmp_path / "t.csv")


def test_a_person_called_max_is_a_person(frame):
    people = pd.concat([pd.Series(["Ann"] * 39 + ["Max"], name="who"), frame], axis=1)
    assert len(read_table(people, ["arm", "cost"])) == 40


def test_options_may_name_a_label_s_code(tmp_path):
    labels = {"arm": {0: "Yes", 1: "No"}}
    pyreadstat.write_sav(
        pd.DataFrame({"arm": [0, 1, 1]}), str(tmp_path / "t.sav"), variable_value_labels=labels
    )
    arm = read_table(tmp_path / "t.sav", ["arm"])["arm"]
    assert [arm.label(arm.encode(value, "treated")) for value in (0, 1, "yes")] == ["Yes", "No", "Yes"]


def test_a_level_called_total_is_a_level(frame):
    assert len(read_table(frame.assign(town=["partial", "total"] * 20), NAMES)) == 40


def test_gzip_and_declared_encoding(frame, tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text(frame).encode("mac_roman")))
    assert_reads_as(frame, tmp_path / "t.csv.gz", encoding="mac_roman")


@pytest.mark.parametrize("column", [None, "Blood Pressure"])
def test_declared_missing_codes(frame, tmp_path, column):
    coded = frame.fillna(-99)
    (tmp_path / "t.csv").write_text(text(coded, sep=";", decimal=","))
    for source in (coded, tmp_path / "t.csv"):
        assert_reads_as(frame, source, missing_values={column: (-99,)})


def test_an_undeclared_code_is_pointed_out(frame):
    assert [note.code for note in read_table(frame.fillna(-999), NAMES).notes] == ["possible_missing_code"]


@pytest.mark.parametrize(
    "convert", [lambda f: f.astype(object), lambda f: f.astype(str), lambda f: f.convert_dtypes()]
)
def test_dataframe_types(frame, convert):
    assert_reads_as(frame, convert(frame))


def test_workbook(frame, tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About this trial": ["text"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Wave 1", startrow=3, startcol=1)
    assert assert_reads_as(frame, path).place(0) == "row 5"
    with pd.ExcelWriter(path, mode="a") as book:
        frame[::-1].to_excel(book, sheet_name="Wave 2")
    with pytest.raises(DataError, match="'Wave 1', 'Wave 2'.*sheet="):
        read_table(path, NAMES)
    assert_reads_as(frame, path, sheet="wave 1")
    assert_reads_as(frame[::-1], path, sheet=3)


def test_parquet_keeps_the_order_of_levels(frame, tmp_path):
    order = ["São Paulo", "None", "Århus"]
    frame.assign(town=pd.Categorical(frame.town, order, ordered=True)).to_parquet(tmp_path / "t.parquet")
    town = assert_reads_as(frame, tmp_path / "t.parquet")["town"]
    assert (list(town.levels), town.ordered) == (order, True)


@pytest.mark.parametrize(("suffix", "write"), [("dta", pyreadstat.write_dta), ("sav", pyreadstat.write_sav)])
def test_value_labels_keep_their_order(frame, tmp_path, monkeypatch, suffix, write):
    labels = {"town": {1: "São Paulo", 2: "None", 7: "Århus"}, "arm": {0: "usual care", 1: "coaching"}}
    coded = frame.assign(town=frame.town.map({label: code for code, label in labels["town"].items()}))
    path = tmp_path / f"t.{suffix}"
    write(coded.rename(columns={"blood pressure": "blood_pressure"}), str(path), variable_value_labels=labels)
    table = assert_reads_as(frame, path)
    assert table["town"].levels == ("São Paulo", "None", "Århus")
    assert (table["arm"].is_indicator, table["arm"].label(1)) == (True, "coaching")
    assert read_table(path, NAMES, Reading(types={"town": "number"}))["town"].distinct.tolist() == [1, 2, 7]

    write(pd.DataFrame({"age": [30, 40, 50, 98]}), str(path), variable_value_labels={"age": {98: "refused"}})
    with pytest.raises(DataError, match="98 is labelled 'refused'.*missing_values"):
        read_table(path, ["age"])
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match="pip install pyreadstat"):
        read_table(path, NAMES)


def test_awkward_names_work_in_formulas_and_are_shown(frame):
    names = {"arm": "class", "blood pressure": "血压 (mmHg)", "cost": "log", "town": "C"}
    options = {"treatment": "class", "mediators": "log", "outcome": "血压 (mmHg)"}
    result = mediate(frame.rename(columns=names), **options, equations={"血压 (mmHg)": "CLASS + log + C(C)"})
    options = {"treatment": "arm", "mediators": "cost", "outcome": "blood pressure"}
    assert result.draws.equals(
        mediate(frame, **options, equations={"blood pressure": "arm + cost + town"}).draws
    )
    assert "mean 血压 (mmHg)" in str(result)
