"""Effects if something unmeasured moved both a mediator and the outcome, so that their noises had correlation rho."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from chirho_mediation.checks.sensitivity.named_mediator import named_mediator
from chirho_mediation.checks.sensitivity.tipping import rhos_to_add, stretched, tipping_points
from chirho_mediation.checks.sensitivity.yardstick import yardstick
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key, rho_tag
from chirho_mediation.effects.query import Outline
from chirho_mediation.effects.summary import summarise
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import indirect_under, split_under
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
from chirho_mediation.notes import Note
from chirho_mediation.numerics.rubin import for_interval
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.equation_options import NormalPrior
from chirho_mediation.study.question import Question

# These may join the values asked for, to find where the effect crosses 0, but not within the given distance of one.
USUAL_RHOS = (-0.85, -0.6, -0.3, 0.0, 0.3, 0.6, 0.85)
MIN_RHO_DISTANCE = 0.14
# For a refit's mean and covariance. Up to here they take no more proposals than a few draws would.
MIN_MOMENT_DRAWS = 800

Curve = dict[float, dict[Key, Effect]]  # by rho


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


def rho_effects(fit: Fit, plain: Answer) -> tuple[list[Effect], list[Note]]:
    question = plain.question
    mediator = rho_mediator(Outline.of(fit), question)
    wanted = {0.0, *question.rho}
    from_prior = None
    if question.rho_prior:
        from_prior = _prior_draws(question.rho_prior, len(fit.posterior), fit.settings.seed)
        wanted |= {from_prior.min(), from_prior.max()}
    usual = [rho for rho in USUAL_RHOS if min(abs(rho - other) for other in wanted) > MIN_RHO_DISTANCE]
    if from_prior is not None:
        wanted |= {rho for rho in usual if from_prior.min() < rho < from_prior.max()}
    curve = _curve(fit, plain, mediator, wanted, usual)

    effects = [
        effect.tagged("rho", rho_tag(rho))
        for rho in dict.fromkeys(question.rho)
        for effect in curve[rho].values()
    ]
    for key in curve[0.0]:
        if from_prior is not None:
            grid = sorted(wanted)
            along = [curve[rho][key] for rho in grid]
            effects.append(_under_prior(along, grid, from_prior, question.level, fit.posterior.effective))
        if _may_tip(key):
            effects += _tipping_points(curve, key, question.level, fit.posterior.effective)
    return effects, yardstick(fit, mediator)


def _curve(fit: Fit, plain: Answer, mediator: str, wanted: set[float], usual: Sequence[float]) -> Curve:
    """Return the effects at the wanted values of rho, and the indirect ones at those usual values that they need.

    Those are the values around their crossings of 0, and one on each side of 0, so that a bend shows.
    """
    question = plain.question
    # The outcome's noise is that of its second level, and rho is with the level that was asked for.
    sign = -1 if asks_for_first_level(fit.table[fit.roles.outcome], question) else 1
    refits = _Refits(fit, mediator)
    values = sorted({*wanted, *usual})
    zero = values.index(0.0)
    pending = sorted({*wanted, *values[max(zero - 1, 0) : zero + 2]} - {0.0}, key=abs)
    # A moderator's answer is about its groups, and not about the same people as the refits'.
    at_zero = split_under(fit, question) if question.moderator else plain.effects.values()
    curve = {0.0: {effect.key: effect for effect in at_zero if effect.key.in_split}}
    with progress_bar("Sensitivity", None) as bar:
        while pending:
            for rho, refit in zip(pending, refits.at([sign * rho for rho in pending]), strict=True):
                effects = split_under(refit, question) if rho in wanted else indirect_under(refit, question)
                curve[rho] = {effect.key: effect for effect in effects}
                bar.update()
            draws = [_tipping_draws(curve, key, question.level) for key in filter(_may_tip, curve[0.0])]
            pending = rhos_to_add(sorted(curve), draws, usual)
    return curve


def _may_tip(key: Key) -> bool:
    return key.name == "tnie" and not key.tag("comparison")


def _under_prior(
    along: Sequence[Effect], grid: list[float], rhos: np.ndarray, level: float, effective: float
) -> Effect:
    """Give each draw its own rho, and read its effect off its curve."""
    curves = np.array([effect.draws for effect in along]).T
    knots = stretched(grid)
    mixed = [np.interp(at, knots, curve) for at, curve in zip(stretched(rhos), curves, strict=True)]
    mixture = summarise(along[0], np.array(mixed), level, effective)
    return replace(mixture, caveat=along[grid.index(0.0)].caveat).tagged("rho", rho_tag("prior"))


def _tipping_draws(curve: Curve, key: Key, level: float) -> np.ndarray:
    """Return an effect's draws, [rising rhos, draws], on a scale on which no effect is 0."""
    plain = curve[0.0][key]
    draws = np.array([curve[rho][key].draws for rho in sorted(curve)])
    return for_interval(np.log(draws) if plain.is_ratio else draws, level, plain.imputations)


def _tipping_points(curve: Curve, key: Key, level: float, effective: float) -> list[Effect]:
    plain = curve[0.0][key]
    return [
        replace(point, key=replace(point.key, tags=key.tags), caveat=plain.caveat or point.caveat)
        for point in tipping_points(sorted(curve), _tipping_draws(curve, key, level), level, effective)
    ]


