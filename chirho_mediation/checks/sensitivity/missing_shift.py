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
from chirho_mediation.estimators.structural.assembly import cluster_means_in, with_cluster_columns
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

# These are added to the shifts asked for, where needed to find the tipping point.
USUAL_SHIFTS_IN_SDS = (-2.0, -1.0, 1.0, 2.0)
LOGIT_SD = 2.0  # what counts as an sd in log odds
REFIT_FAILED = "the equations cannot be fitted to values that are shifted so far"
MIN_ACHIEVED_SHARE = 0.9  # of a shift: if the column's range allows less, a note says so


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
        equation = outline.model.equations.get(name)
        is_categorical = equation is not None and not equation.traits.ordered
        is_nominal = not table[name].ordered and (bool(table[name].levels) or is_categorical)
        if is_nominal and len(table[name].distinct) > 2:
            raise OptionError(
                f"missing_shift needs values that can be higher, and the levels of {name!r} have no order"
            )
    return shifts


def usual_shifts(fit: Fit, name: str) -> list[float]:
    column = fit.table[name]
    sd = LOGIT_SD if len(column.distinct) == 2 else np.nanstd(column.values)
    return [float(f"{sd:.1g}") * step for step in USUAL_SHIFTS_IN_SDS]


def shift_effects(fit: Fit, question: Question, plain: Sequence[Effect]) -> tuple[list[Effect], list[Note]]:
    """`plain` are the effects under missing at random. Each column is shifted on its own."""
    by_column = shifted_columns(Outline.of(fit), question)
    effects: list[Effect] = []
    notes: list[Note] = []
    for name, asked in by_column.items():
        shifting = _Shifting(fit, name, question)
        usual = usual_shifts(fit, name)
        added = [shift for shift in usual if min(abs(shift - other) for other in asked) > usual[-1] / 5]
        curve = shifting.curve(sorted({0.0, *asked, *added}), question)
        grid = list(curve)
        named = name if len(by_column) > 1 else None
        zero = grid.index(0.0)
        by_effect = _anchored(list(curve.values()), zero, plain, question.level, fit.posterior.effective)
        for shift, along in product(dict.fromkeys(asked), by_effect):
            effect = along[grid.index(shift)] if shift in grid else replace(along[zero], caveat=REFIT_FAILED)
            effects.append(effect.tagged("missing_shift", shift_tag(shift, named)))
        for along in by_effect:
            key = along[0].key
            if key.name in ("te", "pnde", "tnie") and not key.tag("comparison"):
                effects.append(
                    shift_that_tips(grid, along).tagged("missing_shift", f"in {name}" if named else "")
                )
        notes += shifting.notes(asked)
    return effects, [*notes, *caveat_notes([effect for effect in effects if effect.caveat == REFIT_FAILED])]


def _anchored(
    curve: Sequence[Sequence[Effect]], zero: int, plain: Sequence[Effect], level: float, effective: float
) -> list[list[Effect]]:
    """Return each effect along the shifts, moved so that it is the plain one at 0.

    The refits may impute an outcome that the plain fit integrated out. They all share the Monte Carlo error of those
    imputations, which this removes. `curve` is [shifts][effects], and the result is [effects][shifts].
    """
    by_key = {effect.key: effect for effect in plain}
    anchored = []
    for along in zip(*curve, strict=True):
        anchor = by_key.get(along[0].key, along[zero])
        to_additive = np.log if anchor.is_ratio else np.asarray
        from_additive = np.exp if anchor.is_ratio else np.asarray
        error = to_additive(along[zero].draws).mean() - to_additive(anchor.draws).mean()
        moved = []
        for effect in along:
            draws = from_additive(to_additive(effect.draws) - error)
            summary = summarise(effect, draws, level, effective, effect.simulation_error)
            moved.append(replace(summary, caveat=effect.caveat))
        moved[zero] = anchor
        anchored.append(moved)
    return anchored


