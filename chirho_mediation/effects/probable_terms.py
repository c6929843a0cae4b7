"""A fit without the optional terms that probably do not matter, for showing its coefficients along its paths."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.design import Design
from chirho_mediation.model.least_squares import RANK_TOLERANCE
from chirho_mediation.model.optional import OptionalTerm
from chirho_mediation.model.regression import Regression
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.numerics.regressions import sampled_rows

MAX_PROJECTED_ROWS = 5_000


def without_improbable(fit: Fit, is_unwanted: Callable[[Design], bool] = lambda design: True) -> Fit:
    """Leave out the improbable terms whose own design `is_unwanted`.

    In each draw, the terms that stay take over what they can of those that go, by least squares. So a slope becomes
    the average slope, and keeps the doubt about the curve.
    """
    by_equation: dict[str, list[OptionalTerm]] = {}
    for weighed in fit.weighed_terms:
        design = fit.model.regressions[weighed.equation].equation.design
        if not weighed.probably_matters and is_unwanted(design.of_columns(weighed.term.positions(design))):
            by_equation.setdefault(weighed.equation, []).append(weighed.term)
    for name, terms in by_equation.items():
        fit = _without(fit, fit.model.regressions[name], terms)
    return fit


def _without(fit: Fit, node: Regression, terms: list[OptionalTerm]) -> Fit:
    equation = node.equation
    design = equation.design
    dropped = [position for term in terms for position in term.positions(design)]
    kept = [position for position in range(design.width) if position not in dropped]
    rows = sampled_rows(np.ones(len(fit.table), dtype=bool), MAX_PROJECTED_ROWS)
    x = design.matrix(fit.values(design.columns, rows)).cpu().numpy()
    x = x * np.sqrt(fit.sampling.weights_of(rows))[:, None]
    projection = least_squares(x[:, kept], x[:, dropped], RANK_TOLERANCE)

    site = equation.site("coefficients")
    coefficients = fit.posterior.draws[site].unflatten(-1, (-1, design.width))
    projected = coefficients[..., kept] + coefficients[..., dropped] @ coefficients.new_tensor(projection.T)
    shorter = Regression(replace(equation, design=design.of_columns(kept), optional=()), node.priors)
    inclusion = {name: x for name, x in fit.posterior.inclusion.items() if name != equation.name}
    fit = replace(
        fit, model=fit.model.with_nodes(shorter), posterior=replace(fit.posterior, inclusion=inclusion)
    )
    return fit.with_draws({site: projected.flatten(-2)})
