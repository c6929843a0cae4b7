"""A network's effects, corrected by their influence function.

Training shrinks a network towards no effect. Here it only supplies the outcome's means, each from the copy that has not
seen the row, and the weighted residuals put back what it lost.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from chirho_mediation.effects.engine import Worlds
from chirho_mediation.effects.individual import even_noise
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

SAMPLES = (4, 32)  # of the mediators' noise, for each row
MANY_POINTS = 2**19


def corrected(fit: Fit, arms: Arms, level: int | None) -> Fit:
    roles = fit.roles
    settings = fit.settings
    like = next(iter(fit.draws.values()))
    readout = Readout("", level=level)
    values = (arms.control, arms.treated)
    splits = splits_of(fit.table_of(0)[roles.treatment].values, fit.sampling, settings.seed)
    worlds = [
        World.under(a, roles.modelled, dict.fromkeys(roles.mediators, b)) for a in values for b in values
    ]
    engine = Worlds(fit.model, worlds, [readout], like)
    samples = int(np.clip(2 ** np.floor(np.log2(MANY_POINTS / len(fit.table))), *SAMPLES))
    noise = even_noise(engine.noises, samples, like, Stream.WORLDS.generator(settings.seed))

    def means(split: int, table: Table, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        filled = replace(fit, table=table, imputed={})
        rows = np.flatnonzero(own)
        copy = split * FOLDS + splits[split][rows[0]]
        draws = {site: x[copy::COPIES].mean(0, keepdim=True) for site, x in fit.draws.items()}
        outcome, nested = np.empty((2, len(rows))), np.empty((4, len(rows)))
        for some in slices(len(rows), chunk_size(fit.device) // (engine.width * len(noise))):
            given = filled.values((roles.treatment, *fit.given), rows[some])
            found = engine(draws, given, noise.expand(-1, some.stop - some.start, -1))[:, 0].cpu().numpy()
            nested[:, some] = found[[engine.worlds.index(world) for world in worlds]]
            for a, arm in enumerate(values):
                under = {roles.treatment: given[roles.treatment] * 0 + arm}
                outcome[a, some] = (
                    readout(filled.conditional(roles.outcome, draws, rows[some], under)).cpu().numpy()
                )
        return outcome, nested.reshape(2, 2, -1)

    by_split = [(fold, partial(means, number)) for number, fold in enumerate(splits)]
    with isolated():
        posterior, notes = robust_means(fit.fitted_study, settings, arms, level, "stack", by_split)
    (trained,) = fit.posterior.diagnostics
    (weights,) = posterior.diagnostics
    diagnostics = replace(trained, efficiency=weights.efficiency, largest_weight=weights.largest_weight)
    draws = {site: x.to(fit.device) for site, x in posterior.draws.items()} | dict(fit.posterior.draws)
    posterior = replace(fit.posterior, draws=draws, diagnostics=(diagnostics,), by_split=posterior.by_split)
    return replace(fit, posterior=posterior).with_findings(notes)
