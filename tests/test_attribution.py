import json
from itertools import product

import numpy as np
import pytest
from scipy.optimize import linprog

import chirho_mediation as cm
from chirho_mediation.api.cli.main import main

SURVEY, TRIAL = {"treated": [2, 1000], "control": [28, 1000]}, {"treated": [16, 1000], "control": [14, 1000]}


def test_tian_and_pearl_s_example(capsys):
    assert (
        main(
            [
                "attribute",
                "--observational",
                json.dumps(SURVEY),
                "--experimental",
                json.dumps(TRIAL),
                "--json",
            ]
        )
        == 0
    )
    necessity = json.loads(capsys.readouterr().out)["pn"]
    assert necessity["bounds"] == [1, 1]
    assert necessity["interval"][0] < 0.1


@pytest.mark.parametrize(("seed", "monotonic"), list(product(range(8), (False, True))))
def test_bounds_equal_a_linear_programme_s(seed, monotonic):
    x, y0, y1 = np.array(
        [kind for kind in product((0, 1), repeat=3) if not (monotonic and kind[1] > kind[2])]
    ).T
    people, y = np.random.default_rng(seed).integers(1, 200, len(x)), np.where(x, y1, y0)
    facts = np.array([x * y, x * (1 - y), (1 - x) * y, (1 - x) * (1 - y), y1, y0])
    counts = facts @ people
    found = cm.attribute(
        observational={"treated": [counts[0], counts[:2].sum()], "control": [counts[2], counts[2:4].sum()]},
        experimental={"treated": [counts[4], people.sum()], "control": [counts[5], people.sum()]},
        monotonic=monotonic,
    )
    helped = y1 * (1 - y0)
    for key, share in {
        "pn": helped * x / counts[0],
        "ps": helped * (1 - x) / counts[3],
        "pns": helped / people.sum(),
    }.items():
        expected = [sign * linprog(sign * share, A_eq=facts, b_eq=counts).fun for sign in (1, -1)]
        assert found.bounds[key] == pytest.approx(expected, abs=1e-8)


def test_one_study_alone():
    study = {"treated": [30, 100], "control": [10, 100]}
    assert cm.attribute(observational=study).bounds["pn"] == (0, 1)
    assert cm.attribute(experimental=study).bounds["pns"] == pytest.approx((0.2, 0.3))
    assert cm.attribute(observational=study, exogenous=True, monotonic=True).bounds["pn"] == pytest.approx(
        (2 / 3, 2 / 3)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"observational": {"treated": [900, 1000], "control": [1, 1000]}, "experimental": TRIAL},
            "cannot both be true",
        ),
        ({"experimental": SURVEY, "monotonic": True}, "contradict monotonic"),
        ({"experimental": {"treated": [5, 2], "control": [1, 2]}}, "events from 0 to n"),
        ({}, "give observational or experimental"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cm.MediationError, match=message):
        cm.attribute(**options)
