"""The shipped tables match their sources, and the simulated study's true effects are true."""

import numpy as np
import pandas as pd
import pytest

from data.scripts import berkeley, diary, workplace
from data.scripts import family_intervention as study


def test_the_simulated_study_is_what_its_script_generates():
    assert study.CSV.read_text().splitlines() == study.simulate().to_csv(index=False).splitlines()


def test_true_effects_agree_with_simulated_nested_counterfactuals():
    people = 1_000_000
    rng = np.random.default_rng(1)
    male = rng.binomial(1, study.P_MALE, people)
    conflict = rng.binomial(study.CONFLICT_ITEMS, study.P_CONFLICT_ITEM, people)
    # Each person keeps the same noise in every world.
    peers_noise, use_noise, disorder_noise = rng.random((3, people))

    def disorder(a, b):
        peers = peers_noise < study.p_peers(male, conflict, b)
        use = use_noise < study.p_use(male, conflict, b, peers)
        return (disorder_noise < study.p_disorder(male, conflict, a, peers, use)).mean()

    y = {(a, b): disorder(a, b) for a in (0, 1) for b in (0, 1)}
    simulated = {
        "te": y[1, 1] - y[0, 0],
        "pnde": y[1, 0] - y[0, 0],
        "tnie": y[1, 1] - y[1, 0],
        "tnde": y[1, 1] - y[0, 1],
        "pnie": y[0, 1] - y[0, 0],
    }
    # No contrast has a standard error above 0.0005.
    assert study.true_effects() == pytest.approx(simulated, abs=0.0015)


def test_berkeley_has_the_published_totals_by_gender():
    admitted = pd.read_csv(berkeley.CSV).groupby("gender")["admitted"]
    assert admitted.size().to_dict() == {"Male": 2691, "Female": 1835}
    assert admitted.sum().to_dict() == {"Male": 1198, "Female": 557}


def test_the_diary_is_what_its_script_generates_and_has_its_true_total_effect():
    assert diary.CSV.read_text().splitlines() == diary.simulate().to_csv(index=False).splitlines()
    nights = diary.simulate(20_000).pivot_table(index="person", columns="conflict", values="sleep_minutes")
    assert (nights.yes - nights.no).mean() == pytest.approx(diary.true_effects()["te"], abs=0.7)


def test_the_workplace_survey_is_what_its_script_generates():
    assert workplace.CSV.read_text().splitlines() == workplace.simulate().to_csv(index=False).splitlines()
