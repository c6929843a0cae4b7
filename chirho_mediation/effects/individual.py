"""Effects for each row: expected given its covariates, or counterfactual given all that was observed of it."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyro
import torch
from chirho.observational.handlers import condition
from torch import Tensor

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.counterfactual import Interventions
from chirho_mediation.effects.estimands import sides, split_effects, total_effect
from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.effects.population import Population
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.standardize import unit_in
from chirho_mediation.effects.world import World
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.node import Parameters
from chirho_mediation.numerics.quasi_random import (
    SobolNormal,
    antithetic,
    with_unit_covariance,
    with_unit_variance,
)
from chirho_mediation.numerics.rubin import interval
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms

# Every row is evaluated under each draw and each sample of the noise, so these two set the cost.
MAX_INDIVIDUAL_DRAWS = 512
NOISE_SAMPLES_PER_PERSON = 64

Evaluate = Callable[[Parameters, dict[str, Tensor], np.ndarray], Tensor]  # to [worlds, draws, rows]


def individual_effects(fit: Fit, answer: Answer, kind: str) -> pd.DataFrame:
    if kind not in ("expected", "counterfactual"):
        raise OptionError(f"kind cannot be {kind!r}; use 'expected' or 'counterfactual'")
    question = answer.question
    roles = fit.roles
    arms = one_contrast(answer, "person")
    signs = {
        f"y_{arm}": {World.under(value, roles.modelled): 1}
        for arm, value in zip(("control", "treated"), sides(roles, arms), strict=True)
    }
    estimands = [total_effect(roles, arms)]
    # Interventional effects draw the mediators from a distribution, so they have no counterfactual for one person.
    if kind == "expected" or not roles.post_treatment:
        estimands += split_effects(roles, arms).values()
    signs |= {str(estimand.key): dict(estimand.signs) for estimand in estimands}
    worlds = list(dict.fromkeys(world for part in signs.values() for world in part))
    rng = Stream.INDIVIDUALS.generator(fit.settings.seed)
    figures = []
    with isolated(), progress_bar("Effects for each person", len(fit.table)) as bar:
        prepare = _expected if kind == "expected" else _counterfactual
        worlds, evaluate, width = prepare(fit, worlds, answer.readouts[0], rng)
        contrasts = np.array(
            [[part.get(world, 0) for world in worlds] for part in signs.values()], dtype=float
        )
        contrasts[2:] *= unit_in(fit, question, arms)  # y_control and y_treated keep the outcome's units
        for values in _by_rows(fit, evaluate, width):
            draws = np.tensordot(contrasts, values, 1)
            ends = interval(draws.swapaxes(1, 2), question.level, fit.pooled_imputations)
            figures.append(np.stack([draws.mean(1), *ends], 1))
            bar.update(values.shape[-1])
    columns = [f"{key}{suffix}" for key in signs for suffix in ("", "_lower", "_upper")]
    table = np.concatenate(figures, -1).reshape(len(columns), -1).T
    return pd.DataFrame(table, pd.Index(fit.table.places, name=fit.table.place_word), columns)


def one_contrast(answer: Answer, whose: str) -> Arms:
    question = answer.question
    if (
        len(answer.contrasts) > 1
        or question.at
        or question.among
        or question.subgroups
        or question.scale != "difference"
    ):
        raise OptionError(
            f"effects for each {whose} take one treated value, scale='difference', and no at, among or subgroups"
        )
    if len({readout.horizon for readout in answer.readouts}) > 1:
        raise OptionError(f"effects for each {whose} need one horizon; name it with query(horizon=...)")
    if len(answer.readouts) > 1 and answer.readouts[0].tag:
        raise OptionError(
            f"effects for each {whose} need one level of the outcome; name it with query(outcome_level=...)"
        )
    return answer.contrasts[0]


def balanced_noise(noises: int, samples: int, like: Tensor, rng: np.random.Generator) -> Tensor:
    """Return [samples, 1, noises]: the same for every row, so that rows with equal covariates get equal effects."""
    if not noises:
        return like.new_zeros(1, 1, 0)
    half = SobolNormal(noises, rng).draw(samples // 2)
    half = with_unit_covariance(half) if 2 * noises < samples else with_unit_variance(half)
    return like.new_tensor(antithetic(half))[:, None]


def _by_rows(fit: Fit, evaluate: Evaluate, width: int) -> Iterator[np.ndarray]:
    """Yield the outcome, [worlds, draws, rows], for a chunk of rows at a time. Draws take the imputations in turn."""
    draw_count = min(len(fit.posterior), MAX_INDIVIDUAL_DRAWS)
    like = next(iter(fit.draws.values()))
    rows_at_once = 8 * chunk_size(fit.device) // (width * draw_count // fit.imputations + 1)
    for chunk in slices(len(fit.table), rows_at_once):
        rows = np.arange(chunk.start, chunk.stop)
        filled = {name: fit.filled(name, rows) for name in fit.table.columns}
        parts = []
        for number in range(fit.imputations):
            parameters = {
                site: draws[number : draw_count : fit.imputations] for site, draws in fit.draws.items()
            }
            values = {name: like.new_tensor(x[number]) for name, x in filled.items()}
            parts.append(evaluate(parameters, values, rows))
        by_imputation = np.argsort(np.arange(draw_count) % fit.imputations, kind="stable")
        yield torch.cat(parts, 1).cpu().numpy()[:, by_imputation.argsort()]  # back in the order of the draws


def _expected(
    fit: Fit, worlds: list[World], readout: Readout, rng: np.random.Generator
) -> tuple[list[World], Evaluate, int]:
    """Return the worlds in their new order, their evaluator, and how many numbers that holds for a row and a draw."""
    roles = fit.roles
    like = next(iter(fit.draws.values()))
    engine = AnyWorlds.of(fit, worlds, [readout], Population(fit, uncertain=False, with_treatment=True))
    noise = balanced_noise(engine.noises, NOISE_SAMPLES_PER_PERSON, like, rng)

    def evaluate(parameters: Parameters, values: dict[str, Tensor], rows: np.ndarray) -> Tensor:
        given = {name: values[name] for name in (roles.treatment, *fit.given)}
        return engine(parameters, given, noise.expand(-1, len(rows), -1))

    return engine.worlds, evaluate, engine.width * len(noise)


def _counterfactual(
    fit: Fit, worlds: list[World], readout: Readout, rng: np.random.Generator
) -> tuple[list[World], Evaluate, int]:
    """ChiRho's `condition` recovers each person's noise in the factual world, and the other worlds keep it."""
    roles = fit.roles
    model = fit.model
    like = next(iter(fit.draws.values()))
    run = Interventions(model, worlds, like, -3, factual=True)

    def evaluate(parameters: Parameters, observed: dict[str, Tensor], rows: np.ndarray) -> Tensor:
        site_values = {site: draws[:, None] for site, draws in parameters.items()}
        shape = (len(next(iter(parameters.values()))), len(rows))
        for equation in (model.nodes[name].equation for name in model.generated):
            noise = rng.standard_normal((*shape, equation.noises))
            if equation.name in fit.cluster_effects:
                # Draw them from their posterior, given the cluster's rows.
                mean, sd = fit.cluster_effects[equation.name][:, fit.clusters_of(equation.name, rows)]
                noise = mean + sd * noise
            site_values[equation.site("noise")] = like.new_tensor(noise)
        given = {name: observed[name] for name in (roles.treatment, *fit.given, roles.event) if name}
        factual = {name: observed[name] for name in (*roles.modelled, *model.moving_means)}
        values = run(given, None, condition(data=factual), pyro.condition(data=site_values))
        outcome = run.read(values[roles.outcome])
        return readout.of_value(outcome, model.equations[roles.outcome]).expand(len(worlds), *shape)

    return worlds, evaluate, len(run.slots) * max(equation.width for equation in model.equations.values())
