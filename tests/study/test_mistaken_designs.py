"""Designs that would be taken for others are refused, and the sound ones that resemble them are not."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.fitting import study_of
from tests.studies import ROLES, assert_recovers, codes, mediate

EVENT = {"equations": {"y": {"event": "died"}}}
ENTRY = {"equations": {"y": {"event": "died", "entry": "start"}}}


def rows_used(data, **given):
    return len(study_of(data, **given).table)


def matched(cases, controls, sets=120, seed=0):
    """Each set's numbers of cases and of controls are drawn from these lists."""
    rng = np.random.default_rng(seed)
    counts = np.column_stack([rng.choice(cases, sets), rng.choice(controls, sets)])
    y = np.repeat(np.tile([1, 0], sets), counts.ravel())
    g = np.repeat(np.arange(sets), counts.sum(1))
    x = rng.binomial(1, expit(rng.normal(size=sets)[g] + y - 0.5))
    data = pd.DataFrame({"x": x, "m": 0.5 * x + 0.4 * y + rng.normal(size=len(y)), "y": y, "g": g})
    return data.sample(frac=1, random_state=seed)


@pytest.mark.parametrize("lost", [0, 0.05])
@pytest.mark.parametrize(
    ("cases", "controls"),
    [([1], [1]), ([1], [4]), ([1], [1, 2, 3, 10]), ([2], [3]), ([1, 2, 3], [1, 2, 4]), ([8], [30])],
)
def test_matched_sets_are_refused(cases, controls, lost):
    with pytest.raises(cm.DataError, match="'g' look like sets that were matched on the outcome"):
        rows_used(matched(cases, controls).sample(frac=1 - lost, random_state=1), cluster="g")


@pytest.mark.parametrize(
    "call",
    [
        lambda d: mediate(d, equations={"y": "x + m + (1 | g)"}),
        lambda d: mediate(d, cluster="g", prevalence=0.01),
        lambda d: mediate(d, cluster="g", estimator="multiply_robust"),
        lambda d: mediate(d.assign(y=d.y.map({0: "control", 1: "case"})), cluster="g", outcome_level="case"),
        lambda d: mediate(d.assign(died=d.y, y=1.0 + d.g), cluster="g", horizon=5, **EVENT),
        lambda d: cm.effect(d, treatment="x", outcome="y", cluster="g"),
    ],
)
def test_every_route_refuses_matched_sets(call):
    with pytest.raises(cm.DataError, match="matched on the outcome"):
        call(matched([1], [1], sets=30))


