"""Which rows are observations, and what they take from a person's other rows."""

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, linear, mediate
from tests.study.test_mistaken_designs import rows_used

QUICK = {"draws": 100, "flexible": False}


def visits(people=60, each=2):
    """te 1.6."""
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(people), each)
    x = 1.0 * (person % 2)
    z, of_m, of_y = rng.normal(size=(3, people))[:, person]
    m = x + 0.5 * of_m + 0.6 * rng.normal(size=len(x))
    y = x + 0.6 * m + z + 0.5 * of_y + 0.6 * rng.normal(size=len(x))
    return pd.DataFrame({"record_id": person, "x": x, "z": z, "m": m, "y": y})


def on_first_rows(data, *names):
    return data.assign(**{name: data[name].mask(data.record_id.duplicated()) for name in names})


@pytest.fixture(scope="module")
def written_out():
    return mediate(visits(), cluster="record_id", covariates=["z"], **QUICK)


@pytest.mark.parametrize("missing", ["model", "drop"])
def test_what_is_on_the_first_row_holds_for_the_others(written_out, missing):
    data = on_first_rows(visits(), "x", "z")
    result = mediate(data, cluster="record_id", covariates=["z"], missing=missing, **QUICK)
    assert result.draws.equals(written_out.draws)
    assert "filled_from_cluster" in codes(result)
    assert_recovers(result, {"te": 1.6})


def test_rows_of_other_forms_are_not_filled_or_counted(written_out):
    forms = pd.DataFrame({"record_id": np.repeat(np.arange(70), 2)})
    data = pd.concat([on_first_rows(visits(), "x", "z"), forms]).sort_values("record_id", kind="stable")
    result = mediate(data, cluster="record_id", covariates=["z"], **QUICK)
    assert result.draws.equals(written_out.draws)
    assert result.to_dict()["rows"] == written_out.to_dict()["rows"]
    assert codes(result) - codes(written_out) == {"empty_rows", "filled_from_cluster"}


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (on_first_rows(visits(12), "x"), {"cluster": "record_id"}),
        (on_first_rows(visits(60, 3), "x")[::-1], {"cluster": "record_id"}),
        (on_first_rows(visits(), "x", "m"), {"cluster": "record_id"}),
        (
            on_first_rows(visits(), "x").eval("site = record_id // 6"),
            {"equations": {"y": "x + m + (1 | site) + (1 | record_id)"}},
        ),
        (
            on_first_rows(visits().eval("site = record_id // 6"), "x", "site"),
            {"equations": {"y": "x + m + (1 | site/record_id)"}},
        ),
        (
            on_first_rows(visits().eval("site = record_id // 6"), "x", "site"),
            {"cluster": "record_id", "strata": "site"},
        ),
    ],
    ids=[
        "few people",
        "latest first",
        "a baseline mediator",
        "two groupings",
        "the site too",
        "the stratum too",
    ],
)
def test_no_row_is_incomplete_for_it(data, options):
    assert rows_used(data, missing="drop", **options) == len(data)


@pytest.mark.parametrize("name", ["x", "z"])
def test_a_value_on_any_one_row_is_ambiguous(name):
    """It may be the person's, in a shuffled export, or that of the one member of a household who was measured."""
    data = on_first_rows(visits(60, 3), name).sample(frac=1, random_state=0)
    with pytest.raises(
        cm.DataError, match=f"'{name}' has a value on one row of each 'record_id'.* missing='drop'"
    ):
        rows_used(data, cluster="record_id", covariates="z")
    survey = {"cluster": "record_id", "strata": "site", "missing": "drop"}
    assert rows_used(data.eval("site = record_id // 20"), covariates="z", **survey) == 60


