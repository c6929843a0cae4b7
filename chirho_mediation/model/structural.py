"""The structural causal model, as a Pyro module. Conditioned on data it is fitted, and under `do` it is queried."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial
from operator import getitem, is_
from typing import Any

import numpy as np
import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor

from chirho_mediation.model.cluster_effects import ClusterEffects, ClusterEquation
from chirho_mediation.model.cluster_mean import ClusterMean
from chirho_mediation.model.equation import ColumnEquation, Equation
from chirho_mediation.model.node import Node, deterministic, sample_noise
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.transforms import Values
from chirho_mediation.model.user.site import SiteNode


class _Casts(pyro.poutine.messenger.Messenger):
    """Lets `do` and `condition` take Python numbers and float32 tensors, which the equations cannot mix with data."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like = like

    def cast(self, value: Any) -> Any:
        """Return the same object if it needs no change."""
        if isinstance(value, tuple):
            parts = tuple(map(self.cast, value))
            return value if all(map(is_, parts, value)) else parts
        if isinstance(value, Tensor):
            return value if value.dtype == self.like.dtype else value.to(self.like)
        return self.like.new_full((), value) if isinstance(value, int | float) else value

    def _pyro_intervene(self, message: dict[str, Any]) -> None:
        message["args"] = tuple(map(self.cast, message["args"]))

    _pyro_observe = _pyro_intervene


