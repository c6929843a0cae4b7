"""The outcome's expectation in many worlds at once.

Tensors here are [worlds, ..., draws, *levels, samples, rows]: an axis for each mediator whose levels are
summed over, and one for the noise values of each row.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from math import ceil
from operator import add, mul
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from chirho_mediation.effects.copies import NodeCopy, unroll
from chirho_mediation.effects.counterfactual import Interventions, factored
from chirho_mediation.effects.integration import IntegrationPlan, plan_integration
from chirho_mediation.effects.world import World
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.model.joint_noise import Range, log_dependence
from chirho_mediation.model.node import Conditional, Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values

DEPENDENCE_COST = 10  # passes over the levels, for each node whose chances are conditioned on another's noise
READOUTS_A_WIDTH = 16  # the readouts of a chunk are all held at once, so more than this shrink the chunks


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
        self.readouts = readouts
        self.outcome = model.generated[-1]
        if worlds[0].drawn and isinstance(model.nodes[self.outcome], Correlated):
            model = model.with_nodes(model.nodes[self.outcome].marginal)
        self.model = model
        self.worlds = sorted(worlds, key=lambda world: not world.is_plain)
        whole = [replace(world, part=()) if world.part else world for world in self.worlds]
        slots = {world: number for number, world in enumerate(dict.fromkeys(whole))}
        self.slot_of = [slots[world] for world in whole]
        upstream, outcome_arms = factored(model, list(slots))
        crossed = [world.seeing(self.outcome, arm) for arm in outcome_arms for world in upstream]
        self.world_shape = (1 + len(outcome_arms), len(upstream))
        self.order = None  # of the slots among the crossed worlds
        if crossed:
            self.order = torch.tensor(list(map([*upstream, *crossed].index, slots)), device=like.device)
        # A mediator's cluster mean is drawn with it, unless it is a group of its own.
        drawn_names = {name for group, _ in worlds[0].drawn for name in group}
        mediator_of = {
            mean: mediator for mean, mediator in model.moving_means.items() if mean not in drawn_names
        }
        self.groups = [
            (*group, *(mean for mean in mediator_of if mediator_of[mean] in group))
            for group, _ in worlds[0].drawn
        ]
        equations = {name: model.nodes[name].equation for name in model.generated}
        self.copies = unroll(equations, self.groups)
        shared = {*shared, *model.cluster_effects}
        self.moving = frozenset(name for name in model.generated[:-1] if name not in model.cluster_effects)
        splits = equations[self.outcome].splits_by(set(self.moving)) and all(
            getattr(readout, "is_mean", False) for readout in readouts
        )
        self.plan = plan_integration(
            {key: copy for part in self.copies for key, copy in part.items()},
            self.groups,
            ceilings,
            shared,
            splits,
        )
        self.by_parts = bool(self.plan.leaves) or any(world.part for world in worlds)
        self.noises = self.plan.noises
        self.nodes = self.plan.nodes
        self.mixing = self._mixing(like)
        self.axis = -4 - self.plan.dims - batch_dims
        self.interventions = Interventions(model, upstream, like, self.axis, outcome_arms=outcome_arms)
        run = len(self.interventions.slots) + len(crossed)
        # How many numbers a tensor holds for one draw, sample and row, and about how many are computed in all.
        self.width = run * self.plan.nodes * max(e.width for e in model.equations.values())
        inputs = []  # what each node costs: its parents, and more if its noise is sampled
        for part in self.copies:
            for key, copy in part.items():
                inputs.append(len(copy.parents) + (4 if key in self.plan.sampled else 0))
        self.cost = 3 * self.width + sum(inputs)
        if not self.plan.summed:
            self.cost += self.width * inputs[-1]
        self.cost += DEPENDENCE_COST * self.width * len(self.plan.dependent)
        self.width *= ceil(len(readouts) / READOUTS_A_WIDTH)
        arms = list(dict.fromkeys(arm for world in worlds for _, arm in world.drawn))
        if arms:
            self.by_arm = Interventions(
                model, [World.under(arm, model.equations) for arm in arms], like, self.axis
            )
        self.arm_of = []  # for each group, the slot of `by_arm` from which each world takes it
        for number in range(len(self.groups)):
            places = [
                arms.index(world.drawn[number][1]) + self.by_arm.spare for world in self.interventions.slots
            ]
            self.arm_of.append(torch.as_tensor(places, device=like.device))

    def __call__(self, draws: Parameters, given: Values, noise: Tensor) -> Tensor:
        """Return [worlds x readouts, ..., draws, rows].

        `draws` holds [..., draws, size] for each site, `given` holds [..., rows] for the treatment and
        each covariate, and `noise` is [samples, rows, noises].
        """
        inner = (None,) * (self.plan.dims + 2)
        parameters = {site: x[..., *inner, :] for site, x in draws.items()}
        given = {name: x[..., *inner, :] if x.dim() > 1 else x for name, x in given.items()}
        noise = noise if self.mixing is None else noise[..., : self.noises] @ self.mixing
        drawn, weights = self._draw_groups(parameters, given, noise)
        person = self._run(self.interventions, list(self.copies[-1]), parameters, given | drawn, noise)
        weights = [reduce(mul, weights + person.weights)] if weights or person.weights else []
        shape = (
            *self.world_shape,
            *(next(iter(draws.values())).shape[:-1] if draws else (1,)),
            noise.shape[-2],
        )

        def mean(value: Tensor, weights: list[Tensor]) -> Tensor:
            """Sum over the levels by their weights, and average over the samples. Return [worlds, ..., draws, rows]."""
            for weight in weights:
                value = value * weight
            new_axes = (None,) * (1 - self.axis - value.dim())
            value = self.interventions.read(value[new_axes])
            samples = value.shape[-2]
            value = value.flatten(-len(inner), -2)
            value = value.sum(-2) / samples if value.shape[-2] > 1 else value[..., 0, :]
            by_world = value.expand(shape).flatten(0, 1)
            return by_world if self.order is None else by_world.index_select(0, self.order)

        if not self.by_parts:
            cells = [mean(readout(person.outcome), weights) for readout in self.readouts]
            return torch.stack(cells, 1).flatten(0, 1) if len(cells) > 1 else cells[0]
        parts = {
            name: mean(part, [*person.leaf_weights.get(name, ()), *weights])
            for name, part in person.outcome.parts(self.moving).items()
        }
        total = reduce(add, parts.values())
        nothing = total.new_zeros(()).expand(shape[2:])
        by_world = []
        for world, slot in zip(self.worlds, self.slot_of, strict=True):
            if world.part:
                terms = [parts[name][slot] for name in world.part if name in parts]
                by_world.append(reduce(add, terms) if terms else nothing)
            else:
                by_world.append(total[slot])
        return torch.stack(by_world)

    def _mixing(self, like: Tensor) -> Tensor | None:
        """Return the matrix that correlates the noises within each copy, if any are to be."""
        matrix = np.eye(self.noises)
        place = {name: n for n, name in enumerate(self.model.correlated)}
        for part in self.copies:
            keys = [key for key in part if key.name in place and key in self.plan.sampled]
            if len(keys) > 1:
                dimensions = [self.plan.sampled[key].start for key in keys]
                places = [place[key.name] for key in keys]
                factor = np.linalg.cholesky(self.model.correlations[np.ix_(places, places)])
                matrix[np.ix_(dimensions, dimensions)] = factor.T
        return like.new_tensor(matrix) if np.triu(matrix, 1).any() else None

    def _draw_groups(
        self, parameters: Parameters, given: Values, noise: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return the drawn mediators in each world, and the probabilities of any levels that are summed over."""
        # Copies in which every node stands at its mean agree with each other, so one run serves them all.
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
            if means and by_mean[number]:
                run = means
            else:
                run = self._run(self.by_arm, list(self.copies[number]), parameters, given, noise)
            drawn |= {name: self._by_world(run.values[name], number) for name in group}
            group_axes = [self.plan.axes.get(NodeCopy(number, name)) for name in group]
            other_axes = {-3 - self.plan.axes[key] for key in self.copies[number] if key in self.plan.axes}
            other_axes -= {-3 - axis for axis in group_axes if axis is not None}
            for weight in run.weights:
                if other_axes and None not in group_axes:
                    weight = weight.sum(sorted(other_axes), keepdim=True)
                weights.append(self._by_world(weight, number))
        return drawn, weights

    def _by_world(self, by_arm: Tensor, group: int) -> Tensor:
        """Map a group's values under each arm, [arms, ...], to its values in each world, [worlds, ...]."""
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
        if integrator.ranges:
            integrator.weights = [integrator.weights[0] * self._dependence(integrator.ranges, nodes, noise)]
        return integrator

    def _dependence(self, summed: Mapping[str, Range], nodes: list[NodeCopy], noise: Tensor) -> Tensor:
        """Return the joint chance of correlated nodes' levels, given the sampled noises, over their own chances."""
        sampled: dict[str, Range] = {
            node.name: (noise[..., self.plan.sampled[node].start], None)
            for node in nodes
            if node in self.plan.sampled and node.name in self.model.correlated
        }
        ranges = {**sampled, **summed}
        places = [self.model.correlated.index(name) for name in ranges]
        correlations = noise.new_tensor(self.model.correlations[np.ix_(places, places)])
        terms = list(log_dependence(list(ranges.values()), correlations))
        return reduce(add, terms[len(sampled) :]).exp()


