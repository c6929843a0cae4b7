"""From estimands to their posterior summaries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from chirho_mediation.errors import FitError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.randomness import Stream
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.average import ALL_ROWS, NoFiniteMean, average
from chirho_mediation.worlds.evaluator import AnyWorlds
from chirho_mediation.worlds.plausibility import cause_in_data, check_world_means
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.scales import on_scale, worded
from chirho_mediation.worlds.summary import Effect, summarise
from chirho_mediation.worlds.world import Estimand, World

MAX_FROM_PRIOR = 0.5  # of the posterior sd
NOT_DETERMINED = "it depends on a combination of values that no row has"


def estimate(
    fit: Fit,
    question: Question,
    estimands: Sequence[Estimand],
    readouts: Sequence[Readout],
    population: Population,
    baseline: World,
    all_rows: int = ALL_ROWS,
    within_data: bool = True,
    unit: float = 1.0,
) -> Iterator[tuple[Readout, list[Effect], list[Effect]]]:
    """Yield each readout with its effects, on the question's scale and as differences, times `unit`."""
    draws = fit.draws
    for_moves, for_average = Stream.WORLDS.generator(fit.options.seed).spawn(2)
    with isolated():
        wanted = [world for estimand in estimands for world in estimand.signs]
        evaluate = AnyWorlds.of(fit, wanted, readouts, population)
        signs = evaluate.signs(estimands)
        contrasts = np.kron(signs, np.eye(len(readouts)))
        moves = _null_space_moves(fit, for_moves)
        try:
            averages = average(evaluate, draws, population, contrasts, moves, for_average, all_rows)
        except NoFiniteMean:
            cause = cause_in_data(fit)
            if cause is None:
                raise
            raise FitError(f"the outcome has no finite mean in a counterfactual world. {cause}") from None
        if within_data and readouts[0].level is None and readouts[0].horizon is None:
            check_world_means(fit, averages.means[:, [not world.part for world in evaluate.worlds]])
    # Each contrast's simulation error and dependence on unseen cells, beside its posterior sd.
    sd = (averages.means @ contrasts.T).std(0) + 1e-11 * np.abs(averages.means).max() + 1e-300
    error = (averages.error / sd).reshape(len(signs), -1)
    from_prior = (np.sqrt((averages.others**2).sum(0) / max(len(averages.others), 1)) / sd).reshape(
        len(signs), -1
    )
    for number, readout in enumerate(readouts):
        means = dict(zip(evaluate.worlds, averages.means[:, number :: len(readouts)].T, strict=True))
        by_scale: dict[str, list[Effect]] = {"difference": [], question.scale: []}
        for scale, found in by_scale.items():
            for position, estimand in enumerate(estimands):
                values = on_scale(estimand, means, baseline, scale, readout.is_risk)
                is_ratio = scale != "difference" and estimand.kind == "effect"
                effect = summarise(
                    worded(estimand, scale),
                    values if estimand.kind == "mean" else values * unit,
                    question.level,
                    fit.posterior.effective,
                    error[position, number],
                    fit.pooled_imputations,
                    is_ratio,
                )
                found.append(
                    replace(
                        effect,
                        is_ratio=is_ratio,
                        is_excess=scale != "difference" and estimand.kind == "excess",
                        caveat=NOT_DETERMINED if from_prior[position, number] > MAX_FROM_PRIOR else None,
                    )
                )
        yield readout, by_scale[question.scale], by_scale["difference"]


def as_risk(mean: Effect, readout: Readout, level: float, effective: float) -> Effect:
    """At a horizon a world's figure is its risk, also where the effects are on survival."""
    if readout.horizon is None or not readout.is_probability:
        return mean
    named = replace(mean, key=replace(mean.key, name="risk"), title="risk in one world")
    risk = summarise(
        named, mean.draws if readout.is_risk else 1 - mean.draws, level, effective, mean.simulation_error
    )
    return replace(risk, caveat=mean.caveat)


def _null_space_moves(fit: Fit, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return random steps that no observed row would notice. An effect that does is the prior's alone."""
    priors = {
        site: prior for name in fit.model.equations for site, prior in fit.model.nodes[name].priors.items()
    }
    spaces = {site: prior.null_space for site, prior in priors.items() if prior.null_space is not None}
    return {
        site: fit.draws[site].new_tensor(rng.standard_normal((8, len(x))) @ x) for site, x in spaces.items()
    }
