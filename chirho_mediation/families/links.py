"""The latent distributions behind the logit and probit links. Both are symmetric about 0."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import softplus


def normal_cdf(x: Tensor) -> Tensor:
    """Accurate in the lower tail, where `torch.special.ndtr` rounds to 0."""
    return torch.erfc(x * -sqrt(0.5)) * 0.5


@dataclass(frozen=True)
class Latent:
    cdf: Callable[[Tensor], Tensor]
    log_cdf: Callable[[Tensor], Tensor]
    from_normal: Callable[[Tensor], Tensor]  # the quantile at a standard normal's probability
    quantile: Callable[[np.ndarray], np.ndarray]
    prior_spread: float


LATENTS = {
    "logit": Latent(
        cdf=torch.sigmoid,
        log_cdf=lambda x: softplus(x, beta=-1.0, threshold=40.0),
        from_normal=lambda z: torch.special.log_ndtr(z) - torch.special.log_ndtr(-z),
        quantile=special.logit,
        prior_spread=2.5,
    ),
    "probit": Latent(
        cdf=normal_cdf,
        log_cdf=torch.special.log_ndtr,
        from_normal=lambda z: z,
        quantile=special.ndtri,
        prior_spread=1.5,
    ),
}
