import ast
import re

import numpy as np
import pytest

from tests.defaults.terms.test_flexible import mediate, study, worst_error
from tests.studies import assert_recovers, codes, linear


@pytest.mark.parametrize(
    ("name", "covariate", "code"),
    [
        ("age-curve", "age", "curvature"),
        ("coded-groups", "race", "curvature"),
        ("effect-varies", "z", "interaction"),
    ],
)
def test_the_note_gives_the_formulas_that_mend_the_effects(name, covariate, code):
    data, options, truth = study(name, 15_000)
    written = mediate(data, **options, equations={"m": f"x + {covariate}", "y": f"x * m + {covariate}"})
    assert worst_error(written, truth) > 4
    assert not written.check().passed
    (note,) = (note.message for note in written.notes if note.code == code)
    mended = mediate(data, **options, equations=ast.literal_eval(re.search(r"equations=({.*})", note)[1]))
    assert_recovers(mended, truth, sds=3.5)
    assert not codes(mended) & {"curvature", "interaction"}


def test_a_clear_curve_that_moves_no_effect_gets_no_note():
    """Each arm has the same values of z, so it confounds nothing."""
    rng, data = (
        np.random.default_rng(1),
        linear(4000).assign(x=np.arange(4000) % 2, z=np.linspace(-2, 2, 2000).repeat(2)),
    )
    data["m"] = 0.5 * data.x + rng.normal(size=4000)
    data["y"] = 0.3 * data.x + 0.5 * data.m + 0.12 * data.z**2 + rng.normal(size=4000)
    result = mediate(data, equations={"m": "x + z", "y": "x + m + z"}, draws=1000)
    assert result.check().table.query("check == 'curvature'").p_value.min() < 1e-9
    assert "curvature" not in codes(result)
    assert result.check().passed


def test_a_faint_curve_that_moves_the_effects_gets_one():
    """Its correlation with the residuals is under 0.05."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=50_000)
    data = linear(50_000, seed=1).assign(z=z, x=rng.binomial(1, 0.15 + 0.7 * (np.abs(z) > 0.7)))
    data["m"] = 0.5 * data.x + rng.normal(size=50_000)
    data["y"] = 0.3 * data.x + 0.5 * data.m + 0.033 * z**2 + rng.normal(size=50_000)
    assert "curvature" in codes(mediate(data, equations={"m": "x + z", "y": "x + m + z"}))


def test_the_shipped_example_needs_no_advice(capsys):
    from chirho_mediation.api.cli.main import main

    assert main(["example", "nhefs"]) == 0
    printed = capsys.readouterr().out
    assert "a curve in age" in " ".join(printed.split())
    assert not re.search(r"Try |lacks|may be (somewhat off|too narrow)", printed)
