"""One evaluator for any list of worlds."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyro
import torch
from torch import Tensor

from chirho_mediation.model.expressions import Values
from chirho_mediation.model.structural import StructuralModel, cluster_site, noise_site
from chirho_mediation.worlds.engine import Worlds, WorldTable
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.world import Group, World


class AnyWorlds:
    """Runs together the worlds that draw the same groups. Its cells are `worlds` x readouts, in that order."""

    def __init__(
        self,
        model: StructuralModel,
        outcome: str,
        worlds: Sequence[World],
        readouts: Sequence[Readout],
        theta: Mapping[str, Tensor],
        population: Population,
    ) -> None:
        alike: dict[tuple[Group, ...], list[World]] = {}
        for world in dict.fromkeys(worlds):
            alike.setdefault(tuple(group for group, _ in world.drawn), []).append(world)
        self.worlds = [world for some in alike.values() for world in some]
        ceilings = _count_ceilings(model, outcome, worlds, theta, population)
        self.parts = [Worlds(model, outcome, some, readouts, ceilings=ceilings) for some in alike.values()]
        self.noises = max(part.noises for part in self.parts)
        self.nodes = max(part.nodes for part in self.parts)
        self.width = max(part.width for part in self.parts)

    def __call__(self, theta: Mapping[str, Tensor], given: Values, noise: Tensor) -> Tensor:
        cells = [part(theta, given, noise) for part in self.parts]
        return torch.cat(cells) if len(cells) > 1 else cells[0]


def _count_ceilings(
    model: StructuralModel,
    outcome: str,
    worlds: Sequence[World],
    theta: Mapping[str, Tensor],
    population: Population,
) -> dict[str, int]:
    """Find, for each mediator that is a count, a value that it passes about once in 100,000 times."""
    mediators = {name: form for name, form in model.forms.items() if name != outcome}
    if not any(form.counts for form in mediators.values()):
        return {}
    rng, like = np.random.default_rng(0), next(iter(theta.values()))
    known = {site: draws[:4, None] for site, draws in theta.items()}
    for name, form in mediators.items():
        for site, size in ((noise_site(name), form.noises), (cluster_site(name), form.cluster_effects)):
            known[site] = like.new_tensor(1.3 * rng.standard_normal((2048, size)))
    arms = {arm for world in worlds for _, arm in (*world.sees, *world.drawn)}
    table = WorldTable([*worlds, *(World.under(arm, model.forms) for arm in arms)], like, -3)
    with table.counterfactual, pyro.condition(data=known):
        given = population.rows(rng.choice(len(population), 2048, p=population.share))
        values = model(given, table.seen_by(given, model.treatment), mediators)
    return {
        name: int(values[name].nan_to_num(1e9).max().clamp(max=1e9)) + 3
        for name, form in mediators.items()
        if form.counts
    }
