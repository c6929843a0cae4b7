"""Giving each column that the options name its part."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.study.equation_options import formulas_of
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula
from chirho_mediation.study.options.options import FitOptions, Options, TotalOptions
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.names import loose

if TYPE_CHECKING:  # networkx is slow to load
    from chirho_mediation.study.graph.regressions import RegressionPlan

_MAY_BE_LATENT = ("the treatment", "a mediator", "the outcome", "a covariate", "post_treatment")
_READ_BY_NO_EQUATION = (
    *("auxiliary", "an event", "an item", "the instrument"),
    *("the cluster", "the weights", "the imputation"),
)


def written_formulas(options: FitOptions, resolve: Callable[[str], str] = str) -> dict[str, Formula]:
    return formulas_of(options.equations, resolve)


def cluster_columns(options: FitOptions, resolve: Callable[[str], str] = str) -> list[str]:
    """List `cluster`, and then the columns after the formulas' bars."""
    formulas = written_formulas(options, resolve).values()
    after_bars = [name for formula in formulas for varying in formula.varying for name in varying.by]
    return [options.cluster, *after_bars] if options.cluster else after_bars


def among_columns(options: Options) -> list[str]:
    return list(
        dict.fromkeys(name for entry in options.among if not isinstance(entry, str) for name in entry)
    )


def named_columns(options: Options) -> list[str]:
    """List every column that the options name, as they spell it."""
    names = [name for _, name in _declared(options, str)] + [*options.equations, *options.priors]
    names += filter(None, [options.strata, _entry(options)])  # which may be covariates too
    names += [*_read_by_equations(options, str), *filter(None, [options.moderator])]
    spelt = set(map(loose, names))
    names += (name for name in among_columns(options) if loose(name) not in spelt)
    return [name for name in dict.fromkeys(names) if name not in options.latent]


def assign_roles(
    options: Options,
    resolve: Callable[[str], str],
    also_read: Sequence[str] = (),
    plan: "RegressionPlan | None" = None,
) -> Roles:
    """Give each column one role. A column that only an equation reads is a covariate.

    `plan` is what a graph says of the equations.
    """
    role_of = _named_roles(options, resolve, also_read)
    subpopulation = []
    spelt = set(map(loose, role_of))
    for name in among_columns(options):
        if loose(resolve(name)) in spelt:
            continue
        values = {None if isinstance(entry, str) else entry.get(name) for entry in options.among}
        if len(values) == 1:
            subpopulation.append(resolve(name))
        elif options.graph:
            raise OptionError(f"among compares groups of {name!r}, so the graph must have it as a variable")
        else:  # groups that are compared need terms of their own
            role_of[resolve(name)] = "a covariate"

    def having(role: str) -> tuple[str, ...]:
        return tuple(name for name in role_of if role_of[name] == role)

    def first_having(role: str) -> str | None:
        return next(iter(having(role)), None)

    for name in options.latent:
        if role_of.get(name) not in _MAY_BE_LATENT:
            raise OptionError(
                f"latent names {name!r}, which must also be the treatment, a mediator, the outcome, a covariate "
                "or post_treatment"
            )
    entry = _entry(options)
    entry = entry and resolve(entry)
    if entry and role_of.get(entry, "a covariate") != "a covariate":
        raise OptionError(f"{entry!r} is both {role_of[entry]} and an entry; give each column one role")
    order = tuple(map(resolve, options.order))
    between = (*having("post_treatment"), *having("a mediator"))
    if order and sorted(order) != sorted(between):
        raise OptionError(
            f"order must list each mediator and each of post_treatment once: {listing(between)}"
        )
    formulas = written_formulas(options, resolve).values()
    groupings = dict.fromkeys(varying.by for formula in formulas for varying in formula.varying)
    roles = Roles(
        treatment=resolve(options.treatment),
        mediators=tuple(name for name in order or between if role_of[name] == "a mediator"),
        outcome=resolve(options.outcome),
        covariates=having("a covariate"),
        post_treatment=having("post_treatment"),
        auxiliary=having("auxiliary"),
        event=first_having("an event"),
        cluster=first_having("the cluster"),
        weights=first_having("the weights"),
        entry=entry,
        latent={name: tuple(map(resolve, items)) for name, items in options.latent.items()},
        instrument=first_having("the instrument"),
        order=order,
        groupings=tuple(groupings),
        strata=options.strata and resolve(options.strata),
        blocks=_blocks(options, resolve, having("a mediator")),
        subpopulation=tuple(subpopulation),
        total_only=isinstance(options, TotalOptions),
    )
    if plan is None:
        return roles
    return replace(
        roles,
        predictors={resolve(name): tuple(map(resolve, names)) for name, names in plan.predictors.items()},
        mediators_confounded=plan.mediators_confounded,
        later_treatments=tuple(map(resolve, plan.later_treatments)),
        front_door=plan.front_door,
    )


