"""Fitting many analyses as one batch of tensors, by the model and the targets of their template.

An analysis that the template does not suit is marked, and must be fitted on its own: one that is degenerate, that calls
for other terms, that has many gaps, that feels the template's priors, or that fails its check.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from math import isqrt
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
from chirho_mediation.inference.averaging import averaged
from chirho_mediation.inference.bootstrap import sharing_bootstraps
from chirho_mediation.inference.carrying import shifts_to
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.likelihood.sufficient import NormalLikelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.pooling import pool_shifted
from chirho_mediation.inference.posterior import Sampler
from chirho_mediation.model.optional import PROBABLE
from chirho_mediation.model.stack import Stack
from chirho_mediation.randomness import Stream
from chirho_mediation.study.sampling import Sampling

MIN_RESIDUAL_SD = 1e-4  # of the response's sd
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
    outcome_units: Tensor | None = None,
) -> list[Stacked]:
    """Fit the analyses that suit the template, and return them in one or more parts.

    `strictness` divides the thresholds for terms. `outcome_units` are each outcome's centre and sd, [2, analyses].
    The other arguments are those of `Stack.with_gaps`.
    """
    with isolated(), sharing_bootstraps(sampling):
        positions, copies = copies_of(template, columns, weights, sampling)
        if len(positions) <= 1:
            return []
        if outcome_units is not None:
            outcome_units = outcome_units[:, positions.tolist()]
        return _in_halves(template, copies, positions, strictness, outcome_units)


def _in_halves(
    template: Template,
    copies: Sequence[Stack],
    positions: np.ndarray,
    strictness: float,
    outcome_units: Tensor | None,
) -> list[Stacked]:
    """Leave out the degenerate analyses. If the rest fail together, or are too large for the device, halve them."""
    try:
        targets = factorise(template.model, copies[0], template.settings.seed)
        starts, marks = zip(*(_start(target, template) for target in targets), strict=True)
        is_sound = reduce(and_, (mark.expand(len(positions)) for mark in marks)).cpu().numpy()
        if is_sound.all():
            figures, passed = _fit(template, copies, targets, starts, strictness, outcome_units)
            return [Stacked(positions[passed], figures.take(passed))]
        parts = [np.flatnonzero(is_sound)]
    except (FitError, torch.OutOfMemoryError, torch.linalg.LinAlgError):
        parts = np.array_split(np.arange(len(positions)), 2)

    fitted = []
    for part in parts:
        if len(part) <= 1:
            continue
        index = torch.as_tensor(part, device=copies[0].device)
        part_copies = [stack.of_analyses(index) for stack in copies]
        part_units = None if outcome_units is None else outcome_units[:, index]
        fitted += _in_halves(template, part_copies, positions[part], strictness, part_units)
    return fitted


def _fit(
    template: Template,
    copies: Sequence[Stack],
    targets: list[Target],
    starts: Sequence[Normal],
    strictness: float,
    outcome_units: Tensor | None,
) -> tuple[Figures, np.ndarray]:
    """Return the figures, and marks for the analyses whose figures can be used. The `targets` are the first copy's."""
    settings = template.settings
    stack = copies[0]
    modes = [find_mode(target, start=start) for target, start in zip(targets, starts, strict=True)]
    rng = Stream.STACKS.generator(settings.seed)
    if template.independent_draws:
        modes = [_randomly_rotated(mode, rng) for mode in modes]

    unshared_columns = {name for name, x in stack.tensors.items() if x.dim() > 1}
    suits = torch.ones(stack.analyses, dtype=torch.bool, device=stack.device)
    for target, mode in zip(targets, modes, strict=True):
        suits &= _prior_is_weak(target, mode, unshared_columns)
        suits &= ~lacks_terms(template, target, mode.mean, unshared_columns, strictness)

    sampled = Sampler(settings, must_pass=False).sample(targets, modes)
    # An analysis is as good as its worst target. These are [targets, analyses] before they are reduced.
    passed = np.all([[check.passed for check in sample.diagnostics] for sample in sampled], 0)
    effective = np.array(
        [[check.effective for check in sample.diagnostics] for sample in sampled], float
    ).min(0)

    # With so few gaps, the other copies take the first one's spread, and only their modes are their own.
    later_targets = [factorise(template.model, copy, settings.seed) for copy in copies[1:]]
    draws: dict[str, Tensor] = {}
    has_probable_term = np.zeros(stack.analyses, dtype=bool)
    for number, (target, mode, drawn) in enumerate(zip(targets, modes, sampled, strict=True)):
        if later_targets:
            in_later_copies = [of_copy[number] for of_copy in later_targets]
            shifts, can_be_shifted = shifts_to(in_later_copies, target, mode, drawn.points)
            drawn = drawn._replace(points=pool_shifted(drawn.points, shifts))
            suits &= can_be_shifted
        average = averaged(target, drawn, settings.seed)
        draws |= target.constrain(average.points)[0]
        for probabilities in average.inclusion.values():
            has_probable_term |= (probabilities >= PROBABLE).any(-1)
    figures = stacked_effects(
        template, stack, draws, has_probable_term, effective, len(copies), outcome_units, rng
    )
    return figures, suits.cpu().numpy() & passed & figures.is_sound


