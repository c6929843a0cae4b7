"""One structural equation: a variable as a function of its parents and its own noise."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from chirho.counterfactual.handlers.selection import get_factual_indices
from chirho.indexed.ops import gather, indices_of
from chirho.observational.ops import observe
from pyro.nn import PyroModule
from torch import Tensor
from torch.distributions import Transform

from chirho_mediation.model.equation import Equation
from chirho_mediation.model.transforms import Values

Parameters = Mapping[str, Tensor]  # by site; a node takes each as [..., 1, size]


class SitePrior(Protocol):
    """The prior of a parameter site, whose value is a vector."""

    @property
    def transform(self) -> Transform:
        """From unconstrained space to the site's values."""

    @property
    def size(self) -> int:
        """Of its unconstrained values."""

    @property
    def first(self) -> np.ndarray:
        """Where a search begins. It spares a large site the matrix of `start`."""

    @property
    def start(self) -> tuple[np.ndarray, np.ndarray]:
        """Where a search for the mode begins, [..., size], and the size of its first steps, [..., size, size]."""

    @property
    def null_space(self) -> np.ndarray | None:
        """Steps of one prior sd that change the likelihood of no observed row, [directions, size]."""

    def distribution(self, device: torch.device, earlier: Parameters) -> dist.Distribution: ...


class Broadcasting(dist.TorchDistribution):
    """A distribution whose tensors broadcast by themselves, so that a plate need only tell it its shape."""

    arg_constraints: ClassVar[dict[str, object]] = {}
    support = dist.constraints.real
    _validate_args = False

    def __init__(self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = ()) -> None:
        self._batch_shape = torch.Size(batch_shape)
        self._event_shape = torch.Size(event_shape)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> Self:
        wider = copy(self)
        wider._batch_shape = torch.Size(batch_shape)
        return wider


class LogDensity(Broadcasting):
    """Stands at a site whose log-density has already been computed."""

    def __init__(self, log_density: Tensor, event_shape: Sequence[int] = ()) -> None:
        super().__init__(log_density.shape, event_shape)
        self.log_density = log_density

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_density


class _Copy(Broadcasting):
    def __init__(self, value: Tensor) -> None:
        super().__init__(value.shape)
        self.value = value

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.value

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(()).expand(self.batch_shape)


def deterministic(name: str, value: Tensor) -> Tensor:
    """As `pyro.deterministic`, without the cost of its masked Delta."""
    return pyro.sample(name, _Copy(value), obs=value, infer={"_deterministic": True})


