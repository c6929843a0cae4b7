"""The outcome's expectation in many worlds at once.

Tensors here are [worlds, ..., draws, *levels, samples, rows]: an axis for each mediator whose levels are
summed over, and one for the noise values of each row.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyro
import torch
from torch import Tensor

from chirho_mediation.model.node import Conditional, Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values
from chirho_mediation.worlds.copies import NodeCopy, unroll
from chirho_mediation.worlds.counterfactual import Interventions
from chirho_mediation.worlds.integration import Plan, plan_integration
from chirho_mediation.worlds.world import World


class Worlds:
    """The outcome's expectation for each row, in each world, under each draw of the parameters.

    The worlds must draw the same groups of mediators afresh, if any. Each group comes from its own copy of the
    mediators' equations, which runs first, in one world for each treatment value. Every copy has its own noise, but
    for the `shared` nodes and those of a cluster.
    """

    def __init__(
        self,
        model: StructuralModel,
        worlds: Sequence[World],
        readouts: Sequence[Callable[[Conditional], Tensor]],
        like: Tensor,
        batch_dims: int = 0,
        ceilings: Mapping[str, int] = {},
        shared: Collection[str] = (),
    ) -> None:
        self.model, self.readouts, self.outcome = model, readouts, model.generated[-1]
        self.worlds = sorted(worlds, key=lambda world: not world.is_plain)
        # A mediator's cluster mean is drawn with it, unless it is a group of its own.
        apart = {name for group, _ in worlds[0].drawn for name in group}
        means = {mean: of for mean, of in model.moving_means.items() if mean not in apart}
        self.groups = [
            (*group, *(mean for mean in means if means[mean] in group)) for group, _ in worlds[0].drawn
        ]
        equations = {name: model.nodes[name].equation for name in model.generated}
        self.copies = unroll(equations, self.groups)
        shared = {*shared, *model.cluster_effects}
        self.plan = plan_integration(
            {key: copy for part in self.copies for key, copy in part.items()}, ceilings, shared
        )
        self.noises, self.nodes = self.plan.noises, self.plan.nodes
        self.axis = -4 - len(self.plan.summed) - batch_dims
        self.own = Interventions(model, self.worlds, like, self.axis)
        # How many numbers are held for one draw, sample and row.
        self.width = len(self.own.slots) * self.plan.nodes * max(e.width for e in model.equations.values())
        if arms := sorted({arm for world in worlds for _, arm in world.drawn}):
            self.by_arm = Interventions(
                model, [World.under(arm, model.equations) for arm in arms], like, self.axis
            )
        self.arm_of = [
            torch.as_tensor(
                [arms.index(world.drawn[number][1]) for world in self.own.slots], device=like.device
            )
            for number in range(len(self.groups))
        ]

    def __call__(self, draws: Parameters, given: Values, noise: Tensor) -> Tensor:
        """Return [worlds x readouts, ..., draws, rows].

        `draws` holds [..., draws, size] for each site, `given` holds [..., rows] for the treatment and
        each covariate, and `noise` is [samples, rows, noises].
        """
        inner = (None,) * (len(self.plan.summed) + 2)
        parameters = {site: x[..., *inner, :] for site, x in draws.items()}
        given = {name: x[..., *inner, :] if x.dim() > 1 else x for name, x in given.items()}
        drawn, weights = self._draw_groups(parameters, given, noise)
        own = self._run(self.own, list(self.copies[-1]), parameters, given | drawn, noise)
        shape = (
            len(self.worlds),
            *(next(iter(draws.values())).shape[:-1] if draws else (1,)),
            noise.shape[-2],
        )
        cells = []
        for readout in self.readouts:
            value = readout(own.outcome)
            for weight in (*weights, *own.weights):
                value = value * weight
            value = self.own.read(value[(None,) * (-self.axis - value.dim())])
            samples, value = value.shape[-2], value.flatten(-len(inner), -2)
            cells.append((value.sum(-2) / samples if value.shape[-2] > 1 else value[..., 0, :]).expand(shape))
        return torch.stack(cells, 1).flatten(0, 1) if len(cells) > 1 else cells[0]

    def _draw_groups(
        self, parameters: Parameters, given: Values, noise: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        # Copies that are all means agree with each other, so one run serves them all.
        by_mean = [all(map(self.plan.is_mean, part)) for part in self.copies[:-1]]
        together = {
            key.name: key for part, plain in zip(self.copies, by_mean, strict=False) if plain for key in part
        }
        means = (
            self._run(self.by_arm, list(together.values()), parameters, given, noise) if together else None
        )
        drawn: dict[str, Tensor] = {}
        weights = []
        for number, group in enumerate(self.groups):
            run = (
                means
                if means and by_mean[number]
                else self._run(self.by_arm, list(self.copies[number]), parameters, given, noise)
            )
            drawn |= {name: self._by_world(run.values[name], number) for name in group}
            weights += [self._by_world(weight, number) for weight in run.weights]
        return drawn, weights

    def _by_world(self, by_arm: Tensor, group: int) -> Tensor:
        varies = by_arm.dim() >= -self.axis and by_arm.shape[self.axis] > 1
        return by_arm.index_select(self.axis, self.arm_of[group]) if varies else by_arm

    def _run(
        self,
        worlds: Interventions,
        nodes: list[NodeCopy],
        parameters: Parameters,
        given: Values,
        noise: Tensor,
    ) -> "_Integrator":
        integrator = _Integrator(self.plan, nodes, parameters, self.outcome, noise)
        integrator.values = worlds(given, integrator.nodes, integrator)
        return integrator


class _Integrator(pyro.poutine.messenger.Messenger):
    """Supplies each sample site of one copy of the model as the plan says, and gathers the levels' weights."""

    outcome: Conditional
    values: dict[str, Tensor]

    def __init__(
        self, plan: Plan, nodes: list[NodeCopy], parameters: Parameters, outcome: str, noise: Tensor
    ) -> None:
        super().__init__()
        self.plan, self.parameters, self.outcome_name, self.noise = plan, parameters, outcome, noise
        self.nodes, self.weights = {key.name: key for key in nodes}, list[Tensor]()

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        name = site["name"]
        if name in self.parameters:
            site["value"], site["stop"] = self.parameters[name], True
        elif name in self.nodes:
            site["value"], site["is_observed"] = self._integrate(self.nodes[name], site["fn"]), True

    def _integrate(self, node: NodeCopy, conditional: Conditional) -> Tensor:
        if node.name == self.outcome_name:
            self.outcome = conditional
            return self.noise.new_zeros(())  # nothing reads it
        if node in self.plan.sampled:
            return conditional.value(self.noise[..., self.plan.sampled[node]])
        if node not in self.plan.summed:
            return conditional.mean
        axis = -3 - list(self.plan.summed).index(node)
        value = self.noise.new_tensor(self.plan.summed[node]).view(-1, *[1] * (-axis - 1))
        chance = conditional.log_prob(value).exp()
        if conditional.equation.traits.counts:  # the ceiling stands for all that lies beyond it
            chance = chance + (value == self.plan.summed[node][-1]) * (1 - chance.sum(axis, keepdim=True))
        self.weights = [chance * self.weights[0] if self.weights else chance]
        return value