def test_small_matched_sets_are_refused_as_a_covariate_too():
    pairs = matched([1], [1])
    named = pairs.assign(g="set " + pairs.g.astype(str))
    for data, options in ((named, {"covariates": "g"}), (pairs, {"equations": {"y": "x + m + C(g)"}})):
        with pytest.raises(cm.DataError, match="'g' look like sets that were matched on the outcome"):
            rows_used(data, **options)
    centres = matched([30], [30], sets=12)
    assert rows_used(centres.assign(g="centre " + centres.g.astype(str)), covariates="g") == 720
    assert rows_used(pairs.assign(age=pairs.g // 3), covariates="age") == 240


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("size", "intercept", "slope", "sd"),
    [(2, 0, 0.5, 0), (2, -3, 6, 0), (2, -5, 10, 0.5), (3, -4, 1, 0), (4, 0, 1, 1), (20, -3, 6, 0)],
)
def test_ordinary_clusters_are_not_matched_sets(size, intercept, slope, sd, seed):
    """With a strong treatment that alternates, nearly every pair has one case too."""
    rng = np.random.default_rng(seed)
    g, x = np.divmod(np.arange(600), size)
    x %= 2
    y = rng.binomial(1, expit(intercept + slope * x + sd * rng.normal(size=600)[g]))
    assert rows_used(pd.DataFrame({"x": x, "m": rng.normal(size=600), "y": y, "g": g}), cluster="g") == 600


def test_weights_can_undo_the_matching():
    data = matched([1], [2])
    assert rows_used(data.assign(w=np.where(data.y, 1, 20 + data.g)), cluster="g", weights="w") == 360


def cohort(rows=400, seed=0, ages=None):
    rng = np.random.default_rng(seed)
    x = rng.binomial(1, 0.5, rows)
    m = 0.5 * x + rng.normal(size=rows)
    time = rng.exponential(8 * np.exp(-0.3 * m))
    end = np.minimum(rng.exponential(15, rows), 8)
    start = np.zeros(rows) if ages is None else rng.uniform(*ages, rows)
    data = pd.DataFrame({"x": x, "m": m, "z": rng.normal(size=rows), "died": 1 * (time < end)})
    return data.assign(start=start, y=start + np.minimum(time, end))


def split(data, regular=True):
    """Cut each follow-up at every second year since entry, or at times of its own."""
    rng = np.random.default_rng(0)
    pieces = []
    for person, row in enumerate(data.to_dict("records")):
        visits = row["start"] + np.cumsum(np.full(4, 2) if regular else rng.uniform(1, 4, 4))
        edges = [row["start"], *visits[visits < row["y"]], row["y"]]
        for start, stop in pairwise(edges):
            pieces.append(
                row | {"who": person, "start": start, "y": stop, "died": row["died"] * (stop == row["y"])}
            )
    return pd.DataFrame(pieces).sample(frac=1, random_state=0)


def in_years(data):
    return data.assign(start=np.floor(data.start), y=np.ceil(data.y))


def coarse(data):
    return data.assign(m=1 * (data.m > 0), z=1 * (data.z > 0))


def changing(data):
    noise = np.random.default_rng(1).normal(size=(2, len(data)))
    return data.assign(m=data.m + noise[0], z=data.z + noise[1])


def on_the_age_scale():
    return split(in_years(cohort(ages=(40, 70))))


START_STOP = {
    "yearly": lambda: (split(cohort()), ENTRY),
    "with cluster": lambda: (changing(on_the_age_scale()), ENTRY | {"cluster": "who"}),
    "ages": lambda: (on_the_age_scale(), ENTRY),
    "few values": lambda: (coarse(split(in_years(cohort()))), ENTRY),
    "values that change": lambda: (changing(split(cohort())), ENTRY),
    "own visits": lambda: (changing(split(cohort(ages=(40, 70)), regular=False)), ENTRY),
    "a day later": lambda: (
        split(cohort()).eval("start = start + 0.001 * (start > 0)").query("y > start"),
        ENTRY,
    ),
    "recurrent events": lambda: (on_the_age_scale().assign(died=lambda d: d.index % 2), ENTRY),
    "no entry": lambda: (split(cohort()), EVENT),
    "an unnamed id": lambda: (coarse(on_the_age_scale()).rename(columns={"who": "patient_id"}), EVENT),
    "an id of any name": lambda: (changing(split(cohort())), EVENT),
    "an id in the index": lambda: (changing(split(cohort())).set_index("who"), EVENT),
    "recurrent events and no entry": lambda: (
        changing(split(cohort())).assign(died=lambda d: 1 * (d.y < d.groupby("who").y.transform("max"))),
        EVENT,
    ),
    "imputations": lambda: (
        pd.concat([changing(split(cohort())).assign(imp=number) for number in (1, 2)]),
        EVENT | {"imputation": "imp"},
    ),
    "no id, and values that change": lambda: (changing(split(cohort())).drop(columns="who"), ENTRY),
    "an id within sites": lambda: (
        changing(split(cohort())).eval("site = who // 40"),
        EVENT | {"cluster": "site"},
    ),
}


@pytest.mark.parametrize("form", START_STOP)
def test_start_stop_rows_are_refused(form):
    data, options = START_STOP[form]()
    with pytest.raises(cm.DataError, match=r"start-stop .* several rows for the same person"):
        rows_used(data, covariates=["z"], **options)


def test_visits_that_repeat_a_person_s_time_are_refused():
    visits = changing(
        cohort().rename_axis("who").reset_index().loc[lambda d: d.index.repeat(np.ceil(d.y / 2))]
    )
    with pytest.raises(
        cm.DataError, match="same who have the same 'y' and 'x'.* several rows for the same person"
    ):
        rows_used(visits, **EVENT)
    with pytest.raises(cm.DataError, match="same id have the same 'y',"):
        rows_used(visits.rename(columns={"who": "id"}).assign(x=lambda d: 1 * (d.z > 0)), **EVENT)
    with pytest.raises(cm.DataError, match="several rows for the same person"):
        rows_used(visits.drop(columns="z").assign(w=1), cluster="who", weights="w", **EVENT)
    assert rows_used(visits.eval("patient = who + 1"), cluster="patient", **EVENT) == len(visits)


def test_an_identifier_tells_a_cost_from_a_person():
    data = in_years(cohort()).eval("cost = y * (311 + 926 * x)")
    with pytest.raises(cm.DataError, match="if cost is computed from the time, remove it"):
        rows_used(data, **EVENT)
    assert rows_used(data.assign(id=data.index), **EVENT) == 400


def test_an_identifier_tells_cohorts_of_three_ages_from_periods():
    data = cohort(1500).assign(start=np.resize([60] * 20 + [64] * 4 + [68], 1500))
    data = data.assign(died=data.died * (data.y < 4), y=data.start + data.y.clip(upper=4))
    with pytest.raises(cm.DataError, match="start-stop"):
        rows_used(data, **ENTRY)
    assert rows_used(data.assign(id=data.index), **ENTRY) == 1500


def test_among_may_pick_one_row_of_each_person():
    data = changing(split(cohort())).assign(adult=1, first=lambda d: 1 * (d.start == 0))
    assert rows_used(data, among={"first": 1}, **EVENT) == 400
    with pytest.raises(cm.DataError, match="with the same who.* start-stop"):
        rows_used(data, among={"adult": 1}, **EVENT)


def test_people_are_looked_for_within_the_groups_of_a_batch():
    data = changing(split(cohort())).eval("site = who % 2").eval("who = who // 2")
    options = ROLES | {"horizon": 1, "flexible": False, "draws": 100}
    assert cm.batch(data, by="site", **options, **EVENT).error.str.contains("start-stop").all()
    by_period = cm.batch(data.query("start < 4").eval("y = y - start"), by="start", **options, **EVENT)
    assert by_period.error.isna().all()


def test_the_total_effect_refuses_start_stop_rows():
    with pytest.raises(cm.DataError, match="start-stop"):
        cm.effect(split(cohort()), treatment="x", outcome="y", horizon=4, **ENTRY)


LATE_ENTRY = {
    "rounded ages": lambda d: d,
    "few values": coarse,
    "families": lambda d: coarse(d).assign(family_id=d.index // 3),
    "unused columns": lambda d: d.assign(
        age=d.start, left=d.y, status=d.died, years=d.y - d.start, ward=d.index // 2
    ),
    "one year each": lambda d: coarse(d).assign(y=d.start + 1),
    "the year of birth": lambda d: d.assign(z=np.where(d.index % 2, 1990, 1998) - d.start),
    "waves of entry": lambda d: (
        coarse(d).assign(start=(d.index % 10 - 6).to_numpy().clip(0)).eval("y = start + @d.y - @d.start")
    ),
    "copied rows": lambda d: pd.concat([coarse(d)] * 5),
}


@pytest.mark.parametrize("rows", [150, 5000])
@pytest.mark.parametrize("form", LATE_ENTRY)
def test_late_entry_is_not_start_stop(form, rows):
    data = LATE_ENTRY[form](in_years(cohort(rows, ages=(40, 70))))
    assert rows_used(data, covariates=["z"], **ENTRY) == len(data)


def unseen_before_the_visit(data):
    return data.assign(m=data.m.where(data.y - data.start > 1))


def lacking(data, chance):
    return data.assign(m=data.m.mask(np.random.default_rng(2).random(len(data)) < chance))


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda d: d, {}),
        (lambda d: d, {"missing": "drop"}),
        (lambda d: lacking(d, 0.4), {}),
        (lambda d: d.assign(m=d.m.mask((d.died == 0) & (d.y <= 1), 0.5)), {}),
        (lambda d: lacking(d, (1.5 - d.y) / 0.5), {}),
        (lambda d: d.assign(m=d.m.mask(d.y == d.y[d.died == 1].min(), 0.5)), {}),
        (in_years, {}),
        (lambda d: d.assign(start=d.z.abs() * 20, y=d.y + d.z.abs() * 20), ENTRY),
    ],
    ids=["exact", "dropped", "survivors too", "not the censored", "visits vary", "a slip", "ties", "ages"],
)
def test_a_mediator_from_a_later_visit_is_refused(change, options):
    with pytest.raises(cm.DataError, match=r"'m' is missing in .* landmark"):
        rows_used(change(unseen_before_the_visit(cohort(800))), **EVENT | options)


