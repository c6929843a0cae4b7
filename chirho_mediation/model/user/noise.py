"""Pyro's standard distributions as functions of standard normal noise, so that worlds can share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import pyro.distributions as dist
import torch
from scipy import special, stats
from torch import Tensor
from torch import distributions as base

from chirho_mediation.model import families
from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.families.family import Family, Traits
from chirho_mediation.model.families.normal import normal_cdf, normal_score
from chirho_mediation.model.families.special import on_host


class FromNoise(Protocol):
    def value(self, noise: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _Mixed:
    """Noise picks a component by their shares, and what is left of it within that share picks the value."""

    shares: Tensor  # [..., components]
    component: Callable[[Tensor, Tensor], Tensor]  # from its position and noise

    def value(self, noise: Tensor) -> Tensor:
        ends = self.shares.cumsum(-1)
        u = normal_cdf(noise)[..., None]
        chosen = (u > ends[..., :-1]).sum(-1, keepdim=True)
        above = (_of_component(ends, chosen) - u) / _of_component(self.shares, chosen)
        above = above[..., 0].clamp(1e-12, 1 - 1e-12)
        return self.component(chosen, normal_score(1 - above, above))


def _of_component(by_component: Tensor, chosen: Tensor) -> Tensor:
    """Pick from [..., components] by the positions [..., 1]."""
    return by_component.expand(*chosen.shape[:-1], -1).gather(-1, chosen)


@dataclass(frozen=True)
class ByQuantile:
    """A distribution that is none of our families, but has a quantile function."""

    quantile: Callable[..., Tensor]
    parts: Sequence[Tensor]

    def value(self, noise: Tensor) -> Tensor:
        return self.quantile(normal_cdf(noise), *(part[..., 0] for part in self.parts))


class Translation(NamedTuple):
    """`read` takes a distribution's parameters, each with a last axis. `make` builds ours from those."""

    read: Callable[[Any], tuple[Tensor, ...]]
    make: Callable[[Sequence[Tensor]], FromNoise]


def unwrapped(distribution: Any) -> Any:
    while type(distribution).__name__ in ("ExpandedDistribution", "MaskedDistribution", "Independent"):
        distribution = distribution.base_dist
    return distribution


def support_of(distribution: Any) -> tuple[float, ...]:
    """Return its levels, if it has any."""
    if isinstance(distribution, base.Categorical):
        return tuple(map(float, range(distribution.logits.shape[-1])))
    return (0.0, 1.0) if isinstance(distribution, base.Bernoulli) else ()


def traits_of(distribution: Any) -> Traits:
    support = distribution.support
    has_levels = bool(support_of(distribution))
    lower_bound = getattr(support, "lower_bound", None)
    return Traits(
        has_levels=has_levels,
        ordered=not isinstance(distribution, base.Categorical),
        counts=getattr(support, "base_constraint", support) is dist.constraints.nonnegative_integer,
        positive=not has_levels and isinstance(lower_bound, int | float) and lower_bound >= 0,
    )


def translation(distribution: Any) -> Translation | None:
    """Return None if we know no quantile function for it."""
    if isinstance(distribution, base.Categorical):
        return Translation(
            lambda d: (d.logits.clamp(min=-700) @ d.logits.new_tensor(sum_to_zero(d.logits.shape[-1])),),
            lambda parts: families.Categorical(eta=parts[0]),
        )
    if isinstance(distribution, dist.ZeroInflatedDistribution):
        return _zero_inflated(distribution)
    if isinstance(distribution, base.MixtureSameFamily):
        return _mixture(distribution)
    for kind, family, read in _AS_FAMILIES:
        if isinstance(distribution, kind):
            return Translation(partial(_with_last_axes, read), partial(_as_family, family))
    for kind, names, quantile in _BY_QUANTILE:
        if isinstance(distribution, kind):
            return Translation(partial(_attributes, names), partial(ByQuantile, quantile))
    return None


def _with_last_axes(read: Callable[[Any], tuple[Tensor, ...]], distribution: Any) -> tuple[Tensor, ...]:
    return tuple(x[..., None] for x in read(distribution))


