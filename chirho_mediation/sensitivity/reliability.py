"""Effects through a mediator that is measured with error, given its reliability.

The true mediator becomes a latent node, and its column goes to a node that measures it.
"""

from dataclasses import replace

import numpy as np

from chirho_mediation.checks.classical import linear, some_rows, with_constant
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.pooling import pooled_posterior
from chirho_mediation.inference.posterior import sample_posterior
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.model.measurement import Measurement, MeasurementEquation
from chirho_mediation.sensitivity.refit import check_refit, model_and_data, named_mediator, split_under
from chirho_mediation.spec.options import Question
from chirho_mediation.tables.coding import coded
from chirho_mediation.worlds.query import Outline
from chirho_mediation.worlds.summary import Effect


def stated_reliabilities(outline: Outline, question: Question) -> dict[str, float]:
    """Return each mediator concerned with its reliability, or refuse."""
    check_refit(outline, "reliability")
    if outline.model.cluster_effects or set(outline.model.given) - set(outline.roles.covariates):
        raise OptionError("reliability cannot go with cluster effects or cluster means")
    given = question.reliability if isinstance(question.reliability, dict) else {None: question.reliability}
    stated = {
        named_mediator(outline, name, "as reliability={mediator: value}"): value
        for name, value in given.items()
        if value
    }
    for name in stated:
        if outline.model.equations[name].link != "identity":
            raise OptionError(
                f"reliability is for gaussian mediators, and {name!r} is {outline.model.equations[name].family_name}"
            )
    return stated


def reliability_effects(fit: Fit, question: Question) -> list[Effect]:
    stated = stated_reliabilities(Outline.of(fit), question)
    noisy = {name: value for name, value in stated.items() if value < 1}
    corrected = _corrected(fit, noisy) if noisy else fit
    return [
        effect.tagged("reliability", f"reliability={','.join(f'{value:g}' for value in stated.values())}")
        for effect in split_under(corrected, question)
    ]


def _corrected(fit: Fit, reliabilities: dict[str, float]) -> Fit:
    with isolated():
        model, data = model_and_data(fit)
        indicators = {
            name: _measurement(fit, name, reliability) for name, reliability in reliabilities.items()
        }
        model, parts = model.with_nodes(*indicators.values()), []
        for rows in data:
            targets = factorise(
                model,
                rows.measuring({name: n.equation.name for name, n in indicators.items()}),
                fit.options.seed,
            )
            parts.append(
                sample_posterior(
                    [t for t in targets if indicators.keys() & set(t.nodes)], fit.options, fit.posterior.draws
                )
            )
        changed = pooled_posterior(parts, model, fit.options)
    # Tables of residuals are standardised, so they keep the observed shape and shrink with the sd.
    draws = {site: changed.draws.get(site, x) for site, x in fit.posterior.draws.items()}
    return replace(
        fit,
        posterior=replace(
            changed, draws=draws, diagnostics=(*fit.posterior.diagnostics, *changed.diagnostics)
        ),
    )


def _measurement(fit: Fit, name: str, reliability: float) -> Measurement:
    column, equation = fit.table[name], fit.model.equations[name]
    variance = float(np.nanvar(column.values, ddof=1))
    unexplained = fit.posterior_mean[equation.site("sd")].min().item() ** 2
    if (1 - reliability) * variance > 0.9 * unexplained:
        raise OptionError(
            f"a reliability of {reliability:g} leaves {name!r} next to no true variation beyond its predictors, which "
            f"explain {1 - unexplained / variance:.0%} of it; the reliability must be well above that share"
        )
    roles, rows = fit.roles, some_rows(fit.table.observed(fit.roles.columns), 20_000)
    others = with_constant(
        coded(fit.table, [other for other in roles.columns if other not in (name, roles.outcome)], rows)
    )
    both = np.column_stack([column.values[rows], fit.table[roles.outcome].values[rows]])
    left = np.cov((both - others @ linear(others, both, np.ones(len(rows)))).T)
    # Error can only weaken a correlation, so a strong one shows that there is little of it.
    least = 1 - 0.85 * (left[0, 0] - left[0, 1] ** 2 / left[1, 1]) / variance
    if reliability < least:
        raise OptionError(
            f"a reliability of {reliability:g} would make the true {name!r} all but fix the outcome; "
            f"these data allow {np.ceil(100 * least) / 100:g} or more"
        )
    measured, sd = equation.site("measured"), float(np.sqrt((1 - reliability) * variance))
    return Measurement(MeasurementEquation(name=measured, prefix=f"{measured}.", of=name, sd=sd), {})