class _Shifting:
    """Refits the model with one column's imputed values shifted."""

    def __init__(self, fit: Fit, name: str, question: Question) -> None:
        self.fit = fit
        self.name = name
        self.is_missing = ~fit.is_known([name])
        if not self.is_missing.any():
            advice = (
                "; leave out missing='drop'" if fit.study.gaps[name] and fit.study.drops_incomplete else ""
            )
            raise OptionError(f"missing_shift names {name!r}, which has no gaps in the rows used{advice}")
        self.plans = fit.analysis.equations
        unfilled = fit.roles.items if name == fit.roles.outcome else left_open(fit.roles)
        self.study = filled(study_behind(fit), fit.settings, self.plans, unfilled)
        # An outcome's odds are those of the level that is reported.
        is_reversed = name == fit.roles.outcome and asks_for_first_level(fit.table[name], question)
        self.sign = -1 if is_reversed else 1
        # A column that is constant within clusters is shifted a cluster at a time.
        self.units = np.arange(len(fit.table))
        if fit.roles.cluster and is_cluster_level(fit.table, name, fit.roles.cluster):
            self.units = fit.sampling.clusters_of(self.units)
        self.is_binary = len(fit.table[name].distinct) == 2
        self.log_odds = [self._log_odds(table) for table in self.study.tables] if self.is_binary else []
        # For each shift, the mean change in the imputed values, once they are kept within their range.
        self.achieved: dict[float, float] = {}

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
        study = self.study
        name = self.name
        rng = Stream.MISSING_SHIFT.generator(self.fit.settings.seed)
        calls = dict.fromkeys(call for plan in self.plans for call in plan.formula.means)
        tables = []
        moves = []
        for number, table in enumerate(study.tables):
            before = table[name].values
            uniform = rng.random(self.units.max() + 1)[self.units]
            if self.is_binary:
                after = self._flipped(table, self.log_odds[number], self.sign * shift, uniform)
            else:
                after = self._moved(table, shift, uniform)
            moves.append((after - before)[self.is_missing].mean())
            table = table.with_column(replace(table[name], values=np.where(self.is_missing, after, before)))
            tables.append(with_means(table, calls, study.sampling.clusters, study.roles, list(study.gaps)))
        self.achieved[shift] = float(np.mean(moves))
        study = replace(
            study, table=tables[0], others=tuple(tables[1:]), sampling=study.sampling_of(tables[0])
        )
        model = self.fit.model
        nodes = [node for node_name, node in model.nodes.items() if node_name not in model.moving_means]
        study, _ = with_cluster_columns(study, nodes, cluster_means_in(self.plans, study.table))
        return fit_assembled(reassembled(self.fit, study), self.fit.draws)

    def notes(self, asked: Sequence[float]) -> list[Note]:
        if self.is_binary:
            return []
        short = [shift for shift in asked if abs(self.achieved[shift]) < MIN_ACHIEVED_SHARE * abs(shift)]
        figures = listing(f"{shift:g} came to {self.achieved[shift]:.2g}" for shift in short)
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
        # A value at the level that the shift makes rarer stays with the ratio of that level's new and old chances.
        log_odds_of_rarer = -np.sign(shift) * log_odds
        chance_to_stay = np.exp(log_expit(log_odds_of_rarer - abs(shift)) - log_expit(log_odds_of_rarer))
        stays = uniform < chance_to_stay
        return np.where(stays, column.values, column.distinct[int(shift > 0)])

    def _moved(self, table: Table, shift: float, uniform: np.ndarray) -> np.ndarray:
        """Add the shift, but keep to values that the equations can take.

        A value between two levels is rounded up or down at random, so that the mean is right.
        """
        column = table[self.name]
        distinct = column.distinct
        values = column.values + shift
        between_levels = distinct[0] + (distinct[1] - distinct[0]) / np.pi  # not a round number
        if not can_be(self.name, between_levels, self.plans, table):
            positions = np.interp(values, distinct, np.arange(len(distinct)))
            values = distinct[(positions + uniform).astype(int)]
        elif not can_be(self.name, values.max() if shift > 0 else values.min(), self.plans, table):
            values = values.clip(distinct[0], distinct[-1])
        for plan in (plan for plan in self.plans if plan.column == self.name):
            for treatment, arm, constant in plan.point_masses:
                values = np.where(table[treatment].values == arm, constant, values)
        others = {name: other.values for name, other in table.columns.items()}
        return within_bounds(self.name, values, others, ordered_pairs(self.plans))
