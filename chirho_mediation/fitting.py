"""From a table and options to a fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from chirho_mediation.assembly import Assembled, assemble, with_latent_causes
from chirho_mediation.equations.plan import EquationPlan, plan_equations
from chirho_mediation.errors import FitError, OptionError
from chirho_mediation.filling.copies import filled, left_open, to_fill
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.inference.bootstrap import sharing_bootstraps
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.imputation import impute
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.inference.noise_correlations import with_correlated_noise
from chirho_mediation.inference.pooling import pooled_fit, with_tables
from chirho_mediation.inference.posterior import Posterior, Sampler
from chirho_mediation.inference.residual_tables import residual_tables
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.nodes import check_options, with_latent_sites
from chirho_mediation.model.user.program import Program
from chirho_mediation.notes import far_value_advice
from chirho_mediation.progress import tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.sparse.fit import sparse_fit
from chirho_mediation.sparse.pool import is_sparse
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
    study, data, model, notes, earlier = assembled
    options = study.options
    unfitted = Fit(
        options,
        study.roles,
        study.table,
        study.rows_read,
        study.gaps,
        model,
        Posterior({}, ()),
        (*study.notes, *notes),
        study.sampling,
        source=study.source,
    )
    if model.is_network:
        from chirho_mediation.inference.networks import train_network  # Lightning takes seconds to import

        # One imputation trains it, and its effects are corrected on them all.
        return with_tables(
            replace(unfitted, posterior=train_network(model, data, options)), study.tables, study.filled
        )
    # Each imputation takes all the draws: they share a seed, so a part from each would repeat the same few.
    sampler = Sampler(options, len(study.tables))

    def fits() -> Iterator[Fit]:
        for number, table in enumerate(
            tracked(study.tables, "Imputations") if study.others else study.tables
        ):
            rows = Dataset.of(table, study.sampling_of(table), data.device) if number else data
            yield _fit(replace(unfitted, table=table), rows, sampler, earlier, number)

    with sharing_bootstraps(study.sampling):
        fit = with_correlated_noise(pooled_fit(fits(), len(study.tables), study.filled))
    fit = fit.with_draws(residual_tables(fit))
    return replace(fit, notes=(*fit.notes, *check_arm_means(fit)))


def _fit(fit: Fit, data: Dataset, sampler: Sampler, earlier: Parameters, number: int) -> Fit:
    """Give a fit the posterior of its table, which is imputation `number`."""
    options, table, model = fit.options, fit.table, fit.model
    targets = factorise(model, data, options.seed)
    together = fit.roles.mediators if fit.roles.side_by_side else ()
    posterior = sampler.posterior(targets, earlier, together)
    marginals = [target.marginal for target in targets if target.marginal]
    for low in (marginal.incomplete.low_ess_rows for marginal in marginals if marginal.incomplete):
        if low > max(MAX_LOW_ESS * len(table), 2):
            raise FitError(
                f"the gaps of {low:,} rows could not be integrated out: the rest of each row all but fixes "
                "them. Fill in values that follow from other columns, drop near-duplicates, or use missing='drop'"
            )
    draws = posterior.draws
    if sampler.imputations > 1:
        draws = {site: x[number % len(posterior), None] for site, x in draws.items()}
    imputed = impute(targets, draws, table, Stream.IMPUTATION.generator(options.seed, number))
    # Not the correlations that joined_noise.py adds: the worlds take theirs from the residuals.
    sites = {site for node in model.nodes.values() for site in node.priors}
    posterior = replace(posterior, draws={site: x for site, x in posterior.draws.items() if site in sites})
    plausible = {name: imputed.pop(name) for name in model.latent}
    for name, values in plausible.items():
        table = table.with_column(replace(table[name], values=values[0]))
    clusters = (marginal.clusters for marginal in marginals if marginal.clusters)
    return replace(
        fit,
        table=table,
        posterior=posterior,
        imputed=imputed,
        cluster_effects={name: x for part in clusters for name, x in part.summary().items()},
        stacked=plausible,
    )


def study_behind(fit: Fit) -> Study:
    """The tables that were fitted. Those of a fit whose likelihood integrated the gaps out are filled now."""
    first, *others = fit.tables
    marks = {name: fit.table[name].gaps for name in fit.filled_columns}
    study = Study(
        fit.options,
        fit.roles,
        first,
        fit.sampling,
        fit.rows_read,
        dict(fit.gaps),
        (),
        None,
        tuple(others),
        marks,
    )
    if not fit.model.regressions:
        return filled(study, open_=left_open(fit.roles, fit.model.nodes))
    return filled(study, fitted_plans(fit)) if to_fill(first, fit.roles, left_open(fit.roles)) else study


def fitted_plans(fit: Fit) -> list[EquationPlan]:
    plans = []
    for plan in plan_equations(fit.options, fit.roles, fit.table_of(0)):
        equation = fit.model.regressions[plan.column].equation
        formula = parse_formula(equation.formula, plan.column, fit.table.resolve)
        if plan.times and equation.time_varying:
            varying = parse_formula(equation.time_varying_formula, plan.column, fit.table.resolve)
            plan = replace(plan, times=replace(plan.times, time_varying=varying))
        plans.append(replace(plan, formula=formula, family=equation.family, origin=equation.origin))
    return plans


def fit_again(study: Study, model: StructuralModel, device: torch.device, earlier: Parameters = {}) -> Fit:
    with isolated():
        data = Dataset.of(study.table, study.sampling, device)
        return fit_assembled(
            Assembled(study, data, with_latent_causes(model, study.roles, study.table, data), (), earlier)
        )


def refit(fit: Fit, options: Options) -> Fit:
    """Fit the same rows and roles under other options."""
    with isolated():
        return fit_assembled(assemble(replace(study_of(fit.rows, options), roles=fit.roles), fit.device))


def with_plain_posterior(fit: Fit) -> Fit:
    """Draw again from the same model, if its draws were stretched to the sandwich variance."""
    if not any(found.widened for found in fit.posterior.diagnostics):
        return fit
    options = fit.options.model_copy(update={"intervals": "model"})
    return fit_again(replace(study_behind(fit), options=options), fit.model, fit.device)