@pytest.mark.parametrize("rows", [100, 1000, 20_000])
@pytest.mark.parametrize(
    "chance",
    [
        lambda d: 0.1,
        lambda d: 0.8,
        lambda d: expit(2 - d.y),
        lambda d: 0.1 + 0.6 * d.died,
        lambda d: 0.8 - 0.8 * d.died,
    ],
    ids=["few", "many", "by time", "by event", "case-cohort"],
)
def test_gaps_at_random_are_no_later_visit(chance, rows):
    data = cohort(rows)
    assert rows_used(lacking(data, chance(data)), **EVENT) == rows


def test_without_times_gaps_among_the_dead_alone_are_pointed_at():
    people = cohort(800)
    data = unseen_before_the_visit(people)
    data["m"] = data.m.where(data.died == 1, lacking(people, 0.01).m)
    options = {"outcome": "died", "flexible": False, "draws": 100}
    (note,) = [note for note in mediate(data, **options).notes if note.code == "mediator_may_be_late"]
    assert f"that lack m, {data.died[data.m.isna()].sum()} have died = 1" in note.message
    assert "mediator_may_be_late" not in codes(mediate(data, missing="drop", **options))

    others = {f"m{number}": lacking(people, 0.1 + 0.02 * number * people.died).m for number in range(5)}
    screen = cm.batch(data.assign(**others), vary={"mediators": "m*"}, treatment="x", **options)
    assert set(screen.mediators[screen.notes.str.contains("mediator_may_be_late")]) == {"m"}


