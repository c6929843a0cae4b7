"""The rows to fit, checked, with their roles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from chirho_mediation.equations.items import check_identified, with_scores
from chirho_mediation.equations.ordering import code_levels
from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.notes import Note
from chirho_mediation.spec.clusters import check_levels
from chirho_mediation.spec.comparable import check_arms_have_rows, check_identifiers, check_overlap
from chirho_mediation.spec.compliance import among_compliers
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.derived import check_derived
from chirho_mediation.spec.first_rows import with_first_rows_carried
from chirho_mediation.spec.imputations import unstacked, with_common_gaps
from chirho_mediation.spec.late_mediators import check_late_mediators
from chirho_mediation.spec.matched_sets import check_matching
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles, assign_roles
from chirho_mediation.spec.rows import choose_rows
from chirho_mediation.spec.sampling import Sampling, lone_unit_notes, plan_sampling
from chirho_mediation.spec.start_stop import check_start_stop, keys_of
from chirho_mediation.spec.subpopulation import as_if_alone, subpopulation_rows
from chirho_mediation.tables.column import Table


@dataclass(frozen=True, eq=False)
class Study:
    options: Options
    roles: Roles
    table: Table
    sampling: Sampling
    rows_read: int
    gaps: dict[str, int]
    notes: tuple[Note, ...]
    source: Table | None = None
    others: tuple[Table, ...] = ()  # the imputations after the first, which is `table`
    filled: Mapping[str, np.ndarray] = field(default_factory=dict)  # marks the gaps that we filled, by column

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.table, *self.others)

    def sampling_of(self, table: Table) -> Sampling:
        """A row's chance of being a complier goes by its values, so each imputation has its own."""
        if not self.roles.instrument or table is self.table:
            return self.sampling
        return among_compliers(
            replace(self.sampling, weights=self.sampling.design_weights), table, self.roles
        )

    def with_tables(self, change: Callable[[Table], Table]) -> "Study":
        return replace(self, table=change(self.table), others=tuple(map(change, self.others)))


def study_of(
    read: Table, options: Options, also_read: Sequence[str] = (), plan: RegressionPlan | None = None
) -> Study:
    roles = assign_roles(options, read.resolve, also_read)
    if plan:
        predictors = {
            read.resolve(name): tuple(map(read.resolve, names)) for name, names in plan.predictors.items()
        }
        roles = replace(
            roles,
            predictors=predictors,
            mediators_confounded=plan.mediators_confounded,
            later_treatments=tuple(map(read.resolve, plan.later_treatments)),
            front_door=plan.front_door,
        )
    if roles.latent and roles.cluster and not options.is_weighted:
        raise OptionError(
            "latent cannot go with cluster effects; with weights or strata, cluster resamples the clusters"
        )
    if bare := [name for name, items in roles.latent.items() if not items and name not in read.columns]:
        raise OptionError(f"latent gives {bare[0]!r} no items; only a site of your own model can do without")
    read = with_scores(read, code_levels(read, options), roles, options) if roles.latent else read
    whole, notes = with_first_rows_carried(read, roles, options)
    stack, others = None, list[Table]()
    if options.imputation:
        design = [*filter(None, (roles.cluster, roles.strata, roles.weights)), *chain(*roles.groupings)]
        design += [roles.instrument, roles.treatment] if roles.instrument else []
        stack = with_common_gaps(whole, options.imputation, design)
        read = whole = unstacked(stack, options.imputation)[0]
        for name in roles.subpopulation:
            if np.ptp(np.nan_to_num(stack[name].values).reshape(-1, len(read)), axis=0).any():
                raise OptionError(f"among names {name!r}, which was imputed; list it among the covariates")
    counted, about_rows = _observations(whole, roles, options)
    notes += about_rows
    people = as_if_alone(whole, counted)
    check_identifiers(people, roles, options)
    check_start_stop(people, options, keys_of(people, roles))
    notes += check_late_mediators(people, roles, options)
    check_matching(people, roles, options)
    check_arms_have_rows(people, roles, options)
    table, row_notes = choose_rows(code_levels(people, options), roles, options)
    if stack and options.imputation:
        stacked_people = as_if_alone(stack, np.resize(counted, len(stack)))
        table, *others = unstacked(
            choose_rows(code_levels(stacked_people, options), roles, options)[0], options.imputation
        )
    check_identified(table, roles)
    check_levels(table, roles)
    check_derived(table, roles, options)
    check_overlap(table, roles, choose_arms(table[roles.treatment], options))
    sampling = plan_sampling(table, whole, roles, options)
    sampling = among_compliers(sampling, table, roles) if roles.instrument else sampling
    return Study(
        options,
        roles,
        table,
        sampling,
        len(people),
        {name: int(read[name].gaps[counted].sum()) for name in read.columns if name not in roles.latent},
        (*read.notes, *notes, *row_notes, *lone_unit_notes(sampling, roles, table)),
        stack or (read if len(table) < len(read) else None),
        tuple(others),
    )


def _observations(table: Table, roles: Roles, options: Options) -> tuple[np.ndarray, list[Note]]:
    """Mark the rows that are observations of the study."""
    inside, notes = subpopulation_rows(table, roles, options)
    absent = [name for name in roles.measured if table[name].gaps[inside].all()]
    if absent:
        raise DataError(
            f"every row to analyse is empty in {listing(absent)}. If a value is written on only one of a person's "
            "rows, write it on them all"
        )
    is_empty = table.empty(roles.measured)
    if is_empty[inside].any():
        message = (
            f"{is_empty[inside].sum():,} rows are empty in every column of the model, and are not counted."
        )
        notes.append(Note("empty_rows", message))
    return inside & ~is_empty, notes
