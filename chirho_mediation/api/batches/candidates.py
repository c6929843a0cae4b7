"""Fitting a block of a screen's candidate columns.

Candidates of the same kind are fitted in stacks, with one template for each kind. The rest are fitted one at a time.
"""

from collections.abc import Hashable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirho_mediation.api.batches import outcomes
from chirho_mediation.api.batches.combinations import MIN_STACK, Series
from chirho_mediation.api.batches.tasks import Alone, Task, mediator_tests
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.checks.findings import with_question_checks
from chirho_mediation.checks.survival import hazard_notes
from chirho_mediation.defaults.equations.plan import plan_equations
from chirho_mediation.effects.answer import question_notes
from chirho_mediation.effects.effect import Effect
from chirho_mediation.errors import DataError, MediationError
from chirho_mediation.estimators.answer import split_under
from chirho_mediation.estimators.stacks.fitting import fit_stack
from chirho_mediation.estimators.stacks.templates import Template, choices_of, searched
from chirho_mediation.estimators.stacks.terms import ANALYSES_AT_USUAL_THRESHOLDS
from chirho_mediation.inference.devices import choose_device, tensor_work
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.chunks import even_slices, stack_size
from chirho_mediation.model.point_masses import MIN_POINT_MASS_ROWS, arms_of
from chirho_mediation.notes import Note
from chirho_mediation.progress import tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.formula.terms import SPLINES, Formula, columns_of
from chirho_mediation.study.options.assign_roles import assign_roles, written_formulas
from chirho_mediation.study.refusals.derived import find_derived, made_from_outcome
from chirho_mediation.study.refusals.late_mediators import check_late_mediators
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.tables.kinds import far_values
from chirho_mediation.tables.strays import USUAL_CODES

# Two kinds of candidates. Any other kind is a tuple: of their levels, or of the magnitudes of their mean and sd.
STANDARD = "standard"  # standardised, and fitted with a template of standard normal noise
ALONE = "alone"  # fitted one at a time
# If the covariates explain this share of a candidate's variance, or of its square's, one may be computed from it.
SUSPICIOUS_R_SQUARED = 0.25
# A lone far value inflates the sd, but still lies beyond this many sds, or half the square root of the rows.
OUTLIER_SDS = 6.0


