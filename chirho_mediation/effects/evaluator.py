"""One evaluator for any list of worlds."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyro
import torch
from torch import Tensor

from chirho_mediation.effects.counterfactual import Interventions
from chirho_mediation.effects.engine import Worlds
from chirho_mediation.effects.population import Population
from chirho_mediation.effects.world import Group, World
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.confounding import for_means
from chirho_mediation.model.node import Conditional, Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values

MAX_WIDENING = 8  # how many times the usual size a chunk may be, where several copies of the model are run


class AnyWorlds:
    """Evaluates any worlds, with one `Worlds` for each set of them that draws the same groups of mediators.

    A cell is one readout in one world. The cells are ordered as `worlds` x readouts.
    """

    def __init__(
        self,
        model: StructuralModel,
        worlds: Sequence[World],
        readouts: Sequence[Callable[[Conditional], Tensor]],
        like: Tensor,
        ceilings: Mapping[str, int] = {},
        shared: Collection[str] = (),
        batch_dims: int = 0,
    ) -> None:
        by_groups: dict[tuple[Group, ...], list[World]] = {}
        for world in dict.fromkeys(worlds):
            by_groups.setdefault(tuple(group for group, _ in world.drawn), []).append(world)
        self.parts = [
            Worlds(model, batch, readouts, like, batch_dims, ceilings, shared) for batch in by_groups.values()
        ]
        self.worlds = [world for part in self.parts for world in part.worlds]
        self.noises = max(part.noises for part in self.parts)
        self.nodes = max(part.nodes for part in self.parts)
        # Each copy of the model has a fixed cost for each chunk. Reporting a smaller width makes the chunks larger.
        copies = min(max(len(part.copies) for part in self.parts), MAX_WIDENING)
        self.width = max(part.width // (copies if part.nodes > 1 else 1) for part in self.parts)
        self.cost = sum(part.cost for part in self.parts)

    @classmethod
    def of(
        cls,
        fit: Fit,
        worlds: Sequence[World],
        readouts: Sequence[Callable[[Conditional], Tensor]],
        population: Population,
        batch_dims: int = 0,
    ) -> "AnyWorlds":
        like = next(iter(fit.draws.values()))
        model = for_means(fit.model)
        ceilings = _count_ceilings(fit, worlds, population, like)
        return cls(model, worlds, readouts, like, ceilings, batch_dims=batch_dims)

    def __call__(self, draws: Parameters, given: Values, noise: Tensor) -> Tensor:
        """Return [cells, ..., draws, rows]. The arguments are those of `Worlds.__call__`."""
        cells = [part(draws, given, noise) for part in self.parts]
        return torch.cat(cells) if len(cells) > 1 else cells[0]


def _count_ceilings(
    fit: Fit, worlds: Sequence[World], population: Population, like: Tensor
) -> dict[str, int]:
    """Find, for each mediator that is a count, a value that it passes about once in 100,000 times."""
    model = fit.model
    earlier = [model.nodes[name].equation for name in model.generated[:-1]]
    if not any(equation.traits.counts for equation in earlier):
        return {}
    # A few thousand rows reach that far into the tail, because their noise is inflated.
    rng = np.random.default_rng(0)
    rows = 2048
    site_values = {site: draws[:4, None] for site, draws in fit.draws.items()}
    for equation in earlier:
        site_values[equation.site("noise")] = like.new_tensor(
            1.3 * rng.standard_normal((rows, equation.noises))
        )
    drawn = (World.under(arm, model.equations) for world in worlds for _, arm in world.drawn)
    run = Interventions(model, list(dict.fromkeys([*worlds, *drawn])), like, -3)
    given = population.rows(rng.choice(len(population), rows, p=population.share))
    values = run(given, model.generated[:-1], pyro.condition(data=site_values))
    ceilings = {}
    for equation in earlier:
        if equation.traits.counts:
            largest = run.read(values[equation.name]).nan_to_num(1e9).max().clamp(max=1e9)
            ceilings[equation.name] = int(largest) + 3
    return ceilings
