import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from tests.studies import ROLES, linear, mixed
from tests.study.test_mistaken_designs import rows_used


def stacked(data, name, share=0.3, copies=5):
    rng = np.random.default_rng(1)
    lost = rng.random(len(data)) < share
    return pd.concat(
        data.assign(**{name: data[name].where(~lost, rng.permutation(data[name]))}) for _ in range(copies)
    )


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        (stacked(linear(200), "m"), {}),
        (stacked(linear(200), "y", 0.02, 2), {}),
        (stacked(linear(200), "m", 0.6, 50), {}),
        (stacked(linear(200), "m").sort_index(kind="stable"), {}),
        (stacked(linear(200), "m").sample(frac=1, random_state=0), {}),
        (stacked(linear(200), "m").sort_values("m"), {}),
        (stacked(mixed(200), "g"), {"covariates": ["g", "z"]}),
        (stacked(mixed(200), "g"), {}),
        (stacked(linear(200).assign(site=np.arange(200) // 10), "m"), {"cluster": "site"}),
    ],
    ids=[
        "mediator",
        "few gaps",
        "many",
        "by person",
        "shuffled",
        "sorted",
        "text",
        "in a column not used",
        "in clusters",
    ],
)
def test_a_stack_is_refused(stack, options, tmp_path):
    stack.to_csv(tmp_path / "stack.csv", index=False)
    for source in (stack, tmp_path / "stack.csv"):
        with pytest.raises(cm.DataError, match=r"are \d+ copies of 200 rows.*name that as imputation"):
            cm.mediate(source, **ROLES | options)


def test_a_total_effect_refuses_it_too():
    with pytest.raises(cm.DataError, match="stacked imputations"):
        cm.effect(stacked(linear(200), "y"), treatment="x", outcome="y")


def waves():
    people = linear(200).assign(person=np.arange(200))
    return pd.concat(people.assign(m=linear(200, seed).m, y=linear(200, seed).y) for seed in range(1, 4))


def experiment():
    plan = pd.DataFrame({"x": np.arange(40) % 2, "m": np.arange(40) // 2 % 4})
    return pd.concat([plan] * 10).assign(y=np.random.default_rng(0).binomial(1, 0.03, 400))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (waves(), {}),
        (stacked(linear(200).assign(person=np.arange(200)), "m"), {"cluster": "person"}),
        (experiment(), {}),
        (experiment().sort_values(["x", "m", "y"]), {}),
        (mixed(1200).sort_values(["x", "k", "y"]), {"mediators": "k"}),
        (linear(1200).sort_values("m").round(1), {}),
    ],
    ids=[
        "waves",
        "visits of named people",
        "an experiment",
        "sorted",
        "counts written out",
        "rounded and sorted",
    ],
)
def test_other_repeats_are_people(data, options):
    assert rows_used(data, **options) == len(data)
