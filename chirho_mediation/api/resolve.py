"""From a table and options to the one `Analysis` that they describe."""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.estimators.answer import ESTIMATORS, estimator_of
from chirho_mediation.estimators.sparse.pool import as_pooled, with_placeholder
from chirho_mediation.estimators.support import refuse_unsupported
from chirho_mediation.inference.devices import choose_device
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.items import check_identified, with_scores
from chirho_mediation.model.user.nodes import check_program, module_nodes, with_latent_sites
from chirho_mediation.model.user.program import Program
from chirho_mediation.study.demands import demands_of, item_reliabilities
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.events import causes_of
from chirho_mediation.study.features import features_of, graph_features
from chirho_mediation.study.levels import code_levels
from chirho_mediation.study.options.assign_roles import assign_roles, named_columns
from chirho_mediation.study.options.from_graph import follow_graph
from chirho_mediation.study.options.from_options import question_in, settings_in, stated_in
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import AnyOptions, EffectOptions
from chirho_mediation.study.options.total_effect import choose_strategy
from chirho_mediation.study.refusals.comparable import check_arms_have_rows
from chirho_mediation.study.refusals.derived import check_derived
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.rows import read_columns
from chirho_mediation.study.sample import study_of
from chirho_mediation.study.stated import Stated
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.read import Source

FEW_MEDIATORS = 10
ROWS_A_MEDIATOR = 5  # with fewer, the prior is sparse by default
LEAST_ROWS_A_MEDIATOR = 3  # and with fewer still, nothing else will do
# By estimator, the features that ask for a more special one, which is chosen once the data are read.
_ASKS_FOR_ANOTHER = {"equations": {"sparse"}, "module": {"inference='approximate'"}}


def resolve(
    data: Source, options: AnyOptions, program: Program | None = None, own_learner: Any = None
) -> Analysis:
    """Make every choice that the analysis needs. Patterns among the columns' names must have been written out."""
    with isolated():
        analysis = before_equations(data, options, program, own_learner)
        return estimator_of(analysis).with_equations(analysis)


def before_equations(
    data: Source, options: AnyOptions, program: Program | None = None, own_learner: Any = None
) -> Analysis:
    """Choose the estimator, the roles and the rows."""
    identification = None
    plan = None
    if isinstance(options, EffectOptions):
        estimator, options, identification, plan = choose_strategy(data, options)
    else:
        estimator = _named_estimator(options, program)
    features = features_of(options)
    pending = _ASKS_FOR_ANOTHER.get(estimator, set())
    refuse_unsupported(ESTIMATORS[estimator], features - pending)
    if program:
        check_program(program, options.latent)
    if options.graph and identification is None:
        options, plan = follow_graph(options)

    read = _read(data, options, program)
    roles = assign_roles(options, read.resolve, program.variables if program else (), plan)
    features |= graph_features(roles)
    if estimator == "equations" and not roles.total_only and _takes_sparse_prior(read, options, features):
        estimator = "sparse"
        features -= {"equations"}  # they only repeat what a sparse prior fits
    refuse_unsupported(ESTIMATORS[estimator], features - pending)

    stated = stated_in(options, read)
    question = question_in(options, roles)
    if estimator == "sparse":
        study = _pooled_study(read, roles, options)
    else:
        study = study_of(_with_latent_scores(read, roles, options, stated), roles, options)
        check_identified(study.table, roles)
    analysis = Analysis(
        study=study,
        question=question,
        settings=settings_in(options, estimator, own_learner),
        stated=stated,
        demands=demands_of(question, study.roles, study.table),
        features=features,
        identification=identification,
    )
    return _with_sites(analysis, program) if program else analysis


def refuse_options(options: Options) -> None:
    """Make the refusals that need no data."""
    estimator = _named_estimator(options, None)
    refuse_unsupported(ESTIMATORS[estimator], features_of(options) - _ASKS_FOR_ANOTHER.get(estimator, set()))


def _named_estimator(options: Options, program: Program | None) -> str:
    if program:
        return "module"
    return "multiply_robust" if options.estimator == "multiply_robust" else "equations"


