"""The estimators whose worlds' means come from an influence function, with rows held out."""

import numpy as np

from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.estimators.estimator import (
    CONTRASTS,
    DESCRIPTIONS,
    DESIGNS,
    GAPS,
    NO_EXTRAS,
    SCALES,
    Check,
    Estimator,
    contrast_and_level,
)
from chirho_mediation.estimators.multiply_robust.means import multiply_robust_fit
from chirho_mediation.estimators.structural.assembly import assemble_module
from chirho_mediation.estimators.structural.fitting import outline_of
from chirho_mediation.inference.fit import MEANS, Fit
from chirho_mediation.inference.pooling import with_tables
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.features import GPU
from chirho_mediation.study.study import Study

MAX_COMPARED_VALUES = 20  # of the treatment: with more, an arm has too few rows to learn from
MIN_CLUSTERS_TO_CROSS_FIT = 10

_SUPPORTED = frozenset(
    {
        *GAPS,
        *DESIGNS,
        *CONTRASTS,
        *SCALES,
        *DESCRIPTIONS,
        "disparity",
        "blocks",
        "dose_response()",
        "e_values()",
    }
)


class CrossFitted(Estimator):
    """Its draws are those of Y(0, M(0)), Y(0, M(1)), Y(1, M(0)) and Y(1, M(1))."""

    def fitted_for(self, analysis: Analysis) -> tuple[Arms, int | None]:
        arms, level = contrast_and_level(analysis, self.noun)
        treatment = analysis.table[analysis.roles.treatment]
        if len(treatment.distinct) > MAX_COMPARED_VALUES or not arms.occur_in(treatment):
            raise OptionError(
                f"{self.noun} compares two arms, and {treatment.name!r} has {treatment.describe_values()}"
            )
        return arms, level

    def world_means(self, fit: Fit, request: Request) -> WorldMeans:
        treated = request.arms.treated
        columns = []
        for world in request.worlds:
            outcome_is_treated = world.seen_by(fit.roles.outcome) == treated
            mediators_are_treated = world.seen_by(fit.roles.mediators[0]) == treated
            columns.append(2 * outcome_is_treated + mediators_are_treated)
        draws = fit.posterior.draws[MEANS].cpu()[:, columns]
        signs = request.signs(request.worlds).T
        errors = None
        by_split = fit.posterior.by_split
        if by_split is not None:
            # The error from the choice of folds, as a share of each effect's sd.
            split_errors = (by_split[:, columns] @ signs).std(0, ddof=1) / np.sqrt(len(by_split))
            effect_sds = (draws.numpy() @ signs).std(0).clip(min=1e-300)
            errors = (split_errors / effect_sds)[:, None]
        undetermined_signs = signs[np.isin(columns, fit.posterior.undetermined_worlds)]
        undetermined = np.asarray(undetermined_signs.any(0))[:, None]
        return WorldMeans(request.worlds, draws.T.contiguous()[:, None, None], errors, undetermined)

    def _check_clusters(self, study: Study) -> None:
        if study.roles.cluster and study.sampling.cluster_count < MIN_CLUSTERS_TO_CROSS_FIT:
            raise DataError(
                f"{self.noun} needs at least {MIN_CLUSTERS_TO_CROSS_FIT} clusters to cross-fit; use equations"
            )


class MultiplyRobust(CrossFitted):
    name = "multiply_robust"
    noun = "estimator='multiply_robust'"
    advice = "it gives the natural effects of two arms, and needs no equations"
    supports = _SUPPORTED | {"estimator='multiply_robust'", "learner", "graph", "interaction"}

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        arms, level = self.fitted_for(analysis)
        check(Outline.without_equations(analysis.study))
        self._check_clusters(analysis.study)
        return multiply_robust_fit(analysis, arms, level)


class Network(CrossFitted):
    name = "network"
    noun = "a network"
    advice = "its effects are the natural ones of two arms. For a small one, set inference='mcmc'"
    supports = frozenset(
        {*_SUPPORTED, *NO_EXTRAS, "inference='approximate'", "order", GPU}
        | {"check()", "coefficients()", "result.model"}
    )

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        # Lightning takes seconds to import.
        from chirho_mediation.estimators.multiply_robust.corrected import corrected
        from chirho_mediation.inference.networks import train_network

        arms, level = self.fitted_for(analysis)
        assembled = assemble_module(analysis)
        check(outline_of(assembled))
        self._check_clusters(analysis.study)
        _, study, data, model = assembled
        # One imputation trains it, and its effects are corrected on them all.
        trained = Fit.of(analysis, study, train_network(model, data, analysis.settings), model)
        return corrected(with_tables(trained, study.tables, study.filled), arms, level)
