"""Effects if a column's missing values are higher or lower than missing at random would make them.

This is a pattern-mixture model with a delta adjustment: the values that fill the column's gaps are shifted in every
imputation, and the same equations are fitted again.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy.special import log_expit

from chirho_mediation.checks.sensitivity.tipping import shift_that_tips
from chirho_mediation.defaults.filling.copies import filled, left_open
from chirho_mediation.defaults.filling.equations import can_be, ordered_pairs, within_bounds
from chirho_mediation.effects.answer import caveat_notes
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import shift_tag
from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.summary import summarise
from chirho_mediation.errors import FitError, OptionError, listing, suggestion
from chirho_mediation.estimators.answer import split_under
from chirho_mediation.estimators.structural.assembly import means_in, with_cluster_columns
from chirho_mediation.estimators.structural.fitting import fit_assembled, reassembled, study_behind
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import logistic, with_constant
from chirho_mediation.progress import tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.clusters import cluster_means, is_cluster_level, with_means
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.question import Question
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table

BACKBONE = (-2.0, -1.0, 1.0, 2.0)  # in sds, and added where needed to find the tipping point
LOGIT_SD = 2.0  # what counts as an sd in log odds
FAILS = "the equations cannot be fitted to values that are shifted so far"
HELD_BACK = 0.9  # of a shift: if the column's range leaves less, a note says so


def shifted_columns(outline: Outline, question: Question) -> dict[str, tuple[float, ...]]:
    """Return each column concerned with its shifts, or refuse."""
    table = outline.table
    roles = outline.roles
    measured = [name for name in roles.columns if name not in roles.latent]
    shifts = {table.resolve(name): values for name, values in question.missing_shift.items()}
    for name in shifts:
        if name in roles.items:
            raise OptionError(f"missing_shift cannot shift {name!r}, since an item's gaps are not filled")
        if name not in measured:
            raise OptionError(
                f"missing_shift names {name!r}; {suggestion(name, measured, 'measured variables')}"
            )
        if len(table[name].levels) > 2 and not table[name].ordered:
            raise OptionError(
                f"missing_shift needs values that can be higher, and the levels of {name!r} have no order"
            )
    return shifts


def usual_shifts(fit: Fit, name: str) -> list[float]:
    column = fit.table[name]
    sd = LOGIT_SD if len(column.distinct) == 2 else np.nanstd(column.values)
    return [float(f"{sd:.1g}") * step for step in BACKBONE]


def shift_effects(fit: Fit, question: Question, plain: Sequence[Effect]) -> tuple[list[Effect], list[Note]]:
    """`plain` are the effects under missing at random. Each column is shifted on its own."""
    by_column = shifted_columns(Outline.of(fit), question)
    effects, notes = list[Effect](), list[Note]()
    for name, asked in by_column.items():
        shifting = _Shifting(fit, name, question)
        usual = usual_shifts(fit, name)
        added = [shift for shift in usual if min(abs(shift - other) for other in asked) > usual[-1] / 5]
        curve = shifting.curve(sorted({0.0, *asked, *added}), question)
        grid = list(curve)
        named = name if len(by_column) > 1 else None
        along = _anchored(
            list(curve.values()), grid.index(0.0), plain, question.level, fit.posterior.effective
        )
        for shift, own in product(dict.fromkeys(asked), along):
            effect = own[grid.index(shift)] if shift in grid else replace(own[grid.index(0.0)], caveat=FAILS)
            effects.append(effect.tagged("missing_shift", shift_tag(shift, named)))
        effects += [
            shift_that_tips(grid, own).tagged("missing_shift", f"in {name}" if named else "")
            for own in along
            if own[0].key.name in ("te", "pnde", "tnie") and not own[0].key.tag("comparison")
        ]
        notes += shifting.notes(asked)
    return effects, [*notes, *caveat_notes([effect for effect in effects if effect.caveat == FAILS])]


def _anchored(
    curve: Sequence[Sequence[Effect]], zero: int, plain: Sequence[Effect], level: float, effective: float
) -> list[list[Effect]]:
    """Return each effect along the shifts, moved so that it is the plain one at 0.

    The refits may fill an outcome that the plain fit left open, and they all share the error of that.
    """
    by_key = {effect.key: effect for effect in plain}
    anchored = []
    for along in zip(*curve, strict=True):
        anchor = by_key.get(along[0].key, along[zero])
        scale, back = (np.log, np.exp) if anchor.is_ratio else (np.asarray, np.asarray)
        error = scale(along[zero].draws).mean() - scale(anchor.draws).mean()
        moved = []
        for effect in along:
            summary = summarise(
                effect, back(scale(effect.draws) - error), level, effective, effect.simulation_error
            )
            moved.append(replace(summary, caveat=effect.caveat))
        moved[zero] = anchor
        anchored.append(moved)
    return anchored


class _Shifting:
    def __init__(self, fit: Fit, name: str, question: Question) -> None:
        self.fit = fit
        self.name = name
        self.cells = ~fit.is_known([name])
        if not self.cells.any():
            advice = (
                "; leave out missing='drop'" if fit.study.gaps[name] and fit.study.drops_incomplete else ""
            )
            raise OptionError(f"missing_shift names {name!r}, which has no gaps in the rows used{advice}")
        self.plans = fit.analysis.equations
        open_ = fit.roles.items if name == fit.roles.outcome else left_open(fit.roles)
        self.study = filled(study_behind(fit), fit.settings, self.plans, open_)
        # An outcome's odds are those of the level that is reported.
        is_reversed = name == fit.roles.outcome and asks_for_first_level(fit.table[name], question)
        self.sign = -1 if is_reversed else 1
        is_shared = fit.roles.cluster and is_cluster_level(fit.table, name, fit.roles.cluster)
        self.units = (
            fit.sampling.clusters_of(np.arange(len(fit.table))) if is_shared else np.arange(len(fit.table))
        )
        self.is_binary = len(fit.table[name].distinct) == 2
        self.log_odds = [self._log_odds(table) for table in self.study.tables if self.is_binary]
        self.reached: dict[
            float, float
        ] = {}  # the mean of each shift, once the values are within their range

    def curve(self, shifts: Sequence[float], question: Question) -> dict[float, list[Effect]]:
        """A shift under which the equations fail is left out."""
        curve = {}
        for shift in tracked(shifts, "Sensitivity"):
            try:
                curve[shift] = split_under(self._fit_at(shift), question)
            except FitError:
                if not shift:
                    raise
        return curve

    def _fit_at(self, shift: float) -> Fit:
        study, name = self.study, self.name
        rng = Stream.MISSING_SHIFT.generator(self.fit.settings.seed)
        calls = dict.fromkeys(call for plan in self.plans for call in plan.formula.means)
        tables, moves = [], []
        for number, table in enumerate(study.tables):
            before = table[name].values
            uniform = rng.random(self.units.max() + 1)[self.units]
            if self.is_binary:
                after = self._flipped(table, self.log_odds[number], self.sign * shift, uniform)
            else:
                after = self._moved(table, shift, uniform)
            moves.append((after - before)[self.cells].mean())
            table = table.with_column(replace(table[name], values=np.where(self.cells, after, before)))
            tables.append(with_means(table, calls, study.sampling.clusters, list(study.gaps)))
        self.reached[shift] = float(np.mean(moves))
        study = replace(
            study, table=tables[0], others=tuple(tables[1:]), sampling=study.sampling_of(tables[0])
        )
        model = self.fit.model
        nodes = [node for own, node in model.nodes.items() if own not in model.moving_means]
        study, _ = with_cluster_columns(study, nodes, means_in(self.plans, study.table))
        return fit_assembled(reassembled(self.fit, study), self.fit.draws)

    def notes(self, asked: Sequence[float]) -> list[Note]:
        short = [
            shift
            for shift in asked
            if not self.is_binary and abs(self.reached[shift]) < HELD_BACK * abs(shift)
        ]
        figures = listing(f"{shift:g} came to {self.reached[shift]:.2g}" for shift in short)
        message = f"The equations cannot take {self.name} beyond its range, so on average a missing_shift of {figures}."
        return [Note("shift_held_back", message)] if short else []

    def _log_odds(self, table: Table) -> np.ndarray:
        """Each row's log odds of the second level, given its other columns."""
        rows = np.arange(len(table))
        others = [name for name in self.fit.roles.measured if name != self.name]
        x = with_constant(np.nan_to_num(coded(table, others, rows)))
        is_second = table[self.name].values == table[self.name].distinct[1]
        return cluster_means(x @ logistic(x, 1.0 * is_second, np.ones(len(rows)), ridge=1.0), self.units)

    def _flipped(self, table: Table, log_odds: np.ndarray, shift: float, uniform: np.ndarray) -> np.ndarray:
        """Move as few values to the other level as give the shifted odds."""
        column = table[self.name]
        against = -np.sign(shift) * log_odds
        stays = uniform < np.exp(log_expit(against - abs(shift)) - log_expit(against))
        return np.where(stays, column.values, column.distinct[int(shift > 0)])

    def _moved(self, table: Table, shift: float, uniform: np.ndarray) -> np.ndarray:
        """Keep to values that the equations can take. Between two levels, take either, so that the mean is right."""
        column = table[self.name]
        distinct, values = column.distinct, column.values + shift
        if not can_be(self.name, distinct[0] + (distinct[1] - distinct[0]) / np.pi, self.plans, table):
            values = distinct[(np.interp(values, distinct, np.arange(len(distinct))) + uniform).astype(int)]
        elif not can_be(self.name, values.max() if shift > 0 else values.min(), self.plans, table):
            values = values.clip(distinct[0], distinct[-1])
        for plan in (plan for plan in self.plans if plan.column == self.name):
            for treatment, arm, constant in plan.point_masses:
                values = np.where(table[treatment].values == arm, constant, values)
        others = {name: other.values for name, other in table.columns.items()}
        return within_bounds(self.name, values, others, ordered_pairs(self.plans))
