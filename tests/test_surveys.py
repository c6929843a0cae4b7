"""Stratified designs, against the linearised variance of the textbooks."""

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from benchmarks.designs import survey
from tests.studies import ROLES, codes, supplement

DESIGN = {"weights": "w", "strata": "stratum", "cluster": "psu"}
PLAIN = ROLES | {"equations": {"m": "x", "y": "x + m"}, "draws": 8000}


def rows(strata=40):
    data = survey(np.random.default_rng(0), strata)[0].reset_index(drop=True)
    return data.assign(y=data.y + 2 * data.x * np.cos(data.stratum))  # so that the strata matter


def standard_error(values, data, everyone):
    """Of the sum of `values`. A lone unit is compared with 0, which is the mean of all."""
    units = pd.MultiIndex.from_frame(everyone[["stratum", "psu"]].drop_duplicates())
    totals = values.groupby([data.stratum, data.psu]).sum().reindex(units, fill_value=0).groupby("stratum")
    return np.sqrt(totals.apply(lambda t: len(t) * t.var() if len(t) > 1 else t.iloc[0] ** 2).sum())


def error_of_total_effect(data, everyone):
    arms = data.assign(wy=data.w * data.y).groupby("x")[["w", "wy"]].transform("sum")
    return standard_error((2 * data.x - 1) * data.w * (data.y - arms.wy / arms.w) / arms.w, data, everyone)


def assert_has_the_error(effect, error, freedom):
    assert effect["sd"] == pytest.approx(error * np.sqrt(freedom / (freedom - 2)), rel=0.04)


def test_units_within_strata():
    data = rows()
    result = cm.mediate(data, **PLAIN | DESIGN)
    assert_has_the_error(result.effects.loc["te"], error_of_total_effect(data, data), 40)
    assert result.to_dict()["rows"] == {"read": len(data), "used": len(data), "clusters": 80, "strata": 40}
    assert "40 design degrees of freedom" in " ".join(str(result).split())
    assert result.to_dict()["inference"]["method"] == "bootstrap"


def test_strata_of_several_sizes_with_lone_units():
    data = rows()
    unit = 2 * data.stratum + data.psu
    data = data.assign(psu=unit, stratum=np.where(unit <= 6, -unit, np.minimum(data.stratum, 30)))
    result = cm.mediate(data, **PLAIN | DESIGN)
    assert_has_the_error(result.effects.loc["te"], error_of_total_effect(data, data), 46)
    assert "lone_units" in codes(result)


def test_a_unit_that_loses_its_rows_stays_in_the_design():
    data = rows()
    data["y"] = data.y.mask((data.stratum < 15) & (data.psu == 1))
    result = cm.mediate(data, **PLAIN | DESIGN, missing="drop")
    assert_has_the_error(result.effects.loc["te"], error_of_total_effect(data.dropna(), data), 40)
    assert "lone_units" not in codes(result)


def test_among_keeps_the_whole_design():
    """The effect is all but 3 z, so its error is that of the group's mean of z."""
    data, rng = rows(), np.random.default_rng(1)
    data["z"] = rng.normal(size=80)[2 * data.stratum + data.psu - 1]
    data = data.assign(y=3 * data.x * data.z + 0.01 * data.y, old=1 * ((data.psu == 1) | (data.stratum < 10)))
    options = PLAIN | DESIGN | {"equations": {"m": "x", "y": "x * z + old"}, "among": {"old": 1}}
    old = data[data.old == 1]
    error = standard_error(3 * old.w * (old.z - np.average(old.z, weights=old.w)) / old.w.sum(), old, data)
    assert_has_the_error(cm.mediate(data, **options).effects.loc["te"], error, 40)


def test_strata_without_clusters_or_weights():
    data = rows().assign(w=1.0, psu=lambda d: d.index)
    result = cm.mediate(data, **PLAIN, strata="stratum")
    assert_has_the_error(result.effects.loc["te"], error_of_total_effect(data, data), 2000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "w", "cluster": "psu"}, "strata="),
        ({"cluster": "psu"}, "strata="),
        ({"weights": "w", "strata": "unit", "cluster": "psu"}, "too few to tell a variance"),
        ({"strata": "stratum", "intervals": "model"}, "strata"),
    ],
)
def test_refusals(options, message):
    data = rows(6).assign(psu=lambda d: d.psu + (d.stratum == 0), unit=lambda d: 10 * d.stratum + d.psu)
    with pytest.raises(cm.MediationError, match=message):
        cm.mediate(data, **ROLES | options)


def test_the_report_s_sample_is_weighted(tmp_path):
    data = rows(10)
    page = supplement(cm.mediate(data, **PLAIN | DESIGN | {"draws": 100}), tmp_path)
    sample = pd.read_csv(tmp_path / "tables/sample.csv").set_index("variable")
    assert float(sample.loc["y, mean (sd)", "all"].split()[0].lstrip("'")) == pytest.approx(
        np.average(data.y, weights=data.w), rel=0.01
    )
    assert "percentages are weighted" in page
