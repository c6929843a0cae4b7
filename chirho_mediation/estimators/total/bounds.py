"""Balke and Pearl's (1997) bounds on the effect in everyone, from a binary instrument, treatment and outcome."""

import numpy as np

from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.summary import summarise
from chirho_mediation.effects.world import Estimand
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.study.compliance import offer_chances

MIN_SHARE_BREAKING_INEQUALITY = 0.99  # of the draws, for the instrument to be called invalid


def balke_pearl(p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`p` is [instrument, treatment, outcome, ...]: the chances of the last two, given the first."""
    return _lower_bound(p), -_lower_bound(p[:, :, ::-1])


def _lower_bound(p: np.ndarray) -> np.ndarray:
    """The largest of eight linear bounds. `a` and `b` are the chances under either value of the instrument."""
    bounds = []
    for a, b in (p, p[::-1]):
        against = a[1, 0] + a[0, 1]
        bounds += [
            a[1, 1] + b[0, 0] - 1,
            -against,
            a[1, 1] - b[1, 1] - b[0, 1] - against,
            a[0, 0] - b[1, 0] - b[0, 0] - against,
        ]
    return np.max(bounds, 0)


def bound_effects(fit: Fit, level: float, is_reversed: bool) -> tuple[list[Effect], list[Note]]:
    """`fit` is the reduced form. The bounds are for its second levels, or for the opposite effect if `is_reversed`."""
    chances = _cell_chances(fit)
    lower, upper = balke_pearl(chances)
    bounds = {"lower": -upper, "upper": -lower} if is_reversed else {"lower": lower, "upper": upper}
    effects = []
    for side, draws in bounds.items():
        named = Estimand(Key("bound", side), f"{side} bound for everyone", "Balke and Pearl", {})
        effects.append(summarise(named, draws, level, len(draws), 0.0, fit.pooled_imputations))

    breaks_inequality = chances.max(0).sum(1).max(0) > 1
    message = (
        f"The data break the instrumental inequality, so {fit.roles.treatment} cannot be an instrument: it is "
        f"confounded, or affects {fit.roles.outcome} by another route."
    )
    return effects, [
        Note("invalid_instrument", message)
    ] if breaks_inequality.mean() > MIN_SHARE_BREAKING_INEQUALITY else []


def _cell_chances(fit: Fit) -> np.ndarray:
    """Return [instrument, treatment, outcome, draws]. Rows are weighed by their instrument's chance."""
    roles = fit.roles
    draws = fit.settings.draws
    rows = np.arange(len(fit.table))
    weights = fit.sampling.weights_of(rows)
    chance, _ = offer_chances(fit.table, roles.treatment, list(roles.covariates), weights)

    def indicator(name: str) -> np.ndarray:
        return (fit.filled(name, rows) > 0.5).astype(int)

    # In a reduced form the instrument is the treatment, and the treatment is the mediator.
    offered = indicator(roles.treatment)
    takes, outcome = map(indicator, roles.modelled)
    in_cell = (4 * offered + 2 * takes + outcome)[..., None] == np.arange(8)
    weighed = in_cell * (weights / np.where(offered, chance, 1 - chance))[..., None]

    bootstrap = Bootstrap(fit.sampling, len(rows), fit.settings.seed)
    totals = np.array([bootstrap.totals(imputation) for imputation in weighed])  # [imputations, units, cells]
    counts = []
    for part, multipliers in bootstrap.weights(draws):
        in_turn = totals[np.arange(part.start, part.stop) % len(totals)]
        counts.append(np.einsum("du,duc->cd", multipliers, in_turn))
    chances = _given_instrument(np.concatenate(counts, 1))
    typical = _given_instrument(totals.sum((0, 1)))
    return typical + (chances - typical) * bootstrap.stretch(draws)[:, 0]


def _given_instrument(counts: np.ndarray) -> np.ndarray:
    """Turn the counts of the eight cells into chances given the instrument, [2, 2, 2, draws]."""
    return counts.reshape(2, 2, 2, -1) / counts.reshape(2, 1, 1, 4, -1).sum(3)
