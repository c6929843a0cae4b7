"""Planned equations, written as the option `equations` takes them."""

from typing import Any

from chirho_mediation.equations.plan import EquationPlan
from chirho_mediation.families import Gaussian
from chirho_mediation.spec.options import EquationOptions, Options
from chirho_mediation.tables.column import Table


def given_for(name: str, options: Options, table: Table) -> EquationOptions | None:
    return next((given for n, given in options.equations.items() if table.resolve(n) == name), None)


def entry(plan: EquationPlan, options: Options, table: Table) -> dict[str, Any] | str:
    given = given_for(plan.column, options, table)
    found = given.model_dump(exclude_defaults=True, exclude={"exposure"}, mode="json") if given else {}
    found |= {"formula": plan.formula.text}
    if plan.default_family and plan.family is not Gaussian and not plan.family.traits.has_levels:
        found |= {"family": plan.family.name} | ({"origin": plan.origin} if plan.family.traits.normal else {})
    found |= {"time_varying": plan.times.time_varying.text} if plan.times and plan.times.time_varying else {}
    found |= {"variance": "by_arm"} if plan.variance_by_arm else {}
    found |= {"noise": "observed"} if plan.observed_noise else {}
    return found if len(found) > 1 else plan.formula.text
