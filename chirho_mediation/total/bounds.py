"""Balke and Pearl's (1997) bounds on the effect in everyone, from a binary instrument, treatment and outcome."""

import numpy as np

from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.spec.compliance import offer_chances
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.summary import Effect, summarise
from chirho_mediation.worlds.world import Estimand

CLEAR = 0.99  # the share of draws in which the instrument's inequality must fail


def balke_pearl(p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`p` is [instrument, treatment, outcome, ...]: the chances of the last two, given the first."""
    return _lower(p), -_lower(p[:, :, ::-1])


def _lower(p: np.ndarray) -> np.ndarray:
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


def bound_effects(fit: Fit, level: float) -> tuple[list[Effect], list[Note]]:
    """`fit` is the reduced form. Rows are weighed by their instrument's chance, and imputations take turns."""
    roles, options, rows = fit.roles, fit.options, np.arange(len(fit.table))
    weights, bootstrap = fit.sampling.weights_of(rows), Bootstrap(fit.sampling, len(rows), options.seed)
    chance = offer_chances(fit.table, roles.treatment, list(roles.covariates), weights)[0]
    offered, takes, outcome = (
        1 * (fit.filled(name, rows) > 0.5) for name in (roles.treatment, *roles.modelled)
    )
    cells = (4 * offered + 2 * takes + outcome)[..., None] == np.arange(8)
    weighed = cells * (weights / np.where(offered, chance, 1 - chance))[..., None]
    totals = np.array([bootstrap.totals(each) for each in weighed])
    counts = np.concatenate(
        [
            np.einsum("du,duc->cd", x, totals[np.arange(some.start, some.stop) % len(totals)])
            for some, x in bootstrap.weights(options.draws)
        ],
        1,
    )
    p, typical = (
        x.reshape(2, 2, 2, -1) / x.reshape(2, 1, 1, 4, -1).sum(3) for x in (counts, totals.sum((0, 1)))
    )
    p = typical + (p - typical) * bootstrap.stretch(options.draws)[:, 0]
    effects = [
        summarise(
            Estimand(Key("bound", side), f"{side} bound for everyone", "Balke and Pearl", {}),
            x,
            level,
            options.draws,
            0.0,
            fit.pooled_imputations,
        )
        for side, x in zip(("lower", "upper"), balke_pearl(p), strict=True)
    ]
    message = (
        f"The data break the instrumental inequality, so {roles.treatment} cannot be an instrument: it is confounded, "
        f"or affects {roles.outcome} by another route."
    )
    fails = (p.max(0).sum(1).max(0) > 1).mean() > CLEAR
    return effects, [Note("invalid_instrument", message)] * bool(fails)