def _read(data: Source, options: Options, program: Program | None) -> Table:
    if not program:
        return read_columns(data, named_columns(options), options)
    measured = [site for site in program.variables if site not in options.latent]
    read = read_columns(data, [*named_columns(options), *measured], options, measured)
    return with_latent_sites(read, program, list(options.latent))


def _with_latent_scores(read: Table, roles: Roles, options: Options, stated: Stated) -> Table:
    if not roles.latent:
        return read
    for name, items in roles.latent.items():
        if not items and name not in read.columns:
            raise OptionError(f"latent gives {name!r} no items; only a site of your own model can do without")
    reliabilities = item_reliabilities(options, roles, read)
    return with_scores(read, code_levels(read, options), roles, stated, reliabilities)


def _with_sites(analysis: Analysis, program: Program) -> Analysis:
    """Trace the user's module. Only now is it known whether that is a network."""
    settings = analysis.settings
    device = choose_device("cpu" if settings.device == "auto" else settings.device, 0)
    sites, roles, notes = module_nodes(program, analysis.roles, analysis.table, settings.inference, device)
    if sites[0].shared.is_network:
        refuse_unsupported(ESTIMATORS["network"], analysis.features)
        analysis = analysis.with_settings(estimator="network")
    return replace(analysis.with_study(roles=roles), sites=tuple(sites), notes=tuple(notes))


def _takes_sparse_prior(read: Table, options: Options, features: Set[str]) -> bool:
    """Refuse one that is asked for, or that nothing else can replace, if the options rule it out."""
    count = len(options.mediators)
    if not (options.sparse or (options.sparse is None and count > FEW_MEDIATORS)):
        return False
    rows = np.count_nonzero(~read.empty(list(read.columns))) // _imputations(read, options)
    if not (options.sparse or count > rows / ROWS_A_MEDIATOR):
        return False
    obstacles = sorted(features - ESTIMATORS["sparse"].supports - {"equations"})
    obstacles += _beyond_a_sparse_prior(read, options)
    if obstacles and (options.sparse or count > rows / LEAST_ROWS_A_MEDIATOR):
        why = (
            "sparse" if options.sparse else f"{count:,} mediators on {rows:,} rows need a sparse prior, which"
        )
        raise OptionError(
            f"{why} cannot go with {listing(obstacles)}. It takes a gaussian or binary outcome, or a "
            "time to one kind of event, on independent rows, and picks any products itself; "
            "batch screens mediators one at a time under any options"
        )
    return not obstacles


def _beyond_a_sparse_prior(read: Table, options: Options) -> list[str]:
    """Name the equations and the columns that it cannot fit."""
    outcome = read[(options.latent.get(options.outcome) or [options.outcome])[0]]
    stated = options.equations.get(options.outcome, EquationOptions())
    rest = stated.changed(family=None, link=None)
    if stated.event or stated.entry:
        family, link = "flexible_hazard", "log"
        rest = rest.changed(event=None, censored=(), entry=None)
    elif len(outcome.distinct) == 2:
        family, link = "bernoulli", "probit" if options.prevalence is None else "logit"
    else:
        family, link = "gaussian", "identity"
    is_usual = stated.family in (None, family) and stated.link in (None, link)
    states_more = rest != EquationOptions()
    obstacles = []
    if options.equations.keys() - {options.outcome} or states_more or not is_usual:
        obstacles.append("equations")
    if stated.event and len(causes_of(read[stated.event], stated.censored)) > 1:
        obstacles.append("competing events")
    if options.has_follow_up and options.prevalence is not None:
        obstacles.append("prevalence for a time to an event")
    if len(outcome.levels) > 2:
        obstacles.append("an outcome with several levels")
    measured = [name for name in options.mediators if name not in options.latent]
    return obstacles + [f"the levels of {name}" for name in measured if len(read[name].levels) > 2]


def _pooled_study(read: Table, roles: Roles, options: Options) -> Study:
    study = study_of(*with_placeholder(read, roles, _imputations(read, options)), options)
    check_arms_have_rows(study.table, roles, options)
    check_derived(study.table, roles, options)
    return as_pooled(study, read, roles)


def _imputations(read: Table, options: Options) -> int:
    return len(read[options.imputation].distinct) if options.imputation else 1
