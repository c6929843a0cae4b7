"""An analysis from end to end: read, fit, and answer."""

from typing import Any

from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import choose_device, isolated
from chirho_mediation.inference.posterior import sample_posterior
from chirho_mediation.model.build import build_model
from chirho_mediation.results.result import Result
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.equations import omitted_covariates, plan_equations
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.overlap import check_arms_have_rows, check_identifiers, check_overlap
from chirho_mediation.spec.roles import assign_roles, named_columns
from chirho_mediation.spec.rows import code_levels, drop_incomplete, read_columns
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.answer import answer
from chirho_mediation.worlds.readouts import choose_readouts


def mediate(data: Source, **options: Any) -> Result:
    """Fit a structural model, and split a treatment's effect into direct and indirect parts.

    With Y(a, M(b)) the outcome under treatment a and the mediators as they would be under b, the
    natural direct effect is the mean of Y(1, M(0)) - Y(0, M(0)), and the natural indirect effect
    is the mean of Y(1, M(1)) - Y(1, M(0)). They add up to the total effect in every draw.

    Parameters
    ----------
    data
        The path of a table, or a DataFrame.
    **options
        `treatment`, `mediators` and `outcome` are required. docs/options.md lists them all.

    Returns
    -------
    Result

    Raises
    ------
    MediationError
        When the data or the options cannot give a right answer. The message names the fix.
    """
    checked = Options.checked(options)
    fit = fit_model(data, checked)
    return Result(fit, answer(fit, checked))


def fit_model(data: Source, options: Options) -> Fit:
    device = choose_device(options.device)
    read = read_columns(data, named_columns(options), options)
    roles = assign_roles(options, read.resolve)
    check_identifiers(read, roles, options)
    check_arms_have_rows(
        read, roles.treatment, choose_arms(read[roles.treatment], options), list(read.columns)
    )
    table, notes = drop_incomplete(code_levels(read, options))
    check_overlap(table, roles, choose_arms(table[roles.treatment], options))
    equations = plan_equations(options, roles, table)
    notes += omitted_covariates(options, equations, table)
    with isolated():
        model, blocks = build_model(equations, roles.treatment, table, device)
        choose_readouts(model.forms[roles.outcome], table[roles.outcome], options)
        posterior = sample_posterior(blocks, options.inference, options.draws, options.seed)
    gaps = {name: int(column.gaps.sum()) for name, column in read.columns.items()}
    return Fit(options, roles, table, len(read), gaps, model, posterior, (*read.notes, *notes))
