"""Rows that are not people are left out on proof or refused, and people are never dropped."""

import re

import numpy as np
import pandas as pd
import pytest

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table

NAMES, MEASURES, ROWS = ["arm", "stress", "sleep"], ["stress", "sleep", "years"], 80
IDS = {
    "numbers": list(range(1, ROWS + 1)),
    "codes": [f"P{i:03}" for i in range(ROWS)],
    "names": [
        f"{a}{b}" for a in ("Al", "Bea", "Cor", "Del", "Ed", "Flo", "Gus", "Hal") for b in "abcdefghij"
    ],
}


def people(ids="numbers", seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "who": IDS[ids],
            "ward": np.repeat(["east", "west", "north", "south"], ROWS // 4),
            "arm": rng.permutation(["drug", "sham"] * (ROWS // 2)),
            "stress": rng.normal(30, 9, ROWS).round(2),
            "sleep": rng.normal(420, 50, ROWS).round(1),
            "years": rng.integers(18, 90, ROWS),
        }
    )


def summary(frame, label, statistic, digits=2, by=None, where="who"):
    groups = frame.groupby(by) if by else [(None, frame)]
    return pd.DataFrame(
        {**part[MEASURES].agg(statistic).round(digits), **({by: key} if by else {}), where: label}
        for key, part in groups
    )


def saved(tmp_path, parts, form="csv"):
    table = pd.concat([part.astype(object) for part in parts], ignore_index=True)
    table = table[sorted(table, key=[*people(), "note"].index)]
    if form == "frame":
        return table.infer_objects()
    getattr(table, {"csv": "to_csv", "xlsx": "to_excel"}[form])(tmp_path / f"t.{form}", index=False)
    return tmp_path / f"t.{form}"


BLANK = pd.DataFrame({"who": [None]})


def assert_only(frame, source, **reading):
    np.testing.assert_array_equal(
        read_table(source, NAMES, Reading(**reading))["stress"].values, frame.stress
    )


def assert_refused_until_skipped(frame, source, match):
    with pytest.raises(DataError, match=match) as refusal:
        read_table(source, NAMES)
    ranges = [part.split("-") for part in re.search("skip_lines='(.*?)'", str(refusal.value))[1].split(", ")]
    assert_only(frame, source, skip_lines=tuple((int(ends[0]), int(ends[-1])) for ends in ranges))


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("by", [None, "arm", "ward"])
@pytest.mark.parametrize("on_top", [False, True])
def test_a_block_of_statistics_is_left_out(tmp_path, ids, by, on_top):
    frame = people(ids)
    labels = {"mean": "Mean", "std": "SD", "median": "Median", "min": "Min", "max": "Max", "sem": "S.E."}
    block = [summary(frame, label, statistic, by=by) for statistic, label in labels.items()]
    block = block if by != "ward" else block[:3]
    assert_only(frame, saved(tmp_path, [*block, frame] if on_top else [frame, *block]))


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame"])
@pytest.mark.parametrize(
    ("label", "statistic", "digits"),
    [("Átlag", "mean", 2), ("", "sum", 2), ("Average", "mean", 0), ("Varianz", "var", 1), ("N", "count", 0)],
)
def test_one_statistic_is_left_out(tmp_path, form, label, statistic, digits):
    frame = people()
    assert_only(frame, saved(tmp_path, [frame, BLANK, summary(frame, label, statistic, digits)], form))


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize(("label", "statistic"), [("Subtotal", "sum"), ("Mean", "mean"), (None, "mean")])
def test_rows_after_a_subtotal_stay(tmp_path, ids, label, statistic):
    frame = people(ids)
    parts = [
        p for _, ward in frame.groupby("ward", sort=False) for p in (ward, summary(ward, label, statistic))
    ]
    assert_only(frame, saved(tmp_path, [*parts, summary(frame, label, statistic)]))


@pytest.mark.parametrize("title", [None, "line"])
def test_a_row_number_makes_no_person(tmp_path, title):
    frame = people()
    table = pd.concat(
        [frame, summary(frame, "Mean", "mean", by="arm"), summary(frame, "Median", "median")],
        ignore_index=True,
    )
    table.to_csv(tmp_path / "t.csv", index_label=title)
    assert_only(frame, tmp_path / "t.csv")


def test_a_label_may_stand_in_any_column_or_none(tmp_path):
    frame = people().drop(columns="who")
    assert_only(frame, saved(tmp_path, [frame, summary(frame, "Median", "median", by="arm", where="note")]))
    bare = frame[["arm", *MEASURES]]
    means, sds = (bare.groupby("arm").agg(name).round(2).reset_index() for name in ("mean", "std"))
    assert_only(frame, pd.concat([bare, means, sds]))
    numbers = bare.assign(arm=(bare.arm == "drug") * 1)
    assert_only(frame, pd.concat([numbers, numbers.describe()]))
    assert_only(frame, pd.concat([numbers, numbers.describe()], ignore_index=True))


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame"])
@pytest.mark.parametrize("ids", IDS)
def test_summaries_of_other_data_are_refused(tmp_path, form, ids):
    stale = [
        summary(people(seed=1), label, name, by="arm")
        for label, name in [("Átlag", "mean"), ("Szórás", "std")]
    ]
    source = saved(tmp_path, [people(ids), BLANK, *stale], form)
    assert_refused_until_skipped(people(ids), source, "summary on (lines 83-86|rows 8[23]-8[56])")


def test_an_unproved_row_beside_a_proved_one_is_refused(tmp_path):
    frame = people("codes")
    source = saved(
        tmp_path, [frame, summary(frame, "Mean", "mean"), summary(frame, "Skew", "skew", by="arm")]
    )
    assert_refused_until_skipped(frame, source, "summary on lines 83-84")


@pytest.mark.parametrize("ids", ["codes", "names"])
@pytest.mark.parametrize("label", ["Total hip replacement", "Max", "SD", "Mean", "All"])
@pytest.mark.parametrize("row", [0, 40, ROWS - 3, ROWS - 1])
def test_a_label_alone_drops_nobody(tmp_path, ids, label, row):
    frame = people(ids)
    frame.loc[row, "who"] = label
    assert_only(frame, saved(tmp_path, [frame]))
    if 0 < row < ROWS - 1:
        assert_only(frame, saved(tmp_path, [frame, summary(frame, "Total", "sum")]))


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("row", [0, ROWS - 4, ROWS - 1])
def test_a_person_with_empty_cells_is_a_person(tmp_path, ids, row):
    frame = people(ids).astype({"years": float})
    frame.loc[row, ["ward", *NAMES, "years"]] = np.nan
    assert_only(frame, saved(tmp_path, [frame]))


def test_people_with_typical_values_stay(tmp_path):
    frame = people("codes")
    frame.loc[ROWS - 1, MEASURES[:2]] = frame[MEASURES[:2]][:-1].mean()  # imputed
    assert_only(frame.round(9), saved(tmp_path, [frame.round(9)]))
    rng = np.random.default_rng(0)
    scores = people("names").assign(stress=rng.integers(1, 4, ROWS), sleep=rng.integers(1, 4, ROWS))
    scores.loc[ROWS - 1, ["who", "stress", "sleep"]] = ["Max", 3, 3]
    assert_only(scores, saved(tmp_path, [scores]))
    assert_only(scores, saved(tmp_path, [scores[:70], BLANK, scores[70:78], BLANK, scores[78:]]))


def answers():
    frame = people()
    return frame.assign(
        stress=np.where(frame.stress > 30, "high", "low"), sleep=np.where(frame.sleep > 420, "long", "short")
    )


@pytest.mark.parametrize("form", ["csv", "xlsx", "frame"])
@pytest.mark.parametrize(
    ("frame", "second"),
    [
        (answers(), ["Your number", "Ward?", "Which arm?", "How stressed\nare you?", "How long?", "Age?"]),
        (answers(), [None, None, None, "high/low", "long/short", None]),
        (people(), [None, None, None, "points", "minutes", "years"]),
        (people(), [None, None, "(1)", "(2)", "(3)", "(4)"]),
        (people(), [None, None, None, -1, -2, -3]),
        (people(), [1, 2, 3, 4, 5, 6]),
    ],
)
def test_a_second_header_is_refused(tmp_path, form, frame, second):
    source = saved(tmp_path, [pd.DataFrame([second], columns=frame.columns), frame], form)
    place = 1 if form == "frame" else 2
    with pytest.raises(DataError, match=f"second header on (line|row) {place}.*skip_lines='{place}'"):
        read_table(source, NAMES)
    assert (
        read_table(source, NAMES, Reading(skip_lines=((place, place),))).digest()
        == read_table(frame, NAMES).digest()
    )


@pytest.mark.parametrize("frame", [people(), answers()])
def test_a_repeated_header_is_left_out_unless_its_order_changes(tmp_path, frame):
    path = tmp_path / "t.csv"
    pages = [frame[start : start + 10].to_csv(index=False, header=True) for start in range(0, ROWS, 10)]
    path.write_text("\ufeff" + "\ufeff".join(pages), encoding="utf-8")
    assert read_table(path, NAMES).digest() == read_table(frame, NAMES).digest()
    swapped = frame[40:][["who", "ward", "arm", "sleep", "stress", "years"]]
    path.write_text(frame[:40].to_csv(index=False) + swapped.to_csv(index=False))
    with pytest.raises(DataError, match="second header on line 42"):
        read_table(path, NAMES)


def test_skip_lines_counts_as_messages_do(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('a,b\nold,layout\nb,a,c\n1,2,x\n3,4,"two\nlines"\n5,6,x\n7,8,x\n')
    table = read_table(path, ["a", "b"], Reading(skip_lines=((1, 2), (7, 7))))
    assert (table["a"].values.tolist(), table.places.tolist()) == ([2, 4, 8], [4, 5, 8])
    with pytest.raises(OptionError, match="splits the row on lines 5-6"):
        read_table(path, ["a", "b"], Reading(skip_lines=((1, 2), (6, 7))))
    people().to_parquet(tmp_path / "t.parquet")
    people().to_stata(tmp_path / "t.dta")
    for source in (people(), tmp_path / "t.parquet", tmp_path / "t.dta"):
        assert_only(people()[2:], source, skip_lines=((1, 2),))
    for source in (people(), saved(tmp_path, [people()]), saved(tmp_path, [people()], "xlsx")):
        with pytest.raises(OptionError, match="skip_lines names (line|row) 90, but the table ends"):
            read_table(source, NAMES, Reading(skip_lines=((90, 91),)))


@pytest.mark.parametrize("seed", range(5))
def test_unlabelled_subtotals_among_the_data_are_left_out(tmp_path, seed):
    frame = people(seed=seed).sort_values("arm")[["arm", *MEASURES]]
    parts = [
        rows
        for _, arm in frame.groupby("arm")
        for rows in (arm, summary(arm, "", "sum", by="arm").drop(columns="who"))
    ]
    assert_only(frame, saved(tmp_path, parts))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("block", ["medians", "describe", "describe in a file"])
def test_no_part_of_an_unlabelled_block_is_fitted(tmp_path, seed, block):
    """Following the advice of a refusal leaves exactly the people."""
    frame = people(seed=seed)[["arm", *MEASURES]]
    if block == "medians":
        medians = frame.groupby("arm").median().reset_index()
        source = saved(tmp_path, [frame, pd.DataFrame({"arm": [None]}), medians])
    elif block == "describe in a file":
        frame = frame.assign(sleep=(frame.sleep / 6).round(1))
        source = saved(tmp_path, [frame, frame.describe().round(2)])
    else:
        frame = frame.assign(arm=(frame.arm == "drug").astype(int))
        source = pd.concat([frame, frame.describe()])
    try:
        assert_only(frame, source)
    except DataError as refusal:
        first, last = re.search(r"skip_lines='(\d+)-(\d+)'", str(refusal)).groups()
        assert_only(frame, source, skip_lines=((int(first), int(last)),))


def test_a_person_among_the_crowded_values_of_skewed_columns_is_kept():
    """The last lacks its arm and has each column's least value, as a row of minima would."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.lognormal(2, 1.8, (120, 3)), columns=MEASURES).round(1)
    frame = frame.assign(arm=[0.0, 1.0] * 60)
    frame.loc[119] = frame[MEASURES].min()
    assert len(read_table(frame, ["arm", *MEASURES]).places) == 120


def test_a_numbered_person_whose_values_were_imputed_is_kept():
    frame = people().astype({"years": float}).drop(columns=["ward", "arm"]).assign(arm=[0, 1] * (ROWS // 2))
    frame.loc[ROWS - 1, MEASURES] = frame[MEASURES][:-1].mean()
    assert_only(frame, frame)


def test_a_row_of_p_values_is_refused(tmp_path):
    row = pd.DataFrame({"who": ["p-value"], "stress": [0.003], "sleep": [0.04]})
    with pytest.raises(DataError, match="skip_lines='82'"):
        read_table(saved(tmp_path, [people(), row]), NAMES)


def test_means_of_each_ward_and_arm_are_left_out(tmp_path):
    frame = people()
    means = frame.groupby(["ward", "arm"])[MEASURES].mean().round(2).reset_index().assign(who="Mean")
    assert_only(frame, saved(tmp_path, [frame, means]))


def test_means_whose_label_names_the_arm_are_left_out(tmp_path):
    frame = people()
    means = [summary(arm, f"Mean {name}", "mean") for name, arm in frame.groupby("arm")]
    assert_only(frame, saved(tmp_path, [frame, *means]))


def test_a_person_who_is_repeated_in_another_imputation_is_no_summary():
    """The last row is the median of its ward, in which the same person lies between two others."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(600, 3)), columns=MEASURES).assign(
        ward=np.arange(600) % 150, copy=1
    )
    middle = frame[MEASURES].mean()
    frame.loc[[7, 157, 307], MEASURES] = [middle - 1, middle, middle + 1]
    frame.loc[457, "ward"] = 8
    frame.loc[[7, 307], "copy"] = 2
    frame.loc[600] = frame.loc[157]
    frame.loc[600, "copy"] = 2
    frame["ward"] = [f"ward {number:.0f}" for number in frame.ward]
    assert len(read_table(frame, MEASURES, Reading())) == 601
