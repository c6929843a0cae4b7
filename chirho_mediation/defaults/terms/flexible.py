"""Default equations with the curves, products and levels that the data call for.

A term that one equation needs goes to them all: a confounder that is too weak to show in one of them still biases it.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from chirho_mediation.defaults.equations.default_formula import crossed_mediators
from chirho_mediation.defaults.equations.plan import default_family
from chirho_mediation.defaults.terms.additions import EVEN, KNOTS, SURE, Addition, by_level, written_factor
from chirho_mediation.defaults.terms.candidates import (
    COMPARED_DOSE_ODDS,
    PRODUCT_ODDS,
    SHIFTED_DOSE_ODDS,
    Parents,
    chance_of,
)
from chirho_mediation.defaults.terms.columns import Columns
from chirho_mediation.defaults.terms.extension import Extension
from chirho_mediation.defaults.terms.mediators import (
    arms_lie_apart,
    can_take_levels,
    curve_origin,
    curves_in,
    on_log_scale,
    shape_matters,
    with_hurdle,
    with_levels,
    with_observed_noise,
)
from chirho_mediation.defaults.terms.patterns import Pattern
from chirho_mediation.defaults.terms.proportional import with_time_varying
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import Search, Tested, p_words
from chirho_mediation.defaults.terms.varying_slopes import with_slopes
from chirho_mediation.model.analysis import Analysis, Restraint
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Categorical
from chirho_mediation.model.optional import PROBABLE
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import has_arms
from chirho_mediation.study.formula.parse import parse_formula

MAX_SHARED_PRODUCTS = 4  # with more mediators, a covariate's product with one is not given to the others
MIN_SHARE_BETWEEN_STEPS = 0.05  # of the rows
# Divides the odds, since the tests take the rows' chances of being compliers as known.
COMPLIER_STRICTNESS = 50


class Selection:
    def __init__(self, analysis: Analysis, averages: bool = True) -> None:
        """It starts from the analysis's equations. Unless it `averages`, a term is in only if a test admits it."""
        self.analysis = analysis
        self.extension = Extension(analysis, averages)
        self.plans = self.extension.plans
        self.sample = self.extension.sample
        self.stated = analysis.stated
        self.demands = analysis.demands
        self.roles = analysis.roles
        self.table = analysis.table
        self.is_discrete = has_arms(self.table[self.roles.treatment])
        self.dose_odds = COMPARED_DOSE_ODDS if self.demands.compares_doses else SHIFTED_DOSE_ODDS
        self.patterns: dict[str, Pattern | None] = {}  # by equation, what its last search left
        self.unheeded_kinds: dict[str, str] = {}  # by mediator that must stay a number, where they show
        self._reasons: list[str] = []
        self._reasons_for_terms: dict[Addition, str] = {}

    def choose(self) -> None:
        names = [name for name, plan in self.plans.items() if plan.flexible]
        if not names:
            return
        strictness = COMPLIER_STRICTNESS if self.roles.instrument else 1.0
        measured = [
            name
            for name in self.roles.modelled[:-1]
            if name not in (*self.roles.latent, *self.roles.placeholders)
        ]
        self._add_for_groups(names)
        if self.analysis.restraint >= Restraint.PLAIN:
            self.extension.pool_small_arms()
            return
        for name in measured:
            self._choose_scale(name)
        self._add_admitted(names, strictness)
        if self.extension.averages:
            self._add_unproven(names, measured)
        for name in measured:
            self._fit_distribution(name, strictness)
        if self.roles.outcome in names:
            self._add_time_varying_effects()
        self.extension.pool_small_arms()
        if self.stated.cluster and self.analysis.restraint < Restraint.STRAIGHT_PATHS:
            plans, reasons = with_slopes([self.sample(self.plans[name]) for name in names], self.analysis)
            self.plans |= {plan.column: plan for plan in plans}
            self._reasons += reasons

    @property
    def reasons(self) -> list[str]:
        """Say what was taken, and why, of all that is sure and probably matters."""
        by_words = {str(addition): why for addition, why in self._reasons_for_terms.items()}
        return [*(f"{words} ({why})" for words, why in by_words.items()), *self._reasons]

    @property
    def notes(self) -> list[Note]:
        """Say what the data show that no equation could take."""
        faults = (pattern for pattern in self.patterns.values() if pattern and pattern.is_fault)
        messages = [pattern.message for pattern in faults]
        messages += [
            f"The values of {name} act on {equation} as kinds, and not along a scale, so the effects are biased. Give "
            f"{name} the categorical family."
            for name, equation in self.unheeded_kinds.items()
        ]
        return [Note("residual_pattern", message) for message in messages]

    def add_missing_terms(self, names: Sequence[str], strictness: float) -> list[Tested]:
        """Add to these equations what their own residuals call for, and return that."""
        return self._take(names, self._search([self.plans[name] for name in names], strictness))

    def search(self, sample: Sample, strictness: float, columns: Columns | None = None) -> Search:
        return Search(sample, self._parents(sample.plan), strictness, self.extension.guessed, columns)

    def _parents(self, plan: EquationPlan) -> Parents:
        roles = self.roles
        read = plan.formula.row_level_columns
        origins = {
            name: curve_origin(parent, self.analysis) for name, parent in self.plans.items() if name in read
        }
        return Parents(
            treatment=roles.treatment if roles.treatment in read else None,
            mediators=[name for name in roles.modelled if name in read and name not in roles.placeholders],
            covariates=[name for name in roles.covariates if name in read],
            of_outcome=plan.column == roles.outcome,
            interaction=self.stated.interaction is not False,
            origins={name: origin for name, origin in origins.items() if origin is not None},
            as_numbers=self.demands.groups.as_numbers,
            modifiers=self.demands.modifiers,
            latent=roles.latent,
            is_approximate=roles.has_compliers,
            dose_odds=self.dose_odds,
        )

    def _add_admitted(self, names: Sequence[str], strictness: float) -> None:
        """If a number turns out to be a code, the search starts again: what it showed as a line means nothing."""
        while True:
            admitted = list(
                self._search([*self._propensity(), *(self.plans[name] for name in names)], strictness)
            )
            if not self._take(names, [test for test in admitted if test.addition.shape == "levels"]):
                self._take(names, admitted)
                return

    def _search(self, plans: Iterable[EquationPlan], strictness: float) -> Iterator[Tested]:
        table, _ = self.extension.rows
        complete = Columns(table, table.observed(self.roles.columns))
        mediators = self.roles.modelled[:-1]
        for plan in plans:
            if plan.column in self.roles.placeholders:
                continue
            sample = self.sample(plan)
            if not sample.is_usable:
                continue
            # The mediators' equations share their odds between them.
            equations = len(self.plans) - 1 if plan.column in mediators else 1
            columns = complete if np.array_equal(sample.rows, complete.rows) else None
            search = self.search(sample, strictness * equations, columns)
            yield from search.admitted()
            if plan.column in self.plans:
                self.patterns[plan.column] = search.pattern()

    def _take(self, names: Sequence[str], admitted: Iterable[Tested]) -> list[Tested]:
        """Add what was admitted to these equations, the clearest first. Return the tests that changed any."""
        taken: list[Tested] = []
        for test in sorted(admitted, key=lambda test: -test.log_odds):
            addition = test.addition
            if not self._is_allowed(addition) or any(self._is_same_step(test, other) for other in taken):
                continue
            of_kinds = self.plans.get(addition.columns[0]) if addition.shape == "levels" else None
            if of_kinds and not can_take_levels(of_kinds, self.analysis):
                self.unheeded_kinds[of_kinds.column] = test.equation
                continue
            if self._add_everywhere(addition, names, test):
                taken.append(test)
                if test.probability >= PROBABLE and not self.extension.is_optional(addition):
                    why = f"seen in {test.equation}, {p_words(test.p_value)}"
                    self._reasons_for_terms.setdefault(addition, why)
                if of_kinds:
                    self.plans[of_kinds.column] = with_levels(self.plans[of_kinds.column])
            for product in self._parallel_products(addition):
                self._add_everywhere(product, names, test)
        return taken

    def _add_everywhere(self, addition: Addition, names: Sequence[str], test: Tested) -> bool:
        """Add a term that a test called for, and say whether any equation changed.

        What reads a mediator, but for its kinds, goes only to the outcome and to the equation that was tested. Where
        the term was not itself tested, it has even odds if the tested one is really there.
        """
        if addition.shape != "levels" and not set(addition.columns).isdisjoint(self.roles.modelled):
            names = [name for name in names if name in (test.equation, self.roles.outcome)]
        prior_chance = chance_of(test.prior_odds)
        changes = []
        for name in names:
            was_tested = (name, addition) == (test.equation, test.addition)
            chance = prior_chance if was_tested else max(prior_chance, EVEN * test.probability)
            changes.append(self.extension.add(name, [addition], chance))
        return any(changes)

    def _is_same_step(self, first: Tested, second: Tested) -> bool:
        """Two equations seldom put one jump at the very same place."""
        steps = (first.addition, second.addition)
        are_steps = all(step.shape == "step" and step.columns == steps[0].columns for step in steps)
        if not are_steps or first.equation == second.equation:
            return False
        values = self.table[steps[0].columns[0]].values
        return bool(np.mean((values > steps[0].cut) != (values > steps[1].cut)) < MIN_SHARE_BETWEEN_STEPS)

    def _is_allowed(self, addition: Addition) -> bool:
        return self.analysis.restraint < Restraint.STRAIGHT_PATHS or not self.extension.reads_a_cause(
            addition
        )

    def _parallel_products(self, addition: Addition) -> list[Addition]:
        """A covariate that changes one path may well change the others."""
        roles = self.roles
        covariates = [name for name in addition.columns if name in roles.covariates]
        if len(covariates) != 1 or len(addition.columns) == 1:
            return []
        causes = [roles.treatment]
        if len(roles.mediators) <= MAX_SHARED_PRODUCTS and not roles.pooled:
            causes += roles.mediators
        return [
            product for product in (Addition((cause, *covariates)) for cause in causes) if product != addition
        ]

    def _add_for_groups(self, names: Sequence[str]) -> None:
        treatment = self.roles.treatment
        causes = [treatment, *self.roles.modelled[:-1]]
        for columns in sorted(self.demands.groups.columns):
            products = [Addition((cause, *columns)) for cause in causes]
            levels = [
                Addition((name,), "levels") for name in columns if name in self.demands.groups.as_levels
            ]
            wanted = [(name, addition) for name in names for addition in (*products, *levels)]
            if self.stated.interaction is not False and self.roles.outcome in names:
                wanted += [
                    (self.roles.outcome, Addition((treatment, name, *columns)))
                    for name in self.roles.mediators
                ]
            for name, addition in wanted:
                is_added = self.extension.add(name, [addition], SURE, required=True)
                if is_added and addition == products[0]:
                    self._reasons_for_terms[addition] = "effects were asked for by group"

    def _add_unproven(self, names: Sequence[str], measured: Sequence[str]) -> None:
        """Add the terms that move the effects most while they are still too weak to be seen."""
        roles = self.roles
        treatment = roles.treatment
        add = self.extension.add
        dose_curve = Addition((treatment,), "curve", KNOTS[0])
        dose_chance = SURE if self.demands.needs_dose_curve else chance_of(self.dose_odds)
        for name in names:
            crossed = crossed_mediators(name, self.plans[name].formula.row_level_columns, self.analysis)
            if crossed:
                add(
                    name,
                    [Addition((treatment, mediator)) for mediator in crossed],
                    chance_of(PRODUCT_ODDS),
                    required=True,
                )
            if not (self.is_discrete or treatment in roles.latent) and self._is_allowed(dose_curve):
                add(name, [dose_curve], dose_chance)
        if roles.outcome not in names:
            return
        origins = self._parents(self.plans[roles.outcome]).origins
        for name in measured:
            curve = Addition((name,), "curve", KNOTS[1], origins.get(name))
            sample = self.sample(self.plans[name])
            if self._is_allowed(curve) and arms_lie_apart(sample, treatment, self.demands.dose):
                add(roles.outcome, [curve], EVEN)

    def _choose_scale(self, name: str) -> None:
        logged = on_log_scale(self.sample(self.plans[name]), self.is_discrete, self.analysis)
        if logged:
            self.plans[name] = logged
            self._reasons.append(f"a log scale for {name} (its spread grows with its mean)")

    def _fit_distribution(self, name: str, strictness: float) -> None:
        plan = self.plans[name]
        outcome = self.plans[self.roles.outcome]
        given = self.stated.equations.get(name)
        hurdle = with_hurdle(plan, self.analysis) if shape_matters(name, self.plans.values()) else None
        if hurdle:
            self.plans[name] = hurdle
            self._reasons.append(
                f"a hurdle for {name} (it is often 0, and may not act along a straight line)"
            )
            self.add_missing_terms([name], strictness)
        elif given and outcome.flexible and curves_in(outcome, name):
            self.plans[name] = with_observed_noise(plan, given, self.table[self.roles.treatment], self.table)

    def _add_time_varying_effects(self) -> None:
        outcome = self.roles.outcome
        # A sparse prior's partial likelihood has one hazard ratio for each term.
        if self.plans[outcome].times and not self.roles.pooled:
            self.plans[outcome], reasons = with_time_varying(self.sample(self.plans[outcome]))
            self._reasons += reasons

    def _propensity(self) -> list[EquationPlan]:
        """A model of the treatment, which shows how the covariates confound."""
        column = self.table[self.roles.treatment]
        read = {name for plan in self.plans.values() for name in plan.formula.row_level_columns}
        levels = set().union(*(by_level(plan.formula) for plan in self.plans.values()))
        terms = [written_factor(name, levels) for name in self.roles.covariates if name in read]
        if not terms:
            return []
        family = Categorical if self.is_discrete and len(column.distinct) > 2 else default_family(column)
        formula = parse_formula(" + ".join(terms), column.name, self.table.resolve)
        return [EquationPlan(column.name, formula, family)]