@dataclass(frozen=True, eq=False)
class Candidates(Task):
    series: int
    shared: Series  # its data are the table of the columns that all candidates share
    count: int  # of the whole screen
    work: int = 0  # of all its fits, by which the process that runs a block chooses the device
    names: Sequence[str] = ()
    values: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # [candidates, rows]
    standard: Template | None = None  # the template of the kind STANDARD, if it has been fitted already
    discoveries: Set[str] = frozenset()  # they get the full search for terms

    @property
    def members(self) -> Sequence[str]:
        return self.names

    @property
    def table(self) -> Table:
        assert isinstance(self.shared.data, Table)
        return self.shared.data

    @cached_property
    def is_affine(self) -> bool:
        """Whether its effects are the same in any units, so that candidates can be standardised."""
        options = self.shared.options
        name = self.shared.placeholder
        equation = options.equations.get(name, EquationOptions())
        formulas = written_formulas(options)
        if equation.family not in (None, "gaussian") or equation.event or equation.entry or equation.exposure:
            return False
        if name in formulas and (() not in formulas[name].terms or formulas[name].offset):
            return False  # its own equation needs an intercept, and no offset
        return all(_is_affine_in(formula, name) for formula in formulas.values())

    def alone(self, place: int) -> Alone:
        column = Column(self.names[place], "number", self.values[place].copy())
        notes = () if column.gaps.all() else far_values(column, self.table.place)
        table = replace(self.table.with_column(column), notes=(*self.table.notes, *notes))
        return Alone(
            self.series, column.name, table, self.shared.options_of(column.name), self.shared.is_tested
        )

    def apart(self) -> list[Task]:
        return [self.alone(place) for place in range(len(self.names))]

    def for_sending(self) -> "Candidates":
        return replace(self, standard=None)

    def run(self) -> Iterator[pd.DataFrame | Task]:
        x = torch.as_tensor(self.values, device=choose_device(self.shared.options.device, self.work))
        is_done = np.zeros(len(self.names), dtype=bool)
        for place in (x.isnan().all(-1) | x.isinf().any(-1)).nonzero()[:, 0].tolist():
            fault = "is infinite in some row" if np.isinf(self.values[place]).any() else "has no values"
            is_done[place] = True
            yield outcomes.refused(self.series, [self.names[place]], f"{self.names[place]!r} {fault}")
        for kind, places in self._kinds(x).items():
            if kind != ALONE and len(places) >= MIN_STACK:
                for done, table in self._stacks(kind, places, x):
                    is_done[done] = True
                    yield table
        yield from (self.alone(place) for place in np.flatnonzero(~is_done).tolist())

    def _kinds(self, x: Tensor) -> dict[object, np.ndarray]:
        """Sort the candidates, [candidates, rows], into kinds that can share a template. Return their positions."""
        options = self.shared.options
        name = self.shared.placeholder
        low, high = observed_range(x)
        is_binary = ~((x > low[:, None]) & (x < high[:, None])).any(-1)
        share_high = (x == high[:, None]).sum(-1) / (x.shape[-1] - x.isnan().sum(-1))
        mean, sd = _moments(x)
        log_odds = share_high.logit().round().to(x)
        magnitudes = [mean.abs().log2().round(), sd.log2().round()]
        needs_own_fit = self._need_own_rows(x) | (self._have_point_masses(x) & ~is_binary)
        largest_z = (high - mean).maximum(mean - low) / sd
        has_outlier = largest_z > min(OUTLIER_SDS, x.shape[-1] ** 0.5 / 2)
        # One transfer from the device, for all that the loop reads.
        traits = torch.column_stack([low, high, is_binary, log_odds, *magnitudes, needs_own_fit, has_outlier])

        family = options.equations.get(name, EquationOptions()).family
        has_spline = any(
            factor[0] in SPLINES and name in columns_of(factor)
            for formula in written_formulas(options).values()
            for factor in formula.factors
        )
        none_can_stack = has_spline or options.controlled or options.worlds
        by_kind: dict[object, list[int]] = {}
        for place, (lowest, highest, binary, odds, *size, own_fit, outlier) in enumerate(traits.tolist()):
            varies = -1e300 < lowest < highest < 1e300
            if none_can_stack or own_fit or not varies:
                kind: object = ALONE
            elif family in ("ordinal", "categorical"):
                kind = tuple(np.unique(self.values[place][~np.isnan(self.values[place])]))
            elif binary and family in (None, "bernoulli"):
                kind = (lowest, highest, odds)
            else:
                kind = STANDARD if self.is_affine else tuple(size)
            # An outlier, or a likely code for a missing value, needs the note that only a fit of its own gives.
            is_suspect = kind != ALONE and (outlier or lowest in USUAL_CODES or highest in USUAL_CODES)
            if is_suspect and far_values(Column(name, "number", self.values[place]), self.table.place):
                kind = ALONE
            by_kind.setdefault(kind, []).append(place)
        return {kind: np.array(places) for kind, places in by_kind.items()}

    def _need_own_rows(self, x: Tensor) -> Tensor:
        """Mark the candidates whose gaps drop rows, if case-control weights or a group's overlap depend on the rows."""
        options = self.shared.options
        depends_on_rows = (
            options.prevalence or options.at or options.among or options.subgroups or options.moderator
        )
        return x.isnan().any(-1) & bool(options.missing == "drop" and depends_on_rows)

    def _have_point_masses(self, x: Tensor) -> Tensor:
        """Mark the mediators that have one value throughout an arm, which the template's mediator has not."""
        marks = x.new_zeros(len(x), dtype=torch.bool)
        if self.shared.varies != "mediators":
            return marks
        treatment = self.table[self.shared.options.treatment]
        for arm in arms_of(treatment, MAX_ARMS):
            inside = x[:, torch.as_tensor(treatment.values == arm, device=x.device)]
            if inside.shape[-1] >= MIN_POINT_MASS_ROWS:
                low, high = observed_range(inside)
                marks |= low == high
        return marks

    def _stacks(
        self, kind: object, places: np.ndarray, x: Tensor
    ) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
        """Fit the candidates of one kind, at these `places` of x. Yield the places that were fitted, and their rows."""
        name = self.shared.placeholder
        try:
            if kind == STANDARD:
                template = self.standard or self.template(None)
            else:
                template = self.template(self.values[places[0]])
            if not template.is_usable:
                return
        except MediationError:  # each is then fitted on its own, and gets the message there
            return
        fit = template.fit
        equation = fit.model.regressions[name].equation
        rows = np.isin(self.table.places, fit.table.places)
        if not rows.all():
            x = x[:, torch.as_tensor(rows, device=x.device)]
        if kind != STANDARD and not equation.support:
            observed = (values[~np.isnan(values)] for values in self.values[places])
            in_support = [
                bool(equation.family.supports(values - equation.origin).all()) for values in observed
            ]
            places = places[in_support]
        places = places[~self._are_derived(template, x[places], places, rows)]
        places = places[~self._are_measured_late(template, places, rows)]
        # The candidate with most gaps decides how many imputations its stack takes, so like goes with like.
        gap_counts = x.isnan().sum(-1).cpu().numpy()
        places = places[np.argsort(gap_counts[places], kind="stable")]

        for shared, alike in self._by_terms(template, places, kind):
            try:
                notes = outcomes.codes(_shared_notes(shared))
            except MediationError:
                continue
            width = shared.model.regressions[name].equation.design.width
            numbers_an_analysis = max(x.shape[-1], self.shared.options.draws) * (width + 4)
            for part in even_slices(len(alike), stack_size(x.device, numbers_an_analysis)):
                for done, table in self._fit_stack(shared, x[alike[part]], alike[part], kind, notes):
                    yield done, self._with_tests(table, shared, done, rows)

    def _by_terms(
        self, template: Template, places: np.ndarray, kind: object
    ) -> Iterator[tuple[Template, np.ndarray]]:
        """Yield templates, each with the places of the candidates that take its terms.

        A stack only sketches the tests for terms. Discoveries, or a few candidates, get the search itself.
        """
        are_few = self.count <= ANALYSES_AT_USUAL_THRESHOLDS
        is_searched = (
            are_few | pd.Index(self.names).isin(self.discoveries)[places]
        ) & self.shared.options.flexible
        places_by_choices: dict[Hashable, list[int]] = {}
        examples = {}
        for place in tracked(places[is_searched].tolist(), "Searching for terms"):
            with suppress(MediationError):  # on its own, it gets the message
                chosen = searched(self._analysis_of(self.values[place]))
                examples[choices_of(chosen)] = chosen
                places_by_choices.setdefault(choices_of(chosen), []).append(place)
        like_template = places_by_choices.pop(choices_of(template.fit.analysis), [])
        yield template, places[~is_searched | np.isin(places, like_template)]

        for choices, alike in places_by_choices.items():
            chosen = examples[choices]
            is_affine = all(_is_affine_in(plan.formula, self.shared.placeholder) for plan in chosen.equations)
            if (
                kind == STANDARD
                and len(alike) >= MIN_STACK
                and is_affine
                and template.differs_only_in_terms(chosen)
            ):
                with suppress(MediationError):
                    other = template.with_terms_of(chosen)
                    if other.is_usable:
                        yield other, np.array(alike)

    def _fit_stack(
        self, template: Template, x: Tensor, places: np.ndarray, kind: object, notes: str
    ) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
        """x has the values of the candidates at these `places`, [candidates, the template's rows]."""
        fit = template.fit
        outcome_units = None
        if kind == STANDARD:
            mean, sd = _moments(x)
            x = (x - mean[:, None]).div_(sd[:, None])
            if self.shared.varies == "outcome":
                outcome_units = torch.stack([mean, sd])
        name = self.shared.placeholder
        columns = {
            other: x.new_tensor(column.values) for other, column in fit.table.columns.items() if other != name
        }
        columns[name] = x[:, None]

        gaps = x.isnan()
        gap_counts = gaps.sum(-1).cpu().numpy()
        drops_gaps = self.shared.options.missing == "drop"
        weights = x.new_tensor(fit.sampling.weights_of(np.arange(len(fit.table))))
        weights = (weights * ~gaps)[:, None] if drops_gaps and gaps.any() else weights[None, None]
        rows_used = len(fit.table) - gap_counts if drops_gaps else np.full(len(x), len(fit.table))
        gap_code = "rows_dropped" if drops_gaps else "gaps_modelled"
        notes_with_gaps = " ".join(dict.fromkeys([gap_code, *notes.split()]))

        strictness = max(self.count / ANALYSES_AT_USUAL_THRESHOLDS, self.count - 100, 1)
        for done, figures in fit_stack(template, columns, weights, fit.sampling, strictness, outcome_units):
            members = [self.names[place] for place in places[done]]
            codes = np.where(gap_counts[done], notes_with_gaps, notes)
            table = outcomes.results_table(
                self.series, members, figures, rows_used[done].tolist(), codes.tolist()
            )
            yield places[done], table

    def _with_tests(
        self, table: pd.DataFrame, template: Template, places: np.ndarray, rows: np.ndarray
    ) -> pd.DataFrame:
        """Mediators have all been tested before. Where it is the outcome that varies, each needs its own null model."""
        fit = template.fit
        needs_tests = (
            self.shared.is_tested and self.shared.varies == "outcome" and len(fit.roles.mediators) == 1
        )
        if not (needs_tests and len(places)):
            return table
        tests = []
        for place in places:
            with_outcome = fit.table.with_column(
                Column(fit.roles.outcome, "number", self.values[place, rows])
            )
            tests.append(mediator_tests(fit, template.query, with_outcome, fit.sampling))
        members = [self.names[place] for place in places]
        return outcomes.with_member_tests(table, self.series, members, tests)

    def template(self, example: np.ndarray | None) -> Template:
        """In place of a candidate, it has normal noise, or the values of an `example` in a random order."""
        rng = Stream.TEMPLATE.generator(0)
        name = self.shared.placeholder
        if example is None:
            values = rng.standard_normal(len(self.table))
        else:
            values = np.resize(rng.permutation(example[np.isfinite(example)]), len(self.table))
        roles = assign_roles(self.shared.options, self.table.resolve)
        is_empty = self.table.empty([other for other in roles.columns if other != name])
        return Template.of(self._analysis_of(np.where(is_empty, np.nan, values)), [name])

    def _analysis_of(self, values: np.ndarray) -> Analysis:
        """Return the analysis of a candidate with these values, with no equations yet."""
        table = self.table.with_column(Column(self.shared.placeholder, "number", values))
        kept = {n: c for n, c in table.columns.items() if n != table.resolve(self.shared.by or "")}
        return before_equations(replace(table, columns=kept), self.shared.options)

    def work_of_one(self, examples: np.ndarray) -> int:
        """Return the tensor work of fitting a candidate like the first of these, [candidates, rows], that can be."""
        for values in examples:
            with suppress(MediationError):
                plans = plan_equations(self._analysis_of(values))
                return tensor_work(plans, len(self.table), self.shared.options.draws)
        return 0

    def _are_measured_late(self, template: Template, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Mark those whose mediator seems to be measured after the earliest events. Fitted alone, each says so."""
        fit = template.fit
        is_late = np.zeros(len(places), dtype=bool)
        outcome = fit.model.equations[fit.roles.outcome]
        if not (outcome.traits.survival or len(outcome.support) == 2):
            return is_late
        for number, place in enumerate(places):
            table = fit.table.with_column(Column(self.shared.placeholder, "number", self.values[place, rows]))
            try:
                is_late[number] = bool(check_late_mediators(table, fit.roles, self.shared.options))
            except DataError:
                is_late[number] = True
        return is_late

    def _are_derived(self, template: Template, x: Tensor, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Mark the candidates, [candidates, rows], from which a covariate is computed.

        Such a covariate correlates closely with its candidate, so only candidates with a high R squared are searched.
        """
        table = template.fit.table
        roles = template.fit.roles
        name = self.shared.placeholder
        is_derived = np.zeros(len(places), dtype=bool)
        if not (roles.covariates and len(places)):
            return is_derived
        covariates = np.nan_to_num(coded(table, roles.covariates, np.arange(len(table))))
        basis = x.new_tensor(np.linalg.qr(covariates - covariates.mean(0)).Q)
        centred = (x - x.nanmean(-1, True)).nan_to_num_()
        squares = centred.square()
        powers = (centred, squares.sub_(squares.mean(-1, True)))
        r_squared = torch.stack([((z @ basis).norm(dim=-1) / z.norm(dim=-1)).square() for z in powers]).amax(
            0
        )
        by_chance = basis.shape[1] / len(table)
        for number in (r_squared > SUSPICIOUS_R_SQUARED + by_chance).nonzero()[:, 0].tolist():
            with_candidate = table.with_column(Column(name, "number", self.values[places[number], rows]))
            if name == roles.outcome:
                is_derived[number] = bool(made_from_outcome(with_candidate, roles, name))
            else:
                is_derived[number] = bool(find_derived(with_candidate, roles, (name,)))
        return is_derived


def _is_affine_in(formula: Formula, name: str) -> bool:
    """Whether it spans the same columns whatever the origin and the unit of one of them."""
    plain = ("column", name)
    is_untransformed = all(factor == plain for factor in formula.factors if name in columns_of(factor))
    has_lower_terms = all(set(term) - {plain} in map(set, formula.terms) for term in formula.terms)
    return is_untransformed and has_lower_terms


def _shared_notes(template: Template) -> list[Note]:
    """Return the notes that hold for every analysis of the template's rows."""

    def effects() -> Iterator[Effect]:
        yield from split_under(template.fit, template.question)

    fit = template.fit.with_findings(hazard_notes(template.fit))
    fit = with_question_checks(fit, template.query.contrasts, effects())
    return [*fit.notes, *question_notes(template.query, template.settings.draws)]


def template_for(screen: Candidates, examples: np.ndarray) -> Template:
    """Return a template for a screen's tests, given some of its numeric candidates, [candidates, rows]."""
    if screen.is_affine:
        return screen.template(None)
    for values in examples:
        if len(np.unique(values[np.isfinite(values)])) > 1:
            return screen.template(values)
    raise DataError("no candidate is a column of numbers")


def observed_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Map [candidates, rows] to each one's minimum and maximum, [candidates], leaving out the gaps."""
    return x.nan_to_num(torch.inf).amin(-1), x.nan_to_num(-torch.inf).amax(-1)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Map [candidates, rows] to each one's mean and sd, [candidates], leaving out the gaps."""
    seen = x.shape[-1] - x.isnan().sum(-1)
    mean = x.nansum(-1) / seen
    return mean, ((x - mean[:, None]).square_().nansum(-1) / seen).sqrt()
