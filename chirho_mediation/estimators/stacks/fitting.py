"""Fitting many analyses as one batch of tensors, by the model and the targets of their template.

An analysis that the template does not suit is marked, and must be fitted on its own: one that is degenerate, that calls
for other terms, that has many gaps, that feels the template's priors, or that fails its check.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import FitError
from chirho_mediation.estimators.stacks.copies import copies_of
from chirho_mediation.estimators.stacks.effects import Figures, stacked_effects
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.estimators.stacks.terms import lacks_terms
from chirho_mediation.inference.bootstrap import sharing_bootstraps
from chirho_mediation.inference.carrying import shifts_to
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.likelihood.sufficient import NormalLikelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.pooling import pool_shifted
from chirho_mediation.inference.posterior import Sampler
from chirho_mediation.model.stack import Stack
from chirho_mediation.randomness import Stream
from chirho_mediation.study.sampling import Sampling

LEAST_NOISE = 1e-4  # of the response's sd
MAX_PRIOR_SHARE = 0.5  # summed over the directions of the coefficients
MAX_PRIOR_PULL = 0.5  # posterior sds


class Stacked(NamedTuple):
    analyses: np.ndarray  # the positions of those that were fitted
    figures: Figures


def fit_stack(
    template: Template,
    columns: Mapping[str, Tensor],
    weights: Tensor,
    sampling: Sampling,
    strictness: float,
    units: Tensor | None = None,
) -> list[Stacked]:
    """`strictness` divides the thresholds for terms. `units` are each outcome's own centre and sd, [2, analyses].

    The other arguments are those of `Stack.with_gaps`.
    """
    with isolated(), sharing_bootstraps(sampling):
        places, copies = copies_of(template, columns, weights, sampling)
        units = None if units is None else units[:, places.tolist()]
        return _in_halves(template, copies, places, strictness, units) if len(places) > 1 else []


def _in_halves(
    template: Template, copies: Sequence[Stack], places: np.ndarray, strictness: float, units: Tensor | None
) -> list[Stacked]:
    """Leave out the degenerate analyses. If the rest fail together, or are too large for the device, halve them."""
    try:
        targets = factorise(template.model, copies[0], template.settings.seed)
        starts = [_start(target, template) for target in targets]
        sound = reduce(and_, (marks.expand(len(places)) for _, marks in starts)).cpu().numpy()
        if sound.all():
            figures, passed = _fit(
                template, copies, targets, [start for start, _ in starts], strictness, units
            )
            return [Stacked(places[passed], figures.take(passed))]
        parts = [np.flatnonzero(sound)]
    except (FitError, torch.OutOfMemoryError, torch.linalg.LinAlgError):
        parts = np.array_split(np.arange(len(places)), 2)
    found = []
    for part in (part for part in parts if len(part) > 1):
        index = torch.as_tensor(part, device=copies[0].device)
        own = None if units is None else units[:, index]
        found += _in_halves(
            template, [stack.of_analyses(index) for stack in copies], places[part], strictness, own
        )
    return found


def _fit(
    template: Template,
    copies: Sequence[Stack],
    targets: list[Target],
    starts: list[Normal],
    strictness: float,
    units: Tensor | None,
) -> tuple[Figures, np.ndarray]:
    """The `targets` are the first copy's."""
    settings = template.settings
    stack = copies[0]
    modes = [find_mode(target, start=start) for target, start in zip(targets, starts, strict=True)]
    rng = Stream.STACKS.generator(settings.seed)
    modes = [_turned(mode, rng) for mode in modes] if template.independent_draws else modes
    own = {name for name, x in stack.tensors.items() if x.dim() > 1}
    suits = torch.ones(stack.analyses, dtype=torch.bool, device=stack.device)
    for target, mode in zip(targets, modes, strict=True):
        suits &= _prior_is_weak(target, mode, own) & ~lacks_terms(
            template, target, mode.mean, own, strictness
        )
    sampled = Sampler(settings, must_pass=False).sample(targets, modes)
    checks = np.array(
        [[(found.passed, found.effective) for found in each.diagnostics] for each in sampled]
    ).min(0)
    # With so few gaps, the other copies take the first one's spread, and only their modes are their own.
    others = [factorise(template.model, copy, settings.seed) for copy in copies[1:]]
    draws: dict[str, Tensor] = {}
    for target, mode, (points, _), *of_copies in zip(targets, modes, sampled, *others, strict=True):
        if of_copies:
            shifts, suit = shifts_to(of_copies, target, mode, points)
            points = pool_shifted(points, shifts)
            suits &= suit
        draws |= target.constrain(points)[0]
    figures = stacked_effects(template, stack, draws, checks[:, 1], len(copies), units, rng)
    return figures, suits.cpu().numpy() & (checks[:, 0] > 0) & figures.is_sound


