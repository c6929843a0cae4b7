"""Effects if something unmeasured moved both a mediator and the outcome, so that their noises had correlation rho."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from chirho_mediation.checks.sensitivity.named_mediator import named_mediator
from chirho_mediation.checks.sensitivity.tipping import tipping_points
from chirho_mediation.checks.sensitivity.yardstick import yardstick
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import rho_tag
from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.summary import summarise
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import split_under
from chirho_mediation.estimators.structural.fitting import reassembled, study_behind
from chirho_mediation.inference.averaging import averaged
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.pooling import pool
from chirho_mediation.inference.posterior import Sampler
from chirho_mediation.model.confounding import with_confounding
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.numerics.rubin import for_interval
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.equation_options import NormalPrior
from chirho_mediation.study.question import Question

# These are added to the values asked for, to find where the effect crosses 0, but not within the given distance of one.
USUAL_RHOS = (-0.85, -0.6, -0.3, 0.0, 0.3, 0.6, 0.85)
MIN_RHO_DISTANCE = 0.14


def rho_mediator(outline: Outline, question: Question) -> str:
    """Return the mediator concerned, or refuse."""
    mediator = named_mediator(outline, question.rho_mediator, "with rho_mediator=")
    for name in (mediator, outline.roles.outcome):
        if not outline.model.equations[name].traits.ordered:
            raise OptionError(
                f"rho needs ordered noise, and the levels of {name!r} have no order; use e_values() instead. "
                "If they are a scale, give it a family other than categorical"
            )
    outcome = outline.model.equations[outline.roles.outcome]
    if outcome.traits.zero_part or outcome.traits.trials:
        raise OptionError(f"rho cannot go with a {outcome.family_name} outcome; use e_values() instead")
    return mediator


def rho_effects(fit: Fit, question: Question) -> tuple[list[Effect], list[Note]]:
    mediator = rho_mediator(Outline.of(fit), question)
    wanted = {0.0, *question.rho}
    from_prior = None
    if question.rho_prior:
        from_prior = _prior_draws(question.rho_prior, len(fit.posterior), fit.settings.seed)
        wanted |= {from_prior.min(), from_prior.max()}
    added = [rho for rho in USUAL_RHOS if min(abs(rho - other) for other in wanted) > MIN_RHO_DISTANCE]
    grid = sorted({*wanted, *added})

    # The outcome's noise is that of its second level, and rho is with the level that was asked for.
    sign = -1 if asks_for_first_level(fit.table[fit.roles.outcome], question) else 1
    curve = []
    with progress_bar("Sensitivity", len(grid)) as bar:
        for refit in _refits(fit, mediator, [sign * rho for rho in grid]):
            curve.append(split_under(refit, question))
            bar.update()

    effects = [
        effect.tagged("rho", rho_tag(rho))
        for rho in dict.fromkeys(question.rho)
        for effect in curve[grid.index(rho)]
    ]
    for along in zip(*curve, strict=True):
        if from_prior is not None:
            effects.append(_under_prior(along, grid, from_prior, question.level, fit.posterior.effective))
        if along[0].key.name == "tnie" and not along[0].key.tag("comparison"):
            effects += _tipping_points(along, grid, question.level, fit.posterior.effective)
    return effects, yardstick(fit, mediator)


def _stretched(rho: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return rho / sqrt(1 - rho^2), along which the effects of a linear model are linear."""
    return np.tan(np.arcsin(rho))


def _under_prior(
    along: Sequence[Effect], grid: list[float], rhos: np.ndarray, level: float, effective: float
) -> Effect:
    """Give each draw its own rho, and read its effect off its curve."""
    curves = np.array([effect.draws for effect in along]).T
    stretched = _stretched(grid)
    mixed = [np.interp(at, stretched, curve) for at, curve in zip(_stretched(rhos), curves, strict=True)]
    mixture = summarise(along[0], np.array(mixed), level, effective)
    return replace(mixture, caveat=along[grid.index(0.0)].caveat).tagged("rho", rho_tag("prior"))


def _tipping_points(
    along: Sequence[Effect], grid: list[float], level: float, effective: float
) -> list[Effect]:
    plain = along[grid.index(0.0)]
    draws = np.array([effect.draws for effect in along])
    curves = for_interval(np.log(draws) if plain.is_ratio else draws, level, plain.imputations)
    return [
        replace(point, key=replace(point.key, tags=plain.key.tags), caveat=plain.caveat or point.caveat)
        for point in tipping_points(_stretched(grid), curves, level, effective)
    ]


