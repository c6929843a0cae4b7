"""How each mediator is integrated out: by its mean, by summing over its levels, or by sampling its noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from chirho_mediation.model.mechanism import Form

MAX_NODES = 64  # combinations of levels; further discrete mediators are sampled


@dataclass(frozen=True)
class Plan:
    """Mediators in neither `summed` nor `sampled` are replaced by their means."""

    summed: Mapping[str, tuple[int, ...]]  # the level that each node gives it
    sampled: Mapping[str, slice]  # its share of the noise dimensions
    nodes: int
    noises: int


def plan_integration(forms: Mapping[str, Form], outcome: str) -> Plan:
    by_mean = _enter_linearly(forms, outcome)
    summed: list[str] = []
    sampled: dict[str, slice] = {}
    nodes, noises = 1, 0
    for name, form in forms.items():
        if name == outcome or name in by_mean:
            continue
        if form.family.has_levels and (not summed or nodes * form.family.levels <= MAX_NODES):
            summed.append(name)
            nodes *= form.family.levels
        else:
            sampled[name] = slice(noises, noises + form.family.noises)
            noises += form.family.noises
    grid = zip(*product(*(range(forms[name].family.levels) for name in summed)), strict=True)
    return Plan(dict(zip(summed, grid, strict=True)), sampled, nodes, noises)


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
