"""Effects in standard deviations, which are taken as known."""

import numpy as np

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.spec.contrast import Arms, is_continuous
from chirho_mediation.spec.options import Summary
from chirho_mediation.worlds.readouts import Readout


def check_standardize(question: Summary, readout: Readout) -> None:
    if question.standardize and not readout.is_mean:
        raise OptionError(
            f"standardize needs effects on a mean, and these are on {readout.description}. For one sd of a continuous "
            "treatment, give that sd as shift"
        )


def sd_of(fit: Fit, name: str) -> float:
    """Over all rows, weighted, with gaps and latent values as they were imputed."""
    rows = np.arange(len(fit.table))
    values, weights = fit.filled(name, rows), fit.sampling.weights_of(rows)
    seen = ~np.isnan(values).any(0)
    return float(np.sqrt(np.mean([np.cov(x[seen], aweights=weights[seen]) for x in values])))


def unit_of(fit: Fit, question: Summary, arms: Arms) -> float:
    """Return the factor that turns an effect in the outcome's own units into the one that was asked for."""
    if not question.standardize:
        return 1.0
    treatment = fit.table[fit.roles.treatment]
    is_dose = arms.is_shift or is_continuous(treatment)
    steps = abs(arms.treated - arms.control) / sd_of(fit, treatment.name) if is_dose else 1.0
    return 1 / (steps * sd_of(fit, fit.roles.outcome))