class Conditional(Broadcasting):
    """A variable's distribution given its parents.

    It is lazy: it holds parameters and parents, and computes nothing until it is asked, so that a handler can put a
    faster likelihood in its place. A sample is a function of noise, so worlds that share the noise describe the same
    person. Values are [..., rows], and noise is [..., rows, noises].
    """

    def __init__(
        self, node: "Node", parameters: Parameters, values: Values, event_shape: Sequence[int] = ()
    ) -> None:
        self.node = node
        self.equation = node.equation
        self.parameters = parameters
        self.values = values
        self.shared_noise: Callable[[], Tensor] | None = None  # if a cluster, or other nodes, share in it
        self.parent_noises: Values = {}  # the noises behind its parents' values, where they are known
        self._batch_shape = None  # type: ignore[assignment]
        self._event_shape = torch.Size(event_shape)

    @property
    def batch_shape(self) -> torch.Size:
        if self._batch_shape is None:
            shapes = {self.parameters[site].shape[:-1] for site in self.node.priors}
            shapes |= {self.parent(name).shape for name in self.equation.parents}
            shapes |= {
                self.values[name].shape[:-1] for name in self.equation.cluster_nodes if name in self.values
            }
            self._batch_shape = torch.Size(np.broadcast_shapes(*shapes))
        return self._batch_shape

    @cached_property
    def like(self) -> Tensor:
        return next(iter(self.values.values()))

    def parent(self, name: str) -> Tensor:
        """Return a parent as this equation sees it, which for the treatment is the value on its own edge."""
        return self.values.get(self.node.edges.get(name, name), self.values[name])

    def sample_noise(self) -> Tensor:
        return self.shared_noise() if self.shared_noise else sample_noise(self.equation, self.like)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.sample_noise()
        if sample_shape:
            noise = self.like.new_empty(*sample_shape, *self.batch_shape, noise.shape[-1]).normal_()
        value = self.value(noise)
        return value.expand(np.broadcast_shapes(value.shape, (*self.batch_shape, *self.event_shape)))

    @abstractmethod
    def value(self, noise: Tensor) -> Tensor:
        """Return the value that this noise produces."""

    def noise_range(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the most noise that produce a value."""
        raise NotImplementedError

    def recover_noise(self, value: Tensor, fresh: Tensor) -> Tensor:
        """Draw noise that produces an observed value. `fresh` settles what the value leaves open."""
        raise NotImplementedError

    def parts(self, names: frozenset[str]) -> dict[str, Tensor]:
        """Split its mean by which of these parents a term reads. Under "" is the rest."""
        raise NotImplementedError

    def probability(self, level: int) -> Tensor:
        return self.log_prob(self.like.new_full((1,), self.equation.support[level])).exp()

    def survival(self, horizon: float) -> Tensor:
        raise NotImplementedError

    def incidence(self, horizon: float, cause: int) -> Tensor:
        """The chance that the first event is of this cause, counted from 0, and comes by the horizon."""
        raise NotImplementedError

    def restricted_mean(self, horizon: float) -> Tensor:
        raise NotImplementedError


def sample_noise(equation: Equation, like: Tensor) -> Tensor:
    """The site is masked, because the density of the variable itself already accounts for it."""
    standard = dist.Normal(like.new_zeros(equation.noises), like.new_ones(()), validate_args=False)
    return pyro.sample(equation.site("noise"), standard.to_event(1).mask(False), infer={"is_auxiliary": True})


@observe.register(Conditional)
def _abduct(conditional: Conditional, observed: Tensor, *, name: str, **_: Any) -> Tensor:
    """Under ChiRho's `condition`, recover each person's noise from the factual world, and keep it in the others."""
    try:
        in_several_worlds = bool(indices_of(conditional))
    except NotImplementedError:  # there is no counterfactual handler
        in_several_worlds = False
    if not in_several_worlds:
        return pyro.sample(name, conditional, obs=observed)
    world = get_factual_indices()
    vectors = conditional.equation.cluster_nodes
    factual = conditional.node(
        conditional.parameters,
        {key: gather(x, world, event_dim=int(key in vectors)) for key, x in conditional.values.items()},
    )
    noise = factual.recover_noise(observed, conditional.sample_noise())
    return pyro.sample(name, LogDensity(factual.log_prob(observed)), obs=conditional.value(noise))


class Node(PyroModule):
    """An equation, with priors for its parameter sites. Nodes that share a parameter share its site."""

    def __init__(
        self, equation: Equation, priors: Mapping[str, SitePrior], edges: Mapping[str, str] = {}
    ) -> None:
        """`edges` names the sites through which it reads some of its parents."""
        super().__init__()
        # These hold no tensors, so they need not pass through Module's slow hooks.
        self.__dict__.update(equation=equation, priors=priors, edges=edges)

    def sample_parameters(self, parameters: dict[str, Tensor], device: torch.device) -> None:
        """Add the values of its sites, unless another node already has."""
        for site, prior in self.priors.items():
            if site not in parameters:
                parameters[site] = torch.atleast_2d(pyro.sample(site, prior.distribution(device, parameters)))

    @abstractmethod
    def forward(self, parameters: Parameters, values: Values) -> Conditional: ...

    def log_prob(self, parameters: Parameters, values: Values) -> Tensor:
        """Score rows in which its own value is among the `values`."""
        return self.forward(parameters, values).log_prob(values[self.equation.name])

    def adapt(self, parameters: Parameters) -> bool:
        """Place any integration nodes of its own for parameters near these. Say whether there are any."""
        return False
