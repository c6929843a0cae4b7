"""What every family provides.

Shapes, throughout: `eta` is [..., rows, predictors], the linear predictors. `extra` is
[..., 1 or rows, extras], the other parameters, unconstrained. `y` is [..., rows]; a family with
levels takes and gives their positions. `noise` is [..., rows, noises], standard normal for every
family, so that one source of noise, quasi-random or correlated, serves them all.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from chirho_mediation.families.normal import truncated_normal


class Defaults(NamedTuple):
    """Where a weak prior sits, given the observed response."""

    centre: np.ndarray  # [predictors]: the linear predictors of an average row
    spread: float  # how far one standard deviation of a predictor might move them
    extra_centre: tuple[float, ...] = ()
    extra_spread: tuple[float, ...] = ()


@dataclass(frozen=True)
class Family(ABC):
    link: str
    levels: int = 0

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]  # the default first
    has_levels: ClassVar[bool] = False
    counts: ClassVar[bool] = False  # its values are whole numbers
    accepts: ClassVar[str] = "numbers"  # the support, for messages

    @property
    def predictors(self) -> int:
        return 1

    @property
    def extra_names(self) -> tuple[str, ...]:
        """What the extras are the logarithms of."""
        return ()

    @property
    def noises(self) -> int:
        return 1

    def supports(self, y: np.ndarray) -> np.ndarray:
        """Mark the values that the family can produce."""
        return np.ones(y.shape, dtype=bool)

    def linearised(self, y: Tensor) -> Tensor:
        """Return the response on a scale on which an exact fit would be linear."""
        return y

    @abstractmethod
    def defaults(self, y: np.ndarray) -> Defaults: ...

    @abstractmethod
    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        """Return the log-density, [..., rows]."""

    @abstractmethod
    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        """Return the value that this noise produces, [..., rows]. An ordered family's rises with its noise."""

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest noise that produce `y`. For a continuous family they are equal."""
        raise TypeError(f"the {self.name} family has no order")

    def noise(self, eta: Tensor, extra: Tensor, y: Tensor, fresh: Tensor) -> Tensor:
        """Draw noise that produces `y`. `fresh` is standard normal, and settles what `y` leaves open."""
        return truncated_normal(*self.noise_range(eta, extra, y), fresh[..., 0])[..., None]

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        """Return the expectation, [..., rows]. Families with levels have `probability` instead."""
        raise TypeError(f"the {self.name} family has levels, and no mean")

    def probability(self, eta: Tensor, extra: Tensor, level: int) -> Tensor:
        """Return one level's probability, [..., rows]."""
        return self.log_prob(eta, extra, eta.new_full((1,), level)).exp()
