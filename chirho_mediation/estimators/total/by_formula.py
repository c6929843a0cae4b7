"""A total effect by the general identifying formula, for discrete variables."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.defaults.filling.copies import filled
from chirho_mediation.effects.estimate import MAX_FROM_PRIOR
from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.estimators.estimator import (
    CONTRASTS,
    GAPS,
    SCALES,
    Check,
    Estimator,
    contrast_and_level,
)
from chirho_mediation.estimators.total.identifying_formula import means_by_formula
from chirho_mediation.inference.fit import MEANS, Fit
from chirho_mediation.inference.pooling import pool, with_tables
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.contrast import Arms, later_arms
from chirho_mediation.study.features import SEVERAL_TREATMENTS, TOTAL_EFFECT
from chirho_mediation.tables.column import Column, Table


class ByFormula(Estimator):
    """Its draws are those of Y(0) and Y(1) in everyone, and then among the treated."""

    name = "formula"
    noun = "a graph whose effect needs the general formula"
    supports = frozenset({*GAPS, *CONTRASTS, *SCALES, TOTAL_EFFECT, SEVERAL_TREATMENTS})

    def fitted_for(self, analysis: Analysis) -> tuple[dict[str, Arms], int | None]:
        arms, level = contrast_and_level(analysis, "the general formula")
        if arms.is_shift:
            raise OptionError(f"a shift cannot go with {self.noun}")
        return {analysis.roles.treatment: arms, **later_arms(analysis.table, analysis.question)}, level

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        assert analysis.identification is not None
        arms, level = self.fitted_for(analysis)
        check(Outline.without_equations(analysis.study))
        study = filled(analysis.study, analysis.settings, unfilled=())
        try:
            by_imputation = [_means(analysis, table, arms, level) for table in study.tables]
        except DataError as error:
            raise DataError(f"{error}.\n{analysis.identification.description}") from None

        pooled = pool([torch.from_numpy(means.T) for means, _ in by_imputation])
        control, treated, seen_if_treated, share_treated, seen_if_not = pooled.T
        # The untreated show their own Y(0), and the rest of it is the treated's.
        control_if_treated = (control - (1 - share_treated) * seen_if_not) / share_treated
        draws = torch.stack([control, treated, control_if_treated, seen_if_treated], 1)
        from_prior = np.mean([dependence[:2] for _, dependence in by_imputation], 0).max()
        is_determined = bool(from_prior <= MAX_FROM_PRIOR * (treated - control).std().item())
        undetermined = () if is_determined else tuple(range(draws.shape[1]))
        fit = Fit.of(analysis, study, Posterior({MEANS: draws}, (), undetermined_worlds=undetermined))
        return with_tables(fit, study.tables, study.filled)

    def world_means(self, fit: Fit, request: Request) -> WorldMeans:
        is_among_treated = bool(request.people.among or request.people.at)
        control_column = 2 if is_among_treated else 0
        baseline = request.split["te"].baseline
        columns = [control_column if world == baseline else control_column + 1 for world in request.worlds]
        draws = fit.posterior.draws[MEANS].T[columns]
        undetermined = np.full((len(request.estimands), 1), bool(fit.posterior.undetermined_worlds))
        return WorldMeans(request.worlds, draws[:, None, None], undetermined=undetermined)


def _means(
    analysis: Analysis, table: Table, arms: Mapping[str, Arms], level: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return what `means_by_formula` does, for one imputation."""
    assert analysis.identification is not None
    roles = analysis.roles
    values = table[roles.outcome].distinct
    scores = values if level is None else np.eye(len(values))[level]
    # The formula calls the treatments x1, x2 and so on, in the order in which they were named.
    treatments = list(arms)
    symbols = ["x"] if len(treatments) == 1 else [f"x{number + 1}" for number in range(len(treatments))]
    settings = [
        {
            symbol: _position(table[name], arms[name], side)
            for symbol, name in zip(symbols, treatments, strict=True)
        }
        for side in ("control", "treated")
    ]
    return means_by_formula(
        analysis.identification.expression,
        replace(table, columns={name: table[name] for name in roles.columns}),
        roles.outcome,
        scores,
        settings,
        (roles.treatment, _position(table[roles.treatment], arms[roles.treatment], "treated")),
        analysis.settings.draws,
        np.random.default_rng(analysis.settings.seed),
    )


def _position(treatment: Column, arms: Arms, side: str) -> int:
    value = getattr(arms, side)
    if value not in treatment.distinct:
        raise OptionError(f"{side} never occurs: {treatment.name!r} has {treatment.describe_values()}")
    return int(np.searchsorted(treatment.distinct, value))
