"""Each mediator's share of the indirect effect, under a sparse prior."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.transforms import Values
from chirho_mediation.spec.contrast import Arms
from chirho_mediation.worlds.estimands import compared_routes, difference_names
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.summary import Effect, summarise


def design_contrast(equation: FormulaEquation, rows: Values, arms: Arms) -> np.ndarray:
    """How far the treatment moves each column of the design, on average."""
    control, treated = (
        equation.design.matrix({**rows, equation.treatment: x}).mean(0)
        for x in arms.of_rows(rows[equation.treatment])
    )
    return (treated - control).cpu().numpy()


def shares_of(fit: Fit, arms: Arms, indirect: Effect, level: float) -> list[Effect]:
    """The mediators add up in the outcome's predictor, so each has the share of the effect that it has of its move."""
    roles, equation = fit.roles, fit.model.regressions[fit.roles.mediators[0]].equation
    moves = fit.pool["shares"] @ design_contrast(
        equation, fit.values(equation.columns, np.arange(len(fit.table))), arms
    )
    whole = np.log(indirect.draws) if indirect.is_ratio else indirect.draws
    parts = np.zeros((len(roles.pooled) + 2, len(moves)))  # the empty slots fall in the last
    total = moves.sum(1, keepdims=True)
    np.add.at(
        parts,
        (fit.pool["slots"], np.arange(len(moves))[:, None]),
        moves * whole[:, None] / np.where(total, total, 1),
    )
    place = {name: number for number, name in enumerate(roles.pooled)}
    named = [
        (
            Key("via", name),
            f"effect through {name}",
            "its share of tnie",
            parts[[place[m] for m in members]].sum(0),
        )
        for name, members in roles.routes.items()
    ]
    own = {key.of: draws for key, _, _, draws in named}
    named += [(*difference_names("via", a, b), own[a] - own[b]) for a, b in compared_routes(roles)]
    named.append((Key("via_remainder"), "through many small effects", "tnie - the sum of via", parts[-2]))
    return [
        replace(
            summarise(
                replace(indirect, key=key, title=title, definition=definition),
                np.exp(draws) if indirect.is_ratio else draws,
                level,
                fit.posterior.effective,
                0.0,
            ),
            is_ratio=indirect.is_ratio,
        )
        for key, title, definition, draws in named
    ]


def inclusion(fit: Fit) -> pd.DataFrame:
    if not fit.roles.pooled:
        raise OptionError("inclusion needs a sparse prior; fit with sparse=True")
    slots, count = fit.pool["slots"], len(fit.roles.pooled)
    acts = np.bincount(slots[slots >= 0], minlength=count + 1)[:count] / len(slots)
    table = pd.DataFrame(
        {"probability": acts * fit.pool["moved"], "is_moved": fit.pool["moved"], "moves_outcome": acts},
        pd.Index(fit.roles.pooled, name="mediator"),
    )
    return table.sort_values("probability", ascending=False, kind="stable")
