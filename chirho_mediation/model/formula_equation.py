"""The equation of a formula and a family, apart from the values of its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from chirho_mediation.model.dataset import Observed
from chirho_mediation.model.design import Design
from chirho_mediation.model.equation import ColumnEquation
from chirho_mediation.model.factors import Factor
from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.families.family import FAMILIES, Family, Traits
from chirho_mediation.model.families.hazard import Baseline
from chirho_mediation.model.optional import OptionalTerm
from chirho_mediation.model.transforms import Values, evaluate
from chirho_mediation.study.formula.terms import Expression, columns_of


class VaryingTerms(NamedTuple):
    """Terms whose coefficients vary between clusters. They are entries of a latent node, from `start` on."""

    grouping: str
    design: Design
    node: str = ""
    start: int = 0


@dataclass(frozen=True, kw_only=True)
class FormulaEquation(ColumnEquation):
    treatment: str
    design: Design
    optional: tuple[OptionalTerm, ...] = ()
    offset: Expression | None = None
    varying: tuple[VaryingTerms, ...] = ()
    zero: Design | None = None  # of the chance of an extra zero
    zero_formula: str = ""
    trials: str | int | None = None  # a column, or one number for all rows
    baseline: Baseline | None = None
    time_varying: Design | None = None  # the terms whose coefficients differ between its periods
    time_varying_formula: str = ""
    origin: float = 0.0  # the family is that of the value less this
    # For each arm, the means at which its observed noise changes table.
    bands: tuple[tuple[float, ...], ...] = ()

    @property
    def family(self) -> type[Family]:
        return FAMILIES[self.family_name]

    @property
    def traits(self) -> Traits:
        return self.family.traits

    @cached_property
    def parents(self) -> tuple[str, ...]:
        designs = [self.design, *(terms.design for terms in self.varying)]
        if self.zero:
            designs.append(self.zero)
        read = [name for design in designs for name in design.columns]
        if self.arms or self.point_masses:
            read.append(self.treatment)
        read += self._offset_columns
        if isinstance(self.trials, str):
            read.append(self.trials)
        return tuple(dict.fromkeys(read))

    @property
    def cluster_nodes(self) -> tuple[str, ...]:
        return tuple(terms.node for terms in self.varying)

    def entries(self, terms: VaryingTerms) -> slice:
        return slice(terms.start, terms.start + self.predictors * terms.design.width)

    def positions_of(self, term: OptionalTerm) -> dict[str, list[int]]:
        """Where an optional term's coefficients are, by site. A zero part shares it unless it has its own formula."""
        in_design = term.positions(self.design)
        starts = range(0, self.predictors * self.design.width, self.design.width)
        positions = {self.site("coefficients"): [start + place for start in starts for place in in_design]}
        if self.zero and not self.zero_formula:
            positions[self.site("zero")] = term.positions(self.zero)
        return positions

    @property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(
            f for design in (self.design, self.zero, self.time_varying) if design for f in design.factors
        )

    @property
    def predictors(self) -> int:
        return len(self.causes) if self.traits.ordered else len(self.support) - 1

    @property
    def width(self) -> int:
        if not self.baseline:
            return self.noises
        return self.predictors * (int(self.baseline.periods.max()) + 1 if self.time_varying else 1)

    @property
    def _offset_columns(self) -> tuple[str, ...]:
        return columns_of(self.offset) if self.offset else ()

    def is_linear_in(self, names: set[str]) -> bool:
        return self.link == "identity" and self.has_predictor_linear_in(names)

    def has_predictor_linear_in(self, names: set[str]) -> bool:
        if names.intersection(self._offset_columns):
            return False
        # A slope that varies multiplies the cluster effects.
        slopes = [terms for terms in self.varying if names.intersection(terms.design.columns)]
        return self.design.is_linear_in(names) and all(
            terms.node not in names and terms.design.is_linear_in(names) for terms in slopes
        )

    def is_additive_in(self, names: set[str]) -> bool:
        by_term = [
            *self.design.columns_by_term,
            *(t for terms in self.varying for t in terms.design.columns_by_term),
        ]
        return self.link == "identity" and all(
            len(names & term) <= 1 for term in (*by_term, set(self._offset_columns))
        )

    def splits_by(self, names: set[str]) -> bool:
        elsewhere = {
            *self._offset_columns,
            *(name for terms in self.varying for name in terms.design.columns),
        }
        return self.is_additive_in(names) and not elsewhere & names

    def linear_predictors(self, coefficients: Tensor, values: Values) -> Tensor:
        """Map coefficients [..., 1, predictors x width] to [..., rows, predictors]."""
        return self.shifted(self._predict("design", self.design, coefficients, values), values)

    def shifted(self, eta: Tensor, values: Values) -> Tensor:
        """Add any offset and cluster effects to linear predictors [..., rows, predictors]."""
        if self.offset:
            eta = eta + self.offset_of(values)[..., None]
        for terms in self.varying:
            if terms.node not in values:
                continue
            effects = values[terms.node][..., self.entries(terms)]
            effects = effects.unflatten(-1, (self.predictors, terms.design.width))
            columns = self.varying_matrix(terms, values)
            for effect, column in zip(effects.unbind(-1), columns.unbind(-1), strict=True):
                eta = eta.addcmul(effect, column[..., None])
        return eta

    def zero_predictor(self, coefficients: Tensor, values: Values) -> Tensor:
        assert self.zero is not None
        return self._predict("zero", self.zero, coefficients, values)[..., 0]

    def time_contrasts(self, coefficients: Tensor, values: Values) -> Tensor:
        """Return each period's departure from the linear predictors, [..., rows, periods, predictors]."""
        assert self.time_varying is not None
        contrasts = self._predict("time", self.time_varying, coefficients, values)
        contrasts = contrasts.unflatten(-1, (-1, self.predictors))
        coding = contrasts.new_tensor(sum_to_zero(contrasts.shape[-2] + 1))
        first, *others = (
            part[..., None, :] * column[:, None]
            for part, column in zip(contrasts.unbind(-2), coding.T, strict=True)
        )
        return sum(others, first)

    def cause(self, values: Values) -> Tensor | None:
        """Number each row's event from 1, with 0 for a censored time, if the event column is among the values."""
        if self.event is None or self.event not in values:
            return None
        codes = values[self.event]
        is_cause = codes[..., None] == codes.new_tensor(self.causes)
        return is_cause.to(codes.dtype) @ codes.new_tensor(range(1, len(self.causes) + 1))

    def _predict(self, part: str, design: Design, coefficients: Tensor, values: Values) -> Tensor:
        coefficients = coefficients.unflatten(-1, (-1, design.width))
        if not isinstance(values, Observed):
            return design.predictor(values, coefficients, self.treatment)
        matrix = self._fixed(values, part, design.matrix)
        return torch.einsum("...ep,...np->...en", coefficients.squeeze(-3), matrix).mT

    def matrix(self, values: Values) -> Tensor:
        """Return the design matrix, [..., rows, width]."""
        return self._fixed(values, "design", self.design.matrix)

    def varying_matrix(self, terms: VaryingTerms, values: Values) -> Tensor:
        return self._fixed(values, f"by {terms.grouping}", terms.design.matrix)

    def offset_of(self, values: Values) -> Tensor:
        """Return [..., rows]."""

        def column(values: Values) -> Tensor:
            return evaluate(self.offset or ("number", 0.0), values)[..., None]

        return self._fixed(values, "offset", column)[..., 0]

    def arm(self, values: Values) -> Tensor:
        """Return the position in `arms` of each row's treatment, or 0 if there are none."""
        if not self.arms:
            return next(iter(values.values())).new_zeros(1, dtype=torch.long)

        def position(values: Values) -> Tensor:
            x = values[self.treatment]
            return torch.bucketize(x.contiguous(), x.new_tensor(self.arms[1:]), right=True)[..., None]

        return self._fixed(values, "arm", position)[..., 0]

    def residual_table(self, arm: Tensor, eta: Tensor) -> Tensor:
        """Return the position of each row's table of residuals."""
        if not self.bands:
            return arm
        position = arm * (len(self.bands[0]) + 1)
        for cuts in eta.new_tensor(self.bands).T:
            position = position + (eta > cuts[arm])
        return position

    def constant(self, values: Values) -> Tensor | None:
        """Return its value in the rows whose arm fixes it, and NaN in the others."""
        constant = None
        for treatment, arm, value in self.point_masses:
            x = values[treatment]
            constant = x.new_full((), value).where(x == arm, torch.nan if constant is None else constant)
        return constant

    def position(self, value: Tensor) -> Tensor:
        """Return a value as the family takes it."""
        if self._values_are_positions:
            return value - self.origin if self.origin else value
        return torch.searchsorted(value.new_tensor(self.support), value.contiguous()).to(value.dtype)

    def level(self, position: Tensor) -> Tensor:
        if self._values_are_positions:
            return position + self.origin if self.origin else position
        return position.new_tensor(self.support)[position.long()]

    @cached_property
    def _values_are_positions(self) -> bool:
        return self.support == tuple(range(len(self.support)))

    def _fixed(self, values: Values, part: str, compute: Callable[[Values], Tensor]) -> Tensor:
        if isinstance(values, Observed):
            return values.remember((self.name, part), compute)
        return compute(values)
