"""The default priors: weak, and the same whatever the units, labels or reference levels.

That of the coefficients is normal. Its precision has three parts:

- A g-prior, which gives every standardised direction of the design the family's spread. Correlated
  predictors and polynomials are therefore not shrunk more than others.
- For families that can separate, a ridge on the contrasts between levels, because under a g-prior
  alone a rare level could take any value.
- A quarter of that spread on the design's null space, such as redundant covariates or an empty cell.
  Any wider, and a cell that almost nobody would be in blurs every effect.
"""

import numpy as np
from torch import Tensor

from chirho_mediation.model.design import Design
from chirho_mediation.model.families.family import DefaultPrior
from chirho_mediation.model.families.hazard import Baseline
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.least_squares import RANK_TOLERANCE
from chirho_mediation.model.prior import Prior
from chirho_mediation.model.transforms import Values

ARM_SPREAD = 0.7
BASELINE_SPREAD = 1.0  # in log hazards
PERIOD_SPREAD = 0.7  # likewise
FAR = 6.0  # robust standard deviations
NULL_SPACE_SPREAD = 0.25


def coefficient_prior(
    equation: FormulaEquation, r_factor: np.ndarray, constant: np.ndarray, default: DefaultPrior
) -> Prior:
    """`r_factor` is [..., width, width], with R'R = X'X / rows. `constant` holds the coefficients nearest to 1."""
    design = equation.design
    copies = np.eye(equation.predictors)
    _, singular, directions = np.linalg.svd(r_factor)
    unseen = singular <= RANK_TOLERANCE * singular[..., :1]
    null_space = directions * unseen[..., None]
    on_levels = [bool(p) and all(design.factors[f].discrete for f, _, _ in p) for p in design.products]
    has_ridge = [False] * len(on_levels) if equation.traits.normal else on_levels
    ridge = np.broadcast_to(np.diag(has_ridge), r_factor.shape)
    precision_factor = np.concatenate([r_factor, null_space / NULL_SPACE_SPREAD, ridge], -2) / default.spread
    scale = _covariance_factor(precision_factor)
    null_steps = None
    if unseen.any():
        null_steps = np.kron(copies, null_space[unseen] * NULL_SPACE_SPREAD * default.spread)
    if () in design.products:
        # Other coefficients may make a 1 too, if the design has a null space. The prior would then depend on units.
        constant = np.broadcast_to([float(not product) for product in design.products], constant.shape)
    mean = np.kron(np.atleast_1d(default.centre), constant)
    return Prior(mean, np.kron(copies, scale), null_space=null_steps)


def family_priors(equation: FormulaEquation, default: DefaultPrior) -> dict[str, Prior]:
    """The arms' values share a vague level, and differ a little."""
    priors = {}
    for name, link, _ in equation.family.parameters:
        mean, sd = default.others[name]
        mean = np.repeat(mean, len(equation.arms) or 1)
        eye = np.eye(len(mean))
        if len(mean):
            scale = np.linalg.cholesky(sd**2 + ARM_SPREAD**2 * eye) if equation.arms else sd * eye
            priors[equation.site(name)] = Prior(mean, scale, link)
    return priors


def hazard_priors(equation: FormulaEquation, baseline: Baseline) -> dict[str, Prior]:
    sizes = {"baseline": (baseline.size, BASELINE_SPREAD)}
    if equation.time_varying:
        sizes["time_varying"] = (
            baseline.periods.max() * equation.predictors * equation.time_varying.width,
            PERIOD_SPREAD,
        )
    return {
        equation.site(name): Prior(np.zeros(size), sd * np.eye(size)) for name, (size, sd) in sizes.items()
    }


def outlier_weights(design: Design, values: Values) -> Tensor | None:
    """Weigh down rows that lie far out, or return None if none does.

    Outside a linear model such rows say little about a slope, but they would inflate its column's sd,
    and the prior would then shrink a strong confounder towards nothing.
    """
    weights = None
    for factor in design.factors:
        if factor.discrete:
            continue
        distance = factor.code(values, reduced=True)[0].abs()
        if distance.max() > FAR:
            down = (FAR / distance.clamp(min=FAR)).square()
            weights = down if weights is None else weights * down
    return weights


def _covariance_factor(precision_factor: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of (A'A)^-1 without forming A'A, which would square its condition."""
    inverse = np.flip(np.linalg.qr(precision_factor[..., ::-1], mode="r"), (-2, -1))
    inverse = inverse * np.sign(np.diagonal(inverse, axis1=-2, axis2=-1))[..., None]
    return np.tril(np.linalg.inv(inverse))
