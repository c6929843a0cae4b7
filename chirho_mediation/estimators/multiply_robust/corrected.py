"""A network's effects, corrected by their influence function.

Training shrinks a network towards no effect. Here it only supplies the outcome's means, each from the copy that has not
seen the row, and the weighted residuals put back what it lost.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from chirho_mediation.effects.engine import Worlds
from chirho_mediation.effects.individual import balanced_noise
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.world import World
from chirho_mediation.estimators.multiply_robust.means import robust_means
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.networks import COPIES, FOLDS, splits_of
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms
from chirho_mediation.tables.column import Table

NOISE_SAMPLES_RANGE = (4, 32)  # of the mediators' noise, for each row
MAX_ROWS_TIMES_SAMPLES = 2**19


def corrected(fit: Fit, arms: Arms, level: int | None) -> Fit:
    roles = fit.roles
    settings = fit.settings
    like = next(iter(fit.draws.values()))
    readout = Readout("", level=level)
    arm_values = (arms.control, arms.treated)
    splits = splits_of(fit.table_of(0)[roles.treatment].values, fit.sampling, settings.seed)
    worlds = [
        World.under(outcome_arm, roles.modelled, dict.fromkeys(roles.mediators, mediator_arm))
        for outcome_arm in arm_values
        for mediator_arm in arm_values
    ]
    engine = Worlds(fit.model, worlds, [readout], like)
    power_of_two = 2 ** np.floor(np.log2(MAX_ROWS_TIMES_SAMPLES / len(fit.table)))
    samples = int(np.clip(power_of_two, *NOISE_SAMPLES_RANGE))
    noise = balanced_noise(engine.noises, samples, like, Stream.WORLDS.generator(settings.seed))

    def means(split: int, table: Table, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the rows of one fold, return the means mu [2, rows] and nu [2, 2, rows] that influence.py defines."""
        on_table = replace(fit, table=table, imputed={})
        rows = np.flatnonzero(held_out)
        # The draws take the network's copies in turn, and this one was trained without the fold.
        copy = split * FOLDS + splits[split][rows[0]]
        draws = {site: x[copy::COPIES].mean(0, keepdim=True) for site, x in fit.draws.items()}
        world_order = [engine.worlds.index(world) for world in worlds]
        outcome = np.empty((2, len(rows)))
        nested = np.empty((4, len(rows)))
        for chunk in slices(len(rows), chunk_size(fit.device) // (engine.width * len(noise))):
            given = on_table.values((roles.treatment, *fit.given), rows[chunk])
            chunk_noise = noise.expand(-1, chunk.stop - chunk.start, -1)
            by_world = engine(draws, given, chunk_noise)[:, 0].cpu().numpy()
            nested[:, chunk] = by_world[world_order]
            for arm, value in enumerate(arm_values):
                treatment = {roles.treatment: given[roles.treatment] * 0 + value}
                conditional = on_table.conditional(roles.outcome, draws, rows[chunk], treatment)
                outcome[arm, chunk] = readout(conditional).cpu().numpy()
        return outcome, nested.reshape(2, 2, -1)

    by_split = [(fold, partial(means, number)) for number, fold in enumerate(splits)]
    with isolated():
        posterior, notes = robust_means(fit.fitted_study, settings, arms, level, "stack", by_split)
    (trained,) = fit.posterior.diagnostics
    (weights,) = posterior.diagnostics
    diagnostics = replace(trained, efficiency=weights.efficiency, largest_weight=weights.largest_weight)
    draws = {site: x.to(fit.device) for site, x in posterior.draws.items()} | dict(fit.posterior.draws)
    posterior = replace(posterior, draws=draws, diagnostics=(diagnostics,), fitted_on=fit.posterior.fitted_on)
    return replace(fit, posterior=posterior).with_findings(notes)
