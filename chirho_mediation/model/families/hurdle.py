"""Amounts that are often exactly 0, such as hours worked or money spent."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from chirho_mediation.model.families.family import DefaultPrior, Traits
from chirho_mediation.model.families.gamma import Gamma
from chirho_mediation.model.families.lognormal import LogNormal
from chirho_mediation.model.families.zeros import Hurdle, with_zero_prior


class _Amounts(Hurdle):
    traits = Traits(positive=True, zero_part=True)


@dataclass(eq=False, kw_only=True)
class HurdleGamma(_Amounts):
    shape: Tensor

    name = "hurdle_gamma"
    parameters = Gamma.parameters

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return with_zero_prior(Gamma.default_prior(y[y > 0], link), np.mean(y == 0))

    @property
    def otherwise(self) -> Gamma:
        return Gamma(eta=self.eta, shape=self.shape)


@dataclass(eq=False, kw_only=True)
class HurdleLogNormal(_Amounts):
    sd: Tensor

    name = "hurdle_lognormal"
    parameters = LogNormal.parameters

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return with_zero_prior(LogNormal.default_prior(y[y > 0], link), np.mean(y == 0))

    @property
    def otherwise(self) -> LogNormal:
        return LogNormal(eta=self.eta, sd=self.sd)
