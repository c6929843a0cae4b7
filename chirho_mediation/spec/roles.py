"""Which column plays which part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import Formula
from chirho_mediation.spec.options import FitOptions, Options
from chirho_mediation.tables.names import loose


@dataclass(frozen=True)
class Roles:
    treatment: str
    mediators: tuple[str, ...]
    outcome: str
    covariates: tuple[str, ...]
    auxiliary: tuple[str, ...] = ()
    event: str | None = None
    cluster: str | None = None
    weights: str | None = None
    post_treatment: tuple[str, ...] = ()
    predictors: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for each equation, if a graph says
    mediators_confounded: bool = False  # with one another, if a graph says
    later_treatments: tuple[str, ...] = ()  # in a plan, the mediators that are treatments
    groupings: tuple[tuple[str, ...], ...] = ()  # the columns after each bar in the formulas
    strata: str | None = None
    entry: str | None = None
    latent: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each with its items
    instrument: str | None = None
    order: tuple[str, ...] = ()  # the mediators and post_treatment, if it is not the usual one
    front_door: bool = False  # the outcome reads the treatment only as a stand-in for their hidden cause
    blocks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    side_by_side: bool = False  # no mediator reads another, and their noises are correlated instead
    pooled: tuple[str, ...] = ()  # under a sparse prior, the columns whose weighted sum is the one mediator
    stand_ins: tuple[
        str, ...
    ] = ()  # the columns that only hold a place for others, and so must choose no terms
    subpopulation: tuple[str, ...] = ()  # the columns of `among` that only pick the rows to fit

    @property
    def routes(self) -> dict[str, tuple[str, ...]]:
        """The blocks, and the mediators that are in none, each with its columns, in the mediators' order."""
        block_of = {name: block for block, names in self.blocks.items() for name in names}
        return {
            block_of.get(name, name): self.blocks[block_of[name]] if name in block_of else (name,)
            for name in self.pooled or self.mediators
        }

    @property
    def items(self) -> tuple[str, ...]:
        return tuple(item for items in self.latent.values() for item in items)

    @property
    def modelled(self) -> tuple[str, ...]:
        """The variables that the treatment may change, each of which has an equation."""
        return (*(self.order or (*self.post_treatment, *self.mediators)), self.outcome)

    @property
    def columns(self) -> tuple[str, ...]:
        """The variables of the structural model."""
        return (self.treatment, *self.modelled, *self.covariates)

    @property
    def measured(self) -> tuple[str, ...]:
        """The table's columns that say something of a row, as those of the sampling design do not."""
        names = (*self.columns, *self.items, *self.auxiliary, *filter(None, (self.event, self.entry)))
        return tuple(name for name in names if name not in self.latent)


def written_formulas(options: FitOptions, resolve: Callable[[str], str] = str) -> dict[str, Formula]:
    return {
        resolve(name): parse_formula(equation.formula, resolve(name), resolve)
        for name, equation in options.equations.items()
        if equation.formula is not None
    }


def cluster_columns(options: FitOptions, resolve: Callable[[str], str] = str) -> list[str]:
    """List `cluster`, and then the columns after the formulas' bars."""
    varying = (each for formula in written_formulas(options, resolve).values() for each in formula.varying)
    return [*filter(None, [options.cluster]), *(name for each in varying for name in each.by)]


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


