"""An analysis from end to end: read, fit, and answer."""

from dataclasses import replace
from functools import partial
from typing import Any

from chirho_mediation.checks.clusters import cluster_notes
from chirho_mediation.checks.departures import departure_notes
from chirho_mediation.checks.independence import graph_notes
from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.checks.residuals import noise_notes
from chirho_mediation.checks.survival import hazard_notes
from chirho_mediation.errors import OptionError
from chirho_mediation.fitting import fit_model
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated, keeping_freed_memory
from chirho_mediation.model.chunks import within_memory
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.nodes import known_nodes
from chirho_mediation.model.user.program import Program
from chirho_mediation.results.decomposition import Decomposition
from chirho_mediation.results.result import Result
from chirho_mediation.sensitivity.ask import ask, check_question
from chirho_mediation.sensitivity.refit import split_under
from chirho_mediation.spec.from_graph import follow_graph
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.other_options import KnownOptions
from chirho_mediation.spec.patterns import with_matches
from chirho_mediation.spec.roles import Roles, named_columns
from chirho_mediation.spec.rows import read_columns
from chirho_mediation.study import study_of
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.known import known_effects
from chirho_mediation.worlds.query import Outline


def mediate(data: Source, *, model: Any = None, **options: Any) -> Result:
    """Fit a structural model, and split a treatment's effect into direct and indirect parts.

    With Y(a, M(b)) the outcome under treatment a and the mediators as they would be under b, the
    natural direct effect is the mean of Y(1, M(0)) - Y(0, M(0)), and the natural indirect effect
    is the mean of Y(1, M(1)) - Y(1, M(0)). They add up to the total effect in every draw.

    Parameters
    ----------
    data
        The path of a table, or a DataFrame.
    model
        A `PyroModule` whose sample sites are named after columns, in place of `equations`.
    **options
        `treatment`, `mediators` and `outcome` are required. docs/options.md lists them all.

    Returns
    -------
    Result

    Raises
    ------
    MediationError
        When the data or the options cannot give a right answer. The message names the fix.
    """
    learner = None if isinstance(options.get("learner"), str) else options.pop("learner", None)
    named = {} if learner is None else {"learner": f"your {type(learner).__name__}"}
    return Result(*analyse(data, Options.checked(options | named), model, learner))


@keeping_freed_memory()
def analyse(data: Source, options: Options, model: Any = None, learner: Any = None) -> tuple[Fit, Answer]:
    options = with_matches(data, options)
    options, plan = follow_graph(options) if options.graph else (options, None)
    if options.estimator == "multiply_robust":
        from chirho_mediation.multiply_robust.means import multiply_robust_fit  # scikit-learn is slow to load

        if model is not None:
            raise OptionError("model cannot go with estimator='multiply_robust', which uses no equations")
        if plan and plan.front_door:
            raise OptionError("a front door cannot go with estimator='multiply_robust'")
        options = options.model_copy(update={"ordered": None})  # a graph may have set it
        fit = multiply_robust_fit(
            study_of(read_columns(data, named_columns(options), options), options, (), plan), learner
        )
        return replace(fit, notes=(*fit.notes, *(graph_notes(data, options) if plan else ()))), ask(
            fit, options
        )
    fit = within_memory(lambda: fit_model(data, options, model, plan, partial(_check, options=options)))
    if fit.model.is_network:
        from chirho_mediation.multiply_robust.corrected import corrected

        fit = corrected(fit)
    found = ask(fit, options)
    if fit.roles.pooled:
        return replace(fit, notes=(*fit.notes, *overlap_notes(fit, found.contrasts))), found
    notes = [
        *(graph_notes(data, options) if plan else ()),
        *overlap_notes(fit, found.contrasts),
        *departure_notes(fit, found.effects.values(), partial(split_under, question=options)),
        *cluster_notes(fit),
        *hazard_notes(fit),
        *noise_notes(fit),
    ]
    return replace(fit, notes=(*fit.notes, *notes)), found


def _check(outline: Outline, options: Options) -> None:
    """Make every refusal that needs no fit."""
    if outline.model.is_network:
        from chirho_mediation.multiply_robust.means import check_rows

        options.question().check_without_equations("a network")
        check_rows(outline.table, outline.roles, options)
    check_question(outline, options)


def decompose(model: Any, **options: Any) -> Decomposition:
    """Split a treatment's effect in a Pyro model whose parameters are known. No data are needed.

    The effects are those of `mediate`, averaged over the people that the model generates.

    Parameters
    ----------
    model
        A `PyroModule` or a function, with no arguments. Sites made by `pyro.deterministic` count too.
    **options
        `treatment`, `mediators` and `outcome` name sites. Optional: `control` (0), `treated` (1), `controlled`,
        `outcome_level`, `post_treatment` with the `covariates` that the mediators are drawn given, and `seed`.
    """
    checked = KnownOptions.checked(options)
    roles = Roles(
        checked.treatment,
        checked.mediators,
        checked.outcome,
        checked.covariates,
        post_treatment=checked.post_treatment,
    )
    with isolated():
        structural = StructuralModel(roles.treatment, known_nodes(Program(model), roles, checked))
        return Decomposition(checked, known_effects(structural, roles, checked))
