"""E-values: how strongly a hidden confounder would have to go with both mediator and outcome to explain an effect."""

from dataclasses import replace
from math import exp, sqrt

import pandas as pd

from chirho_mediation.effects.readouts import choose_readouts, observed_readout
from chirho_mediation.effects.standardize import sd_of
from chirho_mediation.estimators.answer import require, split_under
from chirho_mediation.inference.fit import Fit
from chirho_mediation.study.contrast import choose_arms
from chirho_mediation.study.question import Question

LOG_RATIO_A_SD = 0.91  # VanderWeele and Ding's conversion of a standardised difference


def e_values(fit: Fit, question: Question) -> pd.DataFrame:
    """All are approximate (Smith and VanderWeele, 2019). A `converted` ratio comes from a difference in sds."""
    require(fit.analysis, "e_values()")
    outcome = fit.table[fit.roles.outcome]
    equation = fit.model.equations.get(outcome.name)
    if equation is None:
        is_converted = observed_readout(fit.table, outcome.name, question).is_mean
    else:
        is_converted = not (equation.support or equation.traits.positive)
    if question.standardize:
        # E-values are not standardised, but they must keep the contrast that was asked for.
        arms = choose_arms(fit.table[fit.roles.treatment], question)
        question = question.changed(shift=arms.treated if arms.is_shift else None, standardize=False)
    readouts = choose_readouts(equation, fit.table, question) if equation and question.horizon else []
    risks = [replace(readout, is_risk=True) for readout in readouts if readout.is_probability]
    effects = split_under(fit, question.changed(scale="difference" if is_converted else "ratio"), risks)

    rows = {}
    for effect in effects:
        if effect.key.name == "te" or effect.caveat:
            continue
        figures = [x or 0.0 for x in (effect.median, effect.lower, effect.upper)]
        if is_converted:
            sd = sd_of(fit, outcome.name)
            figures = [exp(LOG_RATIO_A_SD * x / sd) for x in figures]
        ratio, lower, upper = figures
        rows[str(effect.key)] = {
            "ratio": ratio,
            "lower": lower,
            "upper": upper,
            "e_value": _e_value(ratio),
            "e_value_interval": 1.0 if lower <= 1 <= upper else min(_e_value(lower), _e_value(upper)),
            "approximate": True,
            "converted": is_converted,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("effect")


def _e_value(ratio: float) -> float:
    ratio = max(ratio, 1 / ratio)
    return ratio + sqrt(ratio * (ratio - 1))
