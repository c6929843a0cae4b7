"""A mediator's mean in the row's cluster, as a node that moves when the whole cluster is treated.

It is the row's own value, and the other rows' under the same treatment and cluster effects. Their expectation is the
row's own, less what its covariates and earlier mediators set it apart by. That correction averages 0 in each cluster,
so it cannot bias the mean; it only gives it the right spread, which an outcome with a link needs.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from chirho_mediation.model.equation import Equation
from chirho_mediation.model.families import Gaussian
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.regression import Regression, RegressionConditional
from chirho_mediation.model.transforms import Values


@dataclass(frozen=True, kw_only=True)
class MeanEquation(Equation):
    mediator: FormulaEquation
    level: float | None  # if it is the share of this level
    size: str  # the column with the rows in the cluster
    apart: str  # the column with the correction for covariates
    slopes: tuple[tuple[str, str, float], ...]  # an earlier mediator, its mean, and its slope within clusters
    sd: float  # of a row, within clusters

    @property
    def parents(self) -> tuple[str, ...]:
        means = (mean for _, mean, _ in self.slopes)
        return tuple(
            dict.fromkeys((self.mediator.name, *self.mediator.parents, *means, self.size, self.apart))
        )

    @property
    def cluster_nodes(self) -> tuple[str, ...]:
        return self.mediator.cluster_nodes

    def is_linear_in(self, names: set[str]) -> bool:
        upstream = names.intersection(self.mediator.inputs)
        return self.level is None and (not upstream or self.mediator.is_linear_in(upstream))


class ClusterMean(Node):
    """It has no parameters of its own and no likelihood: the fit reads the observed mean."""

    equation: MeanEquation

    def __init__(self, equation: MeanEquation, mediator: Regression) -> None:
        super().__init__(equation, mediator.priors)
        self.__dict__.update(mediator=mediator)

    def forward(self, parameters: Parameters, values: Values) -> Conditional:
        return _MeanConditional(self, parameters, values)


class _MeanConditional(Conditional):
    equation: MeanEquation

    @cached_property
    def family(self) -> Gaussian:
        equation = self.equation
        values = self.values
        mediator: RegressionConditional = self.node.mediator.forward(self.parameters, values)
        row_value = values[equation.mediator.name]
        share = 1 / values[equation.size]
        if equation.level is None:
            expected = mediator.mean
        else:
            row_value = (row_value == equation.level).to(row_value.dtype)
            expected = mediator.probability(equation.mediator.support.index(equation.level))
        correction = sum(
            (slope * (values[name] - values[mean]) for name, mean, slope in equation.slopes),
            values[equation.apart],
        )
        varies = 1.0 if mediator.constant is None else mediator.constant.isnan()
        sd = equation.sd * (share * (1 - share)).sqrt() * varies
        mean = share * row_value + (1 - share) * expected - correction * varies
        return Gaussian(eta=mean, sd=sd + 1e-9 * equation.sd)

    def value(self, noise: Tensor) -> Tensor:
        return self.family.value(noise[..., 0])

    def recover_noise(self, value: Tensor, fresh: Tensor) -> Tensor:
        return self.family.noise_range(value)[0][..., None]

    def log_prob(self, value: Tensor) -> Tensor:
        return self.family.log_prob(value)

    @property
    def mean(self) -> Tensor:
        return self.family.mean
