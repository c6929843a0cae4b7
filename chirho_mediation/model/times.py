"""What an equation for a time to an event has besides its formula."""

from dataclasses import dataclass

import numpy as np

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.model.baseline import FollowUp, crude_hazard, plan_baseline
from chirho_mediation.model.families import FlexibleHazard
from chirho_mediation.model.families.family import Family
from chirho_mediation.model.families.hazard import Baseline
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.events import causes_of, check_times, risks_from
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table


@dataclass(frozen=True)
class Times:
    roles: Roles
    causes: tuple[float, ...]  # the event column's value for each competing event
    arms: tuple[float, ...]  # the treatment's values, if each has its own baseline
    baseline: Baseline  # of a flexible hazard. The tests of other families use it too
    risks_from: float
    time_varying: Formula | None = None

    def follow_up(self, table: Table, rows: np.ndarray) -> FollowUp:
        return FollowUp.of(table, self.roles, self.causes, rows)

    def crude_hazard(
        self, rows: FollowUp, cause: int, span: tuple[float, float] = (-np.inf, np.inf)
    ) -> np.ndarray:
        return crude_hazard(self.baseline, rows, self.arms, cause, span)


def plan_times(
    name: str,
    family: type[Family],
    wanted: EquationOptions,
    formula: Formula,
    arms: tuple[float, ...],
    roles: Roles,
    table: Table,
) -> Times | None:
    is_flexible = family is FlexibleHazard
    if not (family.traits.survival and name == roles.outcome):
        for option in ("event", "censored", "entry", "time_varying"):
            if getattr(wanted, option):
                raise OptionError(
                    f"{option} is for an outcome that is a time to an event, which {name!r} is not"
                )
        if is_flexible:
            raise OptionError(f"only the outcome can have the {family.name} family, and not {name!r}")
        return None
    if wanted.censored and not roles.event:
        raise OptionError("censored names a value of the event column, so it needs event")
    check_times(table, name, roles.entry)
    causes = causes_of(table[roles.event], wanted.censored) if roles.event else (1.0,)
    if not is_flexible and (len(causes) > 1 or wanted.time_varying):
        what = f"the competing events in {roles.event!r}" if len(causes) > 1 else "time_varying"
        raise OptionError(
            f"the {family.name} family cannot go with {what}; leave family out, for a flexible hazard"
        )
    varying = parse_formula(wanted.time_varying, name, table.resolve) if wanted.time_varying else None
    if varying and (
        varying.offset or varying.varying or varying.means or not set(varying.columns) <= set(formula.columns)
    ):
        raise OptionError(
            f"time_varying takes plain terms in the columns of the formula for {name!r}: {listing(formula.columns)}"
        )
    arms = arms if is_flexible and roles.treatment in formula.row_level_columns else ()
    needed = [name, roles.treatment] if arms else [name]
    rows = FollowUp.of(table, roles, causes, table.observed(needed))
    baseline = plan_baseline(rows, len(causes), arms)
    return Times(roles, causes, arms, baseline, risks_from(table, roles), varying)
