"""What the families with a zero part share: a logit for the chance of an extra zero, and another family otherwise."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Family
from chirho_mediation.model.families.normal import ENDLESS, MAX_SCORE, normal_cdf, normal_score


@dataclass(eq=False, kw_only=True)
class WithZeros(Family):
    """The lowest noise gives the extra zeros, so the value still rises with the noise."""

    zero: Tensor  # the log odds of an extra zero

    links = ("log",)

    @property
    @abstractmethod
    def otherwise(self) -> Family: ...

    @property
    def mean(self) -> Tensor:
        return (-self.zero).sigmoid() * self.otherwise.mean

    def value(self, noise: Tensor) -> Tensor:
        above = normal_cdf(-noise) / (-self.zero).sigmoid()
        other_noise = normal_score(1 - above, above).clamp(min=-MAX_SCORE)
        return self.otherwise.value(other_noise).where(above < 1, 0.0)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        extra = self.zero.sigmoid()
        rest = (-self.zero).sigmoid()

        def mixture_noise(other_noise: Tensor) -> Tensor:
            return normal_score(extra + rest * normal_cdf(other_noise), rest * normal_cdf(-other_noise))

        # Counts may be 0 in the other family too. Amounts cannot, so any amount stands in for a 0 there.
        other_low, other_high = self.otherwise.noise_range(y if self.traits.counts else y.where(y > 0, 1.0))
        low = mixture_noise(other_low)
        high = mixture_noise(other_high)
        if not self.traits.counts:
            high = high.where(y > 0, normal_score(extra, rest))
        return low.where(y > 0, -ENDLESS), high


class Hurdle(WithZeros):
    """Every zero is an extra one."""

    accepts = "numbers from 0"

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        return y >= 0

    def log_prob(self, y: Tensor) -> Tensor:
        log_sigmoid = torch.nn.functional.logsigmoid
        positive = log_sigmoid(-self.zero) + self.otherwise.log_prob(y.where(y > 0, 1.0))
        return positive.where(y > 0, log_sigmoid(self.zero))


def with_zero_prior(otherwise: DefaultPrior, share: float) -> DefaultPrior:
    """`share` is about how many of the rows are extra zeros."""
    log_odds = logit(np.clip(share, 0.02, 0.98))
    return otherwise._replace(others={**otherwise.others, "zero": (log_odds, PRIOR_SPREAD)})