class StructuralModel(PyroModule):
    """The mediators and the outcome, given the treatment and the covariates.

    With treatment `x` and mediator `m`, its sample sites are the columns `x` and `m`; the edge `x->m`, which is the
    treatment as that equation sees it; the noise `m.noise`; parameters such as `m.coefficients` and `m.sd`; and any
    cluster effects, such as `m+y|school`. So the handlers of Pyro and ChiRho apply to it as to any Pyro program.
    """

    def __init__(self, treatment: str, nodes: Sequence[Node], cluster: str | None = None) -> None:
        """`nodes` are in causal order."""
        super().__init__()
        self.treatment = treatment
        self.cluster = cluster
        self.modules_of_nodes = PyroModule[torch.nn.ModuleList](nodes)
        self.nodes = {node.equation.name: node for node in nodes}

    @cached_property
    def generated(self) -> tuple[str, ...]:
        """The nodes that run by default: all but those that only serve to infer a latent variable."""
        return tuple(name for name, node in self.nodes.items() if not node.equation.for_gaps)

    @cached_property
    def equations(self) -> dict[str, ColumnEquation]:
        """Those of the mediators and the outcome, in causal order."""
        generated = (self.nodes[name].equation for name in self.generated)
        return {equation.name: equation for equation in generated if isinstance(equation, ColumnEquation)}

    @cached_property
    def regressions(self) -> dict[str, Regression]:
        """The nodes of the mediators and the outcome, except any that come from a user's module."""
        return {
            name: node
            for name, node in self.nodes.items()
            if name in self.equations and isinstance(node, Regression)
        }

    @property
    def is_network(self) -> bool:
        """Whether it is a user's module that is trained, and whose effects must be corrected."""
        return any(isinstance(node, SiteNode) and node.shared.is_network for node in self.nodes.values())

    @cached_property
    def cluster_effects(self) -> dict[str, ClusterEffects]:
        return {name: node for name, node in self.nodes.items() if isinstance(node, ClusterEffects)}

    @cached_property
    def latent(self) -> tuple[str, ...]:
        """The variables of a row that nobody observes."""
        return tuple(
            n for n, node in self.nodes.items() if node.equation.latent and n not in self.cluster_effects
        )

    @cached_property
    def moving_means(self) -> dict[str, str]:
        """The nodes that are a mediator's cluster mean, each with that mediator."""
        return {
            name: n.equation.mediator.name for name, n in self.nodes.items() if isinstance(n, ClusterMean)
        }

    @cached_property
    def given(self) -> tuple[str, ...]:
        """The columns that it reads, and neither generates nor sets."""
        read = (parent for name in self.generated for parent in self.nodes[name].equation.parents)
        return tuple(name for name in dict.fromkeys(read) if name not in (self.treatment, *self.generated))

    @cached_property
    def correlated(self) -> tuple[str, ...]:
        """The nodes whose noises are correlated."""
        return tuple(name for name, node in self.nodes.items() if node.equation.correlations)

    @cached_property
    def correlations(self) -> np.ndarray:
        """The correlation matrix of their noises, [correlated, correlated]."""
        matrix = np.eye(len(self.correlated))
        for number, name in enumerate(self.correlated):
            with_earlier = self.nodes[name].equation.correlations
            matrix[number, : number + 1] = with_earlier
            matrix[: number + 1, number] = with_earlier
        return matrix

    @cached_property
    def _noise_factor(self) -> np.ndarray:
        return np.linalg.cholesky(self.correlations)

    def with_nodes(self, *nodes: Node) -> "StructuralModel":
        """Return a model in which these nodes replace those of their names, or come last."""
        changed = self.nodes | {node.equation.name: node for node in nodes}
        return StructuralModel(self.treatment, list(changed.values()), self.cluster)

    def forward(self, given: Values, only: Collection[str] | None = None) -> dict[str, Tensor]:
        """Generate the mediators and the outcome, and return them with what was given.

        Parameters
        ----------
        given
            The treatment and the covariates, each [..., rows]. Rows belong to clusters of their own, unless the
            cluster column is given too, numbered from 0.
        only
            The nodes to generate, if not the usual ones. Their other parents must be given.
        """
        wanted = self.generated if only is None else only
        running = [node for name, node in self.nodes.items() if name in wanted]
        values = {name: x.double() for name, x in given.items()}
        like = values[self.treatment]
        parameters: dict[str, Tensor] = {}
        casts = _Casts(like)
        for node in running:  # inside the plate, each would become one parameter for each row
            node.sample_parameters(parameters, like.device)
        by_cluster = self._cluster_noise(running, values)
        rows = max(x.shape[-1] if x.dim() else 1 for x in given.values())
        with casts, pyro.plate("rows", rows, dim=-1):
            if only is None or self.treatment not in only:
                values[self.treatment] = casts.cast(deterministic(self.treatment, like))
            edges: dict[str, Tensor] = {}
            noises: list[Tensor] = []
            for node in running:
                name = node.equation.name
                edges |= {edge: deterministic(edge, values[cause]) for cause, edge in node.edges.items()}
                conditional = node(parameters, values | edges)
                if name in by_cluster:
                    conditional.shared_noise = partial(getitem, by_cluster[name], 0)
                    _, share_of_cluster = by_cluster[name]
                    with pyro.poutine.scale(scale=share_of_cluster):  # so that each cluster counts once
                        value = pyro.sample(name, conditional)
                else:
                    if node.equation.correlations:
                        conditional.shared_noise = partial(self._correlated_noise, name, noises, like)
                    value = pyro.sample(name, conditional)
                values[name] = casts.cast(value)
        return values

    def _correlated_noise(self, name: str, noises: list[Tensor], like: Tensor) -> Tensor:
        """Return one node's noise, [..., rows, 1]. The first call draws them all, and keeps them in `noises`."""
        if not noises:
            independent = torch.broadcast_tensors(
                *(sample_noise(self.nodes[n].equation, like) for n in self.correlated)
            )
            noises += torch.tensordot(
                like.new_tensor(self._noise_factor), torch.stack(independent), 1
            ).unbind()
        return noises[self.correlated.index(name)]

    def _cluster_noise(self, running: list[Node], given: Values) -> dict[str, tuple[Tensor, Tensor]]:
        """Draw noise once for each cluster, for the nodes that are properties of a cluster.

        Return, by node, each row's noise, [..., rows, noises], and its share of its cluster, [rows].
        """
        by_grouping: dict[str | None, list[Equation]] = {}
        for equation in (node.equation for node in running if node.equation.per_cluster):
            grouping = equation.grouping if isinstance(equation, ClusterEquation) else self.cluster
            by_grouping.setdefault(grouping, []).append(equation)
        like = given[self.treatment]
        by_node = {}
        for grouping, equations in by_grouping.items():
            if grouping is None or grouping not in given:
                continue
            cluster = given[grouping].long()
            sizes = torch.bincount(cluster)
            shares = 1 / sizes[cluster].to(like.dtype)
            with pyro.plate(f"clusters of {grouping}", len(sizes), dim=-1):
                for equation in equations:
                    by_node[equation.name] = (sample_noise(equation, like)[..., cluster, :], shares)
        return by_node
