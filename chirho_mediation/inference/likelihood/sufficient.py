"""Likelihoods that never read a row again."""

import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.families.normal import HALF_LOG_TAU
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.least_squares import (
    by_arm,
    r_factors,
    regression_columns,
)
from chirho_mediation.model.node import Parameters
from chirho_mediation.numerics.tensor_least_squares import weighted_least_squares


class NormalLikelihood(Likelihood):
    """An equation that is normal on the scale of its link, from each arm's R factor of [X 1 y]."""

    def __init__(self, equation: FormulaEquation, data: Dataset) -> None:
        factors = r_factors(equation, data)
        factors = factors.squeeze(1) if factors.dim() > 3 else factors
        self.equation = equation
        self.cost = factors.shape[-1]
        self.arms = factors.shape[-3]
        self.rows = factors[..., -2].square().sum(-1)[..., None, :]
        self.x = factors[..., :-2].flatten(-3, -2).mT
        self.y = factors[..., -1].flatten(-2)[..., None, :]
        self.of_arm = factors.new_ones(self.arms).diag().repeat_interleave(self.cost, 0)
        self.constant = HALF_LOG_TAU * self.rows.sum(-1) + _log_jacobian(equation, data)

    def __call__(self, parameters: Parameters) -> Tensor:
        coefficients, sd = (parameters[self.equation.site(name)] for name in ("coefficients", "sd"))
        squares = (coefficients @ self.x - self.y).square() @ self.of_arm
        return -(0.5 * squares / sd.square() + self.rows * sd.log()).sum(-1) - self.constant

    def least_squares(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the coefficients, [..., 1, width], the root of their precision, and each arm's sd."""
        weights = self.y.new_ones(self.y.shape[-1])
        for _ in range(2):  # the second round weighs each arm by its precision in the first
            coefficients, factor = weighted_least_squares(self.x, self.y, weights)
            variance = (coefficients @ self.x - self.y).square() @ self.of_arm / self.rows
            weights = (variance.clamp(min=1e-100).reciprocal() @ self.of_arm.T)[..., 0, :]
        return coefficients, factor, variance.sqrt()


class CorrelatedNormalLikelihood(Likelihood):
    """A normal outcome given a normal mediator's noise, from each arm's R factor of [X_m m X_y 1 y]."""

    def __init__(self, node: Correlated, data: Dataset) -> None:
        mediator = node.equation.mediator
        outcome = node.equation
        self.equations = mediator, outcome
        patterns, values = data.complete(outcome)
        x, _, m = regression_columns(mediator, values)
        of_outcome = regression_columns(outcome, values)
        with_arms = max(self.equations, key=lambda e: len(e.arms))
        counts = x.new_tensor(patterns.counts)
        factors = by_arm([x, m, *of_outcome], counts, with_arms.arm(values), len(with_arms.arms) or 1)
        x_m, m, x_y, ones, y = factors.split([mediator.design.width, 1, outcome.design.width, 1, 1], -1)
        self.columns = ((x_m, m[..., 0]), (x_y, y[..., 0]))
        self.rows = ones.square().sum((-2, -1))
        self.cost = factors.shape[-1]
        self.rho = x.new_tensor(node.rho).view((-1, 1) if len(node.rho) > 1 else ())
        spread = 0.5 * torch.log1p(-self.rho.square())
        self.constant = (HALF_LOG_TAU + spread) * self.rows.sum() + _log_jacobian(outcome, data)

    def __call__(self, parameters: Parameters) -> Tensor:
        of_mediator, of_outcome = (self._residuals(number, parameters) for number in range(2))
        given_mediator = of_outcome - self.rho[..., None, None] * of_mediator
        squares = given_mediator.square().sum((-2, -1)) / (1 - self.rho.square())
        log_sds = parameters[self.equations[1].site("sd")].log()
        return -0.5 * squares - (self.rows * log_sds).sum(-1) - self.constant

    def _residuals(self, number: int, parameters: Parameters) -> Tensor:
        """Return one equation's standardised residuals on the R factors' rows, [..., particles, arms, rows]."""
        equation = self.equations[number]
        x, y = self.columns[number]
        fitted = torch.einsum("...p,arp->...ar", parameters[equation.site("coefficients")], x)
        return (y - fitted) / parameters[equation.site("sd")][..., None]


def _log_jacobian(equation: FormulaEquation, data: Dataset) -> Tensor | float:
    y = equation.position(data.complete(equation)[1][equation.name])
    return (y.log() * data.counts(equation)).sum(-1) if equation.link == "log" else 0.0
