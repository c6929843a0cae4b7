"""Fitting an assembled structural model to each of its imputations."""

from collections.abc import Iterator
from dataclasses import replace

from chirho_mediation.defaults.filling.copies import filled, left_open
from chirho_mediation.effects.plausibility import check_arm_means
from chirho_mediation.effects.query import Outline
from chirho_mediation.errors import FitError
from chirho_mediation.estimators.structural.assembly import Assembled, with_latent_causes
from chirho_mediation.inference.bootstrap import sharing_bootstraps
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.imputation import impute
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.noise_correlations import with_correlated_noise
from chirho_mediation.inference.pooling import pooled_fit
from chirho_mediation.inference.posterior import Posterior, Sampler
from chirho_mediation.inference.residual_tables import residual_tables
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Parameters
from chirho_mediation.progress import tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.study import Study

MAX_LOW_ESS_SHARE = 0.01  # of the rows, whose gaps are integrated out with too few effective points


def outline_of(assembled: Assembled) -> Outline:
    analysis, study, _, model = assembled
    return Outline(study.table, study.roles, model, analysis.is_searched)


def fit_assembled(assembled: Assembled, earlier: Parameters = {}) -> Fit:
    """`earlier` draws of some sites say where the fit may start."""
    analysis, study, data, model = assembled
    unfitted = Fit.of(analysis, study, Posterior({}, ()), model)
    # Each imputation takes all the draws: they share a seed, so a part from each would repeat the same few.
    sampler = Sampler(analysis.settings, len(study.tables))

    def fits() -> Iterator[Fit]:
        tables = tracked(study.tables, "Imputations") if study.others else study.tables
        for number, table in enumerate(tables):
            rows = Dataset.of(table, study.sampling_of(table), data.device) if number else data
            yield _fit(replace(unfitted, table=table), rows, sampler, earlier, number)

    with isolated(), sharing_bootstraps(study.sampling):
        fit = with_correlated_noise(pooled_fit(fits(), len(study.tables), study.filled))
        fit = fit.with_draws(residual_tables(fit))
        return fit.with_findings(check_arm_means(fit))


def _fit(fit: Fit, data: Dataset, sampler: Sampler, earlier: Parameters, number: int) -> Fit:
    """Give a fit the posterior of its table, which is imputation `number`."""
    table = fit.table
    model = fit.model
    seed = fit.settings.seed
    targets = factorise(model, data, seed)
    together = fit.roles.mediators if fit.roles.side_by_side else ()
    posterior = sampler.posterior(targets, earlier, together)
    marginals = [target.marginal for target in targets if target.marginal]
    for marginal in marginals:
        if marginal.incomplete:
            _check_gaps_integrated(marginal.incomplete.low_ess_rows, len(table))
    draws = posterior.draws
    if sampler.imputations > 1:
        draws = {site: x[number % len(posterior), None] for site, x in draws.items()}
    imputed = impute(targets, draws, table, Stream.IMPUTATION.generator(seed, number))
    # The correlations that joined_noise.py adds are dropped, because the worlds take theirs from the residuals.
    sites = {site for node in model.nodes.values() for site in node.priors}
    posterior = replace(posterior, draws={site: x for site, x in posterior.draws.items() if site in sites})
    plausible = {name: imputed.pop(name) for name in model.latent}
    for name, values in plausible.items():
        table = table.with_column(replace(table[name], values=values[0]))
    clusters = (target.clusters for target in targets if target.clusters)
    return replace(
        fit,
        table=table,
        posterior=posterior,
        imputed=imputed,
        cluster_effects={name: x for part in clusters for name, x in part.summary(posterior.draws).items()},
        stacked=plausible,
    )


def _check_gaps_integrated(low_ess_rows: int, rows: int) -> None:
    if low_ess_rows > max(MAX_LOW_ESS_SHARE * rows, 2):
        raise FitError(
            f"the gaps of {low_ess_rows:,} rows could not be integrated out: the rest of each row all but fixes "
            "them. Fill in values that follow from other columns, drop near-duplicates, or use missing='drop'"
        )


def study_behind(fit: Fit) -> Study:
    """The tables that were fitted. Those of a fit whose likelihood integrated the gaps out are filled now."""
    unfilled = left_open(fit.roles, () if fit.model.regressions else fit.model.nodes)
    return filled(fit.fitted_study, fit.settings, fit.analysis.equations, unfilled)


def reassembled(fit: Fit, study: Study) -> Assembled:
    """The fit's model on these tables, ready to be transformed and fitted again."""
    data = Dataset.of(study.table, study.sampling, fit.device)
    with isolated():
        model = with_latent_causes(fit.model, study.roles, study.table, data)
    return Assembled(fit.analysis, study, data, model)


def with_plain_posterior(fit: Fit) -> Fit:
    """Draw again from the same model, if its draws were stretched to the sandwich variance."""
    if not any(diagnostics.widened for diagnostics in fit.posterior.diagnostics):
        return fit
    assembled = reassembled(fit, study_behind(fit))
    return fit_assembled(assembled._replace(analysis=fit.analysis.with_settings(intervals="model")))
