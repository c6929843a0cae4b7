"""Each mediator's share of the indirect effect, under a sparse prior."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.estimands import ALL_ROUTES, compared_routes, difference_names
from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.summary import Precision, summarised
from chirho_mediation.effects.world import contrast_in_words
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.sparse.sums import multipliers_if_treated
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.transforms import Values
from chirho_mediation.study.contrast import Arms


def design_contrast(equation: FormulaEquation, rows: Values, arms: Arms) -> np.ndarray:
    """How far the treatment moves each column of the design, on average."""
    control, treated = (
        equation.design.matrix({**rows, equation.treatment: x}).mean(0)
        for x in arms.of_rows(rows[equation.treatment])
    )
    return (treated - control).cpu().numpy()


def shares_of(fit: Fit, arms: Arms, indirect: Effect, level: float) -> list[Effect]:
    """The mediators add up in the outcome's predictor, so each has the share of the effect that it has of its move."""
    roles = fit.roles
    equation = fit.model.regressions[roles.mediators[0]].equation
    rows = fit.values(equation.columns, np.arange(len(fit.table)))
    moves = fit.pool["shares"] @ design_contrast(equation, rows, arms)  # [draws, slots]
    if len(roles.mediators) > 1:
        outcome = fit.model.regressions[roles.outcome].equation
        moves = moves * multipliers_if_treated(outcome, rows, arms)[fit.pool["sums"]]
    total = moves.sum(1, keepdims=True)
    whole = np.log(indirect.draws) if indirect.is_ratio else indirect.draws
    # After the mediators comes the sum of the many small effects, and the empty slots fall in the last.
    by_mediator = np.zeros((len(roles.pooled) + 2, len(moves)))
    draw = np.arange(len(moves))[:, None]
    np.add.at(by_mediator, (fit.pool["slots"], draw), moves * whole[:, None] / np.where(total, total, 1))

    place = {name: number for number, name in enumerate(roles.pooled)}
    by_route = {
        name: by_mediator[[place[member] for member in members]].sum(0)
        for name, members in roles.routes.items()
    }
    names = [(Key("via", name), f"effect through {name}", "its share of tnie") for name in by_route]
    parts = list(by_route.values())
    for first, second in compared_routes(roles):
        key, title, labels = difference_names("via", first, second)
        names.append((key, title, contrast_in_words(labels, indirect.is_ratio)))
        parts.append(by_route[first] - by_route[second])
    remainder = contrast_in_words(("tnie", ALL_ROUTES), indirect.is_ratio)
    names.append((Key("via_remainder"), "through many small effects", remainder))
    parts.append(by_mediator[-2])

    draws = torch.from_numpy(np.exp(parts) if indirect.is_ratio else np.array(parts))
    precision = Precision.of_one(level, fit.posterior.effective, indirect.imputations)
    together = summarised(indirect, draws, precision, 0.0, indirect.is_ratio)
    return [
        replace(
            together.of_analysis(number),
            key=replace(key, tags=indirect.key.tags),
            title=title,
            definition=definition,
            caveat=indirect.caveat,
        )
        for number, (key, title, definition) in enumerate(names)
    ]


def inclusion(fit: Fit) -> pd.DataFrame:
    if not fit.roles.pooled:
        raise OptionError("inclusion needs a sparse prior; fit with sparse=True")
    slots = fit.pool["slots"]
    count = len(fit.roles.pooled)
    # A mediator may fill two slots, for its slope and for its product with the treatment.
    slots = np.sort(slots, axis=1)
    is_first = np.diff(slots, prepend=-1) > 0
    acts = np.bincount(slots[is_first], minlength=count + 1)[:count] / len(slots)
    table = pd.DataFrame(
        {"probability": acts * fit.pool["moved"], "is_moved": fit.pool["moved"], "moves_outcome": acts},
        pd.Index(fit.roles.pooled, name="mediator"),
    )
    return table.sort_values("probability", ascending=False, kind="stable")
