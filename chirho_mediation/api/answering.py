"""Fitting a resolved analysis, and answering its question or a later one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from chirho_mediation.api.graph_check import GRAPH_NOTES, graph_notes
from chirho_mediation.api.resolve import resolve
from chirho_mediation.checks.findings import with_model_checks, with_question_checks
from chirho_mediation.checks.sensitivity.ask import ask, check_question
from chirho_mediation.defaults.equations.default_formula import has_sure_products
from chirho_mediation.defaults.fallback import next_simpler
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.query import Outline
from chirho_mediation.errors import ColumnError, FitError, OptionError
from chirho_mediation.estimators.answer import estimator_of, fit_analysis
from chirho_mediation.estimators.support import refuse_unsupported
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.user.program import Program
from chirho_mediation.study.checked import listed
from chirho_mediation.study.contrast import asks_for_first_level, choose_arms
from chirho_mediation.study.demands import demands_of
from chirho_mediation.study.features import features_of, graph_features
from chirho_mediation.study.options.assign_roles import named_columns
from chirho_mediation.study.options.from_options import for_other_level, question_in
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import AnyOptions, EffectOptions
from chirho_mediation.study.options.total_effect import feedback_of, policy_columns
from chirho_mediation.study.question import Question, TotalQuestion
from chirho_mediation.study.refusals.comparable import check_overlap
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose
from chirho_mediation.tables.read import Source

_ARMS_AND_SHIFT = {"shift": ("control", "treated"), "control": ("shift",), "treated": ("shift",)}


@isolated()
def analyse(
    data: Source, options: AnyOptions, program: Program | None = None, own_learner: Any = None
) -> tuple[Fit, Answer]:
    """Patterns among the columns' names must have been written out."""
    fit = fitted(resolve(data, options, program, own_learner))
    if options.graph:
        feedback = feedback_of(options) if isinstance(options, EffectOptions) and fit.reduced_form else ()
        fit = fit.with_findings(graph_notes(data, options, listed(options.treatment), feedback))
    return answered(fit)


@isolated()
def fitted(analysis: Analysis) -> Fit:
    """Every refusal that needs no posterior comes before the fit. If default equations fail, simpler ones follow."""
    try:
        return with_model_checks(fit_analysis(analysis, partial(check_question, question=analysis.question)))
    except FitError as error:
        return fitted(_simpler(analysis, error))


@isolated()
def answered(fit: Fit) -> tuple[Fit, Answer]:
    """The fit gains the notes that depend on its question. If its worlds fail, simpler default equations are fitted."""
    try:
        answer = ask(fit, fit.analysis.question)
    except FitError as error:
        return answered(_refitted(fit, _simpler(fit.analysis, error)))
    return with_question_checks(fit, answer.contrasts, answer.effects.values()), answer


def _simpler(analysis: Analysis, error: FitError) -> Analysis:
    simpler = next_simpler(analysis, str(error))
    if simpler is None:
        raise error from None
    return simpler


def _refitted(fit: Fit, analysis: Analysis) -> Fit:
    about_graph = [note for note in fit.findings if note.code in GRAPH_NOTES]
    return fitted(analysis).with_findings(about_graph)


def with_question(options: AnyOptions, changes: Mapping[str, Any], table: Table) -> AnyOptions:
    """Return the options that would have asked another question from the start."""
    fields = type(options).model_fields.keys()
    of_the_fit = sorted(changes.keys() & fields - TotalQuestion.model_fields.keys())
    if of_the_fit:
        function = "effect" if isinstance(options, EffectOptions) else "mediate"
        raise OptionError(
            f"{of_the_fit[0]!r} changes the fit, so query cannot take it; call {function} again"
        )
    of_mediation = sorted(changes.keys() & Question.model_fields.keys() - fields)
    if of_mediation:
        raise OptionError(f"{of_mediation[0]!r} is a question for mediate, and effect does not take it")
    cleared: dict[str, Any] = {}
    for name, replaced in _ARMS_AND_SHIFT.items():
        if changes.get(name) is not None:
            cleared |= dict.fromkeys(replaced)
    if isinstance(options, Options):
        if changes.get("moderator", options.moderator) != options.moderator:  # its values go with it
            cleared["at"] = options.question().bare().at
        if not (len(listed(changes.get("rho", options.rho))) or changes.get("rho_prior", options.rho_prior)):
            cleared["rho_mediator"] = None
    asked = options.changed(**{**cleared, **changes})
    outcome = table[options.outcome]
    if asks_for_first_level(outcome, asked) == asks_for_first_level(outcome, options):
        return asked
    return asked.changed(**for_other_level(options, table))


