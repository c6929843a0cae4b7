"""What a question asks of the default equations: above all, that each group which it names has paths of its own."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import MediationError
from chirho_mediation.families.family import Family
from chirho_mediation.spec.contrast import MAX_ARMS
from chirho_mediation.spec.moderator import is_coded
from chirho_mediation.spec.options import Question
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose

ROWS_A_LEVEL = 40
MAX_LEVELS = 20


class Groups(NamedTuple):
    columns: frozenset[tuple[str, ...]]  # the covariates that together pick a group
    as_levels: frozenset[str]
    as_numbers: frozenset[str]  # those that are set to a value which no row has

    def within(self, other: "Groups") -> bool:
        return all(own <= theirs for own, theirs in zip(self, other, strict=True))


def named_groups(question: Question, roles: Roles, table: Table) -> Groups:
    """A name or a value that is wrong is left for the question's own checks to refuse."""
    columns, between = set(), set()
    if question.moderator:  # the default formulas have its products from the start
        between = {
            name for name in _covariates([question.moderator], roles) if not is_coded(table[name], question)
        }
        question = question.bare()
    for at in question.at or [{}]:
        for among in question.among or [{}]:
            names = [*at, *(() if isinstance(among, str) else among), *filter(None, [question.subgroups])]
            columns.add(tuple(sorted(set(_covariates(names, roles)))))
        for spelling, value in at.items():
            for column in (table[name] for name in _covariates([spelling], roles)):
                with suppress(MediationError):
                    between |= set() if column.encode(value, "at") in column.distinct else {column.name}
    most = min(max(len(table) // ROWS_A_LEVEL, MAX_ARMS), MAX_LEVELS)
    few = {
        name
        for names in columns
        for name in names
        if not table[name].levels and 2 < len(table[name].distinct) <= most
    }
    return Groups(frozenset(columns - {()}), frozenset(few - between), frozenset(between))


def _covariates(names: Collection[str], roles: Roles) -> Iterator[str]:
    for name in names:
        yield from (
            [name] if name in roles.covariates else (c for c in roles.covariates if loose(c) == loose(name))
        )


def allows_family(
    question: Question, table: Table, mediator: str, family: type[Family], origin: float
) -> bool:
    """A reliability is that of a gaussian mediator, and the family must produce every value that it is set to."""
    least = least_setting(question, table, mediator) - origin
    return not question.reliability and bool(family.supports(np.array([least]))[0])


def least_setting(question: Question, table: Table, mediator: str) -> float:
    """The least value that the question sets the mediator to, or infinity."""
    settings = [*question.controlled, *(world.fixed for world in question.worlds.values())]
    values = [
        value for setting in settings for name, value in setting.items() if loose(name) == loose(mediator)
    ]
    return min((table[mediator].encode(value, "controlled") for value in values), default=float("inf"))