def _prior_draws(prior: tuple[float, float] | NormalPrior, draws: int, seed: int) -> np.ndarray:
    """The data cannot tell one rho from another, so its prior is also its posterior."""
    ranks = Stream.RHO_PRIOR.generator(seed).permutation(draws) / draws + 0.5 / draws
    if isinstance(prior, tuple):
        return prior[0] + ranks * (prior[1] - prior[0])
    low, high = ndtr((np.array([-0.95, 0.95]) - prior.mean) / prior.sd)
    return prior.mean + prior.sd * ndtri(low + ranks * (high - low))


class _Refits:
    """The fits at other values of rho. Their draws are coupled, so that each draw traces a smooth curve along rho."""

    def __init__(self, fit: Fit, mediator: str) -> None:
        self.fit = fit
        self.mediator = mediator
        self.modes: dict[float, Normal] = {}  # those of the first imputation, by rho
        with isolated():
            _, study, _, self.model = reassembled(fit, study_behind(fit))
            self.datasets = [
                Dataset.of(table, study.sampling_of(table), fit.device) for table in study.tables
            ]

    def at(self, rhos: Sequence[float]) -> Iterator[Fit]:
        """None of the values is 0, and each is best near an earlier one."""
        fit = self.fit
        pair = (fit.model.regressions[fit.roles.outcome], fit.model.regressions[self.mediator])
        with isolated():
            cluster_nodes = [self.model.nodes[name] for node in pair for name in node.equation.cluster_nodes]
            plain = {site: fit.draws[site] for node in (*pair, *cluster_nodes) for site in node.priors}
            settings = fit.settings
            if _can_couple(plain):
                settings = replace(settings, draws=max(settings.draws, MIN_MOMENT_DRAWS))
            sampler = Sampler(settings, len(self.datasets))
            by_imputation = [self._points(data, np.array(rhos), sampler) for data in self.datasets]
            target = by_imputation[0][0]
            refitted = _coupled(target, pool([points for _, points in by_imputation]), plain)
        for number, rho in enumerate(rhos):
            refit = fit.with_draws({site: x[number] for site, x in refitted.items()})
            yield replace(refit, model=with_confounding(fit.model, self.mediator, np.array([rho])))

    def _points(self, data: Dataset, rhos: np.ndarray, sampler: Sampler) -> tuple[Target, Tensor]:
        """Return a target for the outcome and the mediator, and its draws at each rho, [rhos, draws, size]."""
        fit = self.fit

        def target_for(rho: np.ndarray) -> Target:
            targets = factorise(with_confounding(self.model, self.mediator, rho), data, fit.settings.seed)
            return next(target for target in targets if self.mediator in target.nodes)

        # From sufficient statistics, all values are one batch of analyses. Otherwise each starts from its neighbour.
        pair = [self.model.regressions[name].equation for name in (self.mediator, fit.roles.outcome)]
        is_plain = all(
            equation.traits.normal and not (equation.point_masses or equation.varying) for equation in pair
        )
        if is_plain and not self.model.latent:
            targets = [target_for(rhos)]
            search = (find_mode(target, fit.posterior.draws) for target in targets)
        else:
            targets = [target_for(rho[None]) for rho in rhos]
            search = (self._mode(target, rho) for target, rho in zip(targets, rhos, strict=True))
        sampled = sampler.sample(targets, sampler.modes(targets, search))
        by_target = [
            averaged(target, drawn, fit.settings.seed).points
            for target, drawn in zip(targets, sampled, strict=True)
        ]
        return targets[0], torch.cat(by_target)

    def _mode(self, target: Target, rho: float) -> Normal:
        """Start from the nearest mode that is known, which may be the plain fit's."""
        nearest = min([0.0, *self.modes], key=lambda other: abs(other - rho))
        self.modes[rho] = find_mode(target, self.fit.posterior.draws, self.modes.get(nearest))
        return self.modes[rho]


def _can_couple(plain: dict[str, Tensor]) -> bool:
    """Whether the draws, [draws, size] by site, are enough to have a covariance."""
    return len(next(iter(plain.values()))) > 4 * sum(x.shape[-1] for x in plain.values())


def _coupled(target: Target, points: Tensor, plain: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move the plain fit's draws to each analysis's mean and covariance. Return [analyses, draws, size] by site."""
    free = dict(zip(target.priors, points.tensor_split(target.boundaries, -1), strict=True))
    transforms = {site: target.priors[site].transform for site in plain}
    draws = torch.cat([transform.inv(plain[site]) for site, transform in transforms.items()], -1)
    moved = torch.cat([free[site] for site in plain], -1)
    if _can_couple(plain):
        whitened = torch.linalg.solve(_moments(draws).scale, (draws - draws.mean(0)).T).T
        moved = _moments(moved)(whitened)
    parts = moved.split([x.shape[-1] for x in plain.values()], -1)
    return {site: transform(x) for (site, transform), x in zip(transforms.items(), parts, strict=True)}


def _moments(draws: Tensor) -> Normal:
    centred = draws - draws.mean(-2, keepdim=True)
    covariance = centred.mT @ centred / (draws.shape[-2] - 1)
    jitter = 1e-10 * covariance.diagonal(dim1=-2, dim2=-1).diag_embed()
    return Normal(draws.mean(-2), torch.linalg.cholesky(covariance + jitter))