class _Integrator(pyro.poutine.messenger.Messenger):
    """Supplies each sample site of one copy of the model as the plan says, and gathers the levels' weights."""

    outcome: Conditional
    values: dict[str, Tensor]

    def __init__(
        self,
        plan: IntegrationPlan,
        nodes: list[NodeCopy],
        parameters: Parameters,
        outcome: str,
        noise: Tensor,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.parameters = parameters
        self.outcome_name = outcome
        self.noise = noise
        self.nodes = {key.name: key for key in nodes}
        self.noises: dict[str, Tensor] = {}  # of the sampled nodes
        self.weights: list[Tensor] = []
        self.leaf_weights: dict[str, list[Tensor]] = {}
        self.ranges: dict[str, Range] = {}  # of the levels' noise, where it goes with that of other nodes

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        name = site["name"]
        if name in self.parameters:
            site["value"] = self.parameters[name]
            site["stop"] = True
        elif name in self.nodes:
            site["value"] = self._integrate(self.nodes[name], site["fn"])
            site["is_observed"] = True

    def _integrate(self, node: NodeCopy, conditional: Conditional) -> Tensor:
        if node.name == self.outcome_name:
            conditional.parent_noises = self.noises
            self.outcome = conditional
            return self.noise.new_zeros(())  # nothing reads it
        if node in self.plan.sampled:
            self.noises[node.name] = self.noise[..., self.plan.sampled[node]]
            return conditional.value(self.noises[node.name])
        if node not in self.plan.summed:
            return conditional.mean
        axis = -3 - self.plan.axes[node]
        value = self.noise.new_tensor(self.plan.summed[node]).view(-1, *[1] * (-axis - 1))
        chance = conditional.log_prob(value).exp()
        if conditional.equation.traits.counts:  # the ceiling stands for all that lies beyond it
            chance = chance + (value == self.plan.summed[node][-1]) * (1 - chance.sum(axis, keepdim=True))
        if node in self.plan.leaves:
            self.leaf_weights[node.name] = [chance]
        else:
            self.weights = [chance * self.weights[0] if self.weights else chance]
            if node in self.plan.dependent:
                self.ranges[node.name] = conditional.noise_range(value)
        return value
