"""From a table and options to a fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.assembly import Assembled, assemble, with_gap_nodes
from chirho_mediation.errors import FitError, OptionError
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.gap_equations import with_pinned_gap_equations
from chirho_mediation.inference.imputation import impute
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.inference.mixtures import with_doubt, with_fixed_mixtures
from chirho_mediation.inference.noise_correlations import with_correlated_noise
from chirho_mediation.inference.pooling import pooled_fit
from chirho_mediation.inference.posterior import sample_posterior
from chirho_mediation.inference.residual_tables import residual_tables
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.nodes import check_options, with_latent_sites
from chirho_mediation.model.user.program import Program
from chirho_mediation.notes import Note, far_value_advice
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.sparse.fit import sparse_fit
from chirho_mediation.sparse.pool import is_sparse
from chirho_mediation.spec.clusters import cluster_means
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import named_columns
from chirho_mediation.spec.rows import read_columns
from chirho_mediation.study import Study, study_of
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.plausibility import check_arm_means
from chirho_mediation.worlds.query import Outline

MAX_LOW_ESS = 0.01  # of the rows
FEW_DRAWS = 100


def fit_model(
    data: Source,
    options: Options,
    module: object = None,
    plan: RegressionPlan | None = None,
    check: Callable[[Outline], object] = lambda outline: None,
) -> Fit:
    """`plan` is what a graph says of the equations. `check` may refuse them before any time goes into the fit."""
    with isolated():
        program = None if module is None else Program(module)
        if program:
            check_options(options, program)
        elif options.inference == "approximate":
            raise OptionError(
                "inference='approximate' is for a module with a network; use 'auto' with equations"
            )
        sites = program.variables if program else ()
        measured = [site for site in sites if site not in options.latent]
        read = read_columns(data, [*named_columns(options), *measured], options, measured)
        read = with_latent_sites(read, program, options) if program else read
        if program and options.sparse:
            raise OptionError("sparse cannot go with your own model")
        if not program and is_sparse(read, options):
            return sparse_fit(read, options)
        study = study_of(read, options, sites, plan)
        device = choose_device(
            "cpu" if program and options.device == "auto" else options.device, len(study.table)
        )
        assembled = assemble(study, device, program)
        check(Outline(assembled.study.table, study.roles, assembled.model))
        try:
            return fit_assembled(assembled)
        except torch.linalg.LinAlgError as error:
            raise FitError(_with_cause("the equations are numerically singular", assembled)) from error
        except FitError as error:
            raise FitError(_with_cause(str(error), assembled)) from None


def _with_cause(failure: str, assembled: Assembled) -> str:
    far_value = far_value_advice(assembled.study.notes)
    if far_value:
        return failure if far_value in failure else f"{far_value}. With it, {failure}"
    for note in assembled.notes:
        if note.code == "terms_added":
            return f"{failure}. {note.message} With flexible=False they take none"
    return failure


def fit_assembled(assembled: Assembled) -> Fit:
    study, data, options = assembled.study, assembled.data, assembled.study.options
    if assembled.model.is_network:
        from chirho_mediation.inference.networks import train_network  # Lightning takes seconds to import

        posterior = train_network(assembled.model, data, options)
        notes = (*study.notes, *assembled.notes)
        return Fit(
            options,
            study.roles,
            study.table,
            study.rows_read,
            study.gaps,
            assembled.model,
            posterior,
            notes,
            study.sampling,
            source=study.source,
        )
    if study.others:
        # Each imputation takes all the draws: they share a seed, so a part from each would repeat the same few.
        fits = []
        with progress_bar("Imputations", len(study.tables)) as bar:
            for table in study.tables:
                own = Dataset.of(table, study.sampling, data.device)
                fits.append(_fit_with_means(assembled._replace(study=replace(study, table=table), data=own)))
                bar.update()
        fit = pooled_fit(fits, options)
    else:
        fit = _fit_with_means(assembled)
    fit = with_correlated_noise(fit)
    fit = fit.with_draws(residual_tables(fit))
    return replace(fit, notes=(*fit.notes, *check_arm_means(fit)))


def _fit_with_means(assembled: Assembled) -> Fit:
    """The mean of a mediator's observed values is too noisy, and biased if gaps go with the outcome.

    So a first fit fills the gaps, and the means are taken again.
    """
    study, data, model, notes, means, earlier = assembled
    table, clusters = study.table, study.sampling.clusters
    holed = [mean for mean in means if mean.of in study.roles.modelled and table[mean.of].gaps.any()]
    if holed and clusters is not None:
        first = _fit(
            replace(study, options=study.options.model_copy(update={"draws": FEW_DRAWS})), data, model, ()
        )
        for mean in holed:
            filled = replace(table[mean.of], values=first.filled(mean.of, np.arange(len(table)))[0])
            values = cluster_means(mean.terms(table.with_column(filled)), clusters)
            table = table.with_column(replace(table[mean.name], values=values))
        study, data = replace(study, table=table), Dataset.of(table, study.sampling, data.device)
    return _fit(study, data, model, notes, earlier)


def _fit(
    study: Study, data: Dataset, model: StructuralModel, notes: Sequence[Note], earlier: Parameters = {}
) -> Fit:
    options, table = study.options, study.table
    fitted, pinned = with_pinned_gap_equations(model, data, table, options.seed)
    fitted, slopes = with_fixed_mixtures(fitted, data, options.seed)
    model = model.with_nodes(*fitted.regressions.values()) if pinned else fitted
    targets = factorise(fitted, data, options.seed)
    together = study.roles.mediators if study.roles.side_by_side else ()
    posterior = sample_posterior(targets, options, earlier, together)
    posterior = with_doubt(posterior, targets[0].model, slopes, options.seed)
    held = {site: x.repeat(options.draws, 1) for site, x in pinned.items()}
    posterior = replace(posterior, draws={**posterior.draws, **held})
    marginals = [target.marginal for target in targets if target.marginal]
    for low in (marginal.incomplete.low_ess_rows for marginal in marginals if marginal.incomplete):
        if low > max(MAX_LOW_ESS * len(table), 2):
            raise FitError(
                f"the gaps of {low:,} rows could not be integrated out: the rest of each row all but fixes "
                "them. Fill in values that follow from other columns, drop near-duplicates, or use missing='drop'"
            )
    if for_gaps := [
        f"{name} ({_kind(n.equation)})"
        for name, n in model.nodes.items()
        if isinstance(n, Regression) and n.equation.for_gaps and not n.equation.latent
    ]:
        notes = [
            *notes,
            Note("gap_equations", f"To model the gaps, these got equations too: {', '.join(for_gaps)}."),
        ]
    imputed = impute(targets, posterior.draws, table, Stream.IMPUTATION.generator(options.seed))
    # Not the correlations that joined_noise.py adds: the worlds take theirs from the residuals.
    sites = {site for node in model.nodes.values() for site in node.priors}
    posterior = replace(posterior, draws={site: x for site, x in posterior.draws.items() if site in sites})
    plausible = {name: imputed.pop(name) for name in model.latent}
    for name, values in plausible.items():
        table = table.with_column(replace(table[name], values=values[0]))
    return Fit(
        options,
        study.roles,
        table,
        study.rows_read,
        study.gaps,
        model,
        posterior,
        (*study.notes, *notes),
        study.sampling,
        imputed,
        {
            name: x
            for marginal in marginals
            if marginal.clusters
            for name, x in marginal.clusters.summary().items()
        },
        source=study.source,
        stacked=plausible,
    )


def _kind(equation: FormulaEquation) -> str:
    if not equation.scores:
        return equation.family_name
    return "a point mass, and normal scores" if equation.zero else "normal scores"


def refit(fit: Fit, options: Options) -> Fit:
    """Fit the same rows and roles under other options."""
    with isolated():
        return fit_assembled(assemble(replace(study_of(fit.rows, options), roles=fit.roles), fit.device))


def with_plain_posterior(fit: Fit) -> Fit:
    """Draw again from the same model, if its draws were stretched to the sandwich variance."""
    if not any(found.widened for found in fit.posterior.diagnostics):
        return fit
    options = fit.options.model_copy(update={"intervals": "model"})
    first, *others = fit.tables
    study = Study(
        options, fit.roles, first, fit.sampling, fit.rows_read, dict(fit.gaps), (), others=tuple(others)
    )
    with isolated():
        data = Dataset.of(first, fit.sampling, fit.device)
        return fit_assembled(
            Assembled(study, data, with_gap_nodes(fit.model, fit.roles, first, data, options.flexible))
        )