def test_a_mediator_that_any_one_member_has_is_that_member_s():
    data = linear(1200).assign(home=lambda d: d.x + 2 * (d.groupby("x").cumcount() // 4))
    measured = data.groupby("home").sample(1, random_state=0).index
    result = mediate(data.assign(m=data.m[measured], w=1), cluster="home", weights="w", **QUICK)
    assert "filled_from_cluster" not in codes(result)
    assert_recovers(result, {"tnie": 6})


def test_imputations_and_groups_take_what_is_on_the_first_row():
    data = on_first_rows(visits().eval("sex = record_id // 30"), "x", "sex")
    stacked = pd.concat([data.assign(imp=number) for number in (1, 2)])
    assert rows_used(stacked, cluster="record_id", imputation="imp", missing="drop") == 120
    for source, options in ((stacked, {"imputation": "imp"}), (data.set_index("record_id"), {})):
        with pytest.raises(cm.DataError, match="only one of the rows of each 'record_id'"):
            rows_used(source, **options)
    table = cm.batch(data, by="sex", cluster="record_id", treatment="x", mediators="m", outcome="y", **QUICK)
    assert set(table.rows) == {60}


def test_a_later_visit_alone_says_what_it_lacks():
    data = on_first_rows(visits(), "x", "z").assign(visit=np.arange(120) % 2)
    with pytest.raises(cm.DataError, match="every row to analyse is empty in x, z"):
        rows_used(data, covariates="z", among={"visit": 1})


def test_gaps_at_random_are_not_filled_from_the_cluster():
    rng = np.random.default_rng(0)
    data = visits().assign(x=np.where(rng.random(120) < 0.6, rng.integers(0, 2, 120), np.nan))
    assert rows_used(data, cluster="record_id", missing="drop") == data.x.count()


def test_without_cluster_the_identifier_is_pointed_at():
    data = on_first_rows(visits(), "x")
    with pytest.raises(cm.DataError, match="only one of the rows of each 'record_id'.* cluster='record_id'"):
        mediate(data)
    with pytest.raises(cm.DataError, match="cluster='record_id'"):
        cm.effect(data, treatment="x", outcome="y")
    assert rows_used(data, missing="drop") == 60
    assert rows_used(data.assign(record_id=data.index).drop(columns="z")) == 120


@pytest.mark.parametrize("name", ["patient", "USUBJID", "ptno"])
@pytest.mark.parametrize("options", [{}, {"cluster": "site"}])
def test_the_identifier_may_have_any_name_and_untidy_neighbours(name, options, tmp_path):
    data = on_first_rows(visits(), "x")
    before = pd.DataFrame({"form": np.nan, "note": "#REF!", "site": data.record_id // 6})
    before[name] = "P-" + data.pop("record_id").astype(str)
    export = before.join(data)
    export.to_csv(tmp_path / "export.csv")
    for source in (export, tmp_path / "export.csv"):
        with pytest.raises(cm.DataError, match=f"only one of the rows of each '{name}'"):
            rows_used(source, **options)


def test_a_subpopulation_is_searched_for_people_in_its_own_rows():
    data = on_first_rows(visits(), "x").assign(visit=np.arange(120) % 2, adult=1 * (np.arange(120) < 80))
    with pytest.raises(cm.DataError, match="only one of the rows of each 'record_id'"):
        rows_used(data, among={"adult": 1})
    assert rows_used(data, among={"visit": 0}) == 60


def test_so_are_the_groups_of_a_batch():
    data = on_first_rows(visits(), "x").eval("site = record_id // 30").eval("record_id = record_id % 30")
    table = cm.batch(data, by="site", treatment="x", mediators="m", outcome="y", **QUICK)
    assert table.error.str.contains("only one of the rows of each 'record_id'").all()


def test_a_second_name_for_the_cluster_is_no_reason_to_refuse(written_out):
    data = on_first_rows(visits(), "x").eval("patient = record_id + 100")
    assert mediate(data, cluster="patient", covariates=["z"], **QUICK).draws.equals(written_out.draws)


def test_a_site_that_is_treated_whole_gives_its_people_their_arm():
    data = on_first_rows(visits(), "x").eval("site = record_id % 10")
    result = mediate(data, cluster="site", covariates=["z"], **QUICK)
    whole = mediate(data.assign(x=visits().x), cluster="site", covariates=["z"], **QUICK)
    assert result.draws.equals(whole.draws)


@pytest.mark.parametrize("lost", [0.2, 0.5, 0.8])
def test_ties_in_other_columns_are_not_people(lost):
    """Sorted by the treatment, a value always comes before the gaps that it is tied with."""
    rng = np.random.default_rng(0)
    for _ in range(10):
        ties = pd.DataFrame({f"of{size}": rng.integers(size, size=200) for size in (2, 20, 200, 500, 1000)})
        data = ties.join(linear(200))
        assert rows_used(data.assign(x=data.x.mask(rng.random(200) < lost)).sort_values("x")) == 200


@pytest.mark.parametrize("options", [QUICK, {"sparse": True, "mediators": ["m", "k"], "draws": 100}])
def test_empty_rows_change_nothing(options):
    data = linear(100).assign(k=np.random.default_rng(1).normal(size=100))
    export = data.set_axis(3 * data.index).reindex(range(300)).assign(record_id=np.arange(300) // 3)
    result = mediate(export, **options)
    assert result.draws.equals(mediate(data, **options).draws)
    assert result.to_dict()["rows"] == {"read": 100, "used": 100}


@pytest.fixture(scope="module")
def survey():
    """Among adults, te is 13. Others have the opposite outcome, or no values."""
    data = linear(800).assign(stratum=np.arange(800) % 10, psu=np.arange(800) % 40, w=1 + np.arange(800) % 3)
    data["age"] = np.where((data.index < 500) & (data.psu > 5), "adult", "child")
    data["sex"] = data.index // 40 % 2
    data.loc[data.age == "child", "y"] *= -1
    data.loc[700:, ["x", "m", "y"]] = np.nan
    return data


DESIGN = {"weights": "w", "strata": "stratum", "cluster": "psu", "covariates": ["sex"], **QUICK}


@pytest.fixture(scope="module")
def adults(survey):
    return mediate(survey, among={"age": "adult"}, **DESIGN)


def test_a_subpopulation_keeps_the_whole_design(survey, adults):
    """So do rows that are dropped as incomplete, whose variance the tests of surveys hold to its formula."""
    dropped = mediate(survey.assign(y=survey.y.where(survey.age == "adult")), missing="drop", **DESIGN)
    assert_recovers(adults, {"te": 13, "tnie": 6})
    pd.testing.assert_frame_equal(adults.draws, dropped.draws)
    assert len(adults._fit.sampling.empty_units) == 6
    assert "subpopulation" in codes(adults)
    assert "rows_dropped" not in codes(adults)


@pytest.mark.parametrize("order", [["no", "not asked", "yes"], ["yes", "no", "not asked"]])
def test_no_and_yes_need_no_naming_when_the_others_were_not_asked(survey, order):
    def as_answers(column):
        words = column.map({0: "no", 1: "yes"}).where(survey.age == "adult", "not asked")
        return pd.Categorical(words, order)

    coded = survey.assign(y=1 * (survey.y > survey.y.median()), m=survey.sex + survey.index % 7)
    answers = coded.assign(x=as_answers(coded.x), y=as_answers(coded.y))
    result = mediate(answers, among={"age": "adult"}, **QUICK)
    alone = mediate(coded[coded.age == "adult"], **QUICK)
    np.testing.assert_allclose(result.draws, alone.draws)


def test_a_query_of_other_rows_is_the_analysis_of_those_rows(survey, adults):
    assert_recovers(adults.query(among={"age": "adult", "sex": 1}), {"te": 13})
    for among in (None, {"age": "child"}):
        fresh = mediate(survey, among=among, **DESIGN)
        pd.testing.assert_frame_equal(adults.query(among=among).effects, fresh.effects)
    with pytest.raises(cm.OptionError, match="the fit did not read"):
        adults.query(among={"age": "adult", "region": 1})


def test_groups_that_are_compared_need_not_be_listed_as_covariates(survey):
    result = mediate(survey, among={"age": ["adult", "child"]}, draws=100)
    assert_recovers(result, {"te[age=adult]": 13, "te[age=child]": -13})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"among": {"sex": 3}}, "no row has sex=3"),
        ({"among": {"sex": 1}, "prevalence": 0.1}, "prevalence is the whole population's"),
        ({"among": {"sex": 1}, "graph": "dag { x -> m -> y; x -> y; x -> sex; y -> sex }"}, "sex"),
    ],
)
def test_subpopulations_that_are_refused(survey, options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(survey, **options)


def test_a_subpopulation_is_saved_and_simulated(survey, tmp_path):
    result = mediate(survey, among={"age": "adult"}, **QUICK)
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query(level=0.9).draws.equals(result.query(level=0.9).draws)
    assert cm.power(result, rows=100, studies=4).set_index("effect").power["tnie"] == 1


def test_a_screen_counts_no_empty_rows():
    noise = np.random.default_rng(1).normal(size=(4, 100))
    data = linear(100).assign(**{f"k{number}": x for number, x in enumerate(noise)})
    export = data.set_axis(2 * data.index).reindex(range(200)).assign(form="visit")
    table = cm.batch(export, treatment="x", outcome="y", vary={"mediators": "k*"}, **QUICK)
    assert set(table.rows) == {100}


def test_a_few_large_weights_are_no_stray_code():
    weights = np.resize([*[1] * 12, *[2] * 7, 8], 600)
    result = mediate(linear(600).assign(w=weights), weights="w", **QUICK)
    assert result.to_dict()["rows"]["used"] == 600
