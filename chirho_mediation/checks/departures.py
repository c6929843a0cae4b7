"""Terms that a formula lacks, judged by how far they would move the effects.

With many rows a harmless bend is significant, and a small residual correlation can still hide a large bias. So the
formulas are mended and refitted, and only a move in the effects is reported.
"""

from collections.abc import Callable, Iterable, Sequence

from chirho_mediation.errors import MediationError, listing
from chirho_mediation.fitting import fitted_plans, refit
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.selection.flexible import Selection
from chirho_mediation.selection.search import Search, Tested, p_words
from chirho_mediation.spec.options import EquationOptions
from chirho_mediation.worlds.summary import Effect

STRICTNESS = 100  # times that of the default equations' tests, which leaves about 1% of false alarms
MAX_MOVE = 0.3  # posterior standard deviations
DRAWS = 100


def departure_tests(fit: Fit) -> list[Tested]:
    """Test every equation as it was fitted."""
    selection = _selection(fit)
    samples = filter(lambda sample: sample.is_usable, map(selection.sample, selection.plans.values()))
    return [
        test
        for sample in samples
        for test in Search(sample, selection.parents(sample.plan), STRICTNESS).tests()
    ]


def departure_notes(
    fit: Fit, effects: Iterable[Effect], effects_of: Callable[[Fit], Sequence[Effect]]
) -> list[Note]:
    """`effects_of` gives, under another fit, those of the `effects` that are to be compared."""
    options = fit.options
    held_apart = options.interaction is False  # the default's search has not tried the products
    if not fit.model.regressions or (
        options.flexible and not (options.equations or options.priors or held_apart)
    ):
        return []
    selection = _selection(fit)
    unsearched = (
        n
        for n, plan in selection.plans.items()
        if not plan.flexible or (held_apart and n == fit.roles.outcome)
    )
    found = selection.mend(list(unsearched), STRICTNESS)
    if not found:
        return []
    given = set(map(fit.table.resolve, options.equations))
    entries = selection.entries(name for name in selection.plans if name in given or name in selection.added)
    mended = {name: EquationOptions.model_validate(entry) for name, entry in entries.items()}
    interaction = None if fit.roles.outcome in selection.added else options.interaction
    changes = {"equations": mended, "interaction": interaction, "draws": DRAWS}
    before = {effect.key: effect for effect in effects if effect.sd and not effect.caveat}
    try:
        pairs = [
            (before[e.key], e)
            for e in effects_of(refit(fit, options.model_copy(update=changes)))
            if e.key in before
        ]
        moves = [
            (abs((new.estimate or 0) - (old.estimate or 0)) / (old.sd or 1), old, new) for old, new in pairs
        ]
        move, old, new = max(moves, key=lambda each: each[0], default=(0.0, None, None))
        if move < MAX_MOVE or not (old and new):
            return []
        matters = (
            f"Mended, {old.key} would be {new.estimate:.3g} in place of {old.estimate:.3g}, a move of "
            f"{move:.1f} sds"
        )
    except MediationError:
        matters = "How far that moves the effects was not worked out"
    lacks = listing(f"{test.equation} lacks {test.addition} ({p_words(test.p_value)})" for test in found)
    undo = ", and leave interaction out" * (interaction != options.interaction)
    message = f"The formula for {lacks}. {matters}. Write equations={entries}{undo}."
    return [Note(kind_of(found[0]), message)]


def kind_of(test: Tested) -> str:
    return "interaction" if len(test.addition.columns) > 1 else "curvature"


def _selection(fit: Fit) -> Selection:
    return Selection(
        fitted_plans(fit),
        fit.options.model_copy(update={"interaction": None}),
        fit.roles,
        fit.table_of(0),
        fit.sampling,
    )
