"""An outcome whose noise is correlated with a mediator's: a Gaussian copula, as a hidden confounder would make."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.families.hazard import hazard_score
from chirho_mediation.model.families.links import LATENTS
from chirho_mediation.model.families.lognormal import LogNormal
from chirho_mediation.model.families.normal import normal_cdf, truncated_normal
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.regression import Regression, RegressionConditional
from chirho_mediation.model.transforms import Values

Range = tuple[Tensor, Tensor]
STRONG = 0.75  # past this correlation, quadrature needs more nodes
_ETAS, _SCORES = (-6.0, 10.0, 65), (-6.0, 6.0, 121)


@dataclass(frozen=True, kw_only=True)
class CorrelatedEquation(FormulaEquation):
    mediator: FormulaEquation

    @cached_property
    def parents(self) -> tuple[str, ...]:
        """The mediator and its parents reveal its noise."""
        return tuple(dict.fromkeys((*super().parents, *self.mediator.columns)))

    @property
    def cluster_nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().cluster_nodes, *self.mediator.cluster_nodes)))

    def is_linear_in(self, names: set[str]) -> bool:
        return False

    def splits_by(self, names: set[str]) -> bool:
        return False


class Correlated(Regression):
    """It reads the mediator's noise from the mediator's value, so it is not for worlds that set that value.

    Those take `marginal`, the outcome's own node, since a value that is drawn afresh says nothing of a person's noise.
    """

    equation: CorrelatedEquation

    def __init__(self, outcome: Regression, mediator: Regression, rho: np.ndarray) -> None:
        """`rho` has a value for each analysis."""
        own = {field.name: getattr(outcome.equation, field.name) for field in fields(FormulaEquation)}
        super().__init__(
            CorrelatedEquation(**own, mediator=mediator.equation), {**mediator.priors, **outcome.priors}
        )
        self.__dict__.update(marginal=outcome, mediator=mediator, rho=rho, mean_ratios=None)

    def forward(self, parameters: Parameters, values: Values) -> "_CorrelatedConditional":
        return _CorrelatedConditional(self, parameters, values)


class _CorrelatedConditional(RegressionConditional):
    node: Correlated

    @cached_property
    def _mediator(self) -> RegressionConditional:
        return self.node.mediator.forward(self.parameters, self.values)

    @cached_property
    def _rho(self) -> Tensor:
        """A mediator that its arm makes a constant says nothing of its noise, and so nothing of the outcome's."""
        rho = self.like.new_tensor(self.node.rho.reshape((-1, 1, 1) if len(self.node.rho) > 1 else ()))
        return rho if self._mediator.constant is None else rho * self._mediator.constant.isnan()

    @cached_property
    def _spread(self) -> Tensor:
        return (1 - self._rho.square()).sqrt()

    @cached_property
    def _mediator_range(self) -> Range:
        return self._mediator.noise_range(self.values[self._mediator.equation.name])

    def _quadrature(self, bounds: Range, is_point: bool, nodes: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return nodes for a standard normal in a range, on a new first axis, and their weights."""
        count = 1 if is_point else nodes[int(np.abs(self.node.rho).max() >= STRONG)]
        points, weights = map(self.like.new_tensor, np.polynomial.hermite_e.hermegauss(count))
        low, high, _ = torch.broadcast_tensors(*bounds, self.family.eta)
        shape = (-1, *[1] * low.dim())
        z = low[None] if is_point else truncated_normal(low, high, points.view(shape))
        return z, (weights / weights.sum()).view(shape)

    @cached_property
    def _mediator_noise(self) -> tuple[Tensor, Tensor]:
        return self._quadrature(self._mediator_range, self._mediator.equation.traits.continuous, (5, 13))

    def value(self, noise: Tensor) -> Tensor:
        middle = truncated_normal(*self._mediator_range, noise.new_zeros(()))
        return super().value((self._rho * middle + self._spread * noise[..., 0])[..., None])

    def log_prob(self, value: Tensor) -> Tensor:
        rho, spread, between = self._rho, self._spread, LATENTS["probit"].log_between
        is_point = [
            self._mediator.equation.traits.continuous,
            self.equation.traits.continuous and not (self.equation.event or self.equation.baseline),
        ]
        # The copula is symmetric, so integrate over whichever noise is known exactly, if either is.
        ranges = [self._mediator_range, self.noise_range(value)][:: -1 if is_point[1] else 1]
        (z, weights), (low, high) = self._quadrature(ranges[0], any(is_point), (9, 21)), ranges[1]
        dependence = 0.5 * (low.square() - ((low - rho * z) / spread).square()) - spread.log()
        if not all(is_point):
            seen = high == low  # among censored times, an event
            high = high.where(~seen, low + 1)
            in_range = between((low - rho * z) / spread, (high - rho * z) / spread) - between(low, high)
            dependence = dependence.where(seen, in_range)
        return super().log_prob(value) + (dependence + weights.log()).logsumexp(0)

    def probability(self, level: int) -> Tensor:
        low, high = self.family.noise_range(self.like.new_full((1,), level))
        above = 0.0 if level == len(self.equation.support) - 1 else self._above(high)
        return (self._above(low) if level else self.like.new_ones(())) - above

    def _log_surviving(self, hazard: Tensor) -> Tensor:
        return self._above(hazard_score(hazard)).clamp(min=1e-300).log()

    @property
    def mean(self) -> Tensor:
        z, weights = self._mediator_noise
        if isinstance(self.family, LogNormal):  # whose sd may differ between the arms
            slope = self.family.sd * self._rho
            return self.family.mean * (weights * (slope * (z - slope / 2)).exp()).sum(0)
        places = [
            (x.expand(z.shape) - low) * 2 / (high - low) - 1
            for x, (low, high, _) in ((z, _SCORES), (self.family.eta, _ETAS))
        ]
        log_ratio = torch.nn.functional.grid_sample(
            self._log_mean_ratios()[None, None],
            torch.stack(places, -1).view(1, 1, -1, 2),
            padding_mode="border",
            align_corners=True,
        )
        return self.family.mean * (weights * log_ratio.view(z.shape).exp()).sum(0).where(self._rho != 0, 1.0)

    def _above(self, threshold: Tensor) -> Tensor:
        z, weights = self._mediator_noise
        return (weights * normal_cdf((self._rho * z - threshold) / self._spread)).sum(0)

    def _log_mean_ratios(self) -> Tensor:
        """Tabulate log E[Y | z] / E[Y] over `_ETAS` and `_SCORES`, once: it barely depends on the other parameters."""
        if self.node.mean_ratios is None:
            (rho,), grids = self.node.rho, ((-7.0, 7.0, 561), _ETAS, _SCORES)
            noise, eta, z = (self.like.new_tensor(np.linspace(*grid)) for grid in grids)
            typical = {p.name: getattr(self.family, p.name).mean() for p in self.family.parameters}
            values = replace(self.family, eta=eta[:, None], **typical).value(noise) + 1e-12
            means = values @ (-0.5 * (noise[:, None] - rho * z).square() / (1 - rho**2)).softmax(0)
            self.node.__dict__["mean_ratios"] = (
                means / (means @ (-0.5 * z.square()).softmax(0))[:, None]
            ).log()
        return self.node.mean_ratios
