"""An outcome whose noise is correlated with a mediator's: a Gaussian copula, as a hidden confounder would make."""

from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, reduce
from math import log, sqrt
from operator import add

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.families.bernoulli import Bernoulli
from chirho_mediation.model.families.bivariate import GivenRange
from chirho_mediation.model.families.hazard import hazard_score
from chirho_mediation.model.families.lognormal import LogNormal
from chirho_mediation.model.families.normal import (
    TINY,
    log_normal_between,
    log_normal_cdf,
    truncated_normal,
)
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.regression import Regression, RegressionConditional
from chirho_mediation.model.transforms import Values

Range = tuple[Tensor, Tensor]
Nodes = list[tuple[Tensor, float]]  # values, each [..., rows], with weights that sum to 1
STRONG_CORRELATION = 0.75  # past this correlation, quadrature needs more nodes
# The nodes over a noise of which only a range is known, under a weak correlation and under a strong one.
_MEAN_NODES = (5, 13)
_DENSITY_NODES = (9, 21)
# The grids on which conditional means are tabulated, each as (lowest, highest, points).
_ETA_GRID = (-6.0, 10.0, 65)  # the outcome's linear predictor
_MEDIATOR_NOISE_GRID = (-6.0, 6.0, 121)  # the mediator's noise
_OUTCOME_NOISE_GRID = (-7.0, 7.0, 561)


@dataclass(frozen=True, kw_only=True)
class CorrelatedEquation(FormulaEquation):
    mediator: FormulaEquation

    @cached_property
    def parents(self) -> tuple[str, ...]:
        """It also reads the mediator and the mediator's parents, from which the mediator's noise is recovered."""
        return tuple(dict.fromkeys((*super().parents, *self.mediator.columns)))

    @property
    def cluster_nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().cluster_nodes, *self.mediator.cluster_nodes)))

    @property
    def cost(self) -> int:
        """Its own density, the two noises, and the copula at each node."""
        has_exact_noise = self.mediator.traits.continuous or self.has_exact_noise
        return 3 * self.width + (1 if has_exact_noise else _DENSITY_NODES[0])

    @property
    def has_exact_noise(self) -> bool:
        """Whether every value tells the noise, and not only a range of it."""
        return self.traits.continuous and not (self.event or self.baseline)

    def is_linear_in(self, names: set[str]) -> bool:
        return False

    def splits_by(self, names: set[str]) -> bool:
        return False


class Correlated(Regression):
    """The outcome's node, given the mediator's noise, which the worlds tell it or it recovers from the value.

    So it is not for worlds that set or draw that value, which then says nothing of a person's noise. Those take
    `marginal`, the outcome's node without the correlation.
    """

    equation: CorrelatedEquation

    def __init__(self, outcome: Regression, mediator: Regression, rho: np.ndarray) -> None:
        """`rho` has a value for each analysis."""
        outcome_fields = {
            field.name: getattr(outcome.equation, field.name) for field in fields(FormulaEquation)
        }
        super().__init__(
            CorrelatedEquation(**outcome_fields, mediator=mediator.equation),
            {**mediator.priors, **outcome.priors},
        )
        # Set through __dict__, so that torch does not register the two nodes as submodules.
        self.__dict__.update(marginal=outcome, mediator=mediator, rho=rho, mean_ratios=None)

    def forward(self, parameters: Parameters, values: Values) -> "_CorrelatedConditional":
        return _CorrelatedConditional(self, parameters, values)


