"""The node of a formula and a family. Its conditional distribution is the one definition of its equation."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from chirho_mediation.model.equation import edge_site
from chirho_mediation.model.families.family import Family
from chirho_mediation.model.families.hazard import Baseline, FlexibleHazard
from chirho_mediation.model.families.normal import ENDLESS, LOG_2, truncated_normal
from chirho_mediation.model.families.quantiles import exponential_moments, interpolate, invert, table_means
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.prior import Prior
from chirho_mediation.model.time_integrals import Reached, TimeIntegral
from chirho_mediation.model.transforms import Values

TIME_NODES = (8, 400)  # the fewest and the most, in the quadrature of a restricted mean
NODES_A_SHAPE = 4


class Regression(Node):
    """Its sites are `coefficients`, its family's other parameters, and with observed noise `residuals`.

    That last one is a table of quantiles of the standardised noise for each arm. The coefficients are fitted with
    the table empty, which stands for normal noise; the residuals then give the table's posterior.
    """

    equation: FormulaEquation
    priors: Mapping[str, Prior]

    def __init__(self, equation: FormulaEquation, priors: Mapping[str, Prior]) -> None:
        treatment = equation.treatment
        edges = {treatment: edge_site(treatment, equation.name)} if treatment in equation.parents else {}
        super().__init__(equation, priors, {} if equation.for_gaps else edges)

    def sample_parameters(self, parameters: dict[str, Tensor], device: torch.device) -> None:
        super().sample_parameters(parameters, device)
        site = self.equation.site("residuals")
        if self.equation.observed_noise and site not in parameters:
            empty = torch.zeros(0, dtype=torch.float64, device=device)
            parameters[site] = pyro.sample(
                site, dist.Delta(empty, event_dim=1, validate_args=False).mask(False)
            )

    def forward(self, parameters: Parameters, values: Values) -> "RegressionConditional":
        return RegressionConditional(self, parameters, values)


class RegressionConditional(Conditional):
    equation: FormulaEquation
    follows_hazard = True  # survival is the exponential of minus the family's cumulative hazard

    @cached_property
    def inputs(self) -> Values:
        seen = {name: self.values[edge] for name, edge in self.node.edges.items() if edge in self.values}
        return {**self.values, **seen} if seen else self.values

    @cached_property
    def family(self) -> Family:
        equation = self.equation
        eta = equation.linear_predictors(self.parameters[equation.site("coefficients")], self.inputs)
        # A vector with no entries, such as the gaps between one threshold, has no site.
        others = {
            p.name: self.parameters.get(equation.site(p.name), eta.new_zeros(1, 0))
            for p in equation.family.parameters
        }
        others |= {
            p.name: self._by_arm(others[p.name]) for p in equation.family.parameters if not p.is_vector
        }
        if equation.zero:
            others["zero"] = equation.zero_predictor(self.parameters[equation.site("zero")], self.inputs)
        if equation.baseline:
            return self._hazard(equation.baseline, eta)
        if isinstance(equation.trials, str):
            others["trials"] = self.values[equation.trials]
        elif equation.trials:
            others["trials"] = eta.new_full((1,), equation.trials)
        return equation.family(
            eta=eta[..., 0] if equation.traits.ordered else eta, link=equation.link, **others
        )

    def _hazard(self, baseline: Baseline, eta: Tensor) -> FlexibleHazard:
        equation = self.equation
        by_period = eta[..., None, :]
        if equation.time_varying:
            by_period = by_period + equation.time_contrasts(
                self.parameters[equation.site("time_varying")], self.inputs
            )
        risks = [[x.exp() for x in of_cause.unbind(-1)] for of_cause in by_period.unbind(-1)]
        rates = baseline.rates(self.parameters[equation.site("baseline")])
        return FlexibleHazard(
            eta=eta[..., 0], link=equation.link, baseline=baseline, rates=rates, arm=self._arm, risks=risks
        )

    @cached_property
    def constant(self) -> Tensor | None:
        return self.equation.constant(self.inputs)

    @cached_property
    def _residuals(self) -> Tensor | None:
        tables = self.parameters.get(self.equation.site("residuals"))
        return torch.atleast_2d(tables) if tables is not None and tables.numel() else None

    @cached_property
    def _event(self) -> Tensor | None:
        return self.equation.cause(self.values)

    @cached_property
    def _arm(self) -> Tensor:
        return self.equation.arm(self.inputs)

    @cached_property
    def _table(self) -> Tensor:
        return self.equation.residual_table(self._arm, self.family.eta)

    def _by_arm(self, by_arm: Tensor) -> Tensor:
        return _pick(by_arm, self._arm) if by_arm.shape[-1] > 1 else by_arm[..., 0]

    def _or_constant(self, value: Tensor, constant: Tensor | float | None = None) -> Tensor:
        if self.constant is None:
            return value
        return value.where(self.constant.isnan(), self.constant if constant is None else constant)

    def _response(self, value: Tensor) -> Tensor:
        """Return a value as the family takes it. Where it is a constant, any that the family supports will do."""
        return self.equation.position(self._or_constant(value, self.equation.origin + 0.5))

    def value(self, noise: Tensor) -> Tensor:
        noise = noise[..., 0] if self.equation.traits.ordered else noise
        if self._residuals is not None:
            noise = interpolate(self._residuals, self._table, noise)
        return self._or_constant(self.equation.level(self.family.value(noise)))

    def noise_range(self, value: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self.family.noise_range(self._response(value))
        if self._residuals is not None:
            low = invert(self._residuals, self._table, low)
            high = low
        if self._event is not None:  # the event came later than a censored time
            low = low.where(self._event > 0, high)
            high = high.where(self._event > 0, ENDLESS)
        return low, high

    def recover_noise(self, value: Tensor, fresh: Tensor) -> Tensor:
        if not self.equation.traits.ordered:
            return self.family.recover_noise(self._response(value), fresh)
        noise = truncated_normal(*self.noise_range(value), fresh[..., 0])
        return self._or_constant(noise, fresh[..., 0])[..., None]

    def log_prob(self, value: Tensor) -> Tensor:
        """Score a value under the family. A time is censored, or entered late, if those columns are given."""
        if self.equation.entry in self.values:
            if self._event is None:
                density = self.family.log_prob(value)
            else:
                density = self.family.log_prob_censored(value, self._event)
            return density - self._log_surviving(self.family.cumulative_hazard(self.entry(value)))
        if self._event is not None:
            return self.family.log_prob_censored(value, self._event)
        density = self.family.log_prob(self._response(value))
        if self.constant is None:
            return density
        return self._or_constant(density, -ENDLESS * (value != self.constant))

    def parts(self, names: frozenset[str]) -> dict[str, Tensor]:
        equation = self.equation
        inputs = self.inputs
        coefficients = self.parameters[equation.site("coefficients")][..., None, :]
        parts = equation.design.parts(inputs, coefficients, equation.treatment, names)
        parts[""] = equation.shifted(parts.get("", self.like.new_zeros(1, 1)), inputs)
        return {name: x[..., 0] for name, x in parts.items()}

    def probability(self, level: int) -> Tensor:
        return self.family.probability(level)

    def entry(self, time: Tensor) -> Tensor:
        """When each row comes to be at risk: early enough for its own event, and for any at time 0."""
        entry = self.values.get(self.equation.entry or "", time.new_zeros(1))
        baseline = self.equation.baseline
        if baseline is None:
            return entry
        earliest = baseline.earliest(time)
        if self._event is not None:
            earliest = earliest.where(self._event > 0, time)
        return entry.minimum(earliest).where(entry > 0, float(baseline.edges[0]))

    def _log_surviving(self, hazard: Tensor) -> Tensor:
        return -hazard

    def _surviving(self, hazard: Tensor) -> Tensor:
        """Map cumulative hazards to the chance of surviving them, both [..., rows]."""
        return (hazard / -LOG_2).exp2_()

    def _hazard_by(self, time: float) -> Tensor:
        return self.family.cumulative_hazard(self.like.new_full((1,), time))

    @cached_property
    def _at_start(self) -> Tensor:
        """The log of survival at a late time from which risks count."""
        return self._log_surviving(self._hazard_by(self.equation.risks_from))

    def survival(self, horizon: float) -> Tensor:
        if None in self._integrals:  # the restricted mean is wanted too, and passes through it
            return self._time_integral(self.equation.risks_from, horizon, None).survival
        return self._survival(horizon)

    def _survival(self, horizon: float) -> Tensor:
        hazard = self._hazard_by(horizon)
        if self.equation.risks_from:
            return (self._log_surviving(hazard) - self._at_start).exp_()
        return self._surviving(hazard)

    def restricted_mean(self, horizon: float) -> Tensor:
        if self.equation.baseline:
            return self._time_integral(self.equation.risks_from, horizon, None).total
        # By Gauss-Legendre quadrature in the root of time, which smooths a hazard that is steep at the start.
        # The larger the shape, the more sudden the fall in survival.
        largest_shape = self.parameters[self.equation.site("shape")].max().item()
        count = np.clip(NODES_A_SHAPE * largest_shape, *TIME_NODES)
        points, weights = np.polynomial.legendre.leggauss(round(count))
        start = self.equation.risks_from
        total = self.like.new_zeros(())
        for root, weight in zip(((points + 1) / 2).tolist(), weights.tolist(), strict=True):
            length = horizon - start
            total = total.add(self.survival(start + length * root**2), alpha=length * weight * root)
        return total

    def incidence(self, horizon: float, cause: int) -> Tensor:
        baseline = self.equation.baseline
        if len(self.equation.causes) == 1 or not baseline:
            return 1 - self.survival(horizon)
        return self._time_integral(self.equation.risks_from or float(baseline.edges[0]), horizon, cause).total

    @cached_property
    def _integrals(self) -> dict[int | None, TimeIntegral]:
        return {}

    def _time_integral(self, start: float, horizon: float, cause: int | None) -> Reached:
        if cause not in self._integrals:
            assert isinstance(self.family, FlexibleHazard)
            self._integrals[cause] = TimeIntegral(self.family, start, self._survival(start), cause)
        return self._integrals[cause].up_to(horizon, None if self.follows_hazard else self._survival)

    @property
    def mean(self) -> Tensor:
        equation = self.equation
        tables = self._residuals
        if not equation.support:
            if tables is None:
                mean = self.family.mean
            elif equation.link == "identity":
                mean = self.family.value(_pick(table_means(tables), self._table))
            else:
                moments = exponential_moments(tables, self.parameters[equation.site("sd")])
                mean = self.family.eta.exp() * self._by_arm(moments)
            return self._or_constant(equation.level(mean))
        first, *others = (x * self.probability(level) for level, x in enumerate(self.equation.support) if x)
        return sum(others, first)


def _pick(options: Tensor, position: Tensor) -> Tensor:
    """Pick from options [..., 1, any] by each row's position, [..., rows]."""
    picked = options[..., 0]
    for number in range(1, options.shape[-1]):
        picked = options[..., number].where(position == number, picked)
    return picked
