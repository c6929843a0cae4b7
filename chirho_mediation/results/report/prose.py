"""The report's sentences: the finding, and the methods as they really were."""

from dataclasses import replace
from io import StringIO
from typing import Any

from ruamel.yaml import YAML

from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.design import comparison_sentence, rows_phrase
from chirho_mediation.results.text import estimate_and_interval
from chirho_mediation.results.wording import (
    arm_labels,
    check_sentence,
    equation_details,
    headline,
    percent,
    scale_sentence,
)
from chirho_mediation.spec.options import Options
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.query import Outline
from chirho_mediation.worlds.summary import Effect

REFERENCES = {
    "Pearl, 2001": "Pearl J. Direct and indirect effects. Uncertainty in Artificial Intelligence 2001; 411-420.",
    "VanderWeele et al., 2014": "VanderWeele TJ, Vansteelandt S, Robins JM. Effect decomposition in the presence of an "
    "exposure-induced mediator-outcome confounder. Epidemiology 2014; 25: 300-306.",
    "Vansteelandt and Daniel, 2017": "Vansteelandt S, Daniel RM. Interventional effects for mediation analysis with "
    "multiple mediators. Epidemiology 2017; 28: 258-265.",
    "Bingham et al., 2019": "Bingham E et al. Pyro: deep universal probabilistic programming. Journal of Machine "
    "Learning Research 2019; 20(28): 1-6.",
    "Rubin, 1976": "Rubin DB. Inference and missing data. Biometrika 1976; 63: 581-592.",
    "Rubin, 1981": "Rubin DB. The Bayesian bootstrap. Annals of Statistics 1981; 9: 130-134.",
    "Tchetgen Tchetgen and Shpitser, 2012": "Tchetgen Tchetgen EJ, Shpitser I. Semiparametric theory for causal "
    "mediation analysis. Annals of Statistics 2012; 40: 1816-1845.",
    "Imai et al., 2010": "Imai K, Keele L, Yamamoto T. Identification, inference and sensitivity analysis for causal "
    "mediation effects. Statistical Science 2010; 25: 51-71.",
    "Smith and VanderWeele, 2019": "Smith LH, VanderWeele TJ. Mediational E-values. Epidemiology 2019; 30: 835-837.",
    "Lee et al., 2021": "Lee H et al. A guideline for reporting mediation analyses of randomized trials and "
    "observational studies: the AGReMA statement. JAMA 2021; 326: 1045-1056.",
}


def finding(fit: Fit, answer: Answer) -> list[str]:
    (main, tags), roles, readout = headline(answer), fit.roles, answer.readouts[0]
    control, treated = arm_labels(fit, replace(answer, contrasts=answer.contrasts[:1]))
    in_points = readout.is_probability and not main["te"].is_ratio

    def amount(effect: Effect) -> str:
        if effect.caveat:
            return f"an amount that the data do not determine ({effect.caveat})"
        scaled: dict[str, Any] = (
            {name: 100 * (getattr(effect, name) or 0) for name in ("mean", "lower", "upper")}
            if in_points
            else {}
        )
        estimate, interval = estimate_and_interval(replace(effect, **scaled))
        size = (
            f"a factor of {estimate}"
            if effect.is_ratio
            else f"{estimate} percentage points"
            if in_points
            else estimate
        )
        either = (effect.lower or 0) < effect.is_ratio < (effect.upper or 0)
        return f"{size} ({percent(answer.question.level)} interval {interval}{', so it could go either way' * either})"

    what = (
        readout.description.replace("the probability", "the odds")
        if answer.question.scale == "odds_ratio"
        else readout.description
    )
    what = f"the cumulative hazard behind {what}" if answer.question.scale == "hazard_ratio" else what
    sentences = [
        f"Compared with {control}, {treated} changes {what}{',' * (',' in what)} by {amount(main['te'])}.",
        f"Through {listing(roles.mediators)} it changes it by {amount(main['tnie'])}: the indirect effect.",
        f"By other routes it changes it by {amount(main['pnde'])}: the direct effect.",
    ]
    share = answer.effects[str(replace(main["tnie"].key, name="proportion_mediated"))]
    if share.caveat:
        sentences.append(f"No share mediated is given, because {share.caveat}.")
    else:
        sentences.append(
            f"The share owed to mediation is {share.median:.0%} ({share.lower:.0%} to {share.upper:.0%})."
        )
    if tags:
        sentences.append(f"These figures are for {tags}; the table has the others.")
    return [*sentences, "These effects are causal only under the assumptions below."]