def fit_for(fit: Fit, before: AnyOptions, options: AnyOptions) -> Fit:
    """Return the fit that `options` would have given from the start. `fit` is that of the options `before`.

    It keeps its posterior, unless the question changes the rows, the equations, or what the estimator is tied to.
    """
    earlier = fit.analysis
    estimator = estimator_of(earlier)
    analysis = _asked(earlier, as_resolved(options, fit.roles))
    is_tied_alike = estimator.fitted_for(analysis) == estimator.fitted_for(earlier)
    if not (
        is_tied_alike
        and _rows_asked_for(before) == _rows_asked_for(options)
        and _demand_alike(analysis, earlier)
    ):
        analysis = _resolved_again(analysis, options)
    if is_tied_alike and analysis.has_the_model_of(earlier):
        fit = replace(fit, analysis=replace(analysis, study=earlier.study))
        check_question(Outline.of(fit), analysis.question)
        return fit
    return _refitted(fit, analysis)


def as_resolved(options: AnyOptions, roles: Roles) -> Options:
    """The options of `effect` are resolved for its first treatment, and for any instrument that its graph offers."""
    if isinstance(options, Options):
        return options
    first = next(
        (name for name in options.treatment if loose(name) == loose(roles.treatment)), options.treatment[0]
    )
    return options.starting_with(first, instrument=roles.instrument)


def _asked(analysis: Analysis, options: Options) -> Analysis:
    """Give an analysis the question of these options, or refuse it."""
    roles = analysis.roles
    features = features_of(options) | graph_features(roles)
    if roles.pooled:
        features -= {"equations"}
    refuse_unsupported(estimator_of(analysis), features, analysis.features)
    question = question_in(options, roles)
    check_overlap(analysis.table, roles, choose_arms(analysis.table[roles.treatment], question))
    return replace(
        analysis, question=question, demands=demands_of(question, roles, analysis.table), features=features
    )


def _rows_asked_for(options: AnyOptions) -> object:
    """The columns that the options name, and the values of those that only `among` does, which may pick the rows."""
    if isinstance(options, EffectOptions):
        return set(policy_columns(options)) - set(options.covariates)
    named = set(map(loose, named_columns(options.changed(among=()))))
    entries = [entry if isinstance(entry, dict) else {} for entry in options.among]
    picking = [
        {name: value for name, value in entry.items() if loose(name) not in named} for entry in entries
    ]
    return named, picking if any(picking) else []


def _demand_alike(asked: Analysis, earlier: Analysis) -> bool:
    if not asked.equations:
        return True
    if not asked.stated.flexible:
        return asked.demands.without_search() == earlier.demands.without_search()
    if asked.demands.sets_a_mediator and has_sure_products(earlier):
        return asked.demands == replace(earlier.demands, sets_a_mediator=True)
    return asked.demands == earlier.demands


def _resolved_again(analysis: Analysis, options: AnyOptions) -> Analysis:
    """Resolve the options on the table that the analysis was read from."""
    as_read = analysis.study.as_read
    if not as_read.columns.keys() >= set(
        analysis.roles.pooled
    ):  # an older release did not keep the mediators
        return analysis
    try:
        again = resolve(as_read, options, analysis.program, analysis.settings.own_learner)
    except ColumnError as error:
        raise OptionError(
            f"the question names a column which the fit did not read: {error}. Name it when you fit the table"
        ) from None
    # A later question may name a column that this one does not.
    return again.with_study(source=as_read)
