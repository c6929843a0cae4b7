"""Codes for a gap that nobody declared, slips of the keyboard, and words that may not be gaps."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import chirho_mediation as cm
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.rows import read_columns
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table
from chirho_mediation.tables.strays import stray_codes
from tests.studies import linear

LIKERT = {1: 20, 2: 60, 3: 90, 4: 70, 5: 30}


def frame_of(counts):
    return pd.DataFrame({"y": np.repeat(list(counts), list(counts.values()))})


def people_with(counts):
    rng = np.random.default_rng(0)
    values = rng.permutation(frame_of(counts).y)
    return pd.DataFrame({"x": rng.normal(size=len(values)), "y": values})


@pytest.mark.parametrize(
    ("scale", "strays"),
    [
        ({0: 140, 1: 60}, {9: 1}),
        ({0: 990, 1: 8}, {9: 1}),
        ({0: 140, 1: 60}, {-1: 15}),
        ({1: 100, 2: 90}, {7: 2, 9: 3}),
        (LIKERT, {8: 1}),
        (LIKERT, {7: 3}),
        (LIKERT, {-1: 4}),
        (LIKERT, {-2: 3, -1: 4, 8: 2, 9: 5}),
        ({**LIKERT, 6: 25, 7: 20}, {9: 6}),
        (dict.fromkeys(range(11), 9), {77: 1, 88: 1}),
        (dict.fromkeys(range(-3, 4), 20), {-9: 2}),
        ({0: 9, 2: 9, 5: 9}, {99: 1}),
        (dict.fromkeys(np.arange(1, 5.1, 0.25), 9), {9: 2}),
    ],
)
def test_a_code_beyond_a_break_is_refused_until_it_is_settled(scale, strays):
    frame = frame_of(scale | strays)
    with pytest.raises(cm.DataError) as refusal:
        read_table(frame, ["y"])
    assert f"missing_values={{'y': {list(strays)}}}" in str(refusal.value)
    assert f"on row {sum(scale.values()) + 1}" in str(refusal.value)
    gaps = read_table(frame, ["y"], Reading(missing_values={"y": tuple(strays)}))["y"].gaps
    assert gaps.sum() == sum(strays.values())
    assert read_table(frame, ["y"], Reading(types={"y": "number"}))["y"].values.tolist() == frame.y.tolist()


@pytest.mark.parametrize(
    ("scale", "strays"),
    [
        *(
            ({0: 280, 1: 280}, dict.fromkeys(codes, 12))
            for codes in ([66, 99], [96, 98], [55, 77, 99], [9997, 9999], [666], [6, 9], [-10], [42], [4])
        ),
        ({0: 280, 1: 280}, {3: 1, 9: 36}),
        ({0: 280, 1: 280}, {9: 36, 11: 1}),
        ({0: 280, 1: 280}, {11: 1}),
        ({0: 280, 1: 280, 2: 1}, {9: 36}),
        ({0: 100, 1: 100}, {96: 150}),
        ({0: 100, 1: 100}, {9: 150}),
        ({0: 100, 1: 100}, {90: 50, 99: 50}),
        (LIKERT, {96: 5, 98: 5}),
        (LIKERT, {44: 1}),
        (dict.fromkeys([0, 1, 2, 4, 8], 50), {99: 3}),
    ],
)
def test_a_few_values_beyond_a_break_are_refused_whatever_they_are(scale, strays):
    with pytest.raises(cm.DataError) as refusal:
        read_table(people_with(scale | strays), ["x", "y"])
    assert f"missing_values={{'y': {list(strays)}}}" in str(refusal.value)


@pytest.mark.parametrize(
    "counts",
    [
        {0: 300, 1: 150, 2: 60, 3: 20, 4: 6, 5: 3, 7: 1, 9: 1},
        {0: 50, 1: 20, 2: 6, 3: 2, 4: 1, 8: 1},
        dict.fromkeys([-1, 1], 50),
        {-1: 60, 0: 100, 1: 100},
        dict.fromkeys([-2, -1, 1, 2], 50),
        dict.fromkeys([0, 1, 2, 4, 8], 50),
        dict.fromkeys([0, 1, 3, 9], 50),
        dict.fromkeys([0, 1, 4, 9], 50),
        dict.fromkeys([1, 3, 5, 7, 9], 50),
        dict.fromkeys([-8, -4, 0, 4], 50),
        dict.fromkeys([0, 8], 50),
        dict.fromkeys([0, 1, 50], 50),
        dict.fromkeys([0, 5, 10, 20], 50),
        dict.fromkeys([5, 6, 8], 50),
        dict.fromkeys([2015, 2016, 2020], 50),
        {0: 500, 1: 200, 2: 150, 4: 100, 8: 50},
        {0: 451, 1: 34, 2: 17, 3: 19, 7: 42, 12: 38},
        {3: 4, 4: 200, 5: 3, 6: 84, 8: 103},
        {0: 300, 1: 60, 2: 50, 3: 30, 4: 15, 5: 30, 10: 20, 15: 8, 20: 9},
        {0: 300, 1: 50, 2: 20, 3: 8, 4: 3, 5: 2, 31: 1},
        dict.fromkeys([7, 8, 9], 50),
        dict.fromkeys(range(1, 10), 50),
        dict.fromkeys([*range(18, 70), 88], 5),
    ],
)
def test_sound_numbers_pass_in_silence(counts):
    assert read_table(people_with(counts), ["x", "y"]).notes == ()


def test_counts_are_seldom_taken_for_codes():
    rng = np.random.default_rng(0)
    columns = [
        rng.poisson(mean * rng.gamma(shape, 1 / shape, rows)).astype(float)
        for mean in (0.5, 1, 2, 3)
        for shape in (0.5, 2, 1000)
        for rows in (50, 300, 2000)
        for _ in range(50)
    ]
    assert np.mean([bool(stray_codes(column)) for column in columns]) < 0.01


THIN_TAIL = {0: 70, 1: 100, 2: 90, 3: 50, 4: 25, 5: 15, 6: 9, 9: 1}


def repeated(people, option):
    """Return each person's row five times, with the column that tells the copies or the people apart."""
    rng = np.random.default_rng(1)
    people = people.assign(m=people.x + rng.normal(size=len(people)), cluster=range(len(people)))
    copies = [people.assign(imputation=number) for number in range(1, 6)]
    for copy in copies:
        copy.loc[:20, "m"] += rng.normal(size=21)
    return pd.concat(copies, ignore_index=True)[["x", "m", "y", option]]