def _turned(normal: Normal, rng: np.random.Generator) -> Normal:
    """The same distributions, each of which maps the shared whitened draws its own way."""
    return Normal(
        normal.mean,
        normal.scale @ normal.scale.new_tensor(np.linalg.qr(rng.standard_normal(normal.scale.shape)).Q),
    )


def _start(target: Target, template: Template) -> tuple[Normal, Tensor]:
    """Return where the search begins, and mark the analyses that have noise and rows enough in every arm."""
    (node,), likelihood, stack = (
        (target.model.regressions[n] for n in target.nodes),
        target.likelihood,
        target.data,
    )
    equation, draws = node.equation, template.fit.posterior.draws
    y, counts = stack.complete(equation)[1][equation.name], stack.counts(equation)
    if not isinstance(likelihood, NormalLikelihood):
        varies = y.where(counts > 0, -torch.inf).amax(-1) > y.where(counts > 0, torch.inf).amin(-1)
        return target.start(draws={site: draws[site].to(stack.device) for site in target.priors}), varies[
            :, 0
        ]
    coefficients, factor, sds = (x.expand(stack.analyses, -1, -1) for x in likelihood.least_squares())
    arm, width = equation.arm(stack.complete(equation)[1]), equation.design.width
    rows = torch.cat([((counts > 0) & (arm == number)).sum(-1) for number in range(sds.shape[-1])], -1)
    spread = equation.family.linearised(equation.position(y)).std(-1)
    sound = (sds[:, 0] > LEAST_NOISE * spread) & (rows > (2 * width + 4 if equation.arms else width + 2))
    # A direction that no row informs starts at the prior's scale.
    prior = node.priors[equation.site("coefficients")].distribution(stack.device, {}).whitener
    root = torch.linalg.cholesky_ex(factor @ factor.mT + prior.T @ prior).L
    scale = torch.linalg.solve_triangular(root.mT, root.new_ones(width).diag(), upper=True)
    of_sds = Normal(
        sds[:, 0].log(), (2 * likelihood.rows[..., 0, :]).rsqrt().expand(stack.analyses, -1).diag_embed()
    )
    return Normal.joined([Normal(coefficients[:, 0], scale), of_sds]), sound.all(-1)


def _prior_is_weak(target: Target, mode: Normal, own: Collection[str]) -> Tensor:
    """The template's prior stands for each analysis's own only where neither matters.

    Coefficients that concern none of the analyses' `own` columns have the same prior in both.
    """
    (node,) = (target.model.regressions[name] for name in target.nodes)
    equation, design = node.equation, node.equation.design
    prior = node.priors[equation.site("coefficients")]
    read = (
        {name for f, _, _ in product for name in design.factors[f].columns} for product in design.products
    )
    marks = [equation.name in own or not names.isdisjoint(own) for names in read] * equation.predictors
    normal = prior.distribution(mode.mean.device, {})
    scale = normal.whitener @ (mode.scale[:, : prior.size] * mode.mean.new_tensor(marks)[:, None])
    pull = ((mode.mean[:, None, : prior.size] - normal.loc) @ normal.whitener.T @ scale).norm(dim=-1)[:, 0]
    unseen = 0 if prior.null_space is None else len(prior.null_space)
    return (scale.square().sum((1, 2)) < MAX_PRIOR_SHARE + unseen) & (pull < MAX_PRIOR_PULL)