def _named_roles(options: Options, resolve: Callable[[str], str], also_read: Sequence[str]) -> dict[str, str]:
    role_of: dict[str, str] = {}
    for role, spelling in _declared(options, resolve):
        name = resolve(spelling)
        if role_of.get(name) == role:
            raise OptionError(f"{name!r} is listed twice as {role}; list it once")
        if name in role_of:
            raise OptionError(f"{name!r} is both {role_of[name]} and {role}; give each column one role")
        role_of[name] = role
    for name in map(resolve, (*_read_by_equations(options, resolve), *also_read)):
        role = role_of.setdefault(name, "a covariate")
        if role in _READ_BY_NO_EQUATION:
            raise OptionError(f"{name!r} is {role}, so no equation can read it; give each column one role")
    if options.moderator:
        role = role_of.setdefault(resolve(options.moderator), "a covariate")
        if role != "a covariate":
            raise OptionError(
                f"{options.moderator!r} is both {role} and the moderator, which must precede the treatment"
            )
    return role_of


def _blocks(
    options: Options, resolve: Callable[[str], str], mediators: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    blocks = {name: tuple(map(resolve, members)) for name, members in options.blocks.items()}
    free = set(mediators)
    for block, names in blocks.items():
        for name in names:
            if name not in free:
                raise OptionError(
                    f"the block {block!r} has {name!r}, which is no mediator or is in another block"
                )
            free.remove(name)
    clashes = free & blocks.keys()
    if clashes:
        raise OptionError(f"{min(clashes)!r} names both a block and a mediator outside it; rename the block")
    return blocks


def _entry(options: Options) -> str | None:
    return next((equation.entry for equation in options.equations.values() if equation.entry), None)


def _read_by_equations(options: Options, resolve: Callable[[str], str]) -> list[str]:
    names = [name for formula in written_formulas(options, resolve).values() for name in formula.columns]
    for name, equation in options.equations.items():
        if equation.zero:
            names += parse_formula(equation.zero, resolve(name), resolve).columns
        names += filter(None, (equation.exposure, equation.trials_column))
    return names


def _declared(options: Options, resolve: Callable[[str], str]) -> list[tuple[str, str]]:
    return [
        ("the treatment", options.treatment),
        *(("a mediator", name) for name in options.mediators),
        ("the outcome", options.outcome),
        *(("a covariate", name) for name in options.covariates),
        *(("post_treatment", name) for name in options.post_treatment),
        *(("an item", name) for items in options.latent.values() for name in items),
        *(("the instrument", name) for name in (options.instrument,) if name),
        *(("auxiliary", name) for name in options.auxiliary),
        *(("an event", equation.event) for equation in options.equations.values() if equation.event),
        *(("the cluster", name) for name in dict.fromkeys(map(resolve, cluster_columns(options, resolve)))),
        *(("the weights", name) for name in (options.weights,) if name),
        *(("the imputation", name) for name in (options.imputation,) if name),
    ]
