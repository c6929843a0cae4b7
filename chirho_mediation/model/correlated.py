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
STRONG_CORRELATION = 0.75  # past this correlation, quadrature needs more nodes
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

    def is_linear_in(self, names: set[str]) -> bool:
        return False

    def splits_by(self, names: set[str]) -> bool:
        return False


class Correlated(Regression):
    """The outcome's node, given the mediator's noise, which it recovers from the mediator's value.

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

    def _quadrature(self, bounds: Range, is_point: bool, nodes: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return nodes for a standard normal within bounds, [nodes, ..., rows], and their weights, [nodes, 1, ...].

        `nodes` gives their number under a weak correlation and under a strong one. Bounds that are a point need one.
        """
        if is_point:
            count = 1
        elif np.abs(self.node.rho).max() >= STRONG_CORRELATION:
            count = nodes[1]
        else:
            count = nodes[0]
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
        return super().value((self._rho * middle + self._conditional_sd * noise[..., 0])[..., None])

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the outcome's marginal log density plus the copula's, [..., rows]."""
        rho = self._rho
        sd = self._conditional_sd
        log_between = LATENTS["probit"].log_between
        mediator_is_exact = self._mediator.equation.traits.continuous
        outcome_is_exact = self.equation.traits.continuous and not (
            self.equation.event or self.equation.baseline
        )
        mediator_range = self._mediator_range
        outcome_range = self.noise_range(value)
        # The copula is symmetric, so integrate over whichever noise is known exactly, if either is.
        integrated = outcome_range if outcome_is_exact else mediator_range
        low, high = mediator_range if outcome_is_exact else outcome_range
        z, weights = self._quadrature(integrated, mediator_is_exact or outcome_is_exact, (9, 21))
        # The other noise's density given z, over its marginal density. If only its range is known, that of the range.
        dependence = 0.5 * (low.square() - ((low - rho * z) / sd).square()) - sd.log()
        if not (mediator_is_exact and outcome_is_exact):
            is_point = high == low  # among censored times, an event
            high = high.where(~is_point, low + 1)
            in_range = log_between((low - rho * z) / sd, (high - rho * z) / sd) - log_between(low, high)
            dependence = dependence.where(is_point, in_range)
        return super().log_prob(value) + (dependence + weights.log()).logsumexp(0)

    def probability(self, level: int) -> Tensor:
        at_least = self._at_least
        if level not in at_least or level + 1 not in at_least:
            low, high = self.family.noise_range(self.like.new_full((1,), level))
            if level not in at_least:
                at_least[level] = self._above(low)
            if level + 1 not in at_least:
                at_least[level + 1] = self._above(high)
        return at_least[level] - at_least[level + 1]

    @cached_property
    def _at_least(self) -> dict[int, Tensor]:
        """The chance of a level or a higher one, kept as it is found, since neighbouring levels share a threshold."""
        return {0: self.like.new_ones(()), len(self.equation.support): self.like.new_zeros(())}

    def _log_surviving(self, hazard: Tensor) -> Tensor:
        return self._above(hazard_score(hazard)).clamp(min=1e-300).log()

    @property
    def mean(self) -> Tensor:
        z, weights = self._mediator_noise
        if isinstance(self.family, LogNormal):  # whose sd may differ between the arms
            slope = self.family.sd * self._rho
            return self.family.mean * (weights * (slope * (z - slope / 2)).exp()).sum(0)

        def place_on(grid: tuple[float, float, int], x: Tensor) -> Tensor:
            """Map the grid's range to that from -1 to 1, as `grid_sample` takes it."""
            low, high, _ = grid
            return (x.expand(z.shape) - low) * 2 / (high - low) - 1

        places = [place_on(_MEDIATOR_NOISE_GRID, z), place_on(_ETA_GRID, self.family.eta)]
        log_ratio = torch.nn.functional.grid_sample(
            self._log_mean_ratios()[None, None],
            torch.stack(places, -1).view(1, 1, -1, 2),
            padding_mode="border",
            align_corners=True,
        )
        return self.family.mean * (weights * log_ratio.view(z.shape).exp()).sum(0).where(self._rho != 0, 1.0)

    def _above(self, threshold: Tensor) -> Tensor:
        """Return the chance that the outcome's noise exceeds a threshold, given the mediator. Both are [..., rows]."""
        z, weights = self._mediator_noise
        return (weights * normal_cdf((self._rho * z - threshold) / self._conditional_sd)).sum(0)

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
