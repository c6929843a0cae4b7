"""Each cluster's own effects: those of its rows, under its own intercepts and slopes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.estimands import split_effects
from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.effects.individual import even_noise, one_contrast
from chirho_mediation.effects.population import Population
from chirho_mediation.effects.standardize import unit_in
from chirho_mediation.errors import OptionError, listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.numerics.rubin import interval
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.clusters import joined
from chirho_mediation.tables.patterns import equal_rows

MAX_DRAWS = 400
SAMPLES = 32


def effects_by_cluster(fit: Fit, answer: Answer, grouping: str | None) -> pd.DataFrame:
    groupings = list(dict.fromkeys(node.equation.grouping for node in fit.model.cluster_effects.values()))
    grouping = grouping or (
        fit.roles.cluster if fit.roles.cluster in groupings else next(iter(groupings), None)
    )
    if grouping not in groupings or grouping is None:
        raise OptionError(
            f"effects by cluster need a column with cluster effects: {listing(groupings)}"
            if groupings
            else "effects by cluster need cluster effects, which come with cluster= and without weights or strata"
        )
    arms, rng = one_contrast(answer, "cluster"), Stream.CLUSTERS.generator(fit.settings.seed)
    estimands = [split_effects(fit.roles, arms)[key] for key in ("te", "pnde", "tnie")]
    draws, index = (
        {site: x[:MAX_DRAWS, None] for site, x in fit.draws.items()},
        fit.sampling.groupings[grouping],
    )
    own_columns = (*fit.given, *[fit.roles.treatment] * arms.is_shift)
    example, pattern = equal_rows(
        [*fit.sampling.groupings.values(), *(fit.filled(n, np.arange(len(index)))[0] for n in own_columns)],
        len(index),
    )
    shares = np.bincount(pattern) / np.bincount(index)[index[example]]
    with isolated(), progress_bar("Effects by cluster", len(example)) as bar:
        noises, own = _own_noise(fit, rng), _with_known_effects(fit)
        worlds = [world for estimand in estimands for world in estimand.signs]
        engine = AnyWorlds.of(
            own, worlds, answer.readouts[:1], Population(fit, False, with_treatment=True), batch_dims=1
        )
        like, count = next(iter(draws.values())), min(len(fit.posterior), MAX_DRAWS)
        noise, means = (
            even_noise(engine.noises, SAMPLES, like, rng),
            np.zeros((index.max() + 1, count, len(engine.worlds))),
        )
        for some in slices(len(example), 8 * chunk_size(fit.device) // (engine.width * len(noise) * count)):
            rows = example[some]
            given = fit.values((fit.roles.treatment, *fit.given), rows)
            for name, x in noises.items():
                given |= {
                    f"{name}[{entry}]": z
                    for entry, z in enumerate(x[:, fit.clusters_of(name, rows)].unbind(-1))
                }
            values = engine(draws, given, noise.expand(-1, len(rows), -1))[:, :, 0].cpu().numpy()
            np.add.at(means, index[rows], (values * shares[some]).T)
            bar.update(len(rows))
    column = joined(
        fit.table, next((by for by in fit.roles.groupings if ":".join(by) == grouping), (grouping,))
    )
    table = {"rows": np.bincount(index)}
    for estimand in estimands:
        own_draws = (
            means
            @ [estimand.signs.get(world, 0) for world in engine.worlds]
            * unit_in(fit, answer.question, arms)
        )
        figures = own_draws.mean(1), *interval(own_draws, answer.question.level, fit.pooled_imputations)
        table |= {
            f"{estimand.key}{end}": figure
            for end, figure in zip(("", "_lower", "_upper"), figures, strict=True)
        }
    return pd.DataFrame(table, pd.Index(list(map(column.label, column.distinct)), name=grouping))


def _own_noise(fit: Fit, rng: np.random.Generator) -> dict[str, torch.Tensor]:
    """Draw the standardised effects given the rows, [draws, clusters, effects], by node."""
    found: dict[str, torch.Tensor] = {}
    for target in factorise(fit.model, Dataset.of(fit.table, fit.sampling, fit.device), fit.settings.seed):
        if target.marginal and target.marginal.clusters:
            draws = {site: fit.posterior.draws[site] for site in target.priors}
            target.likelihood.adapt({site: x.mean(0)[None, None] for site, x in draws.items()})
            found |= target.marginal.clusters.draw({site: x[:MAX_DRAWS] for site, x in draws.items()}, rng)
    return found


def _with_known_effects(fit: Fit) -> Fit:
    nodes = []
    for name, node in fit.model.cluster_effects.items():
        known = tuple((entry, f"{name}[{entry}]") for entry in range(node.equation.effects))
        nodes.append(ClusterEffects(replace(node.equation, known=known), node.priors))
    return replace(fit, model=fit.model.with_nodes(*nodes))
