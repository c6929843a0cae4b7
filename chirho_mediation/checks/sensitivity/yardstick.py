"""How strong the measured covariates are, on the scale of rho."""

import numpy as np

from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import linear, some_rows, with_constant
from chirho_mediation.tables.coding import coded

MAX_COVARIATES = 40


def yardstick(fit: Fit, mediator: str) -> list[Note]:
    """A confounder that explains shares a and b of what is left of the mediator and the outcome gives rho^2 = a b."""
    roles, table = fit.roles, fit.table_of(0)
    rows = some_rows(table.observed(roles.columns), 5000)

    def left(name: str, predictors: list[str]) -> float:
        x, y = with_constant(coded(table, predictors, rows)), table[name].values[rows]
        return float(np.square(y - x @ linear(x, y, np.ones(len(rows)))).sum())

    shares = {}
    for name in (mediator, roles.outcome):
        predictors = [roles.treatment, *roles.modelled[: roles.modelled.index(name)], *roles.covariates]
        full = left(name, predictors)
        shares[name] = [
            max(1 - full / left(name, [p for p in predictors if p != c]), 0)
            for c in roles.covariates[:MAX_COVARIATES]
        ]
    strongest = sorted(
        zip(roles.covariates, *shares.values(), strict=False), key=lambda entry: -entry[1] * entry[2]
    )[:3]
    message = (
        f"rho squared is the product of the shares of the unexplained variance of {mediator} and of {roles.outcome} "
        "that a hidden confounder would explain."
    )
    if strongest:
        figures = (f"{name} ({a:.1%} and {b:.1%}, rho {np.sqrt(a * b):.2f})" for name, a, b in strongest)
        message += f" In linear regressions, the strongest measured covariates are {listing(figures)}."
    return [Note("rho_yardstick", message)]
