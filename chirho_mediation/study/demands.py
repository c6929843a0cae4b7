"""What a question demands of the default equations.

The equations see the question only through its `Demands`. So two questions with equal demands can share a fit, and an
answer does not depend on which questions came before it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import MediationError
from chirho_mediation.numerics.knots import knots_of, natural_basis
from chirho_mediation.study.contrast import MAX_ARMS, Arms, choose_contrasts, has_arms
from chirho_mediation.study.moderator import is_coded
from chirho_mediation.study.question import Question
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.tables.names import loose

ROWS_A_LEVEL = 40  # that a group needs, to have paths of its own
MAX_GROUP_LEVELS = 20  # a numeric covariate with more values enters as a number
KNOTS_OF_ONE_BEND = 3


class GroupDemands(NamedTuple):
    columns: frozenset[tuple[str, ...]] = frozenset()  # the covariates that together pick a group
    as_levels: frozenset[str] = frozenset()
    as_numbers: frozenset[str] = frozenset()  # those that are set to a value which no row has


@dataclass(frozen=True)
class Demands:
    treatments_by_level: tuple[str, ...] = ()  # those whose few whole numbers enter as levels
    moderator: str | None = None
    moderator_by_level: bool = False
    needs_chain: bool = False  # it sets some mediators apart from the others
    item_reliabilities: Mapping[str, float] = field(default_factory=dict)  # of latent variables with one item
    has_reliability: bool = False  # a mismeasured variable must be gaussian, and has no cluster mean
    # The rest concern only the search for terms.
    groups: GroupDemands = field(default_factory=GroupDemands)
    dose: float | None = None  # the largest change in a continuous treatment
    compares_doses: bool = False  # it sets a continuous treatment to values, and does not shift it
    needs_dose_curve: bool = False  # a line would give those doses' difference mostly from rows far from them
    least_settings: Mapping[str, float] = field(default_factory=dict)  # the least that a mediator is set to
    sets_a_mediator: bool = False  # as the four-way split does, which asks about treatment x mediator

    @property
    def modifiers(self) -> frozenset[str]:
        """The covariates at whose values the effects are asked for."""
        return frozenset(filter(None, [self.moderator])).union(*self.groups.columns)

    def without_search(self) -> "Demands":
        return replace(
            self,
            groups=GroupDemands(),
            dose=None,
            compares_doses=False,
            needs_dose_curve=False,
            least_settings={},
            sets_a_mediator=False,
        )


def demands_of(question: Question, roles: Roles, table: Table) -> Demands:
    """A name or a value that is wrong is left for the question's own checks to refuse."""
    treatment = table[roles.treatment]
    contrasts = choose_contrasts(treatment, question)
    moderator = next(iter(_covariates([question.moderator or ""], roles, table)), None)
    largest_change = max(abs(arms.treated - arms.control) for arms in contrasts)
    compares_doses = not (has_arms(treatment) or contrasts[0].is_shift)
    return Demands(
        treatments_by_level=_treatments_by_level(contrasts, roles, table),
        moderator=moderator,
        moderator_by_level=moderator is not None and is_coded(table[moderator], question),
        needs_chain=len(roles.mediators) > 1 and _sets_mediators_apart(question, roles),
        item_reliabilities=item_reliabilities(question, roles, table),
        has_reliability=bool(question.reliability),
        groups=_groups(question, moderator, roles, table),
        dose=None if has_arms(treatment) else largest_change or 1.0,
        compares_doses=compares_doses,
        needs_dose_curve=compares_doses and _turns_on_a_bend(treatment, contrasts),
        least_settings=_least_settings(question, roles, table),
        sets_a_mediator=bool(question.controlled),
    )


def item_reliabilities(question: Question, roles: Roles, table: Table) -> dict[str, float]:
    """A latent variable with one item takes its reliability from the question."""
    stated = question.reliability
    if isinstance(stated, dict):
        by_name = {table.resolve(name): value for name, value in stated.items()}
    elif stated and len(roles.mediators) == 1:
        by_name = {roles.mediators[0]: stated}
    else:
        by_name = {}
    return {name: value for name, value in by_name.items() if len(roles.latent.get(name, ())) == 1}