def _attributes(names: Sequence[str], distribution: Any) -> tuple[Tensor, ...]:
    return tuple(getattr(distribution, name)[..., None] for name in names)


def _zero_inflated(distribution: Any) -> Translation | None:
    """It is a mixture whose first component is 0."""
    inner = translation(unwrapped(distribution.base_dist))
    if inner is None:
        return None

    def read(d: Any) -> tuple[Tensor, ...]:
        return torch.stack([d.gate, 1 - d.gate], -1), *inner.read(unwrapped(d.base_dist))

    def make(parts: Sequence[Tensor]) -> _Mixed:
        return _Mixed(parts[0], lambda chosen, z: inner.make(parts[1:]).value(z) * chosen[..., 0])

    return Translation(read, make)


def _mixture(distribution: Any) -> Translation | None:
    components = unwrapped(distribution.component_distribution)
    inner = translation(components)
    if inner is None or any(x.shape[-1] > 1 for x in inner.read(components)):
        return None

    def read(d: Any) -> tuple[Tensor, ...]:
        parts = (x[..., 0] for x in inner.read(unwrapped(d.component_distribution)))
        return tuple(torch.broadcast_tensors(d.mixture_distribution.probs, *parts))

    def make(parts: Sequence[Tensor]) -> _Mixed:
        def component(chosen: Tensor, z: Tensor) -> Tensor:
            return inner.make([_of_component(x, chosen) for x in parts[1:]]).value(z)

        return _Mixed(parts[0], component)

    return Translation(read, make)


def _as_family(family: type[Family], parts: Sequence[Tensor]) -> Family:
    names = ("eta", *(parameter.name for parameter in family.parameters))
    return family(link=family.links[0], **{name: x[..., 0] for name, x in zip(names, parts, strict=True)})


# Each gives the linear predictor, and then the family's other parameters.
_AS_FAMILIES: tuple[tuple[type, type[Family], Callable[[Any], tuple[Tensor, ...]]], ...] = (
    (base.Normal, families.Gaussian, lambda d: (d.loc, d.scale)),
    (base.LogNormal, families.LogNormal, lambda d: (d.loc, d.scale)),
    (base.Bernoulli, families.Bernoulli, lambda d: (d.logits,)),
    (base.Poisson, families.Poisson, lambda d: (d.rate.log(),)),
    (base.NegativeBinomial, families.NegativeBinomial, lambda d: (d.mean.log(), 1 / d.total_count)),
    (dist.GammaPoisson, families.NegativeBinomial, lambda d: (d.mean.log(), 1 / d.concentration)),
    (base.Gamma, families.Gamma, lambda d: (d.mean.log(), d.concentration)),
    (base.Exponential, families.Weibull, lambda d: (-d.rate.log(), d.rate**0)),
    (base.Weibull, families.Weibull, lambda d: (d.scale.log(), d.concentration)),
)

_BY_QUANTILE: tuple[tuple[type, tuple[str, ...], Callable[..., Tensor]], ...] = (
    (
        base.StudentT,
        ("df", "loc", "scale"),
        lambda u, df, loc, scale: loc + scale * on_host(special.stdtrit, df, u),
    ),
    (base.Beta, ("concentration1", "concentration0"), lambda u, a, b: on_host(special.betaincinv, a, b, u)),
    (base.Binomial, ("total_count", "probs"), lambda u, n, p: on_host(stats.binom.ppf, u, n, p)),
    (base.Uniform, ("low", "high"), lambda u, low, high: low + u * (high - low)),
    (base.Laplace, ("loc", "scale"), lambda u, *parts: base.Laplace(*parts).icdf(u)),
    (base.Cauchy, ("loc", "scale"), lambda u, *parts: base.Cauchy(*parts).icdf(u)),
    (base.HalfNormal, ("scale",), lambda u, scale: base.HalfNormal(scale).icdf(u)),
    (dist.Logistic, ("loc", "scale"), lambda u, loc, scale: loc + scale * u.logit()),
    (dist.Delta, ("v",), lambda u, v: v + 0 * u),
)
