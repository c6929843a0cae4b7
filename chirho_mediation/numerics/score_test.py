"""Score tests: under the null, a score's square over its variance is chi-squared.

The caller supplies the variance, since that is where tests differ: it may be the model's, robust, or by cluster. A
direction that the null model already spans cannot be tested, and adds neither to the statistic nor to its degrees of
freedom. Tensors are handled through their own methods, so that this file needs no torch.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

Array = Any  # a NumPy array or a tensor


class ScoreTest(NamedTuple):
    statistic: Array  # [...]
    degrees_of_freedom: Array  # [...]. Where nothing can be tested it is 0, and so is the statistic

    @property
    def p_value(self) -> Array:
        """In double precision, which holds far out in the tail."""
        if _is_numpy(self.statistic):
            return chdtrc(np.maximum(self.degrees_of_freedom, 1), self.statistic)
        return (self.degrees_of_freedom.clamp(min=1).double() / 2).igammac(self.statistic.double() / 2)


def separate_tests(scores: Array, variances: Array, is_testable: Array) -> ScoreTest:
    """Test each score on its own. All three are arrays, or all are tensors, of shape [...]."""
    if _is_numpy(scores):
        statistics = np.where(is_testable, scores, 0.0) ** 2 / np.where(is_testable, variances, 1.0)
    else:
        statistics = (scores.square() / variances).where(is_testable, 0.0)
    return ScoreTest(statistics, is_testable)


def uncorrelated_test(scores: Array, variances: Array, is_testable: Array) -> ScoreTest:
    """Test uncorrelated scores together. All three are [..., k]."""
    separate = separate_tests(scores, variances, is_testable)
    return ScoreTest(separate.statistic.sum(-1), separate.degrees_of_freedom.sum(-1))


def joint_test(
    scores: np.ndarray,
    covariance: np.ndarray,
    information: np.ndarray,
    negligible: np.ndarray | float,
    ridge: float = 1e-12,
) -> ScoreTest:
    """Test correlated scores, [..., k], with this covariance, [..., k, k].

    A direction is tested if the `information`, [..., k, k], has an eigenvalue there above `negligible`, [...].
    `ridge` times the information is added to the covariance, which may be singular.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_testable = eigenvalues > np.asarray(negligible)[..., None]
    inverse_roots = is_testable / np.sqrt(np.where(is_testable, eigenvalues, 1))
    whitener = eigenvectors * inverse_roots[..., None, :]
    whitened = whitener.mT @ scores[..., None]
    covariance = whitener.mT @ covariance @ whitener + ridge * np.eye(scores.shape[-1])
    statistic = (whitened * np.linalg.solve(covariance, whitened)).sum((-2, -1))
    return ScoreTest(statistic, is_testable.sum(-1))


def _is_numpy(x: Array) -> bool:
    return isinstance(x, np.ndarray | np.generic)
