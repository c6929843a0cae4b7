"""Fitting a block of a screen's candidates: in stacks of those that are alike, each under a template of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirho_mediation.api.batches import outcomes
from chirho_mediation.api.batches.combinations import MIN_STACK, Series
from chirho_mediation.api.batches.tasks import Alone, Task, own_tests
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.checks.findings import with_question_checks
from chirho_mediation.checks.survival import hazard_notes
from chirho_mediation.effects.answer import question_notes
from chirho_mediation.effects.effect import Effect
from chirho_mediation.errors import DataError, MediationError
from chirho_mediation.estimators.answer import split_under
from chirho_mediation.estimators.stacks.fitting import fit_stack
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.model.point_masses import MIN_POINT_MASS_ROWS, arms_of
from chirho_mediation.notes import Note
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.formula.terms import SPLINES, columns_of
from chirho_mediation.study.options.assign_roles import assign_roles, written_formulas
from chirho_mediation.study.refusals.derived import find_derived, made_from_outcome
from chirho_mediation.study.refusals.late_mediators import check_late_mediators
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.tables.kinds import far_values
from chirho_mediation.tables.strays import USUAL_CODES

STANDARD, ALONE = (
    "standard",
    "alone",
)  # kinds of candidates; the others are known by their size or their levels
MAY_BE_DERIVED = 0.25  # the share of a candidate's variance, or of its square's, that the covariates explain
OUTLIER = 6.0  # sds: a lone value inflates the sd, but stays further out than this, or than half the root of the rows


@dataclass(frozen=True, eq=False)
class Candidates(Task):
    series: int
    shared: Series  # its data are the table of the columns that all candidates share
    count: int  # of the whole screen
    device: str
    names: Sequence[str] = ()
    values: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # [candidates, rows]
    standard: Template | None = None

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
        options, name = self.shared.options, self.shared.placeholder
        own, formulas = options.equations.get(name, EquationOptions()), written_formulas(options)
        plain = ("column", name)
        return (
            own.family in (None, "gaussian")
            and not (own.event or own.entry or own.exposure)
            and (name not in formulas or (() in formulas[name].terms and not formulas[name].offset))
            and all(f == plain for each in formulas.values() for f in each.factors if name in columns_of(f))
            and all(
                set(term) - {plain} in map(set, each.terms)
                for each in formulas.values()
                for term in each.terms
            )
        )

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
        x, is_done = torch.as_tensor(self.values, device=self.device), np.zeros(len(self.names), dtype=bool)
        for place in (~x.isfinite().any(-1) | x.isinf().any(-1)).nonzero()[:, 0].tolist():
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
        options, name = self.shared.options, self.shared.placeholder
        low, high = x.nan_to_num(torch.inf).amin(-1, True), x.nan_to_num(-torch.inf).amax(-1, True)
        is_binary = ~((x > low) & (x < high)).any(-1)
        share, (mean, sd) = (x == high).sum(-1) / x.isfinite().sum(-1), _moments(x)
        sizes = torch.stack(
            [
                low[:, 0],
                high[:, 0],
                is_binary.to(x),
                share.logit().round().to(x),
                mean.abs().log2().round(),
                sd.log2().round(),
            ],
            -1,
        )
        family = options.equations.get(name, EquationOptions()).family
        curves = any(
            f[0] in SPLINES and name in columns_of(f)
            for e in written_formulas(options).values()
            for f in e.factors
        )
        found: dict[object, list[int]] = {}
        is_apart = self._need_own_rows(x) | (self._have_point_masses(x) & ~is_binary)
        furthest = (high[:, 0] - mean).maximum(mean - low[:, 0]) / sd
        has_outlier = furthest > min(OUTLIER, x.shape[-1] ** 0.5 / 2)
        traits = torch.column_stack([sizes, is_apart, has_outlier]).tolist()
        for place, (least, most, binary, odds, *size, apart, outlier) in enumerate(traits):
            if not -1e300 < least < most < 1e300 or apart or curves or options.controlled or options.worlds:
                kind: object = ALONE
            elif family in ("ordinal", "categorical"):
                kind = tuple(np.unique(self.values[place][~np.isnan(self.values[place])]))
            elif binary and family in (None, "bernoulli"):
                kind = (least, most, odds)
            else:
                kind = STANDARD if self.is_affine else tuple(size)
            may_stray = kind != ALONE and (outlier or least in USUAL_CODES or most in USUAL_CODES)
            if may_stray and far_values(Column(name, "number", self.values[place]), self.table.place):
                kind = ALONE
            found.setdefault(kind, []).append(place)
        return {kind: np.array(places) for kind, places in found.items()}

    def _need_own_rows(self, x: Tensor) -> Tensor:
        """Mark the candidates that drop rows, where the weights of the cases or a group's overlap hang on the rows."""
        options = self.shared.options
        depends_on_rows = (
            options.prevalence or options.at or options.among or options.subgroups or options.moderator
        )
        return x.isnan().any(-1) & bool(options.missing == "drop" and depends_on_rows)

    def _have_point_masses(self, x: Tensor) -> Tensor:
        """Mark the mediators that have one value throughout an arm, which the stand-in has not."""
        marks = x.new_zeros(len(x), dtype=torch.bool)
        if self.shared.varies != "mediators":
            return marks
        treatment = self.table[self.shared.options.treatment]
        for arm in arms_of(treatment, MAX_ARMS):
            inside = x[:, torch.as_tensor(treatment.values == arm, device=x.device)]
            if inside.shape[-1] >= MIN_POINT_MASS_ROWS:
                marks |= inside.nan_to_num(torch.inf).amin(-1) == inside.nan_to_num(-torch.inf).amax(-1)
        return marks

    def _stacks(
        self, kind: object, places: np.ndarray, x: Tensor
    ) -> Iterator[tuple[np.ndarray, pd.DataFrame]]:
        name, options = self.shared.placeholder, self.shared.options
        try:
            template = (
                self.standard
                if kind == STANDARD and self.standard
                else self.template(None if kind == STANDARD else self.values[places[0]])
            )
            notes = outcomes.codes(_shared_notes(template)) if template.is_usable else None
        except MediationError:  # on their own, each gets its message
            return
        if notes is None:
            return
        fit, equation = template.fit, template.fit.model.regressions[name].equation
        rows = np.isin(self.table.places, fit.table.places)
        x = x if rows.all() else x[:, torch.as_tensor(rows, device=x.device)]
        if kind != STANDARD and not equation.support:
            seen = (own[~np.isnan(own)] for own in self.values[places])
            places = places[[bool(equation.family.supports(own - equation.origin).all()) for own in seen]]
        places = places[~self._are_derived(template, x[places], places, rows)]
        places = places[~self._are_measured_late(template, places, rows)]
        # Those with most gaps decide how many copies their stack takes.
        places = places[np.argsort(np.isnan(self.values[places]).sum(1), kind="stable")]
        shared = {n: x.new_tensor(c.values) for n, c in fit.table.columns.items() if n != name}
        numbers = max(x.shape[-1], options.draws) * (equation.design.width + 4)
        count = -(-len(places) // stack_size(x.device, numbers))
        for some in slices(len(places), -(-len(places) // max(count, 1))):
            own, units = x[places[some]], None
            if kind == STANDARD:
                units = torch.stack(_moments(own))
                own = (own - units[0, :, None]) / units[1, :, None]
            weights, gaps = x.new_tensor(fit.sampling.weights_of(np.arange(len(fit.table)))), own.isnan()
            weights = (
                (weights * ~gaps)[:, None]
                if options.missing == "drop" and gaps.any()
                else weights[None, None]
            )
            columns = shared | {name: own[:, None]}
            lacking, is_dropped = gaps.sum(-1).cpu().numpy(), options.missing == "drop"
            of_gaps = " ".join(
                dict.fromkeys(["rows_dropped" if is_dropped else "gaps_modelled", *notes.split()])
            )
            strictness = max(self.count / 10, self.count - 100, 1)
            for done, figures in fit_stack(
                template,
                columns,
                weights,
                fit.sampling,
                strictness,
                units if self.shared.varies == "outcome" else None,
            ):
                own_places = places[some][done]
                members = [self.names[place] for place in own_places]
                used, said = (
                    len(fit.table) - lacking[done] * is_dropped,
                    np.where(lacking[done], of_gaps, notes),
                )
                table = outcomes.fitted(self.series, members, figures, used.tolist(), said.tolist())
                yield own_places, self._with_tests(table, template, own_places, rows)

    def _with_tests(
        self, table: pd.DataFrame, template: Template, places: np.ndarray, rows: np.ndarray
    ) -> pd.DataFrame:
        """Mediators have all been tested before. Where it is the outcome that varies, each needs its own null model."""
        fit = template.fit
        if not (
            self.shared.is_tested
            and self.shared.varies == "outcome"
            and len(fit.roles.mediators) == 1
            and len(places)
        ):
            return table
        tables = (
            fit.table.with_column(Column(fit.roles.outcome, "number", self.values[p, rows])) for p in places
        )
        found = [own_tests(fit, template.query, own, fit.sampling) for own in tables]
        members = [self.names[place] for place in places]
        return outcomes.with_tests(
            table, outcomes.tested(self.series, members, found[0][0], np.concatenate([p for _, p in found]))
        )

    def template(self, example: np.ndarray | None) -> Template:
        """Its stand-in is normal noise, or the values of an example in a random order."""
        rng, name = Stream.TEMPLATE.generator(0), self.shared.placeholder
        if example is None:
            values = rng.standard_normal(len(self.table))
        else:
            values = np.resize(rng.permutation(example[np.isfinite(example)]), len(self.table))
        roles = assign_roles(self.shared.options, self.table.resolve)
        is_empty = self.table.empty([other for other in roles.columns if other != name])
        table = self.table.with_column(Column(name, "number", np.where(is_empty, np.nan, values)))
        kept = {n: c for n, c in table.columns.items() if n != table.resolve(self.shared.by or "")}
        return Template.of(before_equations(replace(table, columns=kept), self.shared.options), [name])

    def _are_measured_late(self, template: Template, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Mark those whose mediator the earliest events may all lack. On their own, each gets the message."""
        fit = template.fit
        found = np.zeros(len(places), dtype=bool)
        outcome = fit.model.equations[fit.roles.outcome]
        if not (outcome.traits.survival or len(outcome.support) == 2):
            return found
        for number, place in enumerate(places):
            column = Column(self.shared.placeholder, "number", self.values[place, rows])
            try:
                found[number] = bool(
                    check_late_mediators(fit.table.with_column(column), fit.roles, self.shared.options)
                )
            except DataError:
                found[number] = True
        return found

    def _are_derived(self, template: Template, x: Tensor, places: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A covariate that is computed from a candidate goes closely with it, so only such candidates are searched."""
        table, roles, name = template.fit.table, template.fit.roles, self.shared.placeholder
        found = np.zeros(len(places), dtype=bool)
        if not (roles.covariates and len(places)):
            return found
        covariates = np.nan_to_num(coded(table, roles.covariates, np.arange(len(table))))
        basis, z = (
            x.new_tensor(np.linalg.qr(covariates - covariates.mean(0)).Q),
            (x - x.nanmean(-1, True)).nan_to_num(),
        )
        powers = (z, (squares := z.square()) - squares.mean(-1, True))
        shares = torch.stack([(own @ basis).square().sum(-1) / own.square().sum(-1) for own in powers]).amax(
            0
        )
        for number in (shares > MAY_BE_DERIVED + basis.shape[1] / len(table)).nonzero()[:, 0].tolist():
            own = table.with_column(Column(name, "number", self.values[places[number], rows]))
            found[number] = bool(
                made_from_outcome(own, roles, name)
                if name == roles.outcome
                else find_derived(own, roles, (name,))
            )
        return found


def _shared_notes(template: Template) -> list[Note]:
    """Those that hold for every analysis of the template's rows."""

    def effects() -> Iterator[Effect]:
        yield from split_under(template.fit, template.question)

    fit = template.fit.with_findings(hazard_notes(template.fit))
    fit = with_question_checks(fit, template.query.contrasts, effects())
    return [*fit.notes, *question_notes(template.query, template.settings.draws)]


def template_for(screen: Candidates, first: tuple[np.ndarray, np.ndarray]) -> Template:
    """One that suits a screen's tests, given its `first` candidates and which of them are plain."""
    if screen.is_affine:
        return screen.template(None)
    for values in (own for own in first[0][first[1]] if len(np.unique(own[np.isfinite(own)])) > 1):
        return screen.template(values)
    raise DataError("no candidate is a column of numbers")


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.nanmean(-1)
    return mean, (x - mean[:, None]).square().nanmean(-1).sqrt()