def methods(fit: Fit, answer: Answer, has_e_values: bool) -> tuple[str, list[str]]:
    """Return a paragraph, and the works that it cites."""
    roles, options, question = fit.roles, fit.options, answer.question
    kind = "interventional (VanderWeele et al., 2014)" if roles.post_treatment else "natural (Pearl, 2001)"
    said = [
        f"We estimated {kind} direct and indirect effects of {roles.treatment} on {roles.outcome} through "
        f"{listing(roles.mediators, 100)}, from {len(fit.table):,} of {fit.rows_read:,} rows{rows_phrase(fit)}, "
        "with chirho-mediation "
        f"{fit.versions['chirho-mediation']}, which builds on Pyro (Bingham et al., 2019) and ChiRho.",
        "We adjusted for "
        f"{listing(roles.covariates, 100) or 'no covariates'}{', as the causal graph implies' * bool(options.graph)}.",
    ]
    for name, equation in fit.model.equations.items():
        said.append(
            f"{name} had a {equation.family_name} equation ({equation.link} "
            f"link{equation_details(fit, equation)}) in {equation.formula}."
            if fit.model.regressions
            else f"{name} had a {equation.family_name} distribution in a Pyro module of our own."
        )
    said += filter(None, [comparison_sentence(fit)])
    if any(note.code == "terms_added" for note in fit.notes) or Outline.of(fit).searched:
        said += ["Curves, products and levels were chosen from the data by forward score tests."] * bool(
            fit.model.regressions
        )
    stated = listing(
        f"{name} in {column} (mean {p.mean:g}, sd {p.sd:g})"
        for column, priors in options.priors.items()
        for name, p in priors.items()
    )
    if fit.model.regressions:
        widened = f", with sds {options.prior_scale:g} times the package's" * (options.prior_scale != 1)
        said.append(
            "Priors were weakly informative and independent of "
            f"units{widened}{f', except for {stated}' * bool(stated)}."
        )
    elif not fit.has_equations:
        said.append(
            "We used cross-fitted influence functions (Tchetgen Tchetgen and Shpitser, 2012), with scikit-learn."
        )
    else:
        said.append("Parameters without a prior in the module had weak normal ones.")
    if fit.imputed:
        helped = f", with {listing(roles.auxiliary)} as auxiliary variables" * bool(roles.auxiliary)
        said.append(f"Missing values were modelled jointly as missing at random (Rubin, 1976){helped}.")
    if len(fit.table) < fit.rows_read:
        said.append(f"{fit.rows_read - len(fit.table):,} rows were left out, as the notes explain.")
    if roles.weights or options.prevalence:
        by = [
            *filter(None, [roles.weights]),
            *([f"a prevalence of {options.prevalence:g}"] if options.prevalence else []),
        ]
        said.append(f"Rows were weighted by {' and '.join(by)}.")
    said += [check_sentence(fit), scale_sentence(question, answer.readouts, bool(fit.roles.instrument))]
    if question.average_over == "population":
        said.append(
            f"A Bayesian bootstrap of {'clusters' if roles.cluster else 'rows'} (Rubin, 1981) carried the "
            "uncertainty about that population."
        )
    if any(effect.key.name == "via" for effect in answer.effects.values()):
        said.append("The effect through each mediator is interventional (Vansteelandt and Daniel, 2017).")
    said.append(
        f"We give {'posterior means' if fit.has_equations else 'estimates'} with central "
        f"{percent(question.level)} intervals, and medians for "
        "ratios and proportions."
    )
    if question.rho or question.rho_prior:
        said.append(
            "We refitted with correlated mediator and outcome noise, to gauge unmeasured confounding "
            "(after Imai et al., 2010)."
        )
    if question.reliability:
        said.append("We also refitted allowing for error in the mediator's measurement.")
    if has_e_values:
        said.append("We computed approximate E-values (Smith and VanderWeele, 2019).")
    text = " ".join([*said, "Reporting follows AGReMA (Lee et al., 2021)."])
    return text, [work for cited, work in REFERENCES.items() if cited in text]


def config(fit: Fit, answer: Answer) -> str:
    """The YAML that `chirho-mediation run` takes to repeat the analysis."""
    options = Options.model_validate(fit.options.model_dump() | answer.question.model_dump())
    stream, yaml = StringIO(), YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.representer.sort_base_mapping_type_on_output = None, False
    given = options.model_dump(mode="json", exclude_defaults=True, exclude={"device"}) | {
        "draws": options.draws,
        "seed": options.seed,
    }
    roles = {name: given.pop(name) for name in ("treatment", "mediators", "outcome")}
    yaml.dump({"data": fit.table.origin or "your-table.csv", **roles, **given}, stream)
    return stream.getvalue()
