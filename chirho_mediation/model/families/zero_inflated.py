"""Counts with more zeros than their family would give."""

from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
from torch import Tensor

from chirho_mediation.model.families.counts import CountFamily
from chirho_mediation.model.families.family import DefaultPrior, Traits
from chirho_mediation.model.families.negative_binomial import NegativeBinomial
from chirho_mediation.model.families.poisson import Poisson
from chirho_mediation.model.families.zeros import WithZeros, with_zero_prior


def _inflated_prior(counts: type[CountFamily], y: np.ndarray, link: str) -> DefaultPrior:
    """Centre the prior on half of the zeros being extra ones, and on the mean that the other rows then have."""
    share = np.mean(y == 0) / 2
    return with_zero_prior(counts.default_prior(y / (1 - share), link), share)


class _ZeroInflated(WithZeros):
    traits = Traits(counts=True, positive=True, zero_part=True)
    accepts = CountFamily.accepts
    supports = staticmethod(CountFamily.supports)


class ZeroInflatedPoisson(_ZeroInflated):
    name = "zero_inflated_poisson"

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return _inflated_prior(Poisson, y, link)

    @property
    def otherwise(self) -> Poisson:
        return Poisson(eta=self.eta)

    def log_prob(self, y: Tensor) -> Tensor:
        counts = dist.ZeroInflatedPoisson(self.eta.exp(), gate_logits=self.zero, validate_args=False)
        return counts.log_prob(y)


@dataclass(eq=False, kw_only=True)
class ZeroInflatedNegativeBinomial(_ZeroInflated):
    dispersion: Tensor

    name = "zero_inflated_negative_binomial"
    parameters = NegativeBinomial.parameters

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return _inflated_prior(NegativeBinomial, y, link)

    @property
    def otherwise(self) -> NegativeBinomial:
        return NegativeBinomial(eta=self.eta, dispersion=self.dispersion)

    def log_prob(self, y: Tensor) -> Tensor:
        return dist.ZeroInflatedNegativeBinomial(
            1 / self.dispersion,
            logits=self.eta + self.dispersion.log(),
            gate_logits=self.zero,
            validate_args=False,
        ).log_prob(y)
