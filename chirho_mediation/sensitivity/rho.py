"""Effects if something unmeasured moved both a mediator and the outcome, so that their noises had correlation rho."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.pooling import pool
from chirho_mediation.inference.posterior import Sampler
from chirho_mediation.inference.rubin import for_interval
from chirho_mediation.likelihood.factorise import factorise
from chirho_mediation.likelihood.target import Normal, Target
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.sensitivity.refit import check_refit, model_and_data, named_mediator, split_under
from chirho_mediation.sensitivity.tipping import tipping_points
from chirho_mediation.sensitivity.yardstick import yardstick
from chirho_mediation.spec.contrast import asks_for_first_level
from chirho_mediation.spec.options import NormalPrior, Question
from chirho_mediation.worlds.keys import rho_tag
from chirho_mediation.worlds.query import Outline
from chirho_mediation.worlds.summary import Effect, summarise

BACKBONE = (-0.85, -0.6, -0.3, 0.0, 0.3, 0.6, 0.85)  # added where needed, to find where the effect crosses 0


def rho_mediator(outline: Outline, question: Question) -> str:
    """Return the mediator concerned, or refuse."""
    check_refit(outline, "rho")
    mediator = named_mediator(outline, question.rho_mediator, "with rho_mediator=")
    if outline.roles.front_door:
        raise OptionError("rho cannot go with a front door; see front_door_sensitivity() of effect")
    for name in (mediator, outline.roles.outcome):
        if not outline.model.equations[name].traits.ordered:
            raise OptionError(
                f"rho needs ordered noise, and the levels of {name!r} have no order; use e_values() instead"
            )
    outcome = outline.model.equations[outline.roles.outcome]
    if outcome.traits.zero_part or outcome.traits.trials:
        raise OptionError(f"rho cannot go with a {outcome.family_name} outcome; use e_values() instead")
    return mediator


def rho_effects(fit: Fit, question: Question) -> tuple[list[Effect], list[Note]]:
    mediator = rho_mediator(Outline.of(fit), question)
    drawn = (
        _prior_draws(question.rho_prior, len(fit.posterior), fit.options.seed) if question.rho_prior else None
    )
    wanted = {0.0, *question.rho, *([] if drawn is None else [drawn.min(), drawn.max()])}
    grid = sorted({*wanted, *(rho for rho in BACKBONE if min(abs(rho - other) for other in wanted) > 0.14)})
    # The outcome's noise is that of its second level, and rho is with the level that was asked for.
    sign = -1 if asks_for_first_level(fit.table[fit.roles.outcome], question) else 1
    with progress_bar("Sensitivity", len(grid)) as bar:
        curve = []
        for refit in _refits(fit, mediator, [sign * rho for rho in grid]):
            curve.append(split_under(refit, question))
            bar.update()
    effects = [
        effect.tagged("rho", rho_tag(rho))
        for rho in dict.fromkeys(question.rho)
        for effect in curve[grid.index(rho)]
    ]
    stretched, level, effective = np.tan(np.arcsin(grid)), question.level, fit.posterior.effective
    for along in zip(*curve, strict=True):
        draws = np.array([effect.draws for effect in along])
        caveat = along[grid.index(0.0)].caveat
        if drawn is not None:
            mixed = np.array(
                [
                    np.interp(at, stretched, one)
                    for at, one in zip(np.tan(np.arcsin(drawn)), draws.T, strict=True)
                ]
            )
            mixture = summarise(along[0], mixed, level, effective, 0.0)
            effects.append(
                replace(mixture, is_ratio=along[0].is_ratio, caveat=caveat).tagged("rho", rho_tag("prior"))
            )
        if (key := along[0].key).name == "tnie" and not key.tag("comparison"):
            curves = for_interval(
                np.log(draws) if along[0].is_ratio else draws, level, fit.pooled_imputations
            )
            points = tipping_points(stretched, curves, level, effective)
            effects += [
                replace(point, key=replace(point.key, tags=key.tags), caveat=caveat or point.caveat)
                for point in points
            ]
    return effects, yardstick(fit, mediator)


def _prior_draws(prior: tuple[float, float] | NormalPrior, draws: int, seed: int) -> np.ndarray:
    """The data cannot tell one rho from another, so its prior is also its posterior."""
    ranks = Stream.RHO_PRIOR.generator(seed).permutation(draws) / draws + 0.5 / draws
    if isinstance(prior, tuple):
        return prior[0] + ranks * (prior[1] - prior[0])
    low, high = ndtr((np.array([-0.95, 0.95]) - prior.mean) / prior.sd)
    return prior.mean + prior.sd * ndtri(low + ranks * (high - low))


def _refits(fit: Fit, mediator: str, grid: Sequence[float]) -> Iterator[Fit]:
    """Yield the fit at each rho. Draw i of every one is the same draw, moved."""
    pair = fit.model.regressions[fit.roles.outcome], fit.model.regressions[mediator]
    others = np.array([rho for rho in sorted(grid, key=abs) if rho])
    with isolated():
        model, data = model_and_data(fit)
        sampler = Sampler(fit.options, len(data))
        fitted = [_points(fit, model, rows, pair, others, sampler) for rows in data]
        points = pool([own for _, own in fitted])
        nodes = (*pair, *(model.nodes[name] for node in pair for name in node.equation.cluster_nodes))
        refitted = _coupled(
            fitted[0][0], points, {site: fit.draws[site] for node in nodes for site in node.priors}
        )
    for rho in grid:
        if not rho:
            yield fit
            continue
        refit = fit.with_draws({site: x[list(others).index(rho)] for site, x in refitted.items()})
        if pair[0].equation.link == "identity":  # the correlation averages out of a linear outcome's mean
            yield refit
        else:
            yield replace(refit, model=fit.model.with_nodes(Correlated(*pair, np.array([rho]))))


def _points(
    fit: Fit,
    model: StructuralModel,
    data: Dataset,
    pair: tuple[Regression, Regression],
    rhos: np.ndarray,
    sampler: Sampler,
) -> tuple[Target, Tensor]:
    """Return a target for the outcome and the mediator, and its draws at each rho, [rhos, draws, size]."""

    def target_for(rho: np.ndarray) -> Target:
        targets = factorise(model.with_nodes(Correlated(*pair, rho)), data, fit.options.seed)
        return next(target for target in targets if pair[1].equation.name in target.nodes)

    # From sufficient statistics, all values are one batch of analyses. Otherwise each starts from its neighbour.
    is_plain = all(
        e.traits.normal and not (e.point_masses or e.varying) for e in (node.equation for node in pair)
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
    return targets[0], torch.cat([points for points, _ in sampled])


def _coupled(target: Target, points: Tensor, plain: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move the plain fit's draws to each analysis's mean and covariance. Return [analyses, draws, size] by site."""
    free = dict(zip(target.priors, points.tensor_split(target.boundaries, -1), strict=True))
    transforms = {site: target.priors[site].transform for site in plain}
    own = torch.cat([transform.inv(plain[site]) for site, transform in transforms.items()], -1)
    moved = torch.cat([free[site] for site in plain], -1)
    if len(own) > 4 * own.shape[-1]:
        moved = _moments(moved)(torch.linalg.solve(_moments(own).scale, (own - own.mean(0)).T).T)
    parts = moved.split([x.shape[-1] for x in plain.values()], -1)
    return {site: transform(x) for (site, transform), x in zip(transforms.items(), parts, strict=True)}


def _moments(draws: Tensor) -> Normal:
    centred = draws - draws.mean(-2, keepdim=True)
    covariance = centred.mT @ centred / (draws.shape[-2] - 1)
    jitter = 1e-10 * covariance.diagonal(dim1=-2, dim2=-1).diag_embed()
    return Normal(draws.mean(-2), torch.linalg.cholesky(covariance + jitter))
