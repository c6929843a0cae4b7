"""Each cluster's own effects: those of its rows, under its own intercepts and slopes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.estimands import split_effects
from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.effects.individual import balanced_noise, one_contrast
from chirho_mediation.effects.population import Population
from chirho_mediation.effects.standardize import unit_in
from chirho_mediation.effects.world import Estimand, World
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
from chirho_mediation.study.clusters import combined_column
from chirho_mediation.study.contrast import Arms
from chirho_mediation.tables.patterns import equal_rows

# Every row is evaluated under each draw and each sample of the noise, so these two set the cost.
MAX_CLUSTER_DRAWS = 400
NOISE_SAMPLES_PER_ROW = 32


def effects_by_cluster(fit: Fit, answer: Answer, grouping: str | None) -> pd.DataFrame:
    grouping = _chosen_grouping(fit, grouping)
    arms = one_contrast(answer, "cluster")
    split = split_effects(fit.roles, arms)
    estimands = [split[key] for key in ("te", "pnde", "tnie")]
    cluster = fit.sampling.groupings[grouping]
    worlds, means = _means_by_cluster(fit, answer, arms, estimands, cluster)

    table = {"rows": np.bincount(cluster)}
    unit = unit_in(fit, answer.question, arms)
    for estimand in estimands:
        signs = [estimand.signs.get(world, 0) for world in worlds]
        draws = (means @ signs) * unit
        lower, upper = interval(draws, answer.question.level, fit.pooled_imputations)
        table[f"{estimand.key}"] = draws.mean(1)
        table[f"{estimand.key}_lower"] = lower
        table[f"{estimand.key}_upper"] = upper
    columns = next((names for names in fit.roles.groupings if ":".join(names) == grouping), (grouping,))
    column = combined_column(fit.table, columns)
    return pd.DataFrame(table, pd.Index(list(map(column.label, column.distinct)), name=grouping))


def _chosen_grouping(fit: Fit, asked: str | None) -> str:
    """Return the grouping that was asked for. The default is the cluster column, or else the first with effects."""
    groupings = list(dict.fromkeys(node.equation.grouping for node in fit.model.cluster_effects.values()))
    if not groupings:
        raise OptionError(
            "effects by cluster need cluster effects, which come with cluster= and without weights or strata"
        )
    default = fit.roles.cluster if fit.roles.cluster in groupings else groupings[0]
    grouping = asked or default
    if grouping is None or grouping not in groupings:
        raise OptionError(f"effects by cluster need a column with cluster effects: {listing(groupings)}")
    return grouping


def _means_by_cluster(
    fit: Fit, answer: Answer, arms: Arms, estimands: list[Estimand], cluster: np.ndarray
) -> tuple[list[World], np.ndarray]:
    """Return the worlds, and the outcome's mean in them, [clusters, draws, worlds]. `cluster` is each row's, [rows]."""
    rng = Stream.CLUSTERS.generator(fit.settings.seed)
    draws = {site: x[:MAX_CLUSTER_DRAWS, None] for site, x in fit.draws.items()}
    draw_count = min(len(fit.posterior), MAX_CLUSTER_DRAWS)
    like = next(iter(draws.values()))

    # Rows with the same clusters and covariates are evaluated once, and weighted by their share of the cluster.
    names = (*fit.given, fit.roles.treatment) if arms.is_shift else fit.given
    covariates = [fit.filled(name, np.arange(len(cluster)))[0] for name in names]
    example, pattern = equal_rows([*fit.sampling.groupings.values(), *covariates], len(cluster))
    shares = np.bincount(pattern) / np.bincount(cluster)[cluster[example]]

    with isolated(), progress_bar("Effects by cluster", len(example)) as bar:
        cluster_effects = _draw_cluster_effects(fit, rng)
        worlds = [world for estimand in estimands for world in estimand.signs]
        population = Population(fit, uncertain=False, with_treatment=True)
        engine = AnyWorlds.of(_with_known_effects(fit), worlds, answer.readouts[:1], population, batch_dims=1)
        noise = balanced_noise(engine.noises, NOISE_SAMPLES_PER_ROW, like, rng)
        means = np.zeros((cluster.max() + 1, draw_count, len(engine.worlds)))
        rows_at_once = 8 * chunk_size(fit.device) // (engine.width * len(noise) * draw_count)
        for chunk in slices(len(example), rows_at_once):
            rows = example[chunk]
            given = fit.values((fit.roles.treatment, *fit.given), rows)
            for name, by_cluster in cluster_effects.items():
                by_row = by_cluster[:, fit.clusters_of(name, rows)]
                for entry, effect in enumerate(by_row.unbind(-1)):
                    given[f"{name}[{entry}]"] = effect
            values = engine(draws, given, noise.expand(-1, len(rows), -1))[:, :, 0].cpu().numpy()
            np.add.at(means, cluster[rows], (values * shares[chunk]).T)
            bar.update(len(rows))
    return engine.worlds, means


def _draw_cluster_effects(fit: Fit, rng: np.random.Generator) -> dict[str, torch.Tensor]:
    """Draw the standardised effects given the rows, [draws, clusters, effects], by node."""
    effects: dict[str, torch.Tensor] = {}
    for target in factorise(fit.model, Dataset.of(fit.table, fit.sampling, fit.device), fit.settings.seed):
        if target.clusters:
            draws = {site: fit.posterior.draws[site] for site in target.priors}
            target.likelihood.adapt({site: x.mean(0)[None, None] for site, x in draws.items()})
            first_draws = {site: x[:MAX_CLUSTER_DRAWS] for site, x in draws.items()}
            effects |= target.clusters.draw(first_draws, rng)
    return effects


def _with_known_effects(fit: Fit) -> Fit:
    """Return the fit with a model that reads each cluster effect from a given column, and does not integrate it out."""
    nodes = []
    for name, node in fit.model.cluster_effects.items():
        known = tuple((entry, f"{name}[{entry}]") for entry in range(node.equation.effects))
        nodes.append(ClusterEffects(replace(node.equation, known=known), node.priors))
    return replace(fit, model=fit.model.with_nodes(*nodes))
