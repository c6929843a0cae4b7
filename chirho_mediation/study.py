"""The rows to fit, checked, with their roles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from chirho_mediation.equations.items import check_identified, with_scores
from chirho_mediation.equations.ordering import code_levels
from chirho_mediation.errors import OptionError
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.notes import Note
from chirho_mediation.spec.clusters import check_levels
from chirho_mediation.spec.comparable import check_arms_have_rows, check_identifiers, check_overlap
from chirho_mediation.spec.compliance import among_compliers
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.derived import check_derived
from chirho_mediation.spec.imputations import unstacked, with_common_gaps
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles, assign_roles
from chirho_mediation.spec.rows import choose_rows
from chirho_mediation.spec.sampling import Sampling, lone_unit_notes, plan_sampling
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
    others: tuple[Table, ...] = ()  # the user's imputations after the first, which is `table`

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.table, *self.others)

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
    stack, others = None, list[Table]()
    if options.imputation:
        design = [*filter(None, (roles.cluster, roles.strata, roles.weights)), *chain(*roles.groupings)]
        design += [roles.instrument, roles.treatment] if roles.instrument else []
        stack = with_common_gaps(read, options.imputation, design)
        read = unstacked(stack, options.imputation)[0]
    check_identifiers(read, roles, options)
    check_arms_have_rows(
        read, roles.treatment, choose_arms(read[roles.treatment], options), list(roles.columns)
    )
    table, notes = choose_rows(code_levels(read, options), roles, options)
    if stack and options.imputation:
        table, *others = unstacked(
            choose_rows(code_levels(stack, options), roles, options)[0], options.imputation
        )
    check_identified(table, roles)
    check_levels(table, roles)
    check_derived(table, roles, options)
    check_overlap(table, roles, choose_arms(table[roles.treatment], options))
    sampling = plan_sampling(table, read, roles, options)
    sampling = among_compliers(sampling, table, roles) if roles.instrument else sampling
    return Study(
        options,
        roles,
        table,
        sampling,
        len(read),
        {name: int(column.gaps.sum()) for name, column in read.columns.items() if name not in roles.latent},
        (*read.notes, *notes, *lone_unit_notes(sampling, roles, table)),
        stack or (read if len(table) < len(read) else None),
        tuple(others),
    )
