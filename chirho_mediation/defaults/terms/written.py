"""Planned equations, written as the option `equations` takes them."""

from typing import Any

from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Gaussian
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.stated import Stated


def entry(plan: EquationPlan, stated: Stated) -> dict[str, Any] | str:
    given = stated.equations.get(plan.column, EquationOptions())
    keys = given.model_dump(exclude_defaults=True, exclude={"exposure"}, mode="json")
    keys["formula"] = plan.formula.text
    if plan.default_family and plan.family is not Gaussian and not plan.family.traits.has_levels:
        keys["family"] = plan.family.name
        if plan.family.traits.normal:
            keys["origin"] = plan.origin
    if plan.times and plan.times.time_varying:
        keys["time_varying"] = plan.times.time_varying.text
    if plan.variance_by_arm:
        keys["variance"] = "by_arm"
    if plan.observed_noise:
        keys["noise"] = "observed"
    return keys if len(keys) > 1 else plan.formula.text