def _treatments_by_level(contrasts: Sequence[Arms], roles: Roles, table: Table) -> tuple[str, ...]:
    """List the treatments with a few whole numbers. Levels suit both arms and doses, and a slope suits only doses."""
    if contrasts[0].is_shift:
        return ()
    named = {roles.treatment: {value for arms in contrasts for value in arms.values}}
    columns = [table[name] for name in (roles.treatment, *roles.later_treatments)]
    return tuple(
        column.name
        for column in columns
        if column.kind == "number"
        and 2 < len(column.distinct) <= MAX_ARMS
        and not (column.distinct % 1).any()
        and named.get(column.name, set()) <= set(column.distinct)
    )


def _turns_on_a_bend(treatment: Column, contrasts: Sequence[Arms]) -> bool:
    """Whether allowing for one bend would more than triple the variance of a difference between the doses."""
    seen = treatment.values[~treatment.gaps]
    treated, control = np.array([(arms.treated, arms.control) for arms in contrasts], float).T
    by_line = (treated - control) ** 2 / seen.var()

    knots = knots_of("rcs", seen, KNOTS_OF_ONE_BEND)
    basis = natural_basis(seen, knots)
    differences = natural_basis(treated, knots) - natural_basis(control, knots)
    by_curve = np.sum(differences * np.linalg.solve(basis @ basis.T / len(seen), differences), 0)
    return bool(np.any(by_curve > 3 * by_line))


def _sets_mediators_apart(question: Question, roles: Roles) -> bool:
    sets_only_some = any(len(values) < len(roles.mediators) for values in question.controlled)
    refits_one = question.rho or question.rho_prior or question.reliability
    return bool(question.ordered or question.worlds or sets_only_some or refits_one)


def _groups(question: Question, moderator: str | None, roles: Roles, table: Table) -> GroupDemands:
    as_numbers = set()
    if question.moderator:  # the default formulas have its products from the start
        if moderator and not is_coded(table[moderator], question):
            as_numbers.add(moderator)
        question = question.bare()
    columns = set()
    for at in question.at or [{}]:
        for among in question.among or [{}]:
            names = [*at, *(() if isinstance(among, str) else among), *filter(None, [question.subgroups])]
            columns.add(tuple(sorted(set(_covariates(names, roles, table)))))
        for spelling, value in at.items():
            for name in _covariates([spelling], roles, table):
                with suppress(MediationError):
                    if table[name].encode(value, "at") not in table[name].distinct:
                        as_numbers.add(name)
    most_levels = min(max(len(table) // ROWS_A_LEVEL, MAX_ARMS), MAX_GROUP_LEVELS)
    with_few_values = {
        name
        for names in columns
        for name in names
        if not table[name].levels and 2 < len(table[name].distinct) <= most_levels
    }
    return GroupDemands(
        frozenset(columns - {()}), frozenset(with_few_values - as_numbers), frozenset(as_numbers)
    )


def _covariates(spellings: Iterable[str], roles: Roles, table: Table) -> Iterator[str]:
    for name in map(table.resolve, filter(None, spellings)):
        if name in roles.covariates:
            yield name
        else:
            yield from (covariate for covariate in roles.covariates if loose(covariate) == loose(name))


def _least_settings(question: Question, roles: Roles, table: Table) -> dict[str, float]:
    """Return the lowest value that each mediator is set to, if that lies below its observed range.

    A value within the range is possible in any family that suits the data, and so demands nothing.
    """
    least: dict[str, float] = {}
    settings = [*question.controlled, *(world.fixed for world in question.worlds.values())]
    by_spelling = {loose(name): name for name in roles.modelled[:-1]} if settings else {}
    for setting in settings:
        for spelling, value in setting.items():
            name = by_spelling.get(loose(spelling))
            if name is None:
                continue
            with suppress(MediationError):
                number = table[name].encode(value, "controlled")
                if number < least.get(name, table[name].distinct[0]):
                    least[name] = number
    return least
