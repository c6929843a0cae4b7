"""False-discovery control for a screen of mediators.

No mediation means that the treatment does not move the mediator, or that the mediator does not move the outcome.
The larger of the two p-values tests that, but is very cautious when both paths are absent, as they are for most
candidates. So the shares of the three kinds of null are estimated (Dai, Stanford and LeBlanc, 2022).
"""

from collections.abc import Mapping

import numpy as np
from scipy.linalg import orth
from scipy.special import fdtrc
from torch import Tensor

from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values
from chirho_mediation.study.contrast import Arms

MIN_FOR_SHARES = (
    100  # with fewer candidates the shares cannot be estimated, and Benjamini and Hochberg's rule is used
)


def wald_p_values(
    model: StructuralModel, draws: Mapping[str, Tensor], values: Values, arms: Arms, rows: int
) -> list[np.ndarray]:
    """Wald tests of the two paths of `tnie`: the contrast moves the mediator, which moves the outcome if treated.

    `draws` are [draws, size]. `values` are rows over which each path is tried.
    """
    *_, of_mediator, of_outcome = model.regressions.values()
    mediator, like = of_mediator.equation.name, values[model.treatment]
    control, treated = ({**values, model.treatment: x} for x in arms.of_rows(like))
    found = []
    for node, other in (
        (of_mediator, control),
        (of_outcome, {**treated, mediator: values[mediator].roll(1)}),
    ):
        equation, paths = node.equation, []
        for ending, design in (("coefficients", equation.design), ("zero", equation.zero)):
            if design:
                change = (design.matrix(treated) - design.matrix(other)).cpu().numpy()
                # The combinations of coefficients that are all 0 if the path is absent.
                tested = np.kron(
                    np.eye(equation.predictors), orth(change[np.isfinite(change).all(1)].T, 1e-9)
                )
                paths.append(draws[equation.site(ending)].cpu().numpy() @ tested)
        path = np.concatenate(paths, -1)
        mean, terms = path.mean(-2, keepdims=True), max(path.shape[-1], 1)
        covariance = (path - mean).swapaxes(-1, -2) @ (path - mean) / (path.shape[-2] - 1)
        statistic = (mean @ np.linalg.pinv(covariance) @ mean.swapaxes(-1, -2))[..., 0, 0]
        freedom = max(rows - sum(draws[site].shape[-1] for site in node.priors), 3)
        # A mediator that an arm cannot have is moved by design.
        found.append(fdtrc(terms, freedom, statistic / terms) * (not equation.point_masses))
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
