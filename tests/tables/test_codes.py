"""Codes for gaps and for censoring mean the same in every reader, and wherever they stand."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import chirho_mediation as cm
from chirho_mediation.study.events import causes_of
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table
from tests.studies import linear


def labelled_events(path, labels):
    frame = linear(50).assign(status=np.arange(50) % 2)
    pyreadstat.write_dta(frame, path / "study.dta", variable_value_labels={"status": labels})
    return read_table(path / "study.dta", ["status"])["status"]


def test_a_label_says_which_of_0_and_1_is_censored(tmp_path):
    assert causes_of(labelled_events(tmp_path, {0: "Died", 1: "Censored"}), ()) == (0,)
    assert causes_of(labelled_events(tmp_path, {0: "Alive", 1: "Died"}), ()) == (1,)
    with pytest.raises(cm.DataError, match="name the one that marks a censored time"):
        causes_of(labelled_events(tmp_path, {0: "Dead", 1: "Alive"}), ())


def test_the_code_behind_a_text_label_can_be_a_gap(tmp_path):
    frame, labels = linear(60).assign(g=list("129") * 20), {"1": "North", "2": "South", "9": "Refused"}
    pyreadstat.write_sav(frame, tmp_path / "study.sav", variable_value_labels={"g": labels})
    column = read_table(tmp_path / "study.sav", ["g", "y"], Reading(missing_values={"g": (9,)}))["g"]
    assert column.gaps.tolist() == (frame.g == "9").tolist()


@pytest.mark.parametrize("row", [5, 900])
def test_infinity_can_be_a_gap(row, tmp_path):
    frame = linear(1000)
    frame.loc[row, "m"] = np.inf
    frame.to_csv(tmp_path / "study.csv", index=False)
    column = read_table(tmp_path / "study.csv", ["x", "m"], Reading(missing_values={None: ("Inf",)}))["m"]
    assert np.flatnonzero(column.gaps).tolist() == [row]


@pytest.mark.parametrize(("kind", "codes"), [("float32", -99.9), ("float64", {"G0": -99.9})])
def test_a_screen_honours_gap_codes(kind, codes):
    wide = pd.DataFrame(np.random.default_rng(1).normal(size=(200, 8))).add_prefix("g")
    wide.loc[5:9, "g0"] = -99.9
    options = {"treatment": "x", "outcome": "y", "missing": "drop", "missing_values": codes, "draws": 100}
    table = cm.batch(linear(200).join(wide.astype(kind)), vary={"mediators": "g*"}, **options)
    assert set(table.rows[table.mediators == "g0"]) == {195}


def test_spaces_at_the_ends_of_lines_shift_no_column(tmp_path):
    frame = linear(100).round(2)
    rows = "".join(f" {x} {m} {y}\n" for x, m, y in frame.itertuples(index=False))
    (tmp_path / "study.txt").write_text("x m y \n" + rows)
    assert read_table(tmp_path / "study.txt", ["m", "y"])["m"].values.tolist() == frame.m.tolist()
