"""The options, for type checkers. `make generated` writes this file from their definition; do not edit it."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal, Required, TypedDict


class MediateKeywords(TypedDict, total=False):
    treatment: Required[str]
    mediators: Required[str | Iterable[str] | Mapping[str, Iterable[str]]]
    outcome: Required[str]
    covariates: str | Iterable[str] | None
    graph: object
    equations: Mapping[str, Mapping[str, Any] | str] | None
    flexible: bool | None
    intervals: Literal["robust", "model"] | None
    interaction: bool | None
    priors: Mapping[str, Mapping[str, Mapping[str, Any] | str | Iterable[float]]] | None
    prior_scale: float | None
    missing: Literal["model", "drop"] | None
    auxiliary: str | Iterable[str] | None
    latent: Mapping[str, str | Iterable[str]] | None
    instrument: str | None
    cluster: str | None
    cluster_effects: Literal["correlated", "independent"] | None
    strata: str | None
    imputation: str | None
    weights: str | None
    prevalence: float | None
    inference: Literal["auto", "svi", "mcmc", "approximate"] | None
    draws: int | None
    seed: int | None
    device: object
    outcome_level: float | str | None
    average_over: Literal["population", "sample"] | None
    horizon: float | Iterable[float] | None
    scale: Literal["difference", "ratio", "odds_ratio", "hazard_ratio"] | None
    level: float | None
    shift: float | None
    standardize: bool | None
    labels: Mapping[str, str] | None
    units: Mapping[str, str] | None
    control: float | str | None
    treated: float | str | Iterable[float | str] | None
    controlled: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    at: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    among: (
        str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    subgroups: str | None
    moderator: str | None
    disparity: bool | None
    via: bool | None
    ordered: bool | None
    rho: float | Iterable[float] | None
    rho_prior: Iterable[float] | Mapping[str, Any] | str | Iterable[float] | None
    rho_mediator: str | None
    reliability: float | Mapping[str, float] | None
    missing_shift: Mapping[str, float | Iterable[float]] | None
    worlds: Mapping[str, Mapping[str, Any]] | None
    blocks: Mapping[str, str | Iterable[str]] | None
    sparse: bool | None
    post_treatment: str | Iterable[str] | None
    order: str | Iterable[str] | None
    estimator: Literal["model", "multiply_robust"] | None
    learner: object
    missing_values: (
        float
        | str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[float | str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    types: Mapping[str, Literal["number", "text"]] | None
    letter_case: Literal["keep", "merge"] | None
    decimal: Literal[".", ","] | None
    sheet: str | int | None
    encoding: str | None
    skip_lines: int | str | Iterable[int | str] | None


class EffectKeywords(TypedDict, total=False):
    treatment: Required[str | Iterable[str]]
    outcome: Required[str]
    covariates: str | Iterable[str] | None
    graph: object
    equations: Mapping[str, Mapping[str, Any] | str] | None
    flexible: bool | None
    intervals: Literal["robust", "model"] | None
    interaction: bool | None
    priors: Mapping[str, Mapping[str, Mapping[str, Any] | str | Iterable[float]]] | None
    prior_scale: float | None
    missing: Literal["model", "drop"] | None
    auxiliary: str | Iterable[str] | None
    latent: Mapping[str, str | Iterable[str]] | None
    instrument: str | None
    cluster: str | None
    cluster_effects: Literal["correlated", "independent"] | None
    strata: str | None
    imputation: str | None
    weights: str | None
    prevalence: float | None
    inference: Literal["auto", "svi", "mcmc", "approximate"] | None
    draws: int | None
    seed: int | None
    device: object
    outcome_level: float | str | None
    average_over: Literal["population", "sample"] | None
    horizon: float | Iterable[float] | None
    scale: Literal["difference", "ratio", "odds_ratio", "hazard_ratio"] | None
    level: float | None
    shift: float | None
    standardize: bool | None
    labels: Mapping[str, str] | None
    units: Mapping[str, str] | None
    control: float | str | Iterable[float | str] | None
    treated: float | str | Iterable[float | str] | None
    policy: str | Mapping[str, float | str] | None
    reliability: Mapping[str, float] | None
    missing_shift: Mapping[str, float | Iterable[float]] | None
    missing_values: (
        float
        | str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[float | str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    types: Mapping[str, Literal["number", "text"]] | None
    letter_case: Literal["keep", "merge"] | None
    decimal: Literal[".", ","] | None
    sheet: str | int | None
    encoding: str | None
    skip_lines: int | str | Iterable[int | str] | None


class QueryKeywords(TypedDict, total=False):
    outcome_level: float | str | None
    average_over: Literal["population", "sample"] | None
    horizon: float | Iterable[float] | None
    scale: Literal["difference", "ratio", "odds_ratio", "hazard_ratio"] | None
    level: float | None
    shift: float | None
    standardize: bool | None
    labels: Mapping[str, str] | None
    units: Mapping[str, str] | None
    control: float | str | None
    treated: float | str | Iterable[float | str] | None
    controlled: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    at: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    among: (
        str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    subgroups: str | None
    moderator: str | None
    disparity: bool | None
    via: bool | None
    ordered: bool | None
    rho: float | Iterable[float] | None
    rho_prior: Iterable[float] | Mapping[str, Any] | str | Iterable[float] | None
    rho_mediator: str | None
    reliability: float | Mapping[str, float] | None
    missing_shift: Mapping[str, float | Iterable[float]] | None
    worlds: Mapping[str, Mapping[str, Any]] | None
    policy: str | Mapping[str, float | str] | None


class BatchKeywords(TypedDict, total=False):
    vary: Mapping[str, Any | Iterable[Any]] | None
    by: str | None
    posteriors: int | Literal["all"] | None
    out: str | PathLike[str] | None
    workers: int | None
    scheduler: str | None
    treatment: str | None
    mediators: str | Iterable[str] | Mapping[str, Iterable[str]] | None
    outcome: str | None
    covariates: str | Iterable[str] | None
    graph: object
    equations: Mapping[str, Mapping[str, Any] | str] | None
    flexible: bool | None
    intervals: Literal["robust", "model"] | None
    interaction: bool | None
    priors: Mapping[str, Mapping[str, Mapping[str, Any] | str | Iterable[float]]] | None
    prior_scale: float | None
    missing: Literal["model", "drop"] | None
    auxiliary: str | Iterable[str] | None
    latent: Mapping[str, str | Iterable[str]] | None
    instrument: str | None
    cluster: str | None
    cluster_effects: Literal["correlated", "independent"] | None
    strata: str | None
    imputation: str | None
    weights: str | None
    prevalence: float | None
    inference: Literal["auto", "svi", "mcmc", "approximate"] | None
    draws: int | None
    seed: int | None
    device: object
    outcome_level: float | str | None
    average_over: Literal["population", "sample"] | None
    horizon: float | Iterable[float] | None
    scale: Literal["difference", "ratio", "odds_ratio", "hazard_ratio"] | None
    level: float | None
    shift: float | None
    standardize: bool | None
    labels: Mapping[str, str] | None
    units: Mapping[str, str] | None
    control: float | str | None
    treated: float | str | Iterable[float | str] | None
    controlled: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    at: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    among: (
        str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    subgroups: str | None
    moderator: str | None
    disparity: bool | None
    via: bool | None
    ordered: bool | None
    rho: float | Iterable[float] | None
    rho_prior: Iterable[float] | Mapping[str, Any] | str | Iterable[float] | None
    rho_mediator: str | None
    reliability: float | Mapping[str, float] | None
    missing_shift: Mapping[str, float | Iterable[float]] | None
    worlds: Mapping[str, Mapping[str, Any]] | None
    blocks: Mapping[str, str | Iterable[str]] | None
    sparse: bool | None
    post_treatment: str | Iterable[str] | None
    order: str | Iterable[str] | None
    estimator: Literal["model", "multiply_robust"] | None
    learner: object
    missing_values: (
        float
        | str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[float | str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    types: Mapping[str, Literal["number", "text"]] | None
    letter_case: Literal["keep", "merge"] | None
    decimal: Literal[".", ","] | None
    sheet: str | int | None
    encoding: str | None
    skip_lines: int | str | Iterable[int | str] | None


class PowerKeywords(TypedDict, total=False):
    rows: Required[int | Iterable[int]]
    studies: int | None
    treatment: str | None
    mediators: str | Iterable[str] | Mapping[str, Iterable[str]] | None
    outcome: str | None
    covariates: str | Iterable[str] | None
    graph: object
    equations: Mapping[str, Mapping[str, Any] | str] | None
    flexible: bool | None
    intervals: Literal["robust", "model"] | None
    interaction: bool | None
    priors: Mapping[str, Mapping[str, Mapping[str, Any] | str | Iterable[float]]] | None
    prior_scale: float | None
    missing: Literal["model", "drop"] | None
    auxiliary: str | Iterable[str] | None
    latent: Mapping[str, str | Iterable[str]] | None
    instrument: str | None
    cluster: str | None
    cluster_effects: Literal["correlated", "independent"] | None
    strata: str | None
    imputation: str | None
    weights: str | None
    prevalence: float | None
    inference: Literal["auto", "svi", "mcmc", "approximate"] | None
    draws: int | None
    seed: int | None
    device: object
    outcome_level: float | str | None
    average_over: Literal["population", "sample"] | None
    horizon: float | Iterable[float] | None
    scale: Literal["difference", "ratio", "odds_ratio", "hazard_ratio"] | None
    level: float | None
    shift: float | None
    standardize: bool | None
    labels: Mapping[str, str] | None
    units: Mapping[str, str] | None
    control: float | str | None
    treated: float | str | Iterable[float | str] | None
    controlled: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    at: (
        Mapping[str, float | str | Iterable[float | str]]
        | Iterable[Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    among: (
        str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    subgroups: str | None
    moderator: str | None
    disparity: bool | None
    via: bool | None
    ordered: bool | None
    rho: float | Iterable[float] | None
    rho_prior: Iterable[float] | Mapping[str, Any] | str | Iterable[float] | None
    rho_mediator: str | None
    reliability: float | Mapping[str, float] | None
    missing_shift: Mapping[str, float | Iterable[float]] | None
    worlds: Mapping[str, Mapping[str, Any]] | None
    blocks: Mapping[str, str | Iterable[str]] | None
    sparse: bool | None
    post_treatment: str | Iterable[str] | None
    order: str | Iterable[str] | None
    estimator: Literal["model", "multiply_robust"] | None
    learner: object
    missing_values: (
        float
        | str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[float | str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    types: Mapping[str, Literal["number", "text"]] | None
    letter_case: Literal["keep", "merge"] | None
    decimal: Literal[".", ","] | None
    sheet: str | int | None
    encoding: str | None
    skip_lines: int | str | Iterable[int | str] | None


class DecomposeKeywords(TypedDict, total=False):
    treatment: Required[str]
    mediators: Required[str | Iterable[str]]
    outcome: Required[str]
    covariates: str | Iterable[str] | None
    control: float | None
    treated: float | None
    outcome_level: float | None
    controlled: Mapping[str, float] | Iterable[Mapping[str, float]] | None
    post_treatment: str | Iterable[str] | None
    seed: int | None


class AttributeKeywords(TypedDict, total=False):
    observational: Mapping[str, Any] | None
    experimental: Mapping[str, Any] | None
    monotonic: bool | None
    exogenous: bool | None
    level: float | None
    seed: int | None


class ReadingKeywords(TypedDict, total=False):
    missing_values: (
        float
        | str
        | Mapping[str, float | str | Iterable[float | str]]
        | Iterable[float | str | Mapping[str, float | str | Iterable[float | str]]]
        | None
    )
    types: Mapping[str, Literal["number", "text"]] | None
    letter_case: Literal["keep", "merge"] | None
    decimal: Literal[".", ","] | None
    sheet: str | int | None
    encoding: str | None
    skip_lines: int | str | Iterable[int | str] | None
