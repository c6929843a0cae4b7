"""Weighing candidates so that the values which fill a column's gaps suit the equations of the analysis.

Where an equation bends in a column, or has skewed noise, no regression of that column on the others has the right
shape. Bartlett and others (2015) weigh candidates by each equation's likelihood, which must then be right. Here the
weights are learnt instead. Rows that have the value are given candidates too, and a conditional logit tells their true
value from those. It reads functions of the residuals that each candidate would leave, and what regressions predict.
"""

from collections.abc import Iterator

import numpy as np

from chirho_mediation.defaults.filling.candidates import candidates_for
from chirho_mediation.defaults.filling.codings import Coding
from chirho_mediation.defaults.filling.conditional_logit import NORMAL, OTHER, SHAPE, Features, log_weights
from chirho_mediation.defaults.filling.equations import AnalysisEquation
from chirho_mediation.defaults.filling.gaps import Choices, Gaps
from chirho_mediation.defaults.filling.predictors import Imputation
from chirho_mediation.defaults.filling.regressors import Regressors
from chirho_mediation.defaults.filling.ridge import LeavingOneOut
from chirho_mediation.defaults.filling.working import WorkingEquation

KNOWN_A_GAP = 6  # rows that teach the weights
MIN_KNOWN = 200
SHARP = 0.25  # of a column's sd: with less noise than this, the candidates would lie too far apart


class Weighing:
    """For one analysis. It keeps each column's slopes, from which its next fit starts."""

    def __init__(self, regressors: Regressors, rng: np.random.Generator) -> None:
        self.regressors = regressors
        self.rng = rng
        self._slopes: dict[str, np.ndarray] = {}
        self._fitted: dict[AnalysisEquation, WorkingEquation] = {}

    def refit(self) -> None:
        """Have the equations fitted anew, when they are next needed."""
        self._fitted.clear()

    def choices(self, imputation: Imputation, gaps: Gaps, weights: np.ndarray) -> Choices | None:
        """`weights` are [rows]. There are no choices if the other columns all but fix this one."""
        name = imputation.name
        setting = self.regressors.setting
        values = self.regressors.values
        seen = np.flatnonzero(gaps.seen[0])
        known = np.sort(self.rng.permutation(seen)[: KNOWN_A_GAP * gaps.rows.size + MIN_KNOWN])
        rows = np.concatenate([known, gaps.rows[0]])
        equations = [self._working(equation, weights) for equation in imputation.equations]
        onward = equations[-1].cluster_slopes.get(name)
        by_causes, by_all = self._means(
            imputation, gaps, weights, rows, None if onward is None else onward[0]
        )
        y = gaps.standardised[0][:, known]
        if np.std(y - by_all[:, : len(known)]) < SHARP * y.std():
            return None
        candidates = candidates_for(
            gaps.observed[0], gaps.coding.limits, gaps.values[0, known], gaps.rows.size, self.rng
        )
        arm = self.regressors.cells(imputation)[0, rows]
        arm = ((arm - arm.mean()) / (arm.std() or 1)).astype(np.float32)
        features = list(_column_features(gaps.coding, candidates.values, by_causes, by_all, arm))
        for equation in equations:
            features += equation.features(
                values, name, rows, candidates.values, arm if name in setting.main else None
            )
        logits, self._slopes[name] = log_weights(features, candidates, weights[known], self._slopes.get(name))
        return Choices(candidates.values[:, len(known) :].T[None], np.exp(logits - logits.max(0)).T[None])

    def _working(self, equation: AnalysisEquation, weights: np.ndarray) -> WorkingEquation:
        if equation not in self._fitted:
            regressors = self.regressors
            self._fitted[equation] = WorkingEquation(
                equation, regressors.setting, regressors.values, weights, self.rng
            )
        return self._fitted[equation]

    def _means(
        self,
        imputation: Imputation,
        gaps: Gaps,
        weights: np.ndarray,
        rows: np.ndarray,
        onward: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the column's causes predict of it in some rows, and what all columns do, each [levels or 1, rows].

        `onward` is the slope on this column in each row's cluster.
        """
        regressors = self.regressors
        y = gaps.standardised[0]
        x, penalties, is_cause = regressors.of(imputation)
        causes_first = np.argsort(~is_cause, kind="stable")
        is_clustered = bool(regressors.setting.groupings)
        regression = LeavingOneOut(
            x[0, causes_first],
            penalties[causes_first],
            weights * gaps.seen[0],
            slice(None) if is_clustered else rows,
        )
        by_causes = regression.predicted(y, is_cause.sum(), self.rng)
        if not is_clustered:
            return by_causes, regression.predicted(y, len(penalties), self.rng)
        crossed = [name for name in imputation.crossed if name not in imputation.effects]
        current = gaps.coding.standardised(regressors.values[imputation.name])
        # A Gibbs step: the filled rows bring in what their outcomes say of the cluster.
        shared = regressors.cluster_parts(
            crossed, current - by_causes, np.ones_like(gaps.seen), self.rng, onward
        )[0]
        by_all = regression.predicted(y - shared, len(penalties), self.rng)
        return (by_causes + shared)[:, rows], (by_all + shared)[:, rows]


def _column_features(
    coding: Coding, candidates: np.ndarray, by_causes: np.ndarray, by_all: np.ndarray, arm: np.ndarray
) -> Iterator[Features]:
    x = coding.standardised(candidates).swapaxes(0, 1).astype(np.float32)
    by_causes, by_all = (means[:, None].astype(np.float32) for means in (by_causes, by_all))
    for means in (by_causes, by_all):
        yield Features((x * means).sum(0, keepdims=True), NORMAL)
    yield Features(x, NORMAL)
    yield Features(x * arm, SHAPE)
    if len(coding.knots):
        scores = coding.normal_scores(candidates).astype(np.float32)[None]
        yield Features(x * x, NORMAL)
        yield Features(np.concatenate([scores, scores * scores, scores * by_causes]), SHAPE)
        yield Features(np.square(x - by_causes) * arm, OTHER)
