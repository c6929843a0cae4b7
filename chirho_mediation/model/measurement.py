"""The error with which a latent variable is measured."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from chirho_mediation.families.gaussian import Gaussian
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.node import Conditional, Node, Parameters
from chirho_mediation.model.transforms import Values


@dataclass(frozen=True, kw_only=True)
class MeasurementEquation(Equation):
    of: str
    sd: float

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.of,)


class Measurement(Node):
    """A latent variable plus normal error of a known size."""

    def forward(self, parameters: Parameters, values: Values) -> Conditional:
        return _MeasurementConditional(self, parameters, values)


class _MeasurementConditional(Conditional):
    equation: MeasurementEquation

    @cached_property
    def family(self) -> Gaussian:
        return Gaussian(eta=self.values[self.equation.of], sd=self.like.new_full((), self.equation.sd))

    def value(self, noise: Tensor) -> Tensor:
        return self.family.value(noise[..., 0])

    def log_prob(self, value: Tensor) -> Tensor:
        return self.family.log_prob(value)
