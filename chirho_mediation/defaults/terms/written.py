"""The note on what the defaults took, which ends with their equations as the option `equations` takes them."""

from collections.abc import Iterable
from typing import Any

from chirho_mediation.defaults.equations.plan import default_family
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.optional import Weighed, probability_words
from chirho_mediation.notes import Note
from chirho_mediation.study.equation_options import EquationOptions


def terms_notes(analysis: Analysis, optional: Iterable[Weighed] = (), has_fix: bool = True) -> list[Note]:
    """Name what the defaults took, where it probably matters."""
    searched = {plan.column for plan in analysis.equations if plan.flexible}
    reasons = list(analysis.reasons)
    for weighed in optional:
        if weighed.probably_matters and weighed.equation in searched:
            probability = probability_words(weighed.probability)
            reasons.append(f"{weighed.term.words} (in {weighed.equation}, with probability {probability})")
    if not reasons:
        return []
    fix = f"equations={entries(analysis.equations, analysis)}" if has_fix else ""
    return [Note("terms_added", f"The default equations took these: {'; '.join(reasons)}.", fix)]


def entries(plans: Iterable[EquationPlan], analysis: Analysis) -> dict[str, Any]:
    items = {
        name: equation.model_dump(exclude_defaults=True, mode="json")
        for name, equation in analysis.stated.equations.items()
        if name in analysis.roles.items
    }
    return {plan.column: _entry(plan, analysis) for plan in plans} | items


def _entry(plan: EquationPlan, analysis: Analysis) -> dict[str, Any] | str:
    given = analysis.stated.equations.get(plan.column, EquationOptions())
    keys = given.model_dump(exclude_defaults=True, exclude={"exposure"}, mode="json")
    keys["formula"] = plan.formula.text
    if plan.optional:
        keys["optional"] = dict(plan.optional)
    if plan.default_family and plan.family is not default_family(analysis.table[plan.column]):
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
