"""Default equations with the curves, products and levels that the data call for.

A term that one equation needs goes to them all: a confounder that is too weak to show in one of them still biases it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chirho_mediation.defaults.equations.plan import default_family
from chirho_mediation.defaults.terms.additions import Addition, Columns, by_level, extended
from chirho_mediation.defaults.terms.candidates import Parents
from chirho_mediation.defaults.terms.cluster_terms import with_slopes
from chirho_mediation.defaults.terms.mediators import (
    arms_lie_apart,
    curve_origin,
    curves_in,
    on_log_scale,
    shape_matters,
    with_hurdle,
    with_observed_noise,
)
from chirho_mediation.defaults.terms.proportional import with_time_varying
from chirho_mediation.defaults.terms.room import Room
from chirho_mediation.defaults.terms.sample import Sample, thinned
from chirho_mediation.defaults.terms.search import Search, Tested, p_words
from chirho_mediation.defaults.terms.written import entry
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Categorical
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import has_arms
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import quote

MAX_SHARED_PRODUCTS = 4  # mediators
AMONG_COMPLIERS = (
    50  # divides the thresholds, since the tests take the rows' chances of being compliers as known
)


class Selection:
    def __init__(self, analysis: Analysis, reasons: Sequence[str] = ()) -> None:
        """It starts from the analysis's equations. `reasons` explain any terms that they have taken already."""
        self.analysis = analysis
        self.plans = {plan.column: plan for plan in analysis.equations}
        self.stated = analysis.stated
        self.demands = analysis.demands
        self.roles = analysis.roles
        self.whole = analysis.table
        self.reasons = list(reasons)
        self.table, self.sampling = thinned(self.whole, analysis.study.sampling)
        self.added: dict[str, tuple[EquationPlan, list[Addition]]] = {}  # each with its plan before any
        self.named: dict[str, Addition] = {}  # what each reason speaks of, if that is an addition
        treatment = self.whole[self.roles.treatment]
        self.is_discrete = has_arms(treatment)
        self.room = Room(self.whole, treatment.name if self.is_discrete else None, self.sample)

    def choose(self, strictness: float = 1.0) -> tuple[tuple[EquationPlan, ...], list[Note]]:
        """`strictness` divides the threshold of every test."""
        names = [name for name, plan in self.plans.items() if plan.flexible]
        if not names:
            return tuple(self.plans.values()), []
        strictness *= AMONG_COMPLIERS if self.roles.instrument else 1
        self._add_for_groups(names)
        if not (self.is_discrete or self.roles.treatment in self.roles.latent):
            self._add(names, [Addition((self.roles.treatment,), "small")], "it is a dose")
        measured = [
            name
            for name in self.roles.modelled[:-1]
            if name not in (*self.roles.latent, *self.roles.placeholders)
        ]
        for name in measured:
            self._shape_mediator(name)
        self._take(
            names, self._search([*self._propensity(), *(self.plans[name] for name in names)], strictness)
        )
        for name in measured:
            self._fit_distribution(name, strictness)
        if (outcome := self.roles.outcome) in names and self.plans[outcome].times:
            self.plans[outcome], reasons = with_time_varying(self.sample(self.plans[outcome]))
            self.reasons += reasons
        for name in reversed(names) if self.stated.cluster else ():
            sample = self.sample(self.plans[name])
            self.plans[name], reasons = with_slopes(sample, self.stated, self.roles, self.plans.values())
            self.reasons += reasons
        for name in (name for name in self.added if not self.room.allows_variances(self.plans[name])):
            self.plans[name] = replace(self.plans[name], variance_by_arm=False)
        reasons = [reason for reason in self.reasons if not self._is_replaced(self.named.get(reason))]
        finding = f"The default equations took these: {'; '.join(reasons)}."
        note = Note("terms_added", finding, f"equations={self.entries(self.plans)}")
        return tuple(self.plans.values()), [note] if reasons else []

    def _is_replaced(self, addition: Addition | None) -> bool:
        """A curve goes from an equation that later takes its column by level."""
        if addition is None or addition.shape in ("line", "levels"):
            return False
        return all(
            addition.columns[-1] in by_level(self.plans[name].formula)
            for name, (_, additions) in self.added.items()
            if addition in additions
        )

    def _fit_distribution(self, name: str, strictness: float) -> None:
        plan, outcome = self.plans[name], self.plans[self.roles.outcome]
        given = self.stated.equations.get(name)
        if shape_matters(name, self.plans.values()) and (
            hurdle := with_hurdle(plan, self.demands, self.whole)
        ):
            self.plans[name] = hurdle
            self.reasons.append(
                f"a hurdle for {name} (it is often 0, and does not act along a straight line)"
            )
            self.mend([name], strictness)
        elif given and outcome.flexible and curves_in(outcome, name):
            self.plans[name] = with_observed_noise(plan, given, self.whole[self.roles.treatment], self.whole)

    def mend(self, names: Sequence[str], strictness: float) -> list[Tested]:
        """Add to these equations what their own residuals call for, and return that."""
        return self._take(names, self._search([self.plans[name] for name in names], strictness))

    def _search(self, plans: Iterable[EquationPlan], strictness: float) -> Iterator[Tested]:
        complete = Columns(self.table, self.table.observed(self.roles.columns))
        for plan in (plan for plan in plans if plan.column not in self.roles.placeholders):
            sample, among = (
                self.sample(plan),
                len(self.plans) - 1 if plan.column in self.roles.modelled[:-1] else 1,
            )
            if sample.is_usable:
                columns = complete if np.array_equal(sample.rows, complete.rows) else None
                yield from Search(sample, self.parents(plan), strictness * among, columns).admitted()

    def _take(self, names: Sequence[str], found: Iterable[Tested]) -> list[Tested]:
        return [
            test
            for test in sorted(found, key=lambda test: test.p_value / test.threshold)
            if self._add(
                names,
                self._shared(test.addition),
                f"seen in {test.equation}, {p_words(test.p_value)}",
                test.equation,
            )
        ]

    def sample(self, plan: EquationPlan) -> Sample:
        return Sample(plan, self.table, self.sampling)

    def parents(self, plan: EquationPlan) -> Parents:
        roles, read = self.roles, plan.formula.own_columns
        origins = {
            name: curve_origin(p, self.demands, self.whole) for name, p in self.plans.items() if name in read
        }
        return Parents(
            roles.treatment if roles.treatment in read else None,
            [name for name in roles.modelled if name in read and name not in roles.placeholders],
            [name for name in roles.covariates if name in read],
            plan.column == roles.outcome,
            self.stated.interaction is not False,
            {name: origin for name, origin in origins.items() if origin is not None},
            self.demands.groups.as_numbers,
            roles.latent,
        )

    def _shared(self, addition: Addition) -> list[Addition]:
        """A covariate that changes one path is taken to change the others."""
        roles = self.roles
        covariates = [name for name in addition.columns if name in roles.covariates]
        if len(covariates) != 1 or len(addition.columns) == 1:
            return [addition]
        causes = (roles.treatment, *(roles.mediators if len(roles.mediators) <= MAX_SHARED_PRODUCTS else ()))
        return [addition, *(Addition((cause, *covariates)) for cause in causes)]

    def _suits(self, addition: Addition, name: str, seen_in: str | None) -> bool:
        """What reads a mediator goes only to the outcome, and to the equation that called for it."""
        reads_mediator = any(column in self.roles.modelled for column in addition.columns)
        readable = set(addition.columns) <= set(self.plans[name].formula.own_columns)
        return readable and (not reads_mediator or name in (seen_in, self.roles.outcome))

    def entries(self, names: Iterable[str]) -> dict[str, Any]:
        """Write equations as the option `equations` takes them."""
        items = {
            name: equation.model_dump(exclude_defaults=True, mode="json")
            for name, equation in self.stated.equations.items()
            if name in self.roles.items
        }
        return {name: entry(self.plans[name], self.stated) for name in names} | items

    def _add(
        self,
        names: Sequence[str],
        additions: Sequence[Addition],
        why: str,
        seen_in: str | None = None,
        must: bool = False,
    ) -> bool:
        """The first addition is the one that was called for, and the others go with it."""
        taken = []
        for name in names:
            for addition in (
                each for each in additions if self._suits(each, name, name if must else seen_in)
            ):
                start, earlier = self.added.get(name, (self.plans[name], []))
                plan = replace(
                    self.plans[name], formula=extended(start, [*earlier, addition], self.whole).formula
                )
                if plan.formula != self.plans[name].formula and (
                    must or self.room.allows(plan, self.plans[name])
                ):
                    self.plans[name] = plan
                    self.added[name] = start, [*earlier, addition]
                    taken.append(addition)
        if additions[0] in taken:
            self._name(additions[0], why)
        else:
            for addition in taken:
                self._name(addition, f"in place of a term {why}" if seen_in else why)
        return bool(taken)

    def _name(self, addition: Addition, why: str) -> None:
        if not any(reason.startswith(f"{addition} (") for reason in self.reasons):
            self.reasons.append(f"{addition} ({why})")
            self.named[self.reasons[-1]] = addition

    def _add_for_groups(self, names: Sequence[str]) -> None:
        treatment, between = self.roles.treatment, self.roles.modelled[:-1]
        why = "effects were asked for by group"
        for columns in sorted(self.demands.groups.columns):
            paths = [(treatment,), *((name,) for name in between)]
            products = [Addition((*path, *columns)) for path in paths]
            levels = [
                Addition((name,), "levels") for name in columns if name in self.demands.groups.as_levels
            ]
            self._add(names, [*products, *levels], why, must=True)
            if self.stated.interaction is not False and self.roles.outcome in names:
                crossed = [Addition((treatment, name, *columns)) for name in self.roles.mediators]
                self._add([self.roles.outcome], crossed, why, must=True)

    def _shape_mediator(self, name: str) -> None:
        treatment, outcome, column = self.roles.treatment, self.plans[self.roles.outcome], self.whole[name]
        sample = self.sample(self.plans[name])
        if not sample.is_usable or sample.plan.point_masses or column.levels or len(column.distinct) <= 5:
            return
        arm = sample.values.get(treatment, np.zeros(sample.count)) * self.is_discrete
        if plan := on_log_scale(sample, arm, self.analysis):
            self.plans[name] = plan
            self.reasons.append(f"a log scale for {name} (its spread grows with its mean)")
        if (
            outcome.flexible
            and treatment in sample.plan.formula.columns
            and arms_lie_apart(sample, self.plans[name], treatment, self.demands.dose)
        ):
            curve = Addition((name,), "large", self.parents(outcome).origins.get(name))
            self._add([outcome.column], [curve], f"it differs widely with {treatment}")

    def _propensity(self) -> list[EquationPlan]:
        """A model of the treatment, which shows how the covariates confound."""
        column = self.whole[self.roles.treatment]
        read = {name for plan in self.plans.values() for name in plan.formula.own_columns}
        levels = set().union(*(by_level(plan.formula) for plan in self.plans.values()))
        terms = [f"C({quote(c)})" if c in levels else quote(c) for c in self.roles.covariates if c in read]
        if not terms:
            return []
        family = Categorical if self.is_discrete and len(column.distinct) > 2 else default_family(column)
        return [
            EquationPlan(
                column.name, parse_formula(" + ".join(terms), column.name, self.whole.resolve), family
            )
        ]