@pytest.mark.parametrize("option", ["imputation", "cluster"])
def test_a_person_who_is_repeated_is_counted_once(option):
    options = Options(treatment="x", mediators=["m"], outcome="y", **{option: option})
    rows = repeated(people_with(THIN_TAIL), option)
    assert stray_codes(rows.y.to_numpy(float)) == [9]  # as if they were so many people
    assert read_columns(rows, list(rows), options)["y"].distinct[-1] == 9

    rows = repeated(people_with({0: 140, 1: 60, 9: 1}), option)
    with pytest.raises(cm.DataError, match=r"missing_values=\{'y': \[9\]\}"):
        read_columns(rows, list(rows), options)


def test_a_screen_of_imputations_counts_a_person_once():
    rows = repeated(people_with(THIN_TAIL), "imputation").rename(columns={"y": "count", "m": "y"})
    table = cm.batch(rows, vary={"mediators": "count*"}, treatment="x", outcome="y", imputation="imputation")
    assert np.isfinite(table.set_index("effect").loc["tnie", "mean"])


def test_clusters_may_be_numbered_in_any_way():
    table = read_table(frame_of({1: 30, 2: 30, 3: 30, 9: 30}), ["y"], Reading(identifiers=("y",)))
    assert table["y"].distinct.tolist() == [1, 2, 3, 9]


@pytest.mark.parametrize("label", ["Don't know", None, "Other"])
def test_a_value_label_says_whether_a_code_is_an_answer(tmp_path, label):
    labels = {1: "Car", 2: "Bus"} | ({9: label} if label else {})
    frame = frame_of({1.0: 50, 2.0: 50, 9.0: 5})
    pyreadstat.write_sav(frame, tmp_path / "a.sav", variable_value_labels={"y": labels})
    if label == "Other":
        assert read_table(tmp_path / "a.sav", ["y"])["y"].levels == ("Car", "Bus", "Other")
    else:
        with pytest.raises(cm.DataError, match=r"missing_values=\{'y': \[9\]\}"):
            read_table(tmp_path / "a.sav", ["y"])


@pytest.mark.parametrize("code", [9, 42])
def test_a_screen_refuses_only_the_column_with_a_code(code):
    wide = pd.DataFrame(np.random.default_rng(1).integers(0, 3, size=(200, 8))).add_prefix("g")
    wide.loc[5:9, "g3"] = code
    table = cm.batch(linear(200).join(wide), vary={"mediators": "g*"}, treatment="x", outcome="y", draws=100)
    refused = table[table.error.fillna("").str.contains("missing_values")]
    assert refused.mediators.tolist() == ["g3"]


@pytest.mark.parametrize("levels", [4, 60])
def test_minus_one_beside_a_longer_scale_gets_a_note(levels):
    (note,) = read_table(frame_of({**dict.fromkeys(range(levels), 180 // levels), -1: 4}), ["y"]).notes
    assert "y is -1 in 4 rows (first on row 181)" in note.message


@pytest.mark.parametrize("slips", [{7: 350.3}, {7: -1e200}, {7: 350.3, 20: -410}])
def test_a_lone_value_is_pointed_at(tmp_path, slips):
    values = np.random.default_rng(0).normal(size=300)
    values[list(slips)] = list(slips.values())
    pd.DataFrame({"id": range(300), "y": values}).to_csv(tmp_path / "a.csv", index=False)
    (note,) = read_table(tmp_path / "a.csv", ["y"]).notes
    assert note.code == "lone_value"
    assert all(f"{value:g} on line {row + 2}" in note.message for row, value in slips.items())
    assert len(note.message) < 300


def test_a_long_tail_or_a_rare_event_is_no_lone_value():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"cost": rng.lognormal(0, 1.5, 50_000), "rare": np.arange(50_000) == 9}, dtype=float)
    assert read_table(frame, ["cost", "rare"]).notes == ()


@pytest.mark.parametrize(
    ("levels", "word"), [(["het", "wild"], "null"), (["yes", "no"], "N/A"), (["APAC", "EMEA"], "NA")]
)
def test_a_word_that_is_read_as_a_gap_is_named(tmp_path, levels, word):
    path = tmp_path / "a.csv"
    pd.DataFrame({"id": range(60), "g": [*levels, word] * 20}).to_csv(path, index=False)
    assert f"In g, {word!r} is read as a gap" in read_table(path, ["g"]).notes[0].message
    assert read_table(path, ["g"], Reading(missing_values={"g": (word,)})).notes == ()
    assert word in read_table(path, ["g"], Reading(types={"g": "text"}))["g"].levels


def test_the_na_that_r_writes_needs_no_note():
    assert read_table(pd.DataFrame({"g": ["male", "female", "NA"] * 20}), ["g"]).notes == ()


def test_null_beside_one_other_word_is_ambiguous():
    with pytest.raises(cm.DataError, match="only 'present' and 'null'.*types=.*missing_values"):
        read_table(pd.DataFrame({"gstm1": ["present", "null"] * 20}), ["gstm1"])
