"""The latent effects of one grouping column: a normal vector for each cluster, which may span several equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pyro.distributions as dist
import torch
from scipy.special import polygamma
from torch import Tensor

from chirho_mediation.model.equation import Equation
from chirho_mediation.model.formula_equation import FormulaEquation, VaryingTerms
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.prior import Prior
from chirho_mediation.model.transforms import Values
from chirho_mediation.sets import connected

LOG_SD_SPREAD = 1.2
NEARLY_ONE = 5.0  # a correlation of 0.9999, past which a precision loses its digits


@dataclass(frozen=True, kw_only=True)
class ClusterEquation(Equation):
    grouping: str
    effects: int
    # The free entries of the Cholesky factor, below its diagonal.
    correlated: tuple[tuple[int, int], ...] = ()
    known: tuple[tuple[int, str], ...] = ()  # the entries whose noise a column gives, in place of a draw
    latent: bool = True
    per_cluster: bool = True

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(column for _, column in self.known)

    @property
    def noises(self) -> int:
        return self.effects


class ClusterEffects(Node):
    """Its sites are `sd` and, for several effects, `correlation`."""

    equation: ClusterEquation
    priors: Mapping[str, Prior]

    def scale(self, parameters: Parameters) -> Tensor:
        """Return the Cholesky factor of the covariance, [..., effects, effects], for parameters [..., size]."""
        sd = parameters[self.equation.site("sd")]
        if not self.equation.correlated:
            return sd.diag_embed()
        effects = self.equation.effects
        # Any numbers below a unit diagonal make a correlation's factor, once its rows have length 1.
        entries = parameters[self.equation.site("correlation")].clamp(-NEARLY_ONE, NEARLY_ONE).sinh()
        places = torch.tensor(
            [row * effects + column for row, column in self.equation.correlated], device=sd.device
        )
        eye = torch.eye(effects, dtype=sd.dtype, device=sd.device).ravel().expand(*entries.shape[:-1], -1)
        factor = eye.index_copy(-1, places, entries).unflatten(-1, (effects, effects))
        return factor * (sd / factor.norm(dim=-1))[..., None]

    def forward(self, parameters: Parameters, values: Values) -> Conditional:
        return _ClusterConditional(self, parameters, values, [self.equation.effects])


class _ClusterConditional(Conditional):
    equation: ClusterEquation
    node: ClusterEffects

    def parent(self, name: str) -> Tensor:
        return self.values.get(name, self.like.new_zeros(1))

    def value(self, noise: Tensor) -> Tensor:
        known = {entry: self.values[name] for entry, name in self.equation.known if name in self.values}
        if known:
            entries = (known.get(entry, drawn) for entry, drawn in enumerate(noise.unbind(-1)))
            noise = torch.stack(torch.broadcast_tensors(*entries), -1)
        # Each effect's values lie together in memory, which the kernels that read them need.
        scale = self.node.scale(self.parameters)
        noise = noise[(None,) * (scale.dim() - 1 - noise.dim())]
        scale = scale[(None,) * (noise.dim() + 1 - scale.dim())]
        if scale.dim() == 2 or scale.shape[-3] > 1:
            return (scale @ noise[..., None])[..., 0]
        return torch.einsum("...ek,...nk->...en", scale.squeeze(-3), noise).mT

    def log_prob(self, value: Tensor) -> Tensor:
        scale = self.node.scale(self.parameters)
        normal = dist.MultivariateNormal(scale.new_zeros(1), scale_tril=scale, validate_args=False)
        return normal.log_prob(value)

    @property
    def mean(self) -> Tensor:
        zeros = self.like.new_zeros(1, *self.event_shape)
        return self.value(zeros) if self.equation.known else zeros


def link_effects(
    equations: Sequence[FormulaEquation], means: Mapping[str, str], cluster: str | None, across: bool
) -> tuple[list[FormulaEquation], list[ClusterEquation]]:
    """Give the varying terms their places in latent nodes. Equations share a node only if their effects may correlate.

    `means` maps the column of each cluster mean to its variable. An equation that reads a mediator's mean has a slope
    for the association of their two intercepts, so the data could not tell a correlation too.
    """
    placed: dict[tuple[str, str], VaryingTerms] = {}
    nodes = []
    for grouping in dict.fromkeys(terms.grouping for equation in equations for terms in equation.varying):
        members = {e.name: (e, terms) for e in equations for terms in e.varying if terms.grouping == grouping}
        entries = [(name, is_intercept) for name in members for is_intercept in _intercepts(*members[name])]
        reads = set()
        if grouping == cluster:
            reads = {(e.name, means[p]) for e, _ in members.values() for p in e.parents if p in means}
        free = _free_correlations(entries, reads, across)
        ties = {
            name: {(row, column) for row, column in free if name in (entries[row][0], entries[column][0])}
            for name in members
        }
        for names in connected(list(members), ties.__getitem__):
            taken = [number for number, (name, _) in enumerate(entries) if name in names]
            place = {old: new for new, old in enumerate(taken)}
            node = f"{'+'.join(names)}|{grouping}"
            owners = [entries[old][0] for old in taken]
            correlated = tuple(sorted((place[row], place[column]) for row, column in free if row in place))
            nodes.append(
                ClusterEquation(
                    name=node, prefix=f"{node}.", grouping=grouping, effects=len(place), correlated=correlated
                )
            )
            for name in names:
                placed[name, grouping] = members[name][1]._replace(node=node, start=owners.index(name))
    linked = [
        replace(e, varying=tuple(placed[e.name, terms.grouping] for terms in e.varying)) for e in equations
    ]
    return linked, nodes


def _free_correlations(
    entries: Sequence[tuple[str, bool]], reads: set[tuple[str, str]], across: bool
) -> list[tuple[int, int]]:
    """List the pairs of effects that may correlate, the later one first.

    An entry is an effect's equation, and whether it is an intercept. `reads` pairs an equation with each variable whose
    cluster mean it reads.
    """
    free = []
    for column, row in combinations(range(len(entries)), 2):
        earlier, earlier_is_intercept = entries[column]
        later, later_is_intercept = entries[row]
        has_slope = earlier_is_intercept and later_is_intercept and (later, earlier) in reads
        if later == earlier or (across and not has_slope):
            free.append((row, column))
    return free


def _intercepts(equation: FormulaEquation, terms: VaryingTerms) -> list[bool]:
    return [not product for product in terms.design.products] * equation.predictors


def cluster_priors(equation: ClusterEquation, typical: np.ndarray) -> dict[str, Prior]:
    """`typical` holds an sd for each effect. The correlations' prior is near to uniform over all their matrices."""
    priors = {equation.site("sd"): Prior(np.log(typical), LOG_SD_SPREAD * np.eye(equation.effects), "log")}
    if equation.correlated:
        # Under that uniform prior an entry is a Student-t over the root of its degrees of freedom.
        degrees_of_freedom = np.array([equation.effects + 1 - row for row, _ in equation.correlated])
        sds = np.sqrt(polygamma(1, degrees_of_freedom / 2) / 2)
        priors[equation.site("correlation")] = Prior(np.zeros(len(sds)), np.diag(sds))
    return priors
