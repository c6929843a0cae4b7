"""What every family declares and provides.

A family is a class, and an instance is its distribution for some rows. `eta`, the linear predictor, is
[..., rows], and its other parameters are named fields, [..., 1 or rows]. A family with levels takes and gives their
positions. Noise is standard normal for every family, so that one source of it, quasi-random or correlated, serves
them all. Unordered levels have a last axis on `eta` and on their noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.model.families.normal import truncated_normal

FAMILIES: dict[str, type["Family"]] = {}
# The default `spread` on a log or logit scale. It is weak, since it stands for a ratio of about 12.
PRIOR_SPREAD = 2.5


class Traits(NamedTuple):
    """What a family can do. The rest of the package asks these, and never a family's name."""

    has_levels: bool = False
    ordered: bool = True  # its value rises with its noise
    counts: bool = False
    positive: bool = False  # it has a true zero, and no values below it
    normal: bool = False  # it is normal on the scale of its link, with a parameter `sd`
    survival: bool = False  # its values are times, which may be censored
    zero_part: bool = False  # it has a second linear predictor, `zero`, for the chance of an extra 0
    trials: bool = False  # it counts successes, and reads a column of `trials`

    @property
    def continuous(self) -> bool:
        return not (self.has_levels or self.counts or self.zero_part)


class Parameter(NamedTuple):
    name: str
    link: str = "log"
    is_vector: bool = False  # it has a last axis of its own


class DefaultPrior(NamedTuple):
    """Where a weak prior sits, given the observed response."""

    centre: float | np.ndarray  # the linear predictors of an average row
    spread: float  # how far one standard deviation of a predictor might move them
    others: Mapping[str, tuple[float | np.ndarray, float]] = {}  # a mean and an sd, on each one's link scale


@dataclass(eq=False, kw_only=True)
class Family(ABC):
    eta: Tensor
    link: str = ""

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]  # the default first
    traits: ClassVar[Traits] = Traits()
    parameters: ClassVar[tuple[Parameter, ...]] = ()
    accepts: ClassVar[str] = "numbers"  # the support, for messages

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FAMILIES[cls.name] = cls

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        """Mark the values that the family can produce."""
        return np.ones(y.shape, dtype=bool)

    @staticmethod
    def linearised(y: Tensor) -> Tensor:
        """Return the response on a scale on which an exact fit would be linear."""
        return y

    @staticmethod
    @abstractmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior: ...

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def value(self, noise: Tensor) -> Tensor:
        """Return the value that this noise produces."""

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest noise that produce `y`. For a continuous family they are equal."""
        raise TypeError(f"the {self.name} family has no order")

    def lowest_noise(self, level: int) -> Tensor:
        """Return the noise at which an ordered level other than the first begins, [..., rows].

        It is exact enough for a probability. A likelihood takes `noise_range`.
        """
        raise TypeError(f"the {self.name} family has no ordered levels")

    def recover_noise(self, y: Tensor, fresh: Tensor) -> Tensor:
        """Draw noise that produces `y`. `fresh` is standard normal, and settles what `y` leaves open."""
        return truncated_normal(*self.noise_range(y), fresh)

    @property
    def mean(self) -> Tensor:
        raise TypeError(f"the {self.name} family has levels, and no mean")

    def probability(self, level: int) -> Tensor:
        return self.log_prob(self.eta.new_full((1,), level)).exp()

    def log_prob_censored(self, y: Tensor, event: Tensor) -> Tensor:
        """Return the log-likelihood of times that may be censored, [..., rows].

        `event` numbers the cause of an event from 1. It is 0 where no event was seen by the time `y`.
        """
        raise TypeError(f"the {self.name} family cannot be censored")

    def cumulative_hazard(self, time: Tensor) -> Tensor:
        raise TypeError(f"the {self.name} family is not one of times")

    def cause_hazards(self, time: Tensor) -> list[Tensor]:
        """Return the cumulative hazard of each cause."""
        return [self.cumulative_hazard(time)]


class Positive(Family):
    links = ("log",)
    traits = Traits(positive=True)
    accepts = "numbers above 0"

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        return y > 0

    @staticmethod
    def linearised(y: Tensor) -> Tensor:
        return y.log()


def family_for(column: str, name: str, link: str | None = None) -> type[Family]:
    if name not in FAMILIES:
        advice = suggestion(name, FAMILIES, "families")
        raise OptionError(f"the equation for {column!r} names the unknown family {name!r}; {advice}")
    family = FAMILIES[name]
    if link is not None and link not in family.links:
        raise OptionError(
            f"the {name} family of {column!r} has no link {link!r}; use {listing(family.links)}"
        )
    return family
