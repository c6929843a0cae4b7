"""Unmeasured confounding of a mediator and the outcome, as a transform of the model."""

import numpy as np

from chirho_mediation.model.correlated import Correlated
from chirho_mediation.model.structural import StructuralModel


def with_confounding(model: StructuralModel, mediator: str, rho: np.ndarray) -> StructuralModel:
    """Correlate the outcome's noise with a mediator's. `rho` has a value for each analysis."""
    *_, outcome = model.regressions.values()
    return model.with_nodes(Correlated(outcome, model.regressions[mediator], rho))


def for_means(model: StructuralModel) -> StructuralModel:
    """Return the simplest model with the same means: the correlation averages out of a linear outcome's."""
    outcome = model.nodes[model.generated[-1]]
    if isinstance(outcome, Correlated) and outcome.equation.link == "identity":
        return model.with_nodes(outcome.marginal)
    return model
