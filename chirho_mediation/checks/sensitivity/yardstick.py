"""How strong the measured covariates are, on the scale of rho."""

import numpy as np

from chirho_mediation.checks.sensitivity.unexplained import linear_residuals
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import sampled_rows

MAX_COVARIATES = 40  # each costs two regressions


def yardstick(fit: Fit, mediator: str) -> list[Note]:
    """Name the covariates that would give the largest rho if they were hidden, as benchmarks.

    A confounder whose partial R-squared is a with the mediator and b with the outcome gives rho^2 = a b.
    """
    roles = fit.roles
    table = fit.table_of(0)
    rows = sampled_rows(table.observed(roles.columns), 5000)
    covariates = roles.covariates[:MAX_COVARIATES]

    def residual_sum_of_squares(name: str, predictors: list[str]) -> float:
        return float(np.square(linear_residuals(table, name, predictors, rows)).sum())

    def partial_r_squared(name: str) -> list[float]:
        predictors = [roles.treatment, *roles.modelled[: roles.modelled.index(name)], *roles.covariates]
        full = residual_sum_of_squares(name, predictors)
        shares = []
        for covariate in covariates:
            reduced = residual_sum_of_squares(name, [other for other in predictors if other != covariate])
            shares.append(max(1 - full / reduced, 0))
        return shares

    benchmarks = zip(covariates, partial_r_squared(mediator), partial_r_squared(roles.outcome), strict=True)
    strongest = sorted(benchmarks, key=lambda entry: -entry[1] * entry[2])[:3]
    message = (
        f"rho squared is the product of the shares of the unexplained variance of {mediator} and of {roles.outcome} "
        "that a hidden confounder would explain."
    )
    if strongest:
        figures = (f"{name} ({a:.1%} and {b:.1%}, rho {np.sqrt(a * b):.2f})" for name, a, b in strongest)
        message += f" In linear regressions, the strongest measured covariates are {listing(figures)}."
    return [Note("rho_yardstick", message)]
