"""The rows on which an equation's terms are chosen, and what stands in for its response there."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from chirho_mediation.defaults.terms.working_model import Response
from chirho_mediation.model.design import Design, build_design
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import FlexibleHazard
from chirho_mediation.model.transforms import evaluate, freeze
from chirho_mediation.study.clusters import means_of
from chirho_mediation.study.formula.terms import Formula
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table

MANY_ROWS = 50_000
MAX_RESPONSES = 6
MIN_ROWS = 30


def thinned(table: Table, sampling: Sampling) -> tuple[Table, Sampling]:
    """Keep 50,000 rows or a quarter, spread evenly along a mix of the columns, so that their order does not matter."""
    if len(table) <= 1.2 * MANY_ROWS:
        return table, sampling
    mix = np.zeros(len(table))
    for number, column in enumerate(table.columns.values()):
        mix += (
            np.nan_to_num(column.values - np.nanmean(column.values))
            / (np.nanstd(column.values) or 1)
            * np.sqrt(number + 2)
        )
    kept = np.zeros(len(table), dtype=bool)
    kept[np.argsort(mix)[np.linspace(0, len(table) - 1, max(MANY_ROWS, len(table) // 4)).astype(int)]] = True
    return table.take(kept), of_rows(sampling, kept)


def of_rows(sampling: Sampling, rows: np.ndarray) -> Sampling:
    weights, clusters = (None if x is None else x[rows] for x in (sampling.weights, sampling.clusters))
    return Sampling(weights, clusters, groupings={name: x[rows] for name, x in sampling.groupings.items()})


class Sample:
    """The rows that have all of an equation's columns, and in which it is no constant."""

    def __init__(self, plan: EquationPlan, table: Table, sampling: Sampling) -> None:
        rows = table.observed([plan.column, *plan.parents, *filter(None, (plan.event, plan.trials))])
        for treatment, arm, _ in plan.point_masses:
            rows &= table[treatment].values != arm
        if plan.per_cluster and sampling.clusters is not None:
            rows &= np.isin(
                np.arange(len(rows)),
                np.flatnonzero(rows)[np.unique(sampling.clusters[rows], return_index=True)[1]],
            )
            sampling = replace(sampling, clusters=None, groupings={})
        self.plan, self.whole, self.rows, self.sampling = plan, table, rows, of_rows(sampling, rows)
        self.values = {
            name: column.values[rows] for name, column in table.columns.items() if name in self._names
        }
        self.count = int(rows.sum())

    @cached_property
    def _names(self) -> set[str | None]:
        means = (mean.name for call in self.plan.formula.means for mean in means_of(call, self.whole))
        return {self.plan.column, *self.plan.parents, *means, self.plan.event, self.plan.trials}

    @property
    def is_usable(self) -> bool:
        """Values that the family cannot produce are refused later, by name."""
        y, family = self.values[self.plan.column], self.plan.family
        if self.count < MIN_ROWS or not np.ptp(y):
            return False
        return family.traits.has_levels or bool(family.supports(y - self.plan.origin).all())

    def design(self, formula: Formula) -> tuple[Design, np.ndarray]:
        """Return the design, and its matrix [columns, rows]."""
        design = build_design(formula.terms, self.whole, self.plan.column)
        return design, design.matrix({name: torch.from_numpy(x) for name, x in self.values.items()}).numpy().T

    @cached_property
    def responses(self) -> list[Response]:
        plan, y, traits = self.plan, self.values[self.plan.column], self.plan.family.traits
        link, weights = plan.link or plan.family.links[0], self.sampling.weights_of(np.arange(self.count))
        y = y - plan.origin

        def binary(marks: np.ndarray) -> Response:
            return Response(1.0 * marks, "probit" if link == "probit" else "logit", weights, is_binary=True)

        if not traits.ordered:  # each common level against the commonest is a logit
            levels, counts = np.unique(y, return_counts=True)
            first, *others = levels[np.argsort(-counts, kind="stable")][: MAX_RESPONSES + 1]
            return [binary(y == level).among((y == level) | (y == first)) for level in others]
        if traits.has_levels:  # the most even cut, or both if two tie
            levels = np.unique(y)[:-1]
            uneven = np.abs([2 * np.count_nonzero(y > level) - len(y) for level in levels])
            return [
                replace(binary(y > level), offset=self._offset) for level in levels[uneven == uneven.min()]
            ]
        if traits.normal:
            return [Response(np.log(y) if link == "log" else y, "identity", weights, self._offset)]
        if (
            plan.times and plan.family is FlexibleHazard
        ):  # on the crude hazard's scale, any baseline is near to a Weibull
            rows = plan.times.follow_up(self.whole, self.rows)
            spent = {n: plan.times.crude_hazard(rows, n) for n in range(1, len(plan.times.causes) + 1)}
            return [
                Response(1.0 * (rows.cause == n), "hazard", weights * (x > 0), np.log(np.where(x > 0, x, 1)))
                for n, x in spent.items()
                if (rows.cause == n).any()
            ]
        if traits.survival:
            return [
                Response(
                    1.0 * np.isin(self.values[plan.event], plan.times.causes)
                    if plan.event and plan.times
                    else np.ones(len(y)),
                    "hazard",
                    weights,
                    np.log(y / y.mean()),
                )
            ]
        if link == "logit":
            trials = self.values[plan.trials] if plan.trials else np.full(len(y), plan.fixed_trials or 1.0)
            return [Response(y / trials.clip(min=1), "logit", weights * trials, self._offset)]
        # Counts vary as a Poisson's do, and by what is left over as amounts do.
        spread = (1.0, max(y.var() / y.mean() ** 2 - 1 / y.mean(), 0) / 2) if traits.counts else (0.0, 1.0)
        mean = Response(y, "log", weights, self._offset, spread)
        is_hurdle = traits.zero_part and not traits.counts
        return [mean.among(y > 0), *[binary(y == 0)] * bool((y == 0).any())] if is_hurdle else [mean]

    @property
    def _offset(self) -> np.ndarray | float:
        if not self.plan.formula.offset:
            return 0.0
        values = {name: torch.from_numpy(x) for name, x in self.values.items()}
        return np.nan_to_num(evaluate(freeze(self.plan.formula.offset, values), values).numpy(), neginf=0.0)
