"""Terms that a formula lacks, judged by how far they would move the effects.

With many rows a harmless bend is significant, and a small residual correlation can still hide a large bias. So the
missing terms are added, the model is refitted, and only a move in the effects is reported.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from chirho_mediation.defaults.terms.flexible import Selection
from chirho_mediation.defaults.terms.search import WRITTEN_STRICTNESS, Search, Tested, p_words
from chirho_mediation.defaults.terms.written import entries
from chirho_mediation.effects.effect import Effect
from chirho_mediation.errors import MediationError, listing
from chirho_mediation.estimators.answer import fit_analysis, split_under
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.notes import Note
from chirho_mediation.study.question import Question

MAX_EFFECT_MOVE = 0.3  # posterior sds. A missing term that moves an effect by less gets no note
REFIT_DRAWS = 100  # enough to tell a move of that size


def searches(fit: Fit) -> Iterator[Search]:
    """Yield a search of every equation as it was fitted."""
    selection = _selection(fit)
    for plan in selection.plans.values():
        sample = selection.sample(plan)
        if sample.is_usable:
            yield selection.search(sample, WRITTEN_STRICTNESS)


class _Extended(NamedTuple):
    """The equations with the terms that their residuals call for."""

    lacking: list[Tested]
    selection: Selection


# The search is the same for every question that a posterior answers, and so it is made once.
_EXTENDED: WeakKeyDictionary[Posterior, dict[frozenset[str], _Extended]] = WeakKeyDictionary()


def departure_notes(fit: Fit, question: Question, effects: Iterable[Effect]) -> list[Note]:
    """`effects` are those of the question. They are read only if a term is lacking."""
    stated = fit.stated
    # With interaction=False, the default's search has not tried the products.
    is_searched = stated.flexible and not (stated.equations or stated.priors or stated.interaction is False)
    if is_searched or not fit.model.regressions or fit.roles.pooled:
        return []
    lacking, selection = _extended(fit)
    if not lacking:
        return []
    try:
        refit = _refit(fit, selection)
        lacking = [test for test in lacking if _is_confirmed(test, refit)]
        consequence = _largest_move(refit, question, effects) if lacking else ""
    except MediationError:
        consequence = "How far that moves the effects was not worked out"
    if not consequence:
        return []
    added = selection.extension.added
    plans = (plan for name, plan in selection.plans.items() if name in stated.equations or name in added)
    mended = entries(plans, fit.analysis)
    lacks = listing(f"{test.equation} lacks {test.addition} ({p_words(test.p_value)})" for test in lacking)
    contradicts = stated.interaction is not None and fit.roles.outcome in added
    undo = ", and leave interaction out" if contradicts else ""
    return [
        Note(kind_of(lacking[0]), f"The formula for {lacks}. {consequence}. Write equations={mended}{undo}.")
    ]


def _extended(fit: Fit) -> _Extended:
    by_coding = _EXTENDED.setdefault(fit.posterior, {})
    as_numbers = fit.analysis.demands.groups.as_numbers
    if as_numbers not in by_coding:
        selection = _selection(fit)
        lacks_products = fit.stated.interaction is False
        unsearched = [
            name
            for name, plan in selection.plans.items()
            if not plan.flexible or (lacks_products and name == fit.roles.outcome)
        ]
        by_coding[as_numbers] = _Extended(
            selection.add_missing_terms(unsearched, WRITTEN_STRICTNESS), selection
        )
    return by_coding[as_numbers]


def _refit(fit: Fit, selection: Selection) -> Fit:
    extended = replace(fit.analysis, equations=tuple(selection.plans.values()))
    return fit_analysis(extended.with_settings(draws=REFIT_DRAWS))


def _is_confirmed(test: Tested, refit: Fit) -> bool:
    """The tests know neither cluster slopes nor latent variables, so the model itself has the last word on a term."""
    in_refit = [
        weighed
        for weighed in refit.weighed_terms
        if weighed.equation == test.equation
        and weighed.term.columns(refit.model.regressions[test.equation].equation.design)
        == set(test.addition.columns)
    ]
    return not in_refit or any(weighed.probably_matters for weighed in in_refit)


def _largest_move(refit: Fit, question: Question, effects: Iterable[Effect]) -> str:
    """Say how far the extended equations move an effect, if that is far."""
    before = {effect.key: effect for effect in effects if effect.sd and not effect.caveat}
    after = [effect for effect in split_under(refit, question) if effect.key in before]

    def move(new: Effect) -> float:
        old = before[new.key]
        return abs((new.estimate or 0) - (old.estimate or 0)) / (old.sd or 1)

    furthest = max(after, key=move, default=None)
    if furthest is None or move(furthest) < MAX_EFFECT_MOVE:
        return ""
    return (
        f"Mended, {furthest.key} would be {furthest.estimate:.3g} in place of {before[furthest.key].estimate:.3g}, "
        f"a move of {move(furthest):.1f} sds"
    )


def kind_of(test: Tested) -> str:
    return "interaction" if len(test.addition.columns) > 1 else "curvature"


def _selection(fit: Fit) -> Selection:
    return Selection(replace(fit.first_imputation, stated=replace(fit.stated, interaction=None)))
