"""Whether each arm has rows like the other's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import logistic, sampled_rows, with_constant
from chirho_mediation.study.contrast import Arms
from chirho_mediation.tables.coding import coded

# Odds of treatment this many times from the overall odds leave hardly anyone to compare with.
EXTREME_ODDS_FACTOR = 50
MAX_EXTRAPOLATED_SHARE = 0.05  # of the rows. If more of them lack a comparison, a note says so
SCREENED_ROWS = 2000  # the sample on which overlap is first checked


def propensity(
    fit: Fit, arms: Arms, max_rows: int | None = None, odds_factor: float = EXTREME_ODDS_FACTOR
) -> pd.DataFrame:
    """Each row's chance of being treated, from a logistic regression on the first imputation's covariates."""
    table = fit.table_of(0)
    treatment = table[fit.roles.treatment]
    if not _has_arms(fit, arms):
        raise OptionError(
            f"a propensity score needs two arms, but {treatment.name!r} has {treatment.describe_values()}"
        )
    is_compared = np.isin(treatment.values, [arms.control, arms.treated])
    rows = sampled_rows(is_compared & table.observed(fit.roles.covariates), max_rows or len(table))
    treated = treatment.values[rows] == arms.treated
    x = with_constant(coded(table, fit.roles.covariates, rows))
    log_odds = x @ logistic(x, treated.astype(float), fit.sampling.weights_of(rows))
    # The common support: the range of log odds that both arms cover.
    low = max(log_odds[arm].min(initial=np.inf) for arm in (treated, ~treated))
    high = min(log_odds[arm].max(initial=-np.inf) for arm in (treated, ~treated))
    is_extreme = np.abs(log_odds - logit(treated.mean())) > np.log(odds_factor)
    return pd.DataFrame(
        {
            "arm": np.where(treated, treatment.label(arms.treated), treatment.label(arms.control)),
            "propensity": expit(log_odds),
            "extrapolated": is_extreme | (log_odds < low - 1) | (log_odds > high + 1),
        },
        index=pd.Index(table.places[rows], name=table.place_word),
    )


def shown_contrast(fit: Fit, contrasts: Sequence[Arms]) -> Arms:
    """Return the contrast that the note speaks of or, with no note, the first."""
    poor = _poor_overlap(fit, contrasts) if len(contrasts) > 1 else {}
    return max(poor, key=poor.__getitem__, default=contrasts[0])


def overlap_notes(fit: Fit, contrasts: Sequence[Arms]) -> list[Note]:
    """The worst of the contrasts decides."""
    poor = _poor_overlap(fit, contrasts)
    if not poor:
        return []
    arms = max(poor, key=poor.__getitem__)
    treatment = fit.table[fit.roles.treatment]
    rows = "rows"
    if len(treatment.distinct) > 2:
        rows = f"the rows with {treatment.name} = {' or '.join(map(treatment.label, arms.values))}"
    message = (
        f"About {poor[arms]:.0%} of {rows} have covariates that hardly occur at the other value of "
        f"{treatment.name}. For them the effects are an extrapolation from the form of the equations; see overlap()."
    )
    return [Note("poor_overlap", message)]


def _poor_overlap(fit: Fit, contrasts: Sequence[Arms]) -> dict[Arms, float]:
    """Return the share of extrapolated rows in each contrast where that is large."""
    shares = {
        arms: float(propensity(fit, arms)["extrapolated"].mean())
        for arms in contrasts
        if fit.roles.covariates and _has_arms(fit, arms) and not _clearly_overlaps(fit, arms)
    }
    return {arms: share for arms, share in shares.items() if share > MAX_EXTRAPOLATED_SHARE}


def _clearly_overlaps(fit: Fit, arms: Arms) -> bool:
    """Screen a sample, to spare the fit to all rows. Its scores are noisy, so the limit on the log odds is halved."""
    scores = propensity(fit, arms, SCREENED_ROWS, np.sqrt(EXTREME_ODDS_FACTOR))
    return bool(scores["extrapolated"].mean() <= MAX_EXTRAPOLATED_SHARE)


def _has_arms(fit: Fit, arms: Arms) -> bool:
    column = fit.table[fit.roles.treatment]
    return len(column.distinct) <= max(20, len(column.levels)) and arms.occur_in(column)