def _prior_draws(prior: tuple[float, float] | NormalPrior, draws: int, seed: int) -> np.ndarray:
    """The data cannot tell one rho from another, so its prior is also its posterior."""
    ranks = Stream.RHO_PRIOR.generator(seed).permutation(draws) / draws + 0.5 / draws
    if isinstance(prior, tuple):
        return prior[0] + ranks * (prior[1] - prior[0])
    low, high = ndtr((np.array([-0.95, 0.95]) - prior.mean) / prior.sd)
    return prior.mean + prior.sd * ndtri(low + ranks * (high - low))


def _refits(fit: Fit, mediator: str, grid: Sequence[float]) -> Iterator[Fit]:
    """Yield the fit at each rho. The fits' draws are coupled, so that each draw traces a smooth curve along rho."""
    rhos = [rho for rho in sorted(grid, key=abs) if rho]
    pair = (fit.model.regressions[fit.roles.outcome], fit.model.regressions[mediator])
    with isolated():
        _, study, _, model = reassembled(fit, study_behind(fit))
        sampler = Sampler(fit.settings, len(study.tables))
        by_imputation = []
        for table in study.tables:
            data = Dataset.of(table, study.sampling_of(table), fit.device)
            by_imputation.append(_points(fit, model, data, mediator, np.array(rhos), sampler))
        target = by_imputation[0][0]
        points = pool([points for _, points in by_imputation])
        cluster_nodes = [model.nodes[name] for node in pair for name in node.equation.cluster_nodes]
        plain = {site: fit.draws[site] for node in (*pair, *cluster_nodes) for site in node.priors}
        refitted = _coupled(target, points, plain)
    for rho in grid:
        if rho:
            refit = fit.with_draws({site: x[rhos.index(rho)] for site, x in refitted.items()})
            yield replace(refit, model=with_confounding(fit.model, mediator, np.array([rho])))
        else:
            yield fit


def _points(
    fit: Fit,
    model: StructuralModel,
    data: Dataset,
    mediator: str,
    rhos: np.ndarray,
    sampler: Sampler,
) -> tuple[Target, Tensor]:
    """Return a target for the outcome and the mediator, and its draws at each rho, [rhos, draws, size]."""

    def target_for(rho: np.ndarray) -> Target:
        targets = factorise(with_confounding(model, mediator, rho), data, fit.settings.seed)
        return next(target for target in targets if mediator in target.nodes)

    # From sufficient statistics, all values are one batch of analyses. Otherwise each starts from its neighbour.
    pair = [model.regressions[name].equation for name in (mediator, fit.roles.outcome)]
    is_plain = all(
        equation.traits.normal and not (equation.point_masses or equation.varying) for equation in pair
    )
    is_batch = is_plain and not model.latent
    targets = [target_for(rhos)] if is_batch else [target_for(rho[None]) for rho in rhos]

    def search() -> Iterator[Normal]:
        modes: list[Normal] = []
        for rho, target in zip(rhos, targets, strict=False):
            nearest = modes[np.abs(rhos[: len(modes)] - rho).argmin()] if modes else None
            modes.append(find_mode(target, fit.posterior.draws, nearest))
        yield from modes

    sampled = sampler.sample(targets, sampler.modes(targets, search()))
    by_target = [
        averaged(target, drawn, fit.settings.seed).points
        for target, drawn in zip(targets, sampled, strict=True)
    ]
    return targets[0], torch.cat(by_target)


def _coupled(target: Target, points: Tensor, plain: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move the plain fit's draws to each analysis's mean and covariance. Return [analyses, draws, size] by site."""
    free = dict(zip(target.priors, points.tensor_split(target.boundaries, -1), strict=True))
    transforms = {site: target.priors[site].transform for site in plain}
    draws = torch.cat([transform.inv(plain[site]) for site, transform in transforms.items()], -1)
    moved = torch.cat([free[site] for site in plain], -1)
    if len(draws) > 4 * draws.shape[-1]:
        whitened = torch.linalg.solve(_moments(draws).scale, (draws - draws.mean(0)).T).T
        moved = _moments(moved)(whitened)
    parts = moved.split([x.shape[-1] for x in plain.values()], -1)
    return {site: transform(x) for (site, transform), x in zip(transforms.items(), parts, strict=True)}


def _moments(draws: Tensor) -> Normal:
    centred = draws - draws.mean(-2, keepdim=True)
    covariance = centred.mT @ centred / (draws.shape[-2] - 1)
    jitter = 1e-10 * covariance.diagonal(dim1=-2, dim2=-1).diag_embed()
    return Normal(draws.mean(-2), torch.linalg.cholesky(covariance + jitter))
