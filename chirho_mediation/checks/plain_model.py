"""Where the plain model, with straight lines and no products, would lead to another conclusion.

Regressing an effect's draws on those of the added coefficients shows roughly where the effect would be without them.
That says whether the plain model is worth fitting, and which term makes the difference.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from chirho_mediation.defaults.fallback import restrained
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.errors import MediationError, listing
from chirho_mediation.estimators.answer import fit_analysis, split_under
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.analysis import Analysis, Restraint
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.optional import terms_in_words
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.study.formula.terms import Term, columns_of, spell

HEADLINE = ("te", "pnde", "tnie")
DOUBT = 0.6  # in sds. The plain model is fitted if the rough answer comes this near to another conclusion
SLIGHT = 0.25  # in sds
MAX_NAMED_TERMS = 3


class Disagreement(NamedTuple):
    effects: list[Effect]  # the plain model's, where they lead to another conclusion
    cause: str  # what makes most of the difference in the first of them
    is_slight: bool  # both lie at the edge of being clear


def plain_disagreement(fit: Fit, answer: Answer) -> Disagreement | None:
    analysis = fit.analysis
    if not analysis.can_be_restrained:
        return None
    effects = {
        effect.key: effect
        for effect in answer.effects.values()
        if effect.key.in_split and effect.key.name in HEADLINE and effect.sd and not effect.caveat
        if not effect.key.is_sensitivity
    }
    try:
        with isolated():
            plain = restrained(analysis, Restraint.PLAIN)
            added = _added_coefficients(fit, plain)
            others = list(_other_choices(analysis.equations, plain.equations))
            level = answer.question.level
            if not (others or any(_may_differ(effect, added, level) for effect in effects.values())):
                return None
            plain_effects = split_under(fit_analysis(plain), answer.question)
    except MediationError:  # a plain model that cannot be fitted leads to no conclusion
        return None
    differing = [
        effect
        for effect in plain_effects
        if effect.key in effects and not effect.caveat and _sign(effect) != _sign(effects[effect.key])
    ]
    if not differing:
        return None
    differing.sort(key=lambda effect: -HEADLINE.index(effect.key.name))
    own = effects[differing[0].key]
    is_slight = abs(_z(_draws(own)) - _z(_draws(differing[0]))) < SLIGHT
    return Disagreement(differing, _cause(own, differing[0], added, others), is_slight)


def _sign(effect: Effect) -> int:
    """The conclusion: 1 if the interval lies above no effect, -1 if below, and otherwise 0."""
    return int(np.sign(np.median(_draws(effect)))) if effect.is_clear else 0


def _draws(effect: Effect) -> np.ndarray:
    return np.log(effect.draws) if effect.is_ratio else effect.draws


def _z(draws: np.ndarray) -> float:
    return float(draws.mean() / (draws.std() + 1e-300))


def _added_coefficients(fit: Fit, plain: Analysis) -> dict[str, np.ndarray]:
    """Return the draws, [draws, columns], of the terms that the plain model lacks, by their names in words."""
    parts: dict[str, list[np.ndarray]] = {}
    for plan, of_plain in zip(fit.analysis.equations, plain.equations, strict=True):
        equation = fit.model.regressions[plan.column].equation
        design = equation.design
        coefficients = (
            fit.draws[equation.site("coefficients")].unflatten(-1, (-1, design.width)).cpu().numpy()
        )
        for term in _added_terms(plan, of_plain):
            positions = design.positions_of([tuple(map(spell, term))])
            parts.setdefault(terms_in_words([term]), []).append(
                coefficients[..., positions].reshape(len(coefficients), -1)
            )
    return {words: np.hstack(of_term) for words, of_term in parts.items()}


def _added_terms(plan: EquationPlan, plain: EquationPlan) -> list[Term]:
    in_plain = set(map(frozenset, plain.formula.terms))
    return [term for term in plan.formula.terms if frozenset(term) not in in_plain]


def _other_choices(plans: Sequence[EquationPlan], plain: Sequence[EquationPlan]) -> Iterator[str]:
    """Name what else sets the defaults apart: whatever is not a coefficient that the plain model holds at 0."""
    for plan, of_plain in zip(plans, plain, strict=True):
        yield from (terms_in_words([term]) for term in _added_terms(plan, of_plain) if _is_levels(term))
    for plan, of_plain in zip(plans, plain, strict=True):
        if plan.family is not of_plain.family:
            yield f"the {plan.family.name} family of {plan.column}"
        for effects, plain_effects in zip(plan.formula.varying, of_plain.formula.varying, strict=True):
            for term in set(effects.terms) - set(plain_effects.terms):
                yield f"a slope of {columns_of(*term)[0]} for each {effects.grouping}"
        if plan.times and of_plain.times and plan.times.time_varying != of_plain.times.time_varying:
            yield "hazard ratios that vary with time"


def _is_levels(term: Term) -> bool:
    return len(term) == 1 and term[0][0] == "C"


def _contributions(effect: Effect, added: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return what each added term contributes to an effect's draws."""
    if not added:
        return {}
    x = np.hstack(list(added.values()))
    draws = _draws(effect)
    slopes = least_squares(x - x.mean(0), draws - draws.mean(), 1e-6)
    by_term = np.split(slopes, np.cumsum([of_term.shape[1] for of_term in added.values()])[:-1])
    return {words: added[words] @ of_term for words, of_term in zip(added, by_term, strict=True)}


def _may_differ(effect: Effect, added: dict[str, np.ndarray], level: float) -> bool:
    if not added:
        return False
    z = _z(_draws(effect) - sum(_contributions(effect, added).values()))
    critical = ndtri(0.5 + level / 2)
    return any(np.sign(near) * (abs(near) > critical) != _sign(effect) for near in (z - DOUBT, z + DOUBT))


def _cause(effect: Effect, plain: Effect, added: dict[str, np.ndarray], others: Sequence[str]) -> str:
    """Name the term whose absence takes the effect at least half way to the plain one, or else the other causes."""
    draws = _draws(effect)
    target = _z(_draws(plain))
    distances = {
        words: abs(_z(draws - part) - target) for words, part in _contributions(effect, added).items()
    }
    nearest = min(distances, key=distances.__getitem__, default=None)
    if nearest and distances[nearest] <= abs(_z(draws) - target) / 2:
        return nearest
    if others:
        return others[0]
    return listing(sorted(distances, key=distances.__getitem__), MAX_NAMED_TERMS)
