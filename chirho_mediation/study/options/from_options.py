"""Turning the options into the values that an analysis holds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.options.options import FitOptions, Options
from chirho_mediation.study.question import Question
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.stated import Settings, Stated, priors_of_other_level
from chirho_mediation.tables.column import Table

_Entry = TypeVar("_Entry")


def stated_in(options: Options, table: Table) -> Stated:
    stated = Stated(
        equations=_by_column(options.equations, "equations", table),
        priors=_by_column(options.priors, "priors", table),
        prior_scale=options.prior_scale,
        flexible=options.flexible,
        interaction=options.interaction,
        cluster=options.cluster and table.resolve(options.cluster),
        cluster_effects=options.cluster_effects,
        covariates=tuple(map(table.resolve, options.covariates)),
    )
    is_measured = options.outcome not in options.latent
    if is_measured and asks_for_first_level(table[options.outcome], options):
        return replace(stated, priors=priors_of_other_level(stated, table.resolve(options.outcome)))
    return stated


def settings_in(options: Options, estimator: str, own_learner: Any = None) -> Settings:
    return Settings(
        estimator=estimator,
        inference=options.inference,
        intervals=options.intervals,
        draws=options.draws,
        seed=options.seed,
        device=options.device,
        learner=options.learner,
        own_learner=own_learner,
    )


def question_in(options: Options, roles: Roles) -> Question:
    """A graph that identifies the path-specific effects makes them the default."""
    question = options.question()
    if question.ordered is None and roles.graph_orders_mediators and options.estimator == "model":
        return question.changed(ordered=True)
    return question


def prevalence_in(options: Options, table: Table) -> float | None:
    """Return the population's share at the outcome's second level. The option is about the level that is asked for."""
    if options.prevalence is not None and asks_for_first_level(table[options.outcome], options):
        return 1 - options.prevalence
    return options.prevalence


def for_other_level(options: FitOptions, table: Table) -> dict[str, Any]:
    """Restate `prevalence` and `priors`, which speak of `outcome_level`, for the other of the outcome's two levels."""
    stated = Stated(
        equations=_by_column(options.equations, "equations", table),
        priors=_by_column(options.priors, "priors", table),
    )
    priors = priors_of_other_level(stated, table.resolve(options.outcome))
    prevalence = None if options.prevalence is None else 1 - options.prevalence
    return {"priors": priors, "prevalence": prevalence}


def _by_column(entries: Mapping[str, _Entry], option: str, table: Table) -> dict[str, _Entry]:
    resolved = {table.resolve(name): entry for name, entry in entries.items()}
    if len(resolved) < len(entries):
        raise OptionError(f"{option} names one column twice, among {listing(entries)}")
    return resolved