def test_visits_that_are_spread_too_widely_to_show_an_edge_are_pointed_at():
    people = cohort(800)
    late = lacking(people, 0.9 - people.y / 4)
    options = {"horizon": 4, "flexible": False, "draws": 100, **EVENT}
    assert "mediator_may_be_late" in codes(mediate(late, **options))
    assert "mediator_may_be_late" not in codes(mediate(lacking(people, 0.6), **options))


def test_the_landmark_analysis_that_the_message_advises():
    """After the visit the hazard is exp(-m) / 4, with m ~ normal(x, 1), and x has no effect of its own."""
    rng = np.random.default_rng(0)
    x = rng.binomial(1, 0.5, 1500)
    m = x + rng.normal(size=1500)
    early = rng.exponential(3, 1500)
    time = np.where(early < 1, early, 1 + rng.exponential(4 * np.exp(m)))
    data = pd.DataFrame({"x": x, "m": np.where(time > 1, m, np.nan), "y": time.clip(max=5), "died": time < 5})
    with pytest.raises(cm.DataError, match="landmark"):
        mediate(data, horizon=3, **EVENT)
    result = mediate(data[data.y > 1].eval("y = y - 1"), horizon=2, flexible=False, draws=200, **EVENT)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    control, treated = (np.average(np.exp(-np.exp(-arm - nodes) / 2), weights=weights) for arm in (0, 1))
    assert_recovers(result, {"tnie": treated - control, "pnde": 0})