def _randomly_rotated(normal: Normal, rng: np.random.Generator) -> Normal:
    """Return the same distributions, each of which maps the shared whitened draws by another rotation."""
    analyses, size = normal.mean.shape
    # Products of two from a few uniform rotations are uniform too, and any two of them are independent.
    q, r = np.linalg.qr(rng.standard_normal((2, isqrt(analyses) + 1, size, size)))
    few = normal.scale.new_tensor(q * np.sign(r.diagonal(axis1=-2, axis2=-1))[..., None, :])
    rotations = (few[0, :, None] @ few[1]).flatten(0, 1)[:analyses]
    return Normal(normal.mean, normal.scale @ rotations)


def _start(target: Target, template: Template) -> tuple[Normal, Tensor]:
    """Return where the search for the mode begins, and marks for the analyses that are not degenerate."""
    if isinstance(target.likelihood, NormalLikelihood):
        return _least_squares_start(target, target.likelihood)

    stack = target.data
    (node,) = (target.model.regressions[name] for name in target.nodes)
    _, values = stack.complete(node.equation)
    y = values[node.equation.name]
    is_counted = stack.counts(node.equation) > 0
    varies = y.where(is_counted, -torch.inf).amax(-1) > y.where(is_counted, torch.inf).amin(-1)
    template_draws = {site: template.fit.posterior.draws[site].to(stack.device) for site in target.priors}
    return target.start(draws=template_draws), varies[:, 0]


def _least_squares_start(target: Target, likelihood: NormalLikelihood) -> tuple[Normal, Tensor]:
    """Also mark the analyses that have noise and rows enough in every arm, [analyses]."""
    stack = target.data
    (node,) = (target.model.regressions[name] for name in target.nodes)
    equation = node.equation
    width = equation.design.width
    _, values = stack.complete(equation)
    is_counted = stack.counts(equation) > 0
    coefficients, factor, sds = (x.expand(stack.analyses, -1, -1) for x in likelihood.least_squares())

    # These are [analyses, arms with an sd of their own].
    residual_sds = sds[:, 0]
    arm = equation.arm(values)
    arm_rows = torch.cat([(is_counted & (arm == number)).sum(-1) for number in range(sds.shape[-1])], -1)
    response_sd = equation.family.linearised(equation.position(values[equation.name])).std(-1)
    too_few_rows = 2 * width + 4 if equation.arms else width + 2
    is_sound = (residual_sds > MIN_RESIDUAL_SD * response_sd) & (arm_rows > too_few_rows)

    # A direction that no row informs starts at the prior's scale.
    whitener = node.priors[equation.site("coefficients")].distribution(stack.device, {}).whitener
    precision_root = torch.linalg.cholesky_ex(factor @ factor.mT + whitener.T @ whitener).L
    identity = precision_root.new_ones(width).diag()
    scale = torch.linalg.solve_triangular(precision_root.mT, identity, upper=True)
    of_coefficients = Normal(coefficients[:, 0], scale)

    # The logarithm of an sd from n rows has a variance of about 1 / (2 n).
    log_sd_errors = (2 * likelihood.rows[..., 0, :]).rsqrt().expand(stack.analyses, -1)
    of_log_sds = Normal(residual_sds.log(), log_sd_errors.diag_embed())
    return Normal.joined([of_coefficients, of_log_sds]), is_sound.all(-1)


def _prior_is_weak(target: Target, mode: Normal, unshared_columns: Collection[str]) -> Tensor:
    """Mark the analyses in which the prior hardly matters, [analyses]. Only there can the template's stand for theirs.

    Coefficients that concern none of the `unshared_columns`, which differ between the analyses, have the same prior
    in both, and are not judged.
    """
    (node,) = (target.model.regressions[name] for name in target.nodes)
    equation = node.equation
    design = equation.design
    is_judged = []
    for product in design.products:
        columns = {name for factor, _, _ in product for name in design.factors[factor].columns}
        is_judged.append(not {equation.name, *columns}.isdisjoint(unshared_columns))
    judged = mode.mean.new_tensor(is_judged).repeat(equation.predictors)

    # Measure the posterior's scale, and its distance from the prior's centre, in prior sds.
    prior = node.priors[equation.site("coefficients")]
    normal = prior.distribution(mode.mean.device, {})
    scale = normal.whitener @ (mode.scale[:, : prior.size] * judged[:, None])
    distance = (mode.mean[:, None, : prior.size] - normal.loc) @ normal.whitener.T
    prior_share = scale.square().sum((1, 2))
    prior_pull = (distance @ scale).norm(dim=-1)[:, 0]
    # A direction that no row informs is all prior, whichever prior that is.
    uninformed_directions = 0 if prior.null_space is None else len(prior.null_space)
    return (prior_share < MAX_PRIOR_SHARE + uninformed_directions) & (prior_pull < MAX_PRIOR_PULL)
