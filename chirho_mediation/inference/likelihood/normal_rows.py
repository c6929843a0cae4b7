"""The rows of normal equations, whose log-likelihood is exactly quadratic in the cluster effects."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from chirho_mediation.inference.likelihood.layout import EffectLayout
from chirho_mediation.inference.likelihood.quadratic import Quadratic
from chirho_mediation.model.chunks import slices
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.least_squares import regression_columns
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.regression import Regression


class ResidualProduct(NamedTuple):
    """Minus half of `factor` times the square of one equation's standardised residual, or the product of two's."""

    equations: tuple[FormulaEquation, ...]
    rows_of: FormulaEquation
    factor: float = 1.0

    def quadratics(self, layout: EffectLayout, data: Dataset) -> list[Quadratic]:
        """Return one for each arm with a variance of its own."""
        patterns, values = data.complete(self.rows_of)
        rows = torch.as_tensor(patterns.example, device=data.device)
        by_arm = max(self.equations, key=lambda e: len(e.arms))
        columns = []
        effects = []
        for equation in self.equations:
            x, _, y = regression_columns(equation, values)
            columns.append(torch.cat([x, y], 1).T)
            z = x.new_zeros(layout.entries, len(rows))
            for terms in equation.varying:
                of_node = z[layout.starts[terms.node] :]
                of_node[equation.entries(terms)] = equation.varying_matrix(terms, values).T
            effects.append(z)
        by_variance = [Quadratic(layout, sum(map(len, columns)), x) for _ in by_arm.arms or [None]]
        for number, quadratic in enumerate(by_variance):
            counts = x.new_tensor(patterns.counts) * (by_arm.arm(values) == number) / len(self.equations)
            for chunk in slices(len(rows), 2**15):
                others = [(z[:, chunk] * counts[chunk])[:, None] for z in reversed(effects)]
                products = [other * z[:, chunk] for other, z in zip(others, effects, strict=True)]
                cross = [other * block[:, chunk] for other, block in zip(others, columns, strict=True)]
                quadratic.add(rows[chunk], torch.stack(products).sum(0), torch.cat(cross, 1))
        return by_variance

    def weights_and_features(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """Return [particles, arms] and [particles, features].

        The features are each equation's negated coefficients and a 1, weighted for each arm in turn.
        """
        sds = [parameters[equation.site("sd")] for equation in self.equations]
        weights = self.factor / (sds[0] * sds[-1])
        features = torch.cat(
            [pad(-parameters[e.site("coefficients")], (0, 1), value=1.0) for e in self.equations], -1
        )
        return weights, (weights[:, :, None] * features[:, None]).flatten(1)


def residual_products(node: Regression) -> list[ResidualProduct]:
    """List those of a normal node that hold any cluster effects."""
    outcome = node.equation
    products = [ResidualProduct((node.equation,), node.equation)]
    if isinstance(node, Correlated):
        mediator = node.equation.mediator
        (rho,) = node.rho.tolist()
        factors = {(outcome,): 1.0, (mediator,): rho**2, (outcome, mediator): -2 * rho}
        products = [
            ResidualProduct(equations, outcome, factor / (1 - rho**2))
            for equations, factor in factors.items()
        ]
    return [product for product in products if any(equation.varying for equation in product.equations)]
