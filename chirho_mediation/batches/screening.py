"""False-discovery control for a screen of mediators.

No mediation means that the treatment does not move the mediator, or that the mediator does not move the outcome.
The larger of the two p-values tests that, but is very cautious when both paths are absent, as they are for most
candidates. So the shares of the three kinds of null are estimated (Dai, Stanford and LeBlanc, 2022).
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import fdtrc

from chirho_mediation.model.structural import StructuralModel

MIN_FOR_SHARES = (
    100  # with fewer candidates the shares cannot be estimated, and Benjamini and Hochberg's rule is used
)


def path_p_values(
    model: StructuralModel, draws: Mapping[str, np.ndarray], mediator: str, rows: int
) -> list[np.ndarray]:
    """Wald tests of the treatment's terms in the mediator's equation, and of the mediator's in the outcome's.

    `draws` are [..., draws, size].
    """
    found = []
    for mechanism, cause in ((model.mechanisms[-2], model.treatment), (model.mechanisms[-1], mediator)):
        form, design = mechanism.form, mechanism.form.design
        reads = [any(cause in design.factors[f].columns for f, _, _ in pieces) for pieces in design.products]
        theta = draws[mechanism.site][..., np.flatnonzero(reads * form.predictors)]
        mean, terms = theta.mean(-2, keepdims=True), max(theta.shape[-1], 1)
        covariance = (theta - mean).swapaxes(-1, -2) @ (theta - mean) / (theta.shape[-2] - 1)
        statistic = (mean @ np.linalg.pinv(covariance) @ mean.swapaxes(-1, -2))[..., 0, 0]
        found.append(fdtrc(terms, max(rows - form.fitted_size, 3), statistic / terms))
    return found


def q_values(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the least false-discovery rate at which each candidate is a discovery."""
    larger, count = np.maximum(first, second), len(first)
    order = np.argsort(larger)
    cut = larger[order]
    false = cut
    if count >= MIN_FOR_SHARES:
        only_first, only_second = (
            min((np.count_nonzero(p > 0.5) + 1) / (0.5 * count), 1.0) for p in (first, second)
        )
        both = min(np.count_nonzero((first > 0.5) & (second > 0.5)) / (0.25 * count), only_first, only_second)
        # Each single null is at least as common as the candidates that clearly have just the other path.
        clear = [
            np.count_nonzero((a < 0.01) & (b > 0.5)) / (0.5 * count)
            for a, b in ((first, second), (second, first))
        ]
        single = max(only_first + only_second - 2 * both, sum(clear))
        false = min(single, 1.0) * cut + both * cut**2
    rates = np.minimum.accumulate((false * count / np.arange(1, count + 1))[::-1])[::-1]
    return rates.clip(max=1)[np.argsort(order)]
