"""The rows on which an equation's terms are chosen, and what stands in for its response there."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from chirho_mediation.defaults.terms.working_model import Response, WorkingModel
from chirho_mediation.model.design import Design, build_design
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import FlexibleHazard
from chirho_mediation.model.transforms import evaluate, freeze
from chirho_mediation.study.clusters import means_of
from chirho_mediation.study.formula.terms import Formula
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table

THINNED_ROWS = 50_000
MAX_RESPONSES = 6  # logits that stand in for a variable with unordered levels
MIN_SEARCH_ROWS = 15


def thinned(table: Table, sampling: Sampling) -> tuple[Table, Sampling]:
    """Keep 50,000 rows or a quarter, spread evenly along a mix of the columns, so that their order does not matter."""
    if len(table) <= 1.2 * THINNED_ROWS:
        return table, sampling
    mix = np.zeros(len(table))
    for number, column in enumerate(table.columns.values()):
        centred = np.nan_to_num(column.values - np.nanmean(column.values))
        mix += centred / (np.nanstd(column.values) or 1) * np.sqrt(number + 2)
    ranks = np.linspace(0, len(table) - 1, max(THINNED_ROWS, len(table) // 4)).astype(int)
    kept = np.zeros(len(table), dtype=bool)
    kept[np.argsort(mix)[ranks]] = True
    return table.take(kept), of_rows(sampling, kept)


def of_rows(sampling: Sampling, rows: np.ndarray) -> Sampling:
    weights = None if sampling.weights is None else sampling.weights[rows]
    clusters = None if sampling.clusters is None else sampling.clusters[rows]
    return Sampling(weights, clusters, groupings={name: x[rows] for name, x in sampling.groupings.items()})


class Sample:
    """The rows that have all of an equation's columns, and in which it is no constant."""

    def __init__(self, plan: EquationPlan, table: Table, sampling: Sampling) -> None:
        rows = table.observed([plan.column, *plan.parents, *filter(None, (plan.event, plan.trials))])
        for treatment, arm, _ in plan.point_masses:
            rows &= table[treatment].values != arm
        if plan.per_cluster and sampling.clusters is not None:
            # The variable has one value for each cluster, so only the cluster's first row is kept.
            _, firsts = np.unique(sampling.clusters[rows], return_index=True)
            rows &= np.isin(np.arange(len(rows)), np.flatnonzero(rows)[firsts])
            sampling = replace(sampling, clusters=None, groupings={})
        self.plan = plan
        self.whole = table
        self.rows = rows
        self.sampling = of_rows(sampling, rows)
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
        y = self.values[self.plan.column]
        family = self.plan.family
        if self.count < MIN_SEARCH_ROWS or not np.ptp(y):
            return False
        return family.traits.has_levels or bool(family.supports(y - self.plan.origin).all())

    def design(self, formula: Formula) -> tuple[Design, np.ndarray]:
        """Return the design, and its matrix [columns, rows]."""
        design = build_design(formula.terms, self.whole, self.plan.column)
        return design, design.matrix({name: torch.from_numpy(x) for name, x in self.values.items()}).numpy().T

    def models(self, x: np.ndarray, among: np.ndarray | None = None) -> list[WorkingModel]:
        """Fit each response that has rows to spare beside x, [columns, rows]. `among` marks the rows that count."""
        responses = (
            self.responses if among is None else [response.among(among) for response in self.responses]
        )
        return [WorkingModel(response, x, self.sampling) for response in responses if response.room(len(x))]

    @cached_property
    def responses(self) -> list[Response]:
        """One or more simple regressions, which between them show the terms that the equation needs."""
        plan = self.plan
        traits = plan.family.traits
        y = self.values[plan.column] - plan.origin
        if not traits.ordered:
            return self._against_commonest(y)
        if traits.has_levels:
            return self._most_even_cuts(y)
        if traits.normal:
            return [
                Response(np.log(y) if self._link == "log" else y, "identity", self._weights, self._offset)
            ]
        if traits.survival:
            return self._hazards(y)
        if self._link == "logit":
            trials = self.values[plan.trials] if plan.trials else np.full(len(y), plan.fixed_trials or 1.0)
            return [Response(y / trials.clip(min=1), "logit", self._weights * trials, self._offset)]
        return self._counts_or_amounts(y)

    def _binary(self, marks: np.ndarray) -> Response:
        return Response(
            1.0 * marks, "probit" if self._link == "probit" else "logit", self._weights, is_binary=True
        )

    def _against_commonest(self, y: np.ndarray) -> list[Response]:
        """Each common level against the commonest is a logit."""
        levels, counts = np.unique(y, return_counts=True)
        commonest, *others = levels[np.argsort(-counts, kind="stable")][: MAX_RESPONSES + 1]
        return [self._binary(y == level).among((y == level) | (y == commonest)) for level in others]

    def _most_even_cuts(self, y: np.ndarray) -> list[Response]:
        """Ordered levels are cut in two where the halves are most even, or at both places if two tie."""
        cuts = np.unique(y)[:-1]
        imbalance = np.abs([2 * np.count_nonzero(y > cut) - len(y) for cut in cuts])
        return [
            replace(self._binary(y > cut), offset=self._offset) for cut in cuts[imbalance == imbalance.min()]
        ]

    def _hazards(self, durations: np.ndarray) -> list[Response]:
        plan = self.plan
        times = plan.times
        if times and plan.family is FlexibleHazard:
            # With the crude cumulative hazard as the clock, any baseline is near to a Weibull.
            follow_up = times.follow_up(self.whole, self.rows)
            responses = []
            for cause in range(1, len(times.causes) + 1):
                events = follow_up.cause == cause
                if events.any():
                    exposure = times.crude_hazard(follow_up, cause)
                    is_exposed = exposure > 0
                    log_exposure = np.log(np.where(is_exposed, exposure, 1))
                    responses.append(
                        Response(1.0 * events, "hazard", self._weights * is_exposed, log_exposure)
                    )
            return responses
        has_event: np.ndarray = np.ones(len(durations))
        if plan.event and times:
            has_event = 1.0 * np.isin(self.values[plan.event], times.causes)
        return [Response(has_event, "hazard", self._weights, np.log(durations / durations.mean()))]

    def _counts_or_amounts(self, y: np.ndarray) -> list[Response]:
        traits = self.plan.family.traits
        if traits.counts:
            # Counts vary as a Poisson's do, and by what is left over as amounts do.
            overdispersion = max(y.var() / y.mean() ** 2 - 1 / y.mean(), 0)
            return [Response(y, "log", self._weights, self._offset, dispersion=(1.0, overdispersion / 2))]
        amounts = Response(y, "log", self._weights, self._offset, dispersion=(0.0, 1.0))
        if not traits.zero_part:
            return [amounts]
        responses = [amounts.among(y > 0)]
        if (y == 0).any():
            responses.append(self._binary(y == 0))
        return responses

    @property
    def _link(self) -> str:
        return self.plan.link or self.plan.family.links[0]

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.sampling.weights_of(np.arange(self.count))

    @property
    def _offset(self) -> np.ndarray | float:
        if not self.plan.formula.offset:
            return 0.0
        values = {name: torch.from_numpy(x) for name, x in self.values.items()}
        return np.nan_to_num(evaluate(freeze(self.plan.formula.offset, values), values).numpy(), neginf=0.0)
