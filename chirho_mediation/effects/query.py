"""The values that a question names, checked against the fit: for whom, at what, and in which worlds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.effects.estimands import under
from chirho_mediation.effects.groups import MAX_SUBGROUPS, moderation_notes
from chirho_mediation.effects.policy import policy_of
from chirho_mediation.effects.readouts import Readout, choose_readouts, followed, observed_readout
from chirho_mediation.effects.scales import check_scale
from chirho_mediation.effects.standardize import check_standardize
from chirho_mediation.effects.world import World
from chirho_mediation.errors import DataError, NotIdentified, OptionError, listing, suggestion
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import (
    Arms,
    asks_for_first_level,
    choose_contrasts,
    extrapolation,
    is_continuous,
    label_of,
    later_arms,
    only_arms,
    shift_extrapolation,
)
from chirho_mediation.study.moderator import moderator_values
from chirho_mediation.study.question import Question, is_plan
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table, Value
from chirho_mediation.tables.names import loose


@dataclass(frozen=True)
class People:
    """Covariates set in every row, and the subgroup kept. `label` is empty for everyone as they are."""

    label: str = ""
    at: Mapping[str, float] = field(default_factory=dict)
    among: Mapping[str, float] = field(default_factory=dict)


class Outline(NamedTuple):
    """All that a question is checked against. It is known before the fit."""

    table: Table
    roles: Roles
    model: StructuralModel
    searched: bool = False  # the data chose the terms of every equation

    @classmethod
    def of(cls, fit: Fit) -> "Outline":
        return cls(fit.table, fit.roles, fit.model, fit.analysis.is_searched)

    @classmethod
    def without_equations(cls, study: Study) -> "Outline":
        return cls(study.table, study.roles, StructuralModel(study.roles.treatment, []))


class Query:
    def __init__(self, outline: Outline, question: Question) -> None:
        self.table, self.roles, self.model, self.searched = outline
        self.question = question
        self.notes: list[Note] = []
        roles = self.roles
        self.readouts = self._readouts()
        self.contrasts = self._contrasts()
        self._check_horizons()
        self.later = later_arms(self.table, question)
        for name, arms in self.later.items():
            for value in arms.values:
                self._check(name, value, "treated")
        self.policy = policy_of(question, self.table, self.contrasts)
        self.controlled = {
            label_of(values): self._encode(values, roles.mediators, "controlled", "mediators")
            for values in question.controlled
        }
        self.worlds = {
            label: self._world(world.treatment, world.sees, world.fixed)
            for label, world in question.worlds.items()
        }
        # With a moderator, the groups are its values, and `everyone` has it as it is.
        self.everyone = self._people(question.bare())[0] if question.moderator else None
        self.people = self._moderated(question) if question.moderator else self._people(question)
        self._check_identified()
        if question.ordered:
            self._check_order()
        self.notes = list(dict.fromkeys(self.notes))
        self.within_data = all(note.code != "extrapolation" for note in self.notes)

    def _readouts(self) -> list[Readout]:
        question = self.question
        column = self.table[self.roles.outcome]
        equation = self.model.equations.get(column.name)
        lacks_zero = None
        if equation is None or self.model.is_network:
            readouts = [observed_readout(self.table, column.name, question)]
            if column.distinct[0] < 0:
                lacks_zero = f"{column.name!r} has {column.describe_values()}"
        else:
            readouts = choose_readouts(equation, self.table, question)
            if not equation.traits.positive:
                lacks_zero = (
                    f"the {equation.family_name} family of {column.name!r} has none; use scale='difference', "
                    "or a family such as gamma, lognormal or poisson"
                )
        if (
            isinstance(equation, FormulaEquation)
            and equation.offset
            and asks_for_first_level(column, question)
        ):
            level = question.outcome_level
            raise OptionError(
                f"an offset for {column.name!r} cannot go with outcome_level={level!r}, since it would raise "
                f"the odds of the other level; code {level!r} as 1 and the other as 0"
            )
        readouts = check_scale(question.scale, readouts, lacks_zero)
        check_standardize(question, readouts[0])
        return readouts

    def _contrasts(self) -> list[Arms]:
        treatment = self.table[self.roles.treatment]
        if is_plan(self.question):
            contrasts = [only_arms(treatment, self.question, "a plan")]
        else:
            contrasts = choose_contrasts(treatment, self.question)
        if self.question.standardize and len(contrasts) > 1 and is_continuous(treatment):
            raise OptionError(
                "standardize gives the effect of each sd of the treatment, so it cannot go with several doses"
            )
        for value in dict.fromkeys(value for arms in contrasts for value in arms.values):
            self._check(treatment.name, value, "treated")
        if contrasts[0].is_shift:
            self._check_shift(contrasts[0].treated)
        return contrasts

    def _check_identified(self) -> None:
        sets_only_some = any(len(values) < len(self.roles.mediators) for values in self.controlled.values())
        if self.roles.mediators_confounded and (self.question.ordered or self.worlds or sets_only_some):
            raise NotIdentified(
                "in the graph, the mediators share a cause that is not adjusted for, so effects that set them apart "
                "(ordered, worlds, or controlled for only some of them) are not identified"
            )

    def dose_tag(self, arms: Arms) -> str:
        column = self.table[self.roles.treatment]
        return f"{column.name}={column.label(arms.treated)}" if len(self.contrasts) > 1 else ""

    def group_tag(self, people: People) -> str:
        return people.label if len(self.people) > 1 and people is not self.everyone else ""

    def _check_horizons(self) -> None:
        for horizon in (readout.horizon for readout in self.readouts if readout.horizon):
            first, last, where = followed(self.table, self.roles, self.contrasts)
            if not first < horizon <= last:
                side = (
                    f"ends at {last:g}{where}"
                    if horizon > last
                    else f"has rows enough in each arm only from {first:g}"
                )
                raise OptionError(
                    f"horizon={horizon:g} lies outside the follow-up, which {side}; choose a time within it"
                )

    def _check_shift(self, shift: float) -> None:
        name = self.roles.treatment
        if self.has_levels(name) or any(equation.point_masses for equation in self.model.equations.values()):
            raise OptionError(
                f"shift needs equations that take {name!r} as a number, and these take it by level"
            )
        self.notes += shift_extrapolation(self.table[name], shift)

    def _moderated(self, question: Question) -> list[People]:
        assert self.everyone is not None
        roles, table, rest = self.roles, self.table, self.everyone
        name = self._name(str(question.moderator), roles.covariates, "moderator", "covariates")
        if len(question.among) > 1 or name in rest.among:
            raise OptionError("moderator cannot go with several entries of among, or among of itself")
        self.moderator, people = name, []
        for value in moderator_values(
            table[name], question, table[roles.weights].values if roles.weights else None
        ):
            own = self._encode({name: value}, [name], "at", "covariates")
            people.append(People(f"{name}={table[name].label(own[name])}", {**rest.at, **own}, rest.among))
        self.notes += moderation_notes(self.model, roles, {name}, only_indirect=True)
        return people

    def _people(self, question: Question) -> list[People]:
        roles, table = self.roles, self.table
        before = (*roles.covariates, roles.treatment)
        groups = [self._arm(entry) if isinstance(entry, str) else entry for entry in question.among]
        if question.subgroups:
            column = table[
                self._name(question.subgroups, before, "subgroups", "covariates and the treatment")
            ]
            if len(column.distinct) > MAX_SUBGROUPS or len(groups) > 1:
                raise OptionError(
                    f"subgroups takes a column with at most {MAX_SUBGROUPS} values, and at most one entry of among; "
                    f"{column.name!r} has {column.describe_values()}. Compare values of a number with a list in at"
                )
            groups = [{**(groups or [{}])[0], column.name: column.label(value)} for value in column.distinct]
        if len(groups) > 1 and len(question.at) > 1:
            raise OptionError("compare either values of at or subgroups in one query, not both")
        people = []
        for at in question.at or [{}]:
            for among in groups or [{}]:
                label = label_of({**among, **at})
                people.append(
                    People(
                        label,
                        self._encode(at, roles.covariates, "at", "covariates"),
                        self._subgroup(among, before),
                    )
                )
        if len({person.label for person in people}) < len(people):
            raise OptionError("at or among lists the same entry twice")
        chosen = [{**person.at, **person.among} for person in people]
        # Of several groups, it is what tells them apart that must be able to move the paths.
        names = {n for values in chosen for n in values if len(chosen) == 1 or values[n] != chosen[0].get(n)}
        names -= set(roles.subpopulation)
        names -= {roles.treatment} if self.searched else set()
        self.notes += moderation_notes(self.model, roles, names)
        return people

    def _arm(self, entry: str) -> dict[str, Value]:
        column = self.table[self.roles.treatment]
        if len(self.contrasts) > 1 or self.contrasts[0].is_shift:
            raise OptionError(
                f"among={entry!r} is unclear with a shift or several treated values; write {{{column.name}: value}}"
            )
        return {column.name: column.label(getattr(self.contrasts[0], entry))}

    def _subgroup(self, among: Mapping[str, Value], allowed: Collection[str]) -> dict[str, float]:
        picking = self.roles.subpopulation
        values = self._encode(among, (*allowed, *picking), "among", "covariates and the treatment")
        if not np.all([self.table[name].values == value for name, value in values.items()], axis=0).any():
            raise DataError(
                f"no row has {label_of(among)}; among keeps rows with exactly these values, and at sets them"
            )
        return values

    def _world(self, treatment: Value, sees: Mapping[str, Value], fixed: Mapping[str, Value]) -> World:
        roles = self.roles

        def arm(value: Value) -> float:
            return self._encode({roles.treatment: value}, [roles.treatment], "worlds", "treatment")[
                roles.treatment
            ]

        but = {
            self._name(name, roles.modelled, "sees", "variables with equations"): arm(x)
            for name, x in sees.items()
        }
        held = self._encode(fixed, roles.modelled[:-1], "fixed", "mediators")
        return replace(under(roles, arm(treatment), but), fixed=tuple(held.items()))

    def _encode(
        self, values: Mapping[str, Value], allowed: Collection[str], option: str, plural: str
    ) -> dict[str, float]:
        encoded = {}
        for spelling, value in values.items():
            name = self._name(spelling, allowed, option, plural)
            encoded[name] = self.table[name].encode(value, f"{option}: {name}")
            self._check(name, encoded[name], option)
        return encoded

    def _name(self, spelling: str, allowed: Collection[str], option: str, plural: str) -> str:
        name = self.table.resolve(spelling)
        alike = [name] if name in allowed else [known for known in allowed if loose(known) == loose(name)]
        if len(alike) != 1:
            hint = suggestion(name, allowed, plural) if allowed else "it has none"
            raise OptionError(f"{option} names {spelling!r}, which is not among the fit's {plural}; {hint}")
        return alike[0]

    def has_levels(self, name: str) -> bool:
        """Whether the equations know only the observed values of a variable."""
        equations = self.model.equations
        by_arm = name == self.roles.treatment and any(equation.arms for equation in equations.values())
        by_level = any(
            f.levels and f.columns == (name,) for equation in equations.values() for f in equation.factors
        )
        return by_arm or by_level or bool(name in equations and equations[name].support)

    def _check(self, name: str, value: float, option: str) -> None:
        """Refuse a value that the variable or the equations cannot take, and mark one beyond the data."""
        column, has_levels = self.table[name], self.has_levels(name)
        own = self.model.regressions.get(name)
        if has_levels and value not in column.distinct:
            raise OptionError(
                f"{option} cannot set {name!r} to {column.label(value)}: it has {column.describe_values()}"
            )
        if (
            own
            and not has_levels
            and not own.equation.family.supports(np.array([value - own.equation.origin]))[0]
            and value not in column.distinct
        ):
            raise OptionError(
                f"{option} cannot set {name!r} to {value:g}: its family takes {own.equation.family.accepts}"
            )
        self.notes += extrapolation(column, value)

    def _check_order(self) -> None:
        roles = self.roles
        place = {name: n for n, members in enumerate(roles.routes.values()) for name in members}
        if (places := [place[name] for name in roles.mediators]) != sorted(places):
            raise OptionError("ordered needs the mediators of each block to follow one another")
        for position, name in enumerate(roles.mediators):
            if later := set(self.model.equations[name].parents) & set(roles.mediators[position:]):
                raise OptionError(
                    f"ordered says that {name!r} comes before {listing(sorted(later))}, but its equation reads them"
                )
