"""The values that a question names, checked against the fit: for whom, at what, and in which worlds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.effects.estimands import under
from chirho_mediation.effects.groups import MAX_SUBGROUPS, moderation_notes
from chirho_mediation.effects.policy import policy_of
from chirho_mediation.effects.readouts import Readout, choose_readouts, follow_up_range, observed_readout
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
    """A question whose names are resolved, and whose values are encoded and checked. Making one raises any refusal."""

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
        horizons = [readout.horizon for readout in self.readouts if readout.horizon]
        for horizon in horizons:
            first, last, where = follow_up_range(self.table, self.roles, self.contrasts)
            if first < horizon <= last:
                continue
            limit = f"ends at {last:g}{where}"
            if horizon <= last:
                limit = f"has rows enough in each arm only from {first:g}"
            raise OptionError(
                f"horizon={horizon:g} lies outside the follow-up, which {limit}; choose a time within it"
            )

    def _check_shift(self, shift: float) -> None:
        name = self.roles.treatment
        if self.has_levels(name) or any(equation.point_masses for equation in self.model.equations.values()):
            raise OptionError(
                f"shift needs equations that take {name!r} as a number, and these take it by level"
            )
        self.notes += shift_extrapolation(self.table[name], shift)

    def _moderated(self, question: Question) -> list[People]:
        """Return a group for each value of the moderator: everyone, with the moderator set to that value."""
        assert self.everyone is not None
        roles = self.roles
        table = self.table
        everyone = self.everyone
        name = self._name(str(question.moderator), roles.covariates, "moderator", "covariates")
        if len(question.among) > 1 or name in everyone.among:
            raise OptionError("moderator cannot go with several entries of among, or among of itself")
        self.moderator = name
        weights = table[roles.weights].values if roles.weights else None
        people = []
        for value in moderator_values(table[name], question, weights):
            setting = self._encode({name: value}, [name], "at", "covariates")
            label = f"{name}={table[name].label(setting[name])}"
            people.append(People(label, {**everyone.at, **setting}, everyone.among))
        self.notes += moderation_notes(self.model, roles, {name}, only_indirect=True)
        return people

    def _people(self, question: Question) -> list[People]:
        """Return a group for each combination of an entry of `at` and a subgroup."""
        roles = self.roles
        grouping_columns = (*roles.covariates, roles.treatment)
        groups = [self._arm(entry) if isinstance(entry, str) else entry for entry in question.among]
        if question.subgroups:
            name = self._name(
                question.subgroups, grouping_columns, "subgroups", "covariates and the treatment"
            )
            column = self.table[name]
            if len(column.distinct) > MAX_SUBGROUPS or len(groups) > 1:
                raise OptionError(
                    f"subgroups takes a column with at most {MAX_SUBGROUPS} values, and at most one entry of among; "
                    f"{column.name!r} has {column.describe_values()}. Compare values of a number with a list in at"
                )
            within = groups[0] if groups else {}
            groups = [{**within, column.name: column.label(value)} for value in column.distinct]
        if len(groups) > 1 and len(question.at) > 1:
            raise OptionError("compare either values of at or subgroups in one query, not both")
        people = []
        for at in question.at or [{}]:
            for among in groups or [{}]:
                label = label_of({**among, **at})
                encoded_at = self._encode(at, roles.covariates, "at", "covariates")
                people.append(People(label, encoded_at, self._subgroup(among, grouping_columns)))
        if len({group.label for group in people}) < len(people):
            raise OptionError("at or among lists the same entry twice")
        self.notes += moderation_notes(self.model, roles, self._modifiers(people))
        return people

    def _modifiers(self, people: list[People]) -> set[str]:
        """Return the columns by which the formulas must let the effects differ, for these groups to mean anything."""
        settings = [{**group.at, **group.among} for group in people]
        first = settings[0]
        if len(settings) == 1:
            names = set(first)
        else:  # only the columns that tell the groups apart
            names = {name for values in settings for name in values if values[name] != first.get(name)}
        names -= set(self.roles.subpopulation)
        if self.searched:
            names.discard(self.roles.treatment)
        return names

    def _arm(self, entry: str) -> dict[str, Value]:
        column = self.table[self.roles.treatment]
        if len(self.contrasts) > 1 or self.contrasts[0].is_shift:
            raise OptionError(
                f"among={entry!r} is unclear with a shift or several treated values; write {{{column.name}: value}}"
            )
        return {column.name: column.label(getattr(self.contrasts[0], entry))}

    def _subgroup(self, among: Mapping[str, Value], allowed: Collection[str]) -> dict[str, float]:
        allowed = (*allowed, *self.roles.subpopulation)
        values = self._encode(among, allowed, "among", "covariates and the treatment")
        in_subgroup = np.all([self.table[name].values == value for name, value in values.items()], axis=0)
        if not in_subgroup.any():
            raise DataError(
                f"no row has {label_of(among)}; among keeps rows with exactly these values, and at sets them"
            )
        return values

    def _world(self, treatment: Value, sees: Mapping[str, Value], fixed: Mapping[str, Value]) -> World:
        roles = self.roles

        def arm(value: Value) -> float:
            encoded = self._encode({roles.treatment: value}, [roles.treatment], "worlds", "treatment")
            return encoded[roles.treatment]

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
        """Return the allowed column that the user meant. `option` and `plural` word the refusal if there is none."""
        name = self.table.resolve(spelling)
        matches = [name] if name in allowed else [known for known in allowed if loose(known) == loose(name)]
        if len(matches) != 1:
            hint = suggestion(name, allowed, plural) if allowed else "it has none"
            raise OptionError(f"{option} names {spelling!r}, which is not among the fit's {plural}; {hint}")
        return matches[0]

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
        column = self.table[name]
        has_levels = self.has_levels(name)
        if has_levels and value not in column.distinct:
            raise OptionError(
                f"{option} cannot set {name!r} to {column.label(value)}: it has {column.describe_values()}"
            )
        regression = self.model.regressions.get(name)
        if regression and not has_levels:
            family = regression.equation.family
            is_supported = family.supports(np.array([value - regression.equation.origin]))[0]
            if not is_supported and value not in column.distinct:
                raise OptionError(
                    f"{option} cannot set {name!r} to {value:g}: its family takes {family.accepts}"
                )
        self.notes += extrapolation(column, value)

    def _check_order(self) -> None:
        roles = self.roles
        block_of = {name: number for number, members in enumerate(roles.routes.values()) for name in members}
        blocks = [block_of[name] for name in roles.mediators]
        if blocks != sorted(blocks):
            raise OptionError("ordered needs the mediators of each block to follow one another")
        for position, name in enumerate(roles.mediators):
            later = set(self.model.equations[name].parents) & set(roles.mediators[position:])
            if later:
                raise OptionError(
                    f"ordered says that {name!r} comes before {listing(sorted(later))}, but its equation reads them"
                )