class _CorrelatedConditional(RegressionConditional):
    node: Correlated
    equation: CorrelatedEquation
    follows_hazard = False

    @cached_property
    def _mediator(self) -> RegressionConditional:
        return self.node.mediator.forward(self.parameters, self.values)

    @cached_property
    def _rho(self) -> Tensor:
        """A scalar, or [analyses, 1, 1]. It is 0 in rows whose arm fixes the mediator, and so hides its noise."""
        rho = self.like.new_tensor(self.node.rho.reshape((-1, 1, 1) if len(self.node.rho) > 1 else ()))
        return rho if self._mediator.constant is None else rho * self._mediator.constant.isnan()

    @cached_property
    def _conditional_sd(self) -> Tensor:
        """The sd of either noise, given the other."""
        return (1 - self._rho.square()).sqrt()

    @cached_property
    def _mediator_range(self) -> Range:
        return self._mediator.noise_range(self.values[self._mediator.equation.name])

    def _quadrature(self, bounds: Range, is_point: bool, nodes: tuple[int, int]) -> Nodes:
        """Return nodes for a standard normal within bounds, each [..., rows], with their weights.

        `nodes` gives their number under a weak correlation and under a strong one. Bounds that are a point need one.
        """
        if is_point:
            return [(bounds[0], 1.0)]
        is_strong = np.abs(self.node.rho).max() >= STRONG_CORRELATION
        points, weights = _hermite_rule(nodes[1] if is_strong else nodes[0])
        fresh = self.like.new_tensor(points).view(-1, *[1] * max(x.dim() for x in bounds))
        return list(zip(truncated_normal(*bounds, fresh).unbind(), weights, strict=True))

    @cached_property
    def _known_noise(self) -> Tensor | None:
        """The mediator's noise, [..., rows], unless only its range is known."""
        mediator = self._mediator.equation
        if mediator.name in self.parent_noises:
            return self.parent_noises[mediator.name][..., 0]
        return self._mediator_range[0] if mediator.traits.continuous else None

    def value(self, noise: Tensor) -> Tensor:
        middle = truncated_normal(*self._mediator_range, noise.new_zeros(()))
        return super().value((self._rho * middle + self._conditional_sd * noise[..., 0])[..., None])

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the outcome's marginal log density plus the copula's, [..., rows]."""
        mediator_is_exact = self._mediator.equation.traits.continuous
        if isinstance(self.family, Bernoulli) and self.constant is None:
            return self._log_binary_chance(self.family, value)
        outcome_is_exact = self.equation.has_exact_noise
        outcome_range = self.noise_range(value)
        # The copula is symmetric, so integrate over whichever noise is known exactly, if either is.
        integrated = outcome_range if outcome_is_exact else self._mediator_range
        low, high = self._mediator_range if outcome_is_exact else outcome_range
        nodes = self._quadrature(integrated, mediator_is_exact or outcome_is_exact, _DENSITY_NODES)
        if mediator_is_exact and outcome_is_exact:
            dependence = self._log_density_ratio(low, nodes)
        else:
            dependence = self._log_range_ratio(low, high, nodes)
        return super().log_prob(value) + dependence

    def _log_binary_chance(self, family: Bernoulli, value: Tensor) -> Tensor:
        """A binary outcome's noise lies on one side of a threshold, so each node takes a single tail."""
        side = (2 * self._response(value) - 1) / self._conditional_sd
        threshold = side * family.threshold
        slope = side * self._rho
        nodes = self._quadrature(
            self._mediator_range, self._mediator.equation.traits.continuous, _DENSITY_NODES
        )
        return _log_mean([(log_normal_cdf(slope * z - threshold), weight) for z, weight in nodes])

    def _log_density_ratio(self, noise: Tensor, nodes: Nodes) -> Tensor:
        """Return the log of one noise's density given the other, over its marginal density, [..., rows]."""
        sd = self._conditional_sd
        given = _log_mean([(-0.5 * ((noise - self._rho * z) / sd).square(), weight) for z, weight in nodes])
        return given.addcmul(noise, noise, value=0.5) - sd.log()

    def _log_range_ratio(self, low: Tensor, high: Tensor, nodes: Nodes) -> Tensor:
        """As `_log_density_ratio`, for the chance of a range. Among censored times an event is still a point."""
        equation = self.equation
        sd = self._conditional_sd
        slope = self._rho / sd
        lowest = low / sd
        is_point = high == low
        has_ties = equation.baseline is not None and equation.baseline.steps.any()
        if equation.traits.survival and not (equation.has_exact_noise or has_ties):
            # Every range is that of a censored time, and has no upper end.
            above = _log_mean([(log_normal_cdf(slope * z - lowest), weight) for z, weight in nodes])
            return self._log_density_ratio(low, nodes).where(is_point, above - log_normal_cdf(-low))
        high = high + is_point
        highest = high / sd
        given = [(log_normal_between(lowest - slope * z, highest - slope * z), weight) for z, weight in nodes]
        ratio = _log_mean(given) - log_normal_between(low, high)
        return self._log_density_ratio(low, nodes).where(is_point, ratio) if is_point.any() else ratio

    def probability(self, level: int) -> Tensor:
        at_least = self._at_least
        for end in {level, level + 1} - at_least.keys():
            at_least[end] = self._above(self.family.lowest_noise(end))
        return at_least[level] - at_least[level + 1]

    @cached_property
    def _at_least(self) -> dict[int, Tensor]:
        """The chance of a level or a higher one, kept as it is found, since neighbouring levels share a threshold."""
        return {0: self.like.new_ones(()), len(self.equation.support): self.like.new_zeros(())}

    def _log_surviving(self, hazard: Tensor) -> Tensor:
        return self._surviving(hazard).clamp(min=TINY).log()

    def _surviving(self, hazard: Tensor) -> Tensor:
        return self._above(hazard_score(hazard))

    @property
    def mean(self) -> Tensor:
        known = self._known_noise
        nodes = (
            self._quadrature(self._mediator_range, False, _MEAN_NODES) if known is None else [(known, 1.0)]
        )
        if isinstance(self.family, LogNormal):  # whose sd may differ between the arms
            slope = self.family.sd * self._rho
            return self.family.mean * sum(weight * (slope * (z - slope / 2)).exp() for z, weight in nodes)

        def place_on(grid: tuple[float, float, int], x: Tensor) -> Tensor:
            """Map the grid's range to that from -1 to 1, as `grid_sample` takes it."""
            low, high, _ = grid
            return (x - low) * 2 / (high - low) - 1

        def ratio_at(z: Tensor) -> Tensor:
            places = torch.broadcast_tensors(place_on(_MEDIATOR_NOISE_GRID, z), eta_place)
            log_ratio = torch.nn.functional.grid_sample(
                self._log_mean_ratios()[None, None],
                torch.stack(places, -1).view(1, 1, -1, 2),
                padding_mode="border",
                align_corners=True,
            )
            return log_ratio.view(places[0].shape).exp()

        eta_place = place_on(_ETA_GRID, self.family.eta)
        ratio = reduce(add, (weight * ratio_at(z) for z, weight in nodes))
        return self.family.mean * ratio.where(self._rho != 0, 1.0)

    def _above(self, threshold: Tensor) -> Tensor:
        """Return the chance that the outcome's noise exceeds a threshold, given the mediator. Both are [..., rows]."""
        if self._known_noise is None:
            return self._given_range.above(threshold)
        scale = sqrt(0.5) / self._conditional_sd
        return (threshold * scale - self._rho * scale * self._known_noise).erfc() * 0.5

    @cached_property
    def _given_range(self) -> GivenRange:
        return GivenRange(*self._mediator_range, self._rho, np.abs(self.node.rho).max())

    def _log_mean_ratios(self) -> Tensor:
        """Tabulate log(E[Y | z] / E[Y]), [etas, z], where z is the mediator's noise.

        It is done once, since it barely depends on the other parameters.
        """
        if self.node.mean_ratios is None:
            (rho,) = self.node.rho
            noise = self.like.new_tensor(np.linspace(*_OUTCOME_NOISE_GRID))
            eta = self.like.new_tensor(np.linspace(*_ETA_GRID))
            z = self.like.new_tensor(np.linspace(*_MEDIATOR_NOISE_GRID))
            typical = {p.name: getattr(self.family, p.name).mean() for p in self.family.parameters}
            values = replace(self.family, eta=eta[:, None], **typical).value(noise) + 1e-12
            noise_given_z = (-0.5 * (noise[:, None] - rho * z).square() / (1 - rho**2)).softmax(0)
            conditional_means = values @ noise_given_z
            marginal_means = conditional_means @ (-0.5 * z.square()).softmax(0)
            self.node.__dict__["mean_ratios"] = (conditional_means / marginal_means[:, None]).log()
        return self.node.mean_ratios


@cache
def _hermite_rule(count: int) -> tuple[list[float], list[float]]:
    points, weights = np.polynomial.hermite_e.hermegauss(count)
    return points.tolist(), (weights / weights.sum()).tolist()


def _log_mean(logs: Nodes) -> Tensor:
    """Return the log of the weighted mean of the exponentials."""
    if len(logs) == 1:
        return logs[0][0]
    return torch.stack([x + log(weight) for x, weight in logs]).logsumexp(0)
