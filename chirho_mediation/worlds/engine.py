"""Running the structural model in many worlds at once.

Each equation reads its own copy of the treatment, and ChiRho splits every copy along one shared
axis. A world is then a row of a small table, and k mediators need a handful of worlds where one
`do` for each would need 3 x 2^k.

Tensors here are [worlds, ..., draws, *levels, samples, rows]: an axis for each mediator whose levels are
summed over, and one for the noise values of each row.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pyro
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.interventional.ops import intervene
from torch import Tensor

from chirho_mediation.model.expressions import Values
from chirho_mediation.model.mechanism import Conditional
from chirho_mediation.model.structural import StructuralModel, cluster_site, noise_site
from chirho_mediation.worlds.copies import Node, unroll
from chirho_mediation.worlds.integration import Plan, plan_integration
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.world import OBSERVED, POLICY, POLICY_COLUMN, World


def split_worlds(values: Sequence[Tensor]) -> Tensor:
    """Put the first value in ChiRho's factual slot, and the others beside it."""
    return intervene(values[0], tuple(values[1:]), name="world") if len(values) > 1 else values[0]


class WorldTable:
    """What each equation sees in some worlds, and what is fixed there, split along ChiRho's world axis."""

    def __init__(self, worlds: Sequence[World], like: Tensor, axis: int) -> None:
        self.counterfactual = MultiWorldCounterfactual(first_available_dim=axis)
        seen = {name: tuple(dict(world.sees)[name] for world in worlds) for name, _ in worlds[0].sees}
        held = {
            n: tuple(dict(w.fixed).get(n, torch.nan) for w in worlds)
            for world in worlds
            for n, _ in world.fixed
        }
        with self.counterfactual:
            split = {
                row: split_worlds([like.new_full((), x) for x in row])
                for row in {*seen.values(), *held.values()}
            }
        self.sees = {name: split[row] for name, row in seen.items()}
        self.fixed = {name: split[row] for name, row in held.items()}  # NaN where a world leaves it alone
        self.by_row = {name for name, row in seen.items() if OBSERVED in row or POLICY in row}

    def seen_by(self, given: Values, treatment: str) -> dict[str, Tensor]:
        """Return `sees` for some rows."""
        own, policy = given[treatment], given.get(POLICY_COLUMN, given[treatment])
        return {
            n: x.where(x != OBSERVED, own).where(x != POLICY, policy) if n in self.by_row else x
            for n, x in self.sees.items()
        }


