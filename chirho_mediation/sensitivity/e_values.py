"""E-values: how strongly a hidden confounder would have to go with both mediator and outcome to explain an effect."""

from dataclasses import replace
from math import exp, sqrt

import pandas as pd

from chirho_mediation.inference.fit import Fit
from chirho_mediation.sensitivity.refit import split_under
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.readouts import choose_readouts
from chirho_mediation.worlds.standardize import sd_of

LOG_RATIO_A_SD = 0.91  # VanderWeele and Ding's conversion of a standardised difference


def e_values(fit: Fit, question: Question) -> pd.DataFrame:
    """All are approximate (Smith and VanderWeele, 2019). A `converted` ratio comes from a difference in sds."""
    fit.need_equations("an E-value")
    equation = fit.model.equations[fit.roles.outcome]
    converted = not (equation.support or equation.traits.positive)
    sd, rows = sd_of(fit, fit.roles.outcome) if converted else 1.0, {}
    if question.standardize:  # they concern the same contrast, which would otherwise become one unit
        arms = choose_arms(fit.table[fit.roles.treatment], question)
        question = question.model_copy(update={"shift": arms.treated if arms.is_shift else None})
    readouts = choose_readouts(equation, fit.table, question) if question.horizon else []
    risk = [replace(readout, is_risk=True) for readout in readouts if readout.is_probability]
    for effect in split_under(
        fit,
        question.model_copy(update={"scale": "difference" if converted else "ratio", "standardize": False}),
        risk,
    ):
        if effect.key.name != "te" and not effect.caveat:
            figures = [x or 0.0 for x in (effect.median, effect.lower, effect.upper)]
            ratio, low, high = (exp(LOG_RATIO_A_SD * x / sd) for x in figures) if converted else figures
            rows[str(effect.key)] = {
                "ratio": ratio,
                "lower": low,
                "upper": high,
                "e_value": _e_value(ratio),
                "e_value_interval": 1.0 if low <= 1 <= high else min(_e_value(low), _e_value(high)),
                "approximate": True,
                "converted": converted,
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("effect")


def _e_value(ratio: float) -> float:
    ratio = max(ratio, 1 / ratio)
    return ratio + sqrt(ratio * (ratio - 1))
