"""Which columns predict each incomplete one, in what order they are filled, and how many rounds that needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, log, sqrt

import numpy as np

from chirho_mediation.defaults.filling.candidates import COUNT
from chirho_mediation.defaults.filling.equations import AnalysisEquation, Columns
from chirho_mediation.defaults.filling.setting import Setting

MAX_PREDICTOR_CHOICE_ROWS = 20_000  # on which the columns' correlations are taken
ROWS_A_PREDICTOR = 3
# Past so many columns with gaps, each takes fewer predictors, so the cost keeps to rows x columns squared.
MANY_COLUMNS = 25
ENOUGH_PREDICTORS = 30
MAX_MAIN = 10  # columns that are weighed though they enter as lines
CURVED = 8  # predictors
CROSSED = 4  # main columns
FORGOTTEN = 0.05  # how much of its last value a gap may keep from one copy to the next
MAX_SWEEPS = 6


@dataclass(frozen=True, eq=False)
class Imputation:
    """The model of one incomplete column."""

    name: str
    predictors: tuple[str, ...]  # the main columns, and then the others from the strongest
    curved: tuple[str, ...]  # the first few, which also enter by curves and products
    crossed: tuple[str, ...]  # those that enter products with the curved ones
    # The columns in which a donor must agree with its recipient, each with its cells' ends.
    cells: Mapping[str, np.ndarray]
    explained_by: AnalysisEquation | None  # the column's own equation, if it has products or curves to offer
    equations: tuple[AnalysisEquation, ...]  # those that weigh its candidates; with none, it has donors
    effects: frozenset[str]  # the columns that come after it in those equations, or that they do not explain


class Predictors:
    """Of a stack, it goes by the first analysis's correlations."""

    def __init__(self, setting: Setting, columns: Columns) -> None:
        self.setting = setting
        self.names = list(setting.codings)
        self.places = {name: place for place, name in enumerate(self.names)}
        self.width = sum(coding.width for coding in setting.codings.values())
        gaps = {name: np.isnan(columns[name]) for name in self.names}
        self.shares = {name: float(marks.mean()) for name, marks in gaps.items()}
        self.order = sorted((name for name in self.names if self.shares[name]), key=self._turn)
        rows = slice(None, None, setting.weights.shape[1] // MAX_PREDICTOR_CHOICE_ROWS + 1)
        self.correlations = self._correlations({name: columns[name][:1, rows] for name in self.names})
        marks = np.array([gaps[name][0] for name in self.order], dtype=np.float32)
        together = marks @ marks.T
        # [column, other]: the share of the column's gaps at which the other has one too.
        self.overlap = together / together.diagonal().clip(min=1)[:, None]
        self.is_stack = any(len(x) > 1 for x in (setting.weights, *gaps.values()))
        if self.is_stack:  # its other analyses have other gaps
            self.overlap = self.overlap.clip(max=0.99)

    def imputations(self) -> tuple[list[Imputation], int]:
        """Return each incomplete column's model, in order, and the number of sweeps between two copies."""
        turns = {name: turn for turn, name in enumerate(self.order)}
        imputations = []
        memory = 0.0
        for turn, name in enumerate(self.order):
            overlap = self.overlap[turn]
            # A later column that is missing wherever this one is says nothing of it, and is drawn afresh right after.
            unread = {self.order[later] for later in np.flatnonzero(overlap == 1) if later > turn}
            imputations.append(self.imputation(name, unread))
            for other in imputations[-1].predictors:
                if turns.get(other, -1) > turn:
                    correlation = self.correlations[self.places[name], self.places[other]]
                    memory = max(memory, overlap[turns[other]] * correlation**2)
        sweeps = ceil(log(FORGOTTEN) / log(min(max(memory, 1e-9), 0.99)))
        return imputations, min(sweeps, MAX_SWEEPS)

    def first_imputations(self) -> list[Imputation]:
        """Those that start a chain, and so read only what has been filled before them."""
        return [
            self.imputation(name, set(self.order[turn + 1 :]), True) for turn, name in enumerate(self.order)
        ]

    def imputation(self, name: str, unread: set[str], is_first: bool = False) -> Imputation:
        setting = self.setting
        equations = () if is_first else self._weighing(name, unread)
        unread = unread.difference(*(equation.design.columns for equation in equations)) | {name}
        predictors = self._strongest(name, unread)
        explained_by = next(
            (equation for equation in setting.equations if equation.responses[0] == name), None
        )
        if explained_by and not (explained_by.bends.terms and unread.isdisjoint(explained_by.design.columns)):
            explained_by = None
        return Imputation(
            name,
            predictors,
            predictors[: CROSSED if self._is_one_of_many(name) else CURVED],
            tuple(other for other in predictors[:CROSSED] if other in setting.main),
            {other: ends for other, ends in setting.cells_of(name).items() if other not in unread},
            explained_by,
            equations,
            self._effects(name),
        )

    def _weighing(self, name: str, unread: set[str]) -> tuple[AnalysisEquation, ...]:
        """Donors serve where all equations take a column as a line, but for a main one with many values or clusters.

        They also serve where its values are tied to an arm or a cluster, or are many levels, and in a stack.
        """
        setting = self.setting
        coding = setting.codings[name]
        if (
            self.is_stack
            or name in setting.per_cluster
            or name in setting.extra_cells
            or coding.width > COUNT
        ):
            return ()
        equations = tuple(
            equation
            for equation in setting.equations
            if name in equation.design.columns and unread.isdisjoint(equation.responses)
        )
        is_main = name in setting.main[:MAX_MAIN] and bool(len(coding.knots) or setting.groupings)
        return equations if is_main or any(equation.is_bent_in(name) for equation in equations) else ()

    def _effects(self, name: str) -> frozenset[str]:
        roles = self.setting.roles
        effects = {name, *roles.auxiliary, *roles.items, *filter(None, [roles.weights])}
        for equation in self.setting.equations:
            if effects.intersection(equation.design.columns):
                effects.update(equation.responses)
        return frozenset(effects)

    def _turn(self, name: str) -> tuple[float, int]:
        """From the fewest gaps to the most, and causes before their effects."""
        roles = self.setting.roles
        causes = (roles.treatment, *roles.modelled[:-1], roles.event, roles.outcome, *roles.auxiliary)
        return self.shares[name], causes.index(name) if name in causes else -1

    def _correlations(self, columns: Columns) -> np.ndarray:
        """Between columns, with the largest over their levels, and with gaps at the mean."""
        codings = self.setting.codings
        parts = [np.where(np.isnan(x), np.nan, codings[name].lines(x)[0]) for name, x in columns.items()]
        x = np.concatenate(parts)
        seen = ~np.isnan(x)
        x = np.where(seen, x - np.nansum(x, 1, keepdims=True) / seen.sum(1, keepdims=True).clip(min=1), 0)
        x /= np.linalg.norm(x, axis=1, keepdims=True) + 1e-300
        starts = np.cumsum([0, *map(len, parts[:-1])])
        return np.maximum.reduceat(np.maximum.reduceat(np.abs(x @ x.T), starts, 0), starts, 1)

    def _strongest(self, name: str, unread: set[str]) -> tuple[str, ...]:
        """A column counts by its correlation with this one or, at half its worth, with the outcome."""
        setting = self.setting
        kept = [other for other in setting.main[:CROSSED] if other not in unread]
        lines_left = self._max_lines(name) - sum(setting.codings[other].width for other in kept)
        strengths = np.maximum(
            self.correlations[self.places[name]], self.correlations[self.places[setting.main[0]]] / 2
        )
        for place in np.argsort(-strengths, kind="stable"):
            other = self.names[place]
            if lines_left < 1:
                break
            if (
                other not in unread
                and other not in setting.main[:CROSSED]
                and setting.codings[other].width <= lines_left
            ):
                kept.append(other)
                lines_left -= setting.codings[other].width
        return tuple(kept)

    def _is_one_of_many(self, name: str) -> bool:
        return len(self.order) > MANY_COLUMNS and name not in self.setting.main[:MANY_COLUMNS]

    def _max_lines(self, name: str) -> float:
        """How many straight lines a column's regression may have."""
        grouping = self.setting.per_cluster.get(name)
        rows = len(grouping.sizes) if grouping else np.count_nonzero(self.setting.weights, 1).min()
        max_lines = rows * (1 - self.shares[name]) / ROWS_A_PREDICTOR
        if not self._is_one_of_many(name):
            return max_lines
        share_of_all = min(self.width, max_lines) * sqrt(MANY_COLUMNS / len(self.order))
        return min(max_lines, max(ENOUGH_PREDICTORS, share_of_all))