class Worlds:
    """The outcome's expectation for each row, in each world, under each draw of the parameters.

    The worlds must draw the same groups of mediators afresh, if any. Each group comes from its own copy of the
    mediators' equations, which runs first, in one world for each treatment value.
    """

    def __init__(
        self,
        model: StructuralModel,
        outcome: str,
        worlds: Sequence[World],
        readouts: Sequence[Readout],
        batch_dims: int = 0,
        ceilings: Mapping[str, int] | None = None,
    ) -> None:
        self.model, self.outcome, self.worlds, self.readouts = model, outcome, worlds, readouts
        self.groups = [group for group, _ in worlds[0].drawn]
        self.copies = unroll(model.forms, outcome, self.groups)
        self.plan = plan_integration(
            {node: copy for part in self.copies for node, copy in part.items()}, ceilings
        )
        self.noises, self.nodes = self.plan.noises, self.plan.nodes
        widest = max(form.predictors for form in model.forms.values())
        self.width = len(worlds) * self.plan.nodes * widest  # numbers held for one draw, sample and row
        self.like, self.axis = model.mechanisms[0].blind, -4 - len(self.plan.summed) - batch_dims
        self.table = WorldTable(worlds, self.like, self.axis)
        arms = sorted({arm for world in worlds for _, arm in world.drawn})
        if arms:
            self.by_arm = WorldTable([World.under(arm, model.forms) for arm in arms], self.like, self.axis)
        self.arm_of = [
            torch.tensor([arms.index(world.drawn[number][1]) for world in worlds], device=self.like.device)
            for number in range(len(self.groups))
        ]

    def __call__(self, theta: Mapping[str, Tensor], given: Values, noise: Tensor) -> Tensor:
        """Return [worlds x readouts, ..., draws, rows].

        `theta` holds [..., draws, size] for each site, `given` holds [..., rows] for the treatment and
        each covariate, and `noise` is [samples, rows, noises].
        """
        inner = (None,) * (len(self.plan.summed) + 2)
        parameters = {site: draws[..., *inner, :] for site, draws in theta.items()}
        given = {name: x[..., *inner, :] if x.dim() > 1 else x for name, x in given.items()}
        drawn, weights = self._draw_groups(parameters, given, noise)
        own = self._run(self.table, list(self.copies[-1]), parameters, given | drawn, noise)
        shape = (len(self.worlds), *next(iter(theta.values())).shape[:-1], noise.shape[-2])
        cells = []
        for readout in self.readouts:
            value = readout(own.outcome)
            for weight in (*weights, *own.weights):
                value = value * weight
            samples, value = value.shape[-2], value.flatten(-len(inner), -2)
            cells.append((value.sum(-2) / samples if value.shape[-2] > 1 else value[..., 0, :]).expand(shape))
        return torch.stack(cells, 1).flatten(0, 1) if len(cells) > 1 else cells[0]

    def _draw_groups(
        self, parameters: Values, given: Values, noise: Tensor
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        # Copies that are all means agree with each other, so one run serves them all.
        by_mean = [all(map(self.plan.is_mean, part)) for part in self.copies[:-1]]
        together = {
            node[1]: node for part, plain in zip(self.copies, by_mean, strict=False) if plain for node in part
        }
        shared = (
            self._run(self.by_arm, list(together.values()), parameters, given, noise) if together else None
        )
        drawn: dict[str, Tensor] = {}
        weights = []
        for number, group in enumerate(self.groups):
            run = (
                shared
                if shared and by_mean[number]
                else self._run(self.by_arm, list(self.copies[number]), parameters, given, noise)
            )
            drawn |= {name: self._by_world(run.values[name], number) for name in group}
            weights += [self._by_world(weight, number) for weight in run.weights]
        return drawn, weights

    def _by_world(self, by_arm: Tensor, group: int) -> Tensor:
        varies = by_arm.dim() >= -self.axis and by_arm.shape[self.axis] > 1
        return by_arm.index_select(self.axis, self.arm_of[group]) if varies else by_arm

    def _run(
        self, table: WorldTable, nodes: list[Node], parameters: Values, given: Values, noise: Tensor
    ) -> "_Integrator":
        integrator = _Integrator(self.plan, nodes, table.fixed, parameters, self.model, self.outcome, noise)
        with table.counterfactual, integrator:
            integrator.values = self.model(
                given, table.seen_by(given, self.model.treatment), only=integrator.nodes
            )
        return integrator


class _Integrator(pyro.poutine.messenger.Messenger):
    """Supplies each sample site of one copy of the model as the plan says, and gathers the levels' weights."""

    outcome: Conditional
    values: dict[str, Tensor]

    def __init__(
        self,
        plan: Plan,
        nodes: list[Node],
        fixed: Values,
        parameters: Values,
        model: StructuralModel,
        outcome: str,
        noise: Tensor,
    ) -> None:
        super().__init__()
        self.plan, self.fixed, self.outcome_name, self.forms = plan, fixed, outcome, model.forms
        self.nodes, self.known = {node[1]: node for node in nodes}, dict(parameters)
        for name, node in self.nodes.items():
            own, cluster = plan.sampled.get(node), plan.clusters.get(name)
            self.known[noise_site(name)] = noise[..., own] if own else noise.new_zeros(1, 1)
            self.known[cluster_site(name)] = (
                noise[..., cluster] if cluster else noise.new_zeros(1, self.forms[name].cluster_effects)
            )
        self.weights: list[Tensor] = []

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        name = site["name"]
        if name in self.known:
            site["value"] = self.known[name]
        elif name in self.nodes:
            value = self._integrate(name, site["fn"])
            site["value"] = (
                value.where(self.fixed[name].isnan(), self.fixed[name]) if name in self.fixed else value
            )
        else:
            return
        site["is_observed"] = True

    def _integrate(self, name: str, conditional: Conditional) -> Tensor:
        node = self.nodes[name]
        if name == self.outcome_name:
            self.outcome = conditional
            return conditional.noise[..., 0]  # nothing reads it
        if node in self.plan.sampled:
            return conditional.value(conditional.noise)
        if node not in self.plan.summed:
            return conditional.mean
        axis = -3 - list(self.plan.summed).index(node)
        value = conditional.noise.new_tensor(self.plan.summed[node]).view(-1, *[1] * (-axis - 1))
        chance = conditional.log_prob(value).exp()
        if self.forms[name].counts:  # the ceiling stands for all that lies beyond it
            chance = chance + (value == self.plan.summed[node][-1]) * (1 - chance.sum(axis, keepdim=True))
        self.weights = [chance * self.weights[0] if self.weights else chance]
        return value
