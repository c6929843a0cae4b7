"""Whether many short Markov chains have converged, and how many independent draws they are worth.

The ordinary R-hat needs each chain to be long. Nested R-hat (Margossian et al., 2024) compares superchains instead:
groups of chains that began at the same point, and that agree once they have forgotten it. Both figures here are of
normal scores, as in Vehtari et al. (2021). ArviZ gives the same, but takes one parameter at a time.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import ndtri


class Convergence(NamedTuple):
    r_hat: np.ndarray  # the larger of the bulk's and the tails'
    ess: np.ndarray  # of the bulk


def convergence(draws: np.ndarray) -> Convergence:
    """Map draws [..., superchains, chains in each, iterations] to figures [...]."""
    bulk = _normal_scores(draws)
    tails = _normal_scores(np.abs(draws - np.median(draws, axis=(-3, -2, -1), keepdims=True)))
    with np.errstate(all="ignore"):
        r_hat = np.maximum(_nested_r_hat(bulk), _nested_r_hat(tails))
        ess = _effective_size(bulk.reshape(*draws.shape[:-3], -1, draws.shape[-1]))
    return Convergence(np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf), np.nan_to_num(ess))


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    """Ties, which rejections make, take neighbouring ranks."""
    pooled = draws.reshape(*draws.shape[:-3], -1)
    count = pooled.shape[-1]
    scores = np.empty(pooled.shape)
    np.put_along_axis(scores, pooled.argsort(-1), ndtri((np.arange(count) + 5 / 8) / (count + 1 / 4)), -1)
    return scores.reshape(draws.shape)


def _nested_r_hat(draws: np.ndarray) -> np.ndarray:
    between = draws.mean((-2, -1)).var(-1, ddof=1)
    within = draws.var((-2, -1), ddof=1).mean(-1)
    return np.sqrt(1 + between / within)


def _effective_size(draws: np.ndarray) -> np.ndarray:
    """Sum the autocorrelations of draws [..., chains, iterations] by Geyer's initial monotone sequence."""
    chains, iterations = draws.shape[-2:]
    means = draws.mean(-1, keepdims=True)
    length = fft.next_fast_len(2 * iterations)
    spectrum = fft.rfft(draws - means, length)
    power = (np.square(spectrum.real) + np.square(spectrum.imag)).mean(-2)
    autocovariance = fft.irfft(power, length)[..., : iterations - iterations % 2] / iterations
    variance = autocovariance[..., :1] + means.var(-2, ddof=1)
    within = autocovariance[..., :1] * iterations / (iterations - 1)
    correlation = 1 - (within - autocovariance) / variance
    correlation[..., 0] = 1
    pairs = correlation[..., ::2] + correlation[..., 1::2]
    time = 2 * np.minimum.accumulate(pairs, -1).clip(min=0).sum(-1) - 1
    total = chains * iterations
    return total / np.maximum(time, 1 / np.log10(total))
