"""How each mediator is integrated out: by its mean, by summing over its levels, or by sampling its noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from chirho_mediation.model.mechanism import Form

MAX_NODES = 256  # combinations of levels


@dataclass(frozen=True)
class Plan:
    """Mediators in neither `summed` nor `sampled` are replaced by their means."""

    summed: tuple[str, ...]  # each gets an axis for its levels
    sampled: Mapping[str, slice]  # its share of the noise dimensions
    nodes: int
    noises: int


def plan_integration(forms: Mapping[str, Form], outcome: str) -> Plan:
    by_mean = _enter_linearly(forms, outcome)
    others = [name for name in forms if name != outcome and name not in by_mean]
    summed = tuple(name for name in others if forms[name].family.has_levels)
    if len(summed) > 1 and prod(forms[name].family.levels for name in summed) > MAX_NODES:
        summed = ()  # once any level is sampled, so many samples are needed that summing the rest does not pay
    sampled, noises = {}, 0
    for name in (name for name in others if name not in summed):
        sampled[name] = slice(noises, noises + forms[name].family.noises)
        noises += forms[name].family.noises
    return Plan(summed, sampled, prod(forms[name].family.levels for name in summed), noises)


def _enter_linearly(forms: Mapping[str, Form], outcome: str) -> set[str]:
    """Find the mediators in which the outcome's mean is linear, so that their own means are exact."""
    linear = {outcome}
    for name in reversed([name for name in forms if name != outcome]):
        reached = {name}
        for other, form in forms.items():
            if reached.intersection(form.parents):
                reached.add(other)
        if all(other in linear and _is_linear_in(forms[other], reached) for other in reached - {name}):
            linear.add(name)
    return linear - {outcome}


def _is_linear_in(form: Form, names: set[str]) -> bool:
    factors = form.design.factors
    for term in form.design.terms:
        reading = [factors[position] for position, _ in term if names.intersection(factors[position].columns)]
        if len(reading) > 1 or not all(factor.is_linear for factor in reading):
            return False
    return form.family.link == "identity"
