"""The rows of normal equations, whose log-likelihood is exactly quadratic in the cluster effects."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from chirho_mediation.likelihood.layout import Layout
from chirho_mediation.likelihood.quadratic import Quadratic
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

    def quadratics(self, layout: Layout, data: Dataset) -> list[Quadratic]:
        """Return one for each arm with a variance of its own."""
        patterns, values = data.complete(self.rows_of)
        rows, by_arm = (
            torch.as_tensor(patterns.example, device=data.device),
            max(self.equations, key=lambda e: len(e.arms)),
        )
        columns, effects = [], []
        for equation in self.equations:
            x, _, y = regression_columns(equation, values)
            columns.append(torch.cat([x, y], 1).T)
            effects.append(z := x.new_zeros(layout.entries, len(rows)))
            for terms in equation.varying:
                z[layout.starts[terms.node] :][equation.entries(terms)] = equation.varying_matrix(
                    terms, values
                ).T
        found = [Quadratic(layout, sum(map(len, columns)), x) for _ in by_arm.arms or [None]]
        for number, quadratic in enumerate(found):
            counts = x.new_tensor(patterns.counts) * (by_arm.arm(values) == number) / len(self.equations)
            for some in slices(len(rows), 2**15):
                others = [(z[:, some] * counts[some])[:, None] for z in reversed(effects)]
                curvature = torch.stack(
                    [other * z[:, some] for other, z in zip(others, effects, strict=True)]
                ).sum(0)
                quadratic.add(
                    rows[some],
                    curvature,
                    torch.cat([other * own[:, some] for other, own in zip(others, columns, strict=True)], 1),
                )
        return found

    def weights_and_features(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """The features are each equation's negated coefficients and a 1, weighted for each arm in turn."""
        sds = [parameters[equation.site("sd")] for equation in self.equations]
        weights = self.factor / (sds[0] * sds[-1])
        own = torch.cat(
            [pad(-parameters[e.site("coefficients")], (0, 1), value=1.0) for e in self.equations], -1
        )
        return weights, (weights[:, :, None] * own[:, None]).flatten(1)


def residual_products(node: Regression) -> list[ResidualProduct]:
    """List those of a normal node that hold any cluster effects."""
    own, products = node.equation, [ResidualProduct((node.equation,), node.equation)]
    if isinstance(node, Correlated):
        mediator, (rho,) = node.equation.mediator, node.rho.tolist()
        factors = {(own,): 1.0, (mediator,): rho**2, (own, mediator): -2 * rho}
        products = [
            ResidualProduct(equations, own, factor / (1 - rho**2)) for equations, factor in factors.items()
        ]
    return [product for product in products if any(equation.varying for equation in product.equations)]
