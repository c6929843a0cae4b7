"""Fast likelihoods are handlers: they change what the model's observed sites cost, and not what they mean."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import pyro
from torch import Tensor

from chirho_mediation.model.node import Conditional, LogDensity, Parameters
from chirho_mediation.model.transforms import Values


class Likelihood(ABC):
    """The log-density of some observed sites, summed over all rows. It takes parameters [..., particles, size]."""

    cost: int  # about how many densities one particle takes

    @abstractmethod
    def __call__(self, parameters: Parameters) -> Tensor:
        """Return [..., particles]."""

    def adapt(self, parameters: Parameters) -> bool:
        """Place any integration nodes for parameters near these, of one particle. Say whether there are any."""
        return False

    @property
    def remainder(self) -> "Likelihood | None":
        """If this is a cheap approximation, what must be added to make it right."""
        return None

    def minibatch(self, number: int, count: int) -> "Likelihood":
        """Return one of `count` cheaper likelihoods whose mean is this one."""
        return self


class Observe(pyro.poutine.messenger.Messenger):
    """Conditions the model's sites on the data, and scores them together by a likelihood.

    Each site's distribution is lazy, and only hands over its parameters. The last site carries the total.
    """

    def __init__(
        self, likelihood: Likelihood, sites: Collection[str], data: Values, fitted: Collection[str]
    ) -> None:
        """`fitted` are the parameter sites."""
        super().__init__()
        self.likelihood = likelihood
        self.waiting = set(sites)
        self.data = data
        self.fitted = fitted

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        conditional = site["fn"]
        if isinstance(conditional, Conditional):
            self.waiting.remove(site["name"])
            # The likelihood integrates out what is not observed, so nothing reads such a site's value.
            site["value"] = self.data.get(
                site["name"], conditional.like.new_zeros(1, *conditional.event_shape)
            )
            site["is_observed"] = True
            site["stop"] = bool(self.waiting)
            if not self.waiting:
                parameters = {
                    name: x.squeeze(-2) for name, x in conditional.parameters.items() if name in self.fitted
                }
                site["fn"] = LogDensity(self.likelihood(parameters)[..., None])
        elif site["name"] not in self.fitted:
            site["stop"] = True  # edges, plates and empty tables of residuals add nothing to the density
