"""Parallel mediators: neither causes the other, but their noises may go together, as in a Gaussian copula."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import torch
from torch import Tensor

from chirho_mediation.model.families.normal import HALF_LOG_TAU, normal_cdf
from chirho_mediation.model.structural import StructuralModel

# Where a value puts its noise. A continuous value fixes it, and has no upper end.
Range = tuple[Tensor, Tensor | None]


def parallel_pairs(model: StructuralModel) -> list[tuple[str, str]]:
    """List the pairs of variables before the outcome of which neither moves the other, the earlier first."""
    causes: dict[str, set[str]] = {}
    for name in model.generated[:-1]:
        parents = causes.keys() & model.nodes[name].equation.parents
        causes[name] = parents.union(*(causes[parent] for parent in parents))
    names = [name for name in causes if name in model.regressions]
    return [(earlier, later) for earlier, later in combinations(names, 2) if earlier not in causes[later]]


def parallel_nodes(model: StructuralModel) -> list[str]:
    paired = {name for pair in parallel_pairs(model) for name in pair}
    return [name for name in model.generated if name in paired]


def log_dependence(ranges: Sequence[Range], correlations: Tensor) -> Iterator[Tensor]:
    """Yield what knowing the earlier variables adds to each one's log-likelihood, [..., rows].

    The later noises are conditioned on each in turn. That is exact for continuous variables. A noise that is only known
    to lie in a range stands in by its mean and variance there (Mendell and Elston, 1974).
    """
    dimensions = max(end.dim() for ends in ranges for end in ends if end is not None)
    ones = [1] * dimensions
    means = correlations.new_zeros(len(ranges), *ones)
    covariance = correlations.view(*correlations.shape, *ones)
    for low, high in ranges:
        sd = covariance[0, 0].sqrt()
        start = (low - means[0]) / sd
        if high is None:
            yield 0.5 * (low.square() - start.square()) - sd.log()
        else:
            end = (high - means[0]) / sd
            chance = _chance(start, end)
            yield (chance / _chance(low, high)).log()
        if len(means) > 1:
            shift, lost_variance = (start, 1.0) if high is None else _moments(start, end, chance)
            slopes = covariance[1:, 0] / sd
            means = means[1:] + slopes * shift
            covariance = covariance[1:, 1:] - slopes[:, None] * slopes * lost_variance


def _chance(low: Tensor, high: Tensor) -> Tensor:
    """A standard normal's, taken on the side of 0 where it does not round away."""
    return (normal_cdf(high.minimum(-low)) - normal_cdf(low.minimum(-high))).clamp(min=1e-300)


def _moments(low: Tensor, high: Tensor, chance: Tensor) -> tuple[Tensor, Tensor]:
    """Return a standard normal's mean in a range, and the variance that it loses there."""
    at_low = torch.exp(-0.5 * low.square() - HALF_LOG_TAU) / chance
    at_high = torch.exp(-0.5 * high.square() - HALF_LOG_TAU) / chance
    mean = at_low - at_high
    return mean, (mean.square() + high * at_high - low * at_low).clamp(0, 1)
