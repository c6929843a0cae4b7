"""The default prior: weak, and the same whatever the units, labels or reference levels.

It is normal. Its precision has three parts:

- A g-prior, which gives every standardised direction of the design the family's spread. Correlated
  predictors and polynomials are therefore not shrunk more than others.
- For families that can separate, a ridge on the contrasts between levels, because under a g-prior
  alone a rare level could take any value.
- A quarter of that spread on directions that the data cannot see, such as redundant covariates or
  an empty cell. Any wider, and a cell that almost nobody would be in blurs every effect.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import block_diag, solve_triangular
from torch import Tensor

from chirho_mediation.families.base import Defaults
from chirho_mediation.families.gaussian import Gaussian
from chirho_mediation.model.design import Design
from chirho_mediation.model.expressions import Values
from chirho_mediation.model.form import Form

RANK_TOLERANCE = 1e-8
ARM_SPREAD = 0.7
FAR = 6.0  # robust standard deviations
BLIND_SPREAD = 0.25


@dataclass(frozen=True, eq=False)
class Prior:
    """A normal distribution over an equation's parameters: coefficients by predictor, then extras."""

    mean: np.ndarray  # [size]
    scale: np.ndarray  # [size, size], lower triangular
    blind: np.ndarray  # [directions, size]: moves of one prior sd that change no observed row


def default_prior(form: Form, root: np.ndarray, constant: np.ndarray, defaults: Defaults) -> Prior:
    """`root` is R with R'R = X'X / rows. `constant` holds the coefficients that come nearest to 1."""
    design, is_gaussian = form.design, isinstance(form.family, Gaussian)
    _, singular, directions = np.linalg.svd(root)
    blind = directions[np.count_nonzero(singular > RANK_TOLERANCE * singular[0]) :]
    levels = [bool(p) and all(design.factors[f].discrete for f, _, _ in p) for p in design.products]
    on_levels = np.eye(design.width)[np.array(levels) & (not is_gaussian)]
    scale = lower_scale(np.vstack([root, blind / BLIND_SPREAD, on_levels]) / defaults.spread)
    blind = np.kron(np.eye(form.predictors), blind * BLIND_SPREAD * defaults.spread)

    sds, correlations = form.cluster_effects, form.cluster_effects * (form.cluster_effects - 1) // 2
    typical_sd = defaults.spread * (0.06 if is_gaussian else 0.16)  # 0.3 sds of the response, or 0.4 logits
    centres = [
        *defaults.extra_centre * (len(form.arms) or 1),
        *[np.log(typical_sd)] * sds,
        *[0.0] * correlations,
    ]
    spreads: list[Any] = list(defaults.extra_spread)
    if form.arms:  # the arms' log sds share a vague level, and differ a little
        spreads = [np.linalg.cholesky(spreads[0] ** 2 + ARM_SPREAD**2 * np.eye(len(form.arms)))]
    spreads = [*spreads, *[1.2] * sds, *[0.7] * correlations]
    return Prior(
        mean=np.append(np.outer(defaults.centre, constant), centres),
        scale=block_diag(*[scale] * form.predictors, *spreads),
        blind=np.pad(blind, ((0, 0), (0, len(centres)))),
    )


def outlier_weights(design: Design, values: Values) -> Tensor | None:
    """Weigh down rows that lie far out, or return None if none does.

    Outside a linear model such rows say little about a slope, but they would inflate its column's sd,
    and the prior would then shrink a strong confounder towards nothing.
    """
    weights = None
    for factor in design.factors:
        if not factor.discrete and (distance := factor.code(values, True)[0].abs()).max() > FAR:
            down = (FAR / distance.clamp(min=FAR)).square()
            weights = down if weights is None else weights * down
    return weights


def lower_scale(precision_root: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of (A'A)^-1 without forming A'A, which would square its condition."""
    inverse = np.flip(np.linalg.qr(precision_root[:, ::-1], mode="r"))
    inverse = inverse * np.sign(np.diag(inverse))[:, None]
    return solve_triangular(inverse, np.eye(len(inverse)), lower=True)
