import numpy as np
import pytest

import chirho_mediation as cm
from tests.studies import codes, flat, linear, mediate


@pytest.fixture(scope="module")
def data():
    """Only treated people took the offer up."""
    data = linear(600)
    return data.assign(took=data.x * (data.index % 3 > 0), w=data.index % 2, age=20 + data.index % 47)


@pytest.mark.parametrize(
    "group", [{"among": {"took": 1}}, {"at": {"took": 1}}, {"among": {"took": 1, "x": 1}}]
)
def test_a_group_without_controls_is_not_meaningful(data, group):
    result = mediate(data, covariates=["took"], **group)
    assert not result.effects.meaningful.any()
    assert "has no rows with x = 0" in flat(result)


def test_only_that_subgroup_is_marked(data):
    meaningful = mediate(data, covariates=["took"], subgroups="took").effects.meaningful
    assert meaningful[["te[took=0]", "te[took=1]", "te[took=1 vs took=0]"]].tolist() == [True, False, False]


@pytest.mark.parametrize(
    "group", [{"at": {"w": 1}}, {"among": {"w": 1}}, {"subgroups": "w"}, {"among": "treated"}]
)
def test_formulas_that_cannot_differ_by_group_say_so(data, group):
    plain = mediate(data, equations={"m": "x + w", "y": "x * w + m"}, **group)
    assert "No formula lets the indirect path differ with w" in " ".join(note.message for note in plain.notes)
    assert "no_moderation_terms" not in codes(
        mediate(data, equations={"m": "x * w", "y": "x * w + m"}, **group)
    )


def test_a_difference_that_is_0_by_the_formulas_is_no_finding(data):
    effects = mediate(data, equations={"m": "x + w", "y": "x * w + m"}, at={"w": [0, 1]}).effects
    assert effects.meaningful[["pnde[w=1 vs w=0]", "tnie[w=1 vs w=0]"]].tolist() == [True, False]


def test_lists_of_values_give_every_combination(data):
    result = mediate(data, covariates=["w", "age"], controlled={"m": np.array([0, 1])})
    assert {"cde[m=0]", "cde[m=1]"} <= set(result.effects.index)
    keys = result.query(at={"w": [0, 1], "age": [30, 40]}, controlled=None).effects.index
    assert sum(key.startswith("te[") and " vs " not in key for key in keys) == 4
    with pytest.raises(cm.OptionError, match="one number, word or truth value"):
        result.query(at={"w": {"low": 0}})


def test_the_moderator_plot_goes_with_subgroups(data):
    result = mediate(data, equations={"m": "x * w + age", "y": "x + m"}, subgroups="w")
    drawn = result.plot("moderator", column="w").axes[1].lines[0].get_ydata()
    assert drawn == pytest.approx(result.effects.loc[["tnie[w=0]", "tnie[w=1]"], "mean"])
    assert len(result.plot("moderator", column="age").axes[1].lines[0].get_ydata()) == 9
