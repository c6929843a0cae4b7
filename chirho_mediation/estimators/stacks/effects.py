"""The effects of a stack's analyses. Once the worlds' means are known, they are computed as for one analysis."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.effects.from_means import Fitted, effects_of
from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.request import Request, WorldMeans
from chirho_mediation.effects.stacked import stacked_means
from chirho_mediation.effects.summary import Precision
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.inference.bootstrap import bootstrap_of
from chirho_mediation.inference.residual_tables import stacked_tables
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.stack import Stack

MAX_STACKED_SIMULATION_ERROR = 0.25  # of the posterior sd


class Figures(NamedTuple):
    keys: list[Key]
    values: np.ndarray  # [analyses, effects, the FIGURES and then 1 if it is meaningful]
    is_ratio: list[bool]
    is_sound: np.ndarray  # [analyses]
    has_probable_term: np.ndarray  # among its optional ones, [analyses]

    def take(self, analyses: np.ndarray) -> "Figures":
        return self._replace(
            values=self.values[analyses],
            is_sound=self.is_sound[analyses],
            has_probable_term=self.has_probable_term[analyses],
        )


def moderator_column(number: int) -> str:
    """Name the column of a stack that holds one of each analysis's own values of the moderator."""
    return f"<moderator {number}>"


def stacked_effects(
    template: Template,
    stack: Stack,
    draws: Parameters,
    has_probable_term: np.ndarray,
    effective: np.ndarray,
    imputations: int,
    outcome_units: Tensor | None,
    rng: np.random.Generator,
) -> Figures:
    """Summarise the effects of every analysis.

    `effective` is each analysis's effective number of draws. `outcome_units` are each outcome's centre and sd,
    [2, analyses], if the stack has it standardised.
    """
    query = template.query
    moderator_values = [
        stack.tensors[name][:, 0, 0]
        for name in map(moderator_column, range(len(query.people)))
        if name in stack.tensors
    ]
    original_sds = {}
    if outcome_units is not None:
        original_sds[query.roles.outcome] = outcome_units[1, :, None]
    fitted = Fitted(
        precision=Precision(query.question.level, stack.weights.new_tensor(effective), imputations),
        world_means=partial(_world_means, template, stack, draws, outcome_units, rng),
        sd_of=partial(_sd_of, stack, original_sds),
        shows_means=False,
        moderator_values=torch.stack(moderator_values) if moderator_values else None,
    )
    effects, _ = effects_of(query, fitted)
    values = torch.stack(
        [torch.column_stack([effect.figures, effect.is_meaningful]) for effect in effects], 1
    )
    # A proportion of no effect does not exist.
    has_figures = [effect.figure("median").isfinite() | effect.key.is_proportion for effect in effects]
    is_precise = [effect.simulation_error < MAX_STACKED_SIMULATION_ERROR for effect in effects]
    is_sound = torch.stack([*has_figures, *is_precise]).all(0)
    keys = [effect.key for effect in effects]
    is_ratio = [effect.is_ratio for effect in effects]
    return Figures(keys, values.cpu().numpy(), is_ratio, is_sound.cpu().numpy(), has_probable_term)


def _world_means(
    template: Template,
    stack: Stack,
    draws: Parameters,
    outcome_units: Tensor | None,
    rng: np.random.Generator,
    request: Request,
) -> WorldMeans:
    model = template.model
    readouts = request.readouts
    like = stack.weights
    evaluate = AnyWorlds(model, request.worlds, readouts, like, batch_dims=1)
    for node in model.regressions.values():
        if node.equation.observed_noise and (evaluate.noises or node.equation.link != "identity"):
            posterior_means = {site: draws[site].mean(1, keepdim=True) for site in node.priors}
            draws = {**draws, node.equation.site("residuals"): stacked_tables(node, stack, posterior_means)}
    given, weights = _people(template, stack, request)
    contrasts = like.new_tensor(np.kron(request.signs(evaluate.worlds), np.eye(len(readouts))))
    bootstrap = None
    if template.question.average_over == "population":
        bootstrap = bootstrap_of(stack.sampling, stack.rows, template.settings.seed)
    means, errors = stacked_means(evaluate, draws, given, weights, contrasts, bootstrap, rng)
    if outcome_units is not None:
        centres, sds = outcome_units[:, :, None]
        means = centres.addcmul(sds, means)
    by_readout = means.unflatten(0, (-1, len(readouts)))
    return WorldMeans(evaluate.worlds, by_readout, errors.cpu().numpy().reshape(-1, len(readouts)))


def _people(template: Template, stack: Stack, request: Request) -> tuple[dict[str, Tensor], Tensor]:
    """Return the covariates, each [rows] or [analyses, rows], and the rows' weights, [1 or analyses, rows]."""
    model = template.model
    people = request.people
    columns = {name: x[:, 0] if x.dim() > 1 else x for name, x in stack.tensors.items()}
    weights = stack.weights[:, 0]
    for name, value in people.among.items():
        weights = weights * (columns[name] == value)
    given = {name: columns[name] for name in model.given}
    if request.arms.is_shift:
        given[model.treatment] = columns[model.treatment]
    else:
        given[model.treatment] = weights.new_zeros(stack.rows)
    given |= {name: weights.new_full((stack.rows,), value) for name, value in people.at.items()}
    if moderator_column(0) in columns and people is not request.query.everyone:
        number = request.query.people.index(people)
        given[request.query.moderator] = columns[moderator_column(number)]
    return given, weights


def _sd_of(stack: Stack, original_sds: Mapping[str, Tensor], name: str) -> Tensor:
    """Return a column's weighted sd in each analysis, [analyses or 1, 1].

    `original_sds` are those of the columns that the stack holds standardised.
    """
    shares = stack.weights * stack.is_seen([name])
    shares = shares / shares.sum(-1, keepdim=True)
    x = stack.tensors[name]
    squares = (x - (shares * x).sum(-1, keepdim=True)).square()
    variance = (shares * squares).sum(-1) / (1 - shares.square().sum(-1))
    return variance.sqrt() * original_sds.get(name, 1.0)
