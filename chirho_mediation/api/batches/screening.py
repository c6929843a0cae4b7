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

# With fewer tests the shares of the nulls cannot be estimated, and Benjamini and Hochberg's rule is used.
MIN_TESTS_FOR_SHARES = 100


def wald_p_values(
    model: StructuralModel, draws: Mapping[str, Tensor], values: Values, arms: Arms, rows: int
) -> list[np.ndarray]:
    """Wald tests of the two paths of `tnie`: the contrast moves the mediator, which moves the outcome if treated.

    `draws` are [draws, size]. `values` are rows over which each path is tried.
    """
    *_, of_mediator, of_outcome = model.regressions.values()
    mediator = of_mediator.equation.name
    control, treated = ({**values, model.treatment: x} for x in arms.of_rows(values[model.treatment]))
    with_other_mediator = {**treated, mediator: values[mediator].roll(1)}
    p_values = []
    for node, reference in ((of_mediator, control), (of_outcome, with_other_mediator)):
        equation = node.equation
        parts = []
        for ending, design in (("coefficients", equation.design), ("zero", equation.zero)):
            if design:
                change = (design.matrix(treated) - design.matrix(reference)).cpu().numpy()
                # The combinations of coefficients that are all 0 if the path is absent.
                directions = orth(change[np.isfinite(change).all(1)].T, 1e-9)
                contrasts = np.kron(np.eye(equation.predictors), directions)
                parts.append(draws[equation.site(ending)].cpu().numpy() @ contrasts)
        path = np.concatenate(parts, -1)  # [draws, contrasts]
        mean = path.mean(-2, keepdims=True)
        covariance = (path - mean).swapaxes(-1, -2) @ (path - mean) / (path.shape[-2] - 1)
        statistic = (mean @ np.linalg.pinv(covariance) @ mean.swapaxes(-1, -2))[..., 0, 0]
        tested_df = max(path.shape[-1], 1)
        residual_df = max(rows - sum(draws[site].shape[-1] for site in node.priors), 3)
        p_value = fdtrc(tested_df, residual_df, statistic / tested_df)
        # A mediator that is fixed in one arm is moved by design.
        p_values.append(0 * p_value if equation.point_masses else p_value)
    return p_values


def q_values(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From the two paths' p-values, return the least false-discovery rate at which each candidate is a discovery."""
    count = len(first)
    larger = np.maximum(first, second)
    order = np.argsort(larger)
    thresholds = larger[order]
    false_share = thresholds  # of all candidates, the expected share that are null and pass each threshold
    if count >= MIN_TESTS_FOR_SHARES:
        # Under a null, half of the p-values lie above 0.5.
        first_null = min(float(np.count_nonzero(first > 0.5) + 1) / (0.5 * count), 1.0)
        second_null = min(float(np.count_nonzero(second > 0.5) + 1) / (0.5 * count), 1.0)
        both_null = float(np.count_nonzero((first > 0.5) & (second > 0.5))) / (0.25 * count)
        both_null = min(both_null, first_null, second_null)
        # Each single null is at least as common as the candidates that clearly have just the other path.
        clearly_one_path = sum(
            np.count_nonzero((present < 0.01) & (absent > 0.5)) / (0.5 * count)
            for present, absent in ((first, second), (second, first))
        )
        one_null = max(first_null + second_null - 2 * both_null, clearly_one_path)
        false_share = min(one_null, 1.0) * thresholds + both_null * thresholds**2
    rates = np.minimum.accumulate((false_share * count / np.arange(1, count + 1))[::-1])[::-1]
    return rates.clip(max=1)[np.argsort(order)]
