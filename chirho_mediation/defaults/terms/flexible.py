"""Default equations with the curves, products and levels that the data call for.

A term that one equation needs goes to them all: a confounder that is too weak to show in one of them still biases it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chirho_mediation.defaults.equations.plan import default_family
from chirho_mediation.defaults.terms.additions import Addition, Columns, by_level, extended, written_factor
from chirho_mediation.defaults.terms.candidates import Parents
from chirho_mediation.defaults.terms.cluster_terms import with_slopes
from chirho_mediation.defaults.terms.column_budget import ColumnBudget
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
from chirho_mediation.defaults.terms.sample import Sample, thinned
from chirho_mediation.defaults.terms.search import Search, Tested, p_words
from chirho_mediation.defaults.terms.written import entry
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Categorical
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import has_arms
from chirho_mediation.study.formula.parse import parse_formula

MAX_SHARED_PRODUCTS = 4  # with more mediators, a covariate's product with one is not given to the others
# Divides the thresholds, since the tests take the rows' chances of being compliers as known.
COMPLIER_STRICTNESS = 50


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
        self.budget = ColumnBudget(self.whole, treatment.name if self.is_discrete else None, self.sample)

    def choose(self, strictness: float = 1.0) -> tuple[tuple[EquationPlan, ...], list[Note]]:
        """`strictness` divides the threshold of every test."""
        names = [name for name, plan in self.plans.items() if plan.flexible]
        if not names:
            return tuple(self.plans.values()), []
        if self.roles.instrument:
            strictness *= COMPLIER_STRICTNESS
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
        searched = [*self._propensity(), *(self.plans[name] for name in names)]
        self._take(names, self._search(searched, strictness))
        for name in measured:
            self._fit_distribution(name, strictness)
        if self.roles.outcome in names:
            self._add_time_varying_effects()
        if self.stated.cluster:
            self._add_varying_slopes(names)
        for name in self.added:
            if not self.budget.allows_variances(self.plans[name]):
                self.plans[name] = replace(self.plans[name], variance_by_arm=False)

        reasons = [reason for reason in self.reasons if not self._is_replaced(self.named.get(reason))]
        finding = f"The default equations took these: {'; '.join(reasons)}."
        note = Note("terms_added", finding, f"equations={self.entries(self.plans)}")
        return tuple(self.plans.values()), [note] if reasons else []

    def _add_time_varying_effects(self) -> None:
        outcome = self.roles.outcome
        if self.plans[outcome].times:
            self.plans[outcome], reasons = with_time_varying(self.sample(self.plans[outcome]))
            self.reasons += reasons

    def _add_varying_slopes(self, names: Sequence[str]) -> None:
        """The last equation goes first, because a slope that varies there calls for one in the mediator's."""
        for name in reversed(names):
            sample = self.sample(self.plans[name])
            self.plans[name], reasons = with_slopes(sample, self.stated, self.roles, self.plans.values())
            self.reasons += reasons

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
        plan = self.plans[name]
        outcome = self.plans[self.roles.outcome]
        given = self.stated.equations.get(name)
        hurdle = None
        if shape_matters(name, self.plans.values()):
            hurdle = with_hurdle(plan, self.demands, self.whole)
        if hurdle:
            self.plans[name] = hurdle
            self.reasons.append(
                f"a hurdle for {name} (it is often 0, and does not act along a straight line)"
            )
            self.add_missing_terms([name], strictness)
        elif given and outcome.flexible and curves_in(outcome, name):
            self.plans[name] = with_observed_noise(plan, given, self.whole[self.roles.treatment], self.whole)

    def add_missing_terms(self, names: Sequence[str], strictness: float) -> list[Tested]:
        """Add to these equations what their own residuals call for, and return that."""
        return self._take(names, self._search([self.plans[name] for name in names], strictness))

    def _search(self, plans: Iterable[EquationPlan], strictness: float) -> Iterator[Tested]:
        complete = Columns(self.table, self.table.observed(self.roles.columns))
        mediators = self.roles.modelled[:-1]
        for plan in plans:
            if plan.column in self.roles.placeholders:
                continue
            sample = self.sample(plan)
            if not sample.is_usable:
                continue
            # The mediators' equations share one threshold between them.
            equations = len(self.plans) - 1 if plan.column in mediators else 1
            columns = complete if np.array_equal(sample.rows, complete.rows) else None
            yield from Search(sample, self.parents(plan), strictness * equations, columns).admitted()

    def _take(self, names: Sequence[str], admitted: Iterable[Tested]) -> list[Tested]:
        """Add what was admitted to these equations, the clearest first. Return the tests that changed any."""
        taken = []
        for test in sorted(admitted, key=lambda test: test.p_value / test.threshold):
            why = f"seen in {test.equation}, {p_words(test.p_value)}"
            if self._add(names, self._with_parallel_products(test.addition), why, test.equation):
                taken.append(test)
        return taken

    def sample(self, plan: EquationPlan) -> Sample:
        return Sample(plan, self.table, self.sampling)

    def parents(self, plan: EquationPlan) -> Parents:
        roles = self.roles
        read = plan.formula.row_level_columns
        origins = {
            name: curve_origin(parent, self.demands, self.whole)
            for name, parent in self.plans.items()
            if name in read
        }
        return Parents(
            treatment=roles.treatment if roles.treatment in read else None,
            mediators=[name for name in roles.modelled if name in read and name not in roles.placeholders],
            covariates=[name for name in roles.covariates if name in read],
            of_outcome=plan.column == roles.outcome,
            interaction=self.stated.interaction is not False,
            origins={name: origin for name, origin in origins.items() if origin is not None},
            as_numbers=self.demands.groups.as_numbers,
            latent=roles.latent,
        )

    def _with_parallel_products(self, addition: Addition) -> list[Addition]:
        """A covariate that changes one path is taken to change the others."""
        roles = self.roles
        covariates = [name for name in addition.columns if name in roles.covariates]
        if len(covariates) != 1 or len(addition.columns) == 1:
            return [addition]
        causes = [roles.treatment]
        if len(roles.mediators) <= MAX_SHARED_PRODUCTS:
            causes += roles.mediators
        return [addition, *(Addition((cause, *covariates)) for cause in causes)]

    def _suits(self, addition: Addition, name: str, seen_in: str | None) -> bool:
        """What reads a mediator goes only to the outcome, and to the equation that called for it."""
        reads_mediator = any(column in self.roles.modelled for column in addition.columns)
        readable = set(addition.columns) <= set(self.plans[name].formula.row_level_columns)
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
        required: bool = False,
    ) -> bool:
        """Add to the named equations, and say whether any changed.

        The first addition is the one that was called for, and the others go with it. Those that are `required` go in
        however few the rows are.
        """
        taken = []
        for name in names:
            for addition in additions:
                if not self._suits(addition, name, name if required else seen_in):
                    continue
                current = self.plans[name]
                original, earlier = self.added.get(name, (current, []))
                formula = extended(original, [*earlier, addition], self.whole).formula
                plan = replace(current, formula=formula)
                if formula != current.formula and (required or self.budget.allows(plan, current)):
                    self.plans[name] = plan
                    self.added[name] = original, [*earlier, addition]
                    taken.append(addition)
        if additions[0] in taken:
            self._give_reason(additions[0], why)
        else:
            for addition in taken:
                self._give_reason(addition, f"in place of a term {why}" if seen_in else why)
        return bool(taken)

    def _give_reason(self, addition: Addition, why: str) -> None:
        if not any(reason.startswith(f"{addition} (") for reason in self.reasons):
            self.reasons.append(f"{addition} ({why})")
            self.named[self.reasons[-1]] = addition

    def _add_for_groups(self, names: Sequence[str]) -> None:
        treatment = self.roles.treatment
        causes = [treatment, *self.roles.modelled[:-1]]
        why = "effects were asked for by group"
        for columns in sorted(self.demands.groups.columns):
            products = [Addition((cause, *columns)) for cause in causes]
            levels = [
                Addition((name,), "levels") for name in columns if name in self.demands.groups.as_levels
            ]
            self._add(names, [*products, *levels], why, required=True)
            if self.stated.interaction is not False and self.roles.outcome in names:
                crossed = [Addition((treatment, name, *columns)) for name in self.roles.mediators]
                self._add([self.roles.outcome], crossed, why, required=True)

    def _shape_mediator(self, name: str) -> None:
        """Give a mediator a log scale, and the outcome a curve in it, where its own distribution calls for them."""
        treatment = self.roles.treatment
        outcome = self.plans[self.roles.outcome]
        column = self.whole[name]
        sample = self.sample(self.plans[name])
        if not sample.is_usable or sample.plan.point_masses or column.levels or len(column.distinct) <= 5:
            return
        arm = np.zeros(sample.count)
        if self.is_discrete and treatment in sample.values:
            arm = sample.values[treatment]
        logged = on_log_scale(sample, arm, self.analysis)
        if logged:
            self.plans[name] = logged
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
        read = {name for plan in self.plans.values() for name in plan.formula.row_level_columns}
        levels = set().union(*(by_level(plan.formula) for plan in self.plans.values()))
        terms = [written_factor(name, levels) for name in self.roles.covariates if name in read]
        if not terms:
            return []
        family = Categorical if self.is_discrete and len(column.distinct) > 2 else default_family(column)
        formula = parse_formula(" + ".join(terms), column.name, self.whole.resolve)
        return [EquationPlan(column.name, formula, family)]
