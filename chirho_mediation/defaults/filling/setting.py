"""What the filling must know of a study: its columns' roles, its design, and the equations of its analysis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from chirho_mediation.defaults.filling.candidates import tail_limits
from chirho_mediation.defaults.filling.cluster_parts import Grouping
from chirho_mediation.defaults.filling.codings import Coding, nelson_aalen
from chirho_mediation.defaults.filling.equations import AnalysisEquation, can_be, ordered_pairs
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.clusters import is_cluster_level
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Column, Table

# The columns in which a donor must be like its recipient, with their cells' upper ends.
Cells = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Setting:
    roles: Roles
    codings: Mapping[str, Coding]  # of the columns that predict, or are filled
    # Those of the rough scores that stand for latent variables in the equations.
    latent_codings: Mapping[str, Coding]
    weights: np.ndarray  # [1 or analyses, rows], and 0 for a row that an analysis lacks
    units: np.ndarray  # each row's sampling unit
    groupings: Sequence[Grouping]  # from the coarsest
    per_cluster: Mapping[str, Grouping]  # the incomplete columns that belong to a cluster
    cells: Cells  # the arms or the thirds of a dose, and those of any instrument
    extra_cells: Mapping[str, Cells]  # for the columns that need more
    equations: Sequence[AnalysisEquation]
    at_most: Sequence[tuple[str, str]]  # the `ordered_pairs`

    @classmethod
    def of(
        cls, table: Table, roles: Roles, sampling: Sampling, plans: Sequence[EquationPlan], coded_on: Table
    ) -> "Setting":
        """The `plans` take their levels and knots from `coded_on`."""
        names = dict.fromkeys(
            (*roles.measured, *roles.pooled, *filter(None, (roles.instrument, roles.weights)))
        )
        indexes = [sampling.strata, *(sampling.groupings.values() or [sampling.clusters])]
        groupings = [Grouping(index) for index in indexes if index is not None]
        per_cluster = {}
        if roles.cluster and sampling.clusters is not None:
            shared = [n for n in names if table[n].gaps.any() and is_cluster_level(table, n, roles.cluster)]
            per_cluster = dict.fromkeys(shared, Grouping(sampling.clusters))
        weights = sampling.design_weights if roles.instrument else sampling.weights
        cells = {
            name: _cell_ends(table[name]) for name in (roles.treatment, roles.instrument) if name in names
        }
        arms = roles.treatment if _has_arms(table[roles.treatment]) else None
        return cls(
            roles,
            {name: _coding(table[name], roles, plans, coded_on) for name in names},
            {name: Coding.of(table[name].values, False) for name in roles.latent},
            np.ones((1, len(table))) if weights is None else weights[None] / weights.mean(),
            np.arange(len(table)) if sampling.clusters is None else sampling.clusters,
            sorted(groupings, key=lambda grouping: len(grouping.sizes)),
            per_cluster,
            cells,
            _extra_cells(table, roles, plans, cells),
            [AnalysisEquation.of(plan, coded_on, arms) for plan in plans],
            ordered_pairs(plans),
        )

    def cells_of(self, name: str) -> dict[str, np.ndarray]:
        return {**self.cells, **self.extra_cells.get(name, {})}

    @cached_property
    def main(self) -> tuple[str, ...]:
        """The columns whose relations make the effects, with the outcome first."""
        roles = self.roles
        names = filter(None, (roles.outcome, roles.event, roles.treatment, *roles.modelled))
        return tuple(name for name in dict.fromkeys(names) if name in self.codings)


def _coding(column: Column, roles: Roles, plans: Sequence[EquationPlan], coded_on: Table) -> Coding:
    name = column.name
    coding = Coding.of(column.values, name == roles.event or (column.kind == "text" and not column.ordered))
    is_time = name == roles.outcome or (name == roles.entry and name not in roles.covariates)
    for plan in plans:
        if plan.column == name:
            constants = [mass.value for mass in plan.point_masses]
            coding = replace(coding, point_masses=np.append(coding.point_masses, constants))
        if plan.times and is_time:
            rows = plan.times.follow_up(coded_on, coded_on.observed([plan.column]))
            coding = replace(coding, hazard=nelson_aalen(rows.time, rows.cause > 0, rows.entry))
    if plans and len(coding.knots) and column.gaps.any():
        limits = zip(tail_limits(np.sort(column.values[~column.gaps])), coding.limits, strict=True)
        low, high = (far if can_be(name, far, plans, coded_on) else near for far, near in limits)
        coding = replace(coding, limits=(low, high))
    return coding


def _has_arms(treatment: Column) -> bool:
    return treatment.kind == "text" or len(treatment.distinct) <= MAX_ARMS


def _cell_ends(column: Column) -> np.ndarray:
    return column.distinct if _has_arms(column) else np.unique(np.nanquantile(column.values, [1 / 3, 2 / 3]))


def _extra_cells(table: Table, roles: Roles, plans: Sequence[EquationPlan], cells: Cells) -> dict[str, Cells]:
    """A time goes with its event. Where an arm fixes a mediator, each of the two goes with the other."""
    extra_cells = {roles.outcome: {roles.event: table[roles.event].distinct}} if roles.event else {}
    for plan in plans:
        for treatment, arm, value in plan.point_masses:
            for name, other, point in ((plan.column, treatment, arm), (treatment, plan.column, value)):
                ends = {**cells, **extra_cells.setdefault(name, {})}.get(other, np.empty(0))
                extra_cells[name][other] = np.union1d(ends, [np.nextafter(point, -np.inf), point])
    return dict(extra_cells)
