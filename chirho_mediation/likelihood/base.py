"""What a likelihood provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

Thetas = Mapping[str, Tensor]  # by sample site, each [..., particles, size]


class Likelihood(ABC):
    """All the rows as one number for each particle. Its data may have the parameters' leading axes."""

    cost: int  # about how many densities one particle takes

    @abstractmethod
    def __call__(self, thetas: Thetas) -> Tensor:
        """Return the log-likelihood, [..., particles]."""

    def adapt(self, thetas: Thetas) -> bool:
        """Place any integration nodes for parameters near these, [1, size]. Say whether there are any."""
        return False
