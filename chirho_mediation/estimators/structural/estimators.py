"""The estimators that fit a structural model, and run it in each world."""

from dataclasses import replace

from chirho_mediation.defaults.choose import with_equations
from chirho_mediation.defaults.terms.written import terms_notes
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.estimands import share_of_compliers
from chirho_mediation.effects.estimate import simulated_means
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.effects.summary import summarise
from chirho_mediation.estimators.estimator import (
    CONTRASTS,
    DESCRIPTIONS,
    DESIGNS,
    GAPS,
    GROUPS,
    NO_EXTRAS,
    SCALES,
    Check,
    Estimator,
)
from chirho_mediation.estimators.structural.assembly import assemble, assemble_module
from chirho_mediation.estimators.structural.fitting import fit_assembled, outline_of
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.design_based import complier_shares
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.features import (
    CENSORING,
    CLUSTER_EFFECTS,
    CLUSTER_MEANS,
    FRONT_DOOR,
    GPU,
    SEVERAL_TREATMENTS,
    TOTAL_EFFECT,
    WRITTEN_CLUSTER_EFFECTS,
)

_QUESTIONS = frozenset(
    {*CONTRASTS, *SCALES, *GROUPS, "shift", "average_over='sample'", "disparity"}
    | {"controlled", "via", "ordered", "worlds"}
)
_ROLES = frozenset({"blocks", "post_treatment", "order", "latent", "instrument"})
_FITS = frozenset({"inference='svi'", "inference='mcmc'", "intervals='model'", GPU})
_METHODS = frozenset(
    {"baron_kenny()", "check()", "coefficients()", "compare()", "dose_response()", "e_values()"}
    | {"individual_effects()"}
    | {"result.model", "robustness()", "to_arviz()", *DESCRIPTIONS}
)


class Structural(Estimator):
    def world_means(self, fit: Fit, request: Request) -> WorldMeans:
        return simulated_means(fit, request)

    def completed(self, fit: Fit, answer: Answer) -> Answer:
        sampling = fit.sampling
        if sampling.kappa is None:
            return answer
        bootstrap = Bootstrap(sampling, len(fit.table), fit.settings.seed)
        shares = complier_shares(bootstrap, sampling.kappa, sampling.design_weights, len(fit.posterior))
        named = share_of_compliers(str(fit.roles.instrument))
        return answer.with_effects([summarise(named, shares.clip(0, 1), answer.question.level, len(shares))])


class Equations(Structural):
    name = "equations"
    noun = "the default estimator, which fits equations"
    supports = frozenset(
        {*GAPS, *DESIGNS, *NO_EXTRAS, *_QUESTIONS, *_ROLES, *_FITS, *_METHODS}
        | {"equations", "priors", "prior_scale", "interaction", "interaction=False", "graph", FRONT_DOOR}
        | {
            CLUSTER_EFFECTS,
            WRITTEN_CLUSTER_EFFECTS,
            CLUSTER_MEANS,
            CENSORING,
            "horizon",
            "scale='hazard_ratio'",
        }
        | {"rho", "rho_prior", "rho_mediator", "reliability", "missing_shift"}
        | {TOTAL_EFFECT, SEVERAL_TREATMENTS, "policy", "effects_by_cluster()", "paths()", "power()"}
    )

    def with_equations(self, analysis: Analysis) -> Analysis:
        return with_equations(analysis)

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        assembled = assemble(analysis)
        check(outline_of(assembled))
        fit = fit_assembled(assembled)
        return replace(fit, findings=(*terms_notes(analysis, fit.weighed_terms), *fit.findings))


class Module(Structural):
    name = "module"
    noun = "your own model"
    advice = "a module states its equations and priors itself"
    supports = frozenset({*GAPS, *DESIGNS, *NO_EXTRAS, *_QUESTIONS, *_ROLES, *_FITS, *_METHODS})

    def fit(self, analysis: Analysis, check: Check) -> Fit:
        assembled = assemble_module(analysis)
        check(outline_of(assembled))
        return fit_assembled(assembled)
