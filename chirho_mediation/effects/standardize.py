"""Effects in standard deviations, which are taken as known."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from torch import Tensor

from chirho_mediation.effects.readouts import Readout
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.study.contrast import Arms, is_continuous
from chirho_mediation.study.question import Summary
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

_Size = TypeVar("_Size", float, Tensor)


def check_standardize(question: Summary, readout: Readout) -> None:
    if question.standardize and not readout.is_mean:
        raise OptionError(
            f"standardize needs effects on a mean, and these are on {readout.description}. For one sd of a continuous "
            "treatment, give that sd as shift"
        )


def sd_of(fit: Fit, name: str) -> float:
    """Return a column's weighted sd over all rows, with gaps and latent values as they were imputed."""
    rows = np.arange(len(fit.table))
    values = fit.filled(name, rows)  # [imputations, rows]
    weights = fit.sampling.weights_of(rows)
    seen = ~np.isnan(values).any(0)
    return float(np.sqrt(np.mean([np.cov(x[seen], aweights=weights[seen]) for x in values])))


def unit_of(
    table: Table, roles: Roles, question: Summary, arms: Arms, sd: Callable[[str], _Size]
) -> _Size | float:
    """Return the factor that turns an effect in the outcome's own units into the one that was asked for.

    `sd` gives a column's sd, in one analysis or in each of several.
    """
    if not question.standardize:
        return 1.0
    if arms.is_shift or is_continuous(table[roles.treatment]):
        return sd(roles.treatment) / (abs(arms.treated - arms.control) * sd(roles.outcome))
    return 1 / sd(roles.outcome)


def unit_in(fit: Fit, question: Summary, arms: Arms) -> float:
    return unit_of(fit.table, fit.roles, question, arms, partial(sd_of, fit))
