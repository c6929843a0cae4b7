"""Simpler equations, for when a fit fails with those that the defaults chose."""

from dataclasses import replace

from chirho_mediation.defaults.choose import with_equations
from chirho_mediation.model.analysis import Analysis, Restraint
from chirho_mediation.notes import Note

_GIVEN_UP = {
    Restraint.OWN_SCALES: "every mediator keeps its own scale",
    Restraint.STRAIGHT_PATHS: "the treatment and the mediators act along straight lines",
    Restraint.PLAIN: "they are straight lines, with no terms added",
}


def restrained(analysis: Analysis, restraint: Restraint) -> Analysis:
    """Choose the default equations again."""
    return with_equations(replace(analysis, restraint=restraint, equations=(), reasons=(), notes=()))


def next_simpler(analysis: Analysis, failure: str) -> Analysis | None:
    """Give up as little as changes the equations, and say so. Return None if there is nothing left to give up."""
    if not analysis.can_be_restrained:
        return None
    for restraint in (restraint for restraint in Restraint if restraint > analysis.restraint):
        simpler = restrained(analysis, restraint)
        if not simpler.has_the_model_of(analysis):
            finding = failure.partition(". ")[0]
            message = (
                f"The data could not carry all that the default equations chose ({finding}), so "
                f"{_GIVEN_UP[restraint]}. check() shows what they now lack."
            )
            return replace(simpler, notes=(*simpler.notes, Note("terms_given_up", message)))
    return None