def assign_roles(options: Options, resolve: Callable[[str], str], also_read: Sequence[str] = ()) -> Roles:
    """Give each column one role. A column that only an equation reads is a covariate."""
    role_of: dict[str, str] = {}
    for role, spelling in _declared(options, resolve):
        name = resolve(spelling)
        if role_of.get(name) == role:
            raise OptionError(f"{name!r} is listed twice as {role}; list it once")
        if name in role_of:
            raise OptionError(f"{name!r} is both {role_of[name]} and {role}; give each column one role")
        role_of[name] = role
    for name in map(resolve, (*_read_by_equations(options, resolve), *also_read)):
        if role_of.setdefault(name, "a covariate") in (
            "auxiliary",
            "an event",
            "an item",
            "the instrument",
            "the cluster",
            "the weights",
            "the imputation",
        ):
            raise OptionError(
                f"{name!r} is {role_of[name]}, so no equation can read it; give each column one role"
            )

    if (
        options.moderator
        and (role := role_of.setdefault(resolve(options.moderator), "a covariate")) != "a covariate"
    ):
        raise OptionError(
            f"{options.moderator!r} is both {role} and the moderator, which must precede the treatment"
        )

    subpopulation = []
    spelt = set(map(loose, role_of))
    for name in (name for name in among_columns(options) if loose(resolve(name)) not in spelt):
        values = {None if isinstance(entry, str) else entry.get(name) for entry in options.among}
        if len(values) == 1:
            subpopulation.append(resolve(name))
        elif options.graph:
            raise OptionError(f"among compares groups of {name!r}, so the graph must have it as a variable")
        else:  # groups that are compared need terms of their own
            role_of[resolve(name)] = "a covariate"

    def having(role: str) -> tuple[str, ...]:
        return tuple(name for name in role_of if role_of[name] == role)

    for name in options.latent:
        if role_of.get(name) not in (
            "the treatment",
            "a mediator",
            "the outcome",
            "a covariate",
            "post_treatment",
        ):
            raise OptionError(
                f"latent names {name!r}, which must also be the treatment, a mediator, the outcome, a covariate "
                "or post_treatment"
            )
    if (entry := _entry(options)) and role_of.get(entry := resolve(entry), "a covariate") != "a covariate":
        raise OptionError(f"{entry!r} is both {role_of[entry]} and an entry; give each column one role")
    order, between = tuple(map(resolve, options.order)), (*having("post_treatment"), *having("a mediator"))
    if order and sorted(order) != sorted(between):
        raise OptionError(
            f"order must list each mediator and each of post_treatment once: {listing(between)}"
        )
    groupings = dict.fromkeys(v.by for f in written_formulas(options, resolve).values() for v in f.varying)
    return Roles(
        treatment=resolve(options.treatment),
        mediators=tuple(name for name in order or between if role_of[name] == "a mediator"),
        outcome=resolve(options.outcome),
        covariates=having("a covariate"),
        post_treatment=having("post_treatment"),
        auxiliary=having("auxiliary"),
        event=next(iter(having("an event")), None),
        cluster=next(iter(having("the cluster")), None),
        weights=next(iter(having("the weights")), None),
        entry=entry,
        latent={name: tuple(map(resolve, items)) for name, items in options.latent.items()},
        instrument=next(iter(having("the instrument")), None),
        order=order,
        groupings=tuple(groupings),
        strata=options.strata and resolve(options.strata),
        blocks=_blocks(options, resolve, having("a mediator")),
        subpopulation=tuple(subpopulation),
    )


def _blocks(
    options: Options, resolve: Callable[[str], str], mediators: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    blocks, free = {name: tuple(map(resolve, own)) for name, own in options.blocks.items()}, set(mediators)
    for block, names in blocks.items():
        for name in names:
            if name not in free:
                raise OptionError(
                    f"the block {block!r} has {name!r}, which is no mediator or is in another block"
                )
            free.remove(name)
    for name in free & blocks.keys():
        raise OptionError(f"{name!r} names both a block and a mediator outside it; rename the block")
    return blocks


def _entry(options: Options) -> str | None:
    return next((equation.entry for equation in options.equations.values() if equation.entry), None)


def _read_by_equations(options: Options, resolve: Callable[[str], str]) -> list[str]:
    names = [name for formula in written_formulas(options, resolve).values() for name in formula.columns]
    for name, equation in options.equations.items():
        names += parse_formula(equation.zero, resolve(name), resolve).columns if equation.zero else ()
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
