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
from chirho_mediation.model.structural import StructuralModel, noise_site
from chirho_mediation.worlds.integration import Plan, plan_integration
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.world import World


class Worlds:
    """The outcome's expectation for each row, in each world, under each draw of the parameters."""

    def __init__(
        self,
        model: StructuralModel,
        outcome: str,
        worlds: Sequence[World],
        readouts: Sequence[Readout],
        batch_dims: int = 0,
    ) -> None:
        self.model, self.outcome, self.worlds, self.readouts = model, outcome, worlds, readouts
        self.plan = plan_integration(model.forms, outcome)
        self.noises, self.nodes = self.plan.noises, self.plan.nodes
        widest = max(form.family.predictors for form in model.forms.values())
        self.width = len(worlds) * self.plan.nodes * widest  # numbers held for one draw, sample and row
        self.like = model.mechanisms[0].prior_mean
        self.counterfactual = MultiWorldCounterfactual(
            first_available_dim=-4 - len(self.plan.summed) - batch_dims
        )
        with self.counterfactual:
            seen = {name: tuple(dict(world.sees)[name] for world in worlds) for name in model.forms}
            split = {values: self._split(values) for values in set(seen.values())}
            self.sees = {name: split[values] for name, values in seen.items()}

    def _split(self, values: Sequence[float]) -> Tensor:
        """Put the first world in ChiRho's factual slot, and the others beside it."""
        first, *others = (self.like.new_full((), value) for value in values)
        return intervene(first, tuple(others), name="world")

    def __call__(self, theta: Mapping[str, Tensor], given: Values, noise: Tensor) -> Tensor:
        """Return [readouts x worlds, ..., draws, rows].

        `theta` holds [..., draws, size] for each site, `given` holds [..., rows] for the treatment and
        each covariate, and `noise` is [samples, rows, noises].
        """
        inner = (None,) * (len(self.plan.summed) + 2)
        parameters = {site: draws[..., *inner, :] for site, draws in theta.items()}
        given = {name: x[..., *inner, :] if x.dim() > 1 else x for name, x in given.items()}
        integrator = _Integrator(self.plan, parameters, list(self.model.forms), self.outcome, noise)
        with self.counterfactual, integrator:
            self.model(given, self.sees)
        shape = (len(self.worlds), *next(iter(theta.values())).shape[:-1], noise.shape[-2])
        cells = []
        for readout in self.readouts:
            value = readout(integrator.outcome)
            if integrator.weight is not None:
                value = value * integrator.weight
            samples, value = value.shape[-2], value.flatten(-len(inner), -2)
            value = value.sum(-2) / samples if value.shape[-2] > 1 else value[..., 0, :]
            cells.append(value.expand(shape))
        return torch.cat(cells) if len(cells) > 1 else cells[0]


class _Integrator(pyro.poutine.messenger.Messenger):
    """Supplies each sample site of the model as the plan says, and gathers the nodes' weights."""

    outcome: Conditional

    def __init__(
        self, plan: Plan, parameters: Mapping[str, Tensor], columns: list[str], outcome: str, noise: Tensor
    ) -> None:
        super().__init__()
        self.plan, self.outcome_name, self.columns = plan, outcome, columns
        unused = noise.new_zeros(1, 1)
        self.known = {**parameters, **{noise_site(name): unused for name in columns}}
        self.known |= {noise_site(name): noise[..., dims] for name, dims in plan.sampled.items()}
        self.weight: Tensor | None = None

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        name = site["name"]
        if name in self.known:
            site["value"] = self.known[name]
        elif name in self.columns:
            site["value"] = self._integrate(name, site["fn"])
        else:
            return
        site["is_observed"] = True

    def _integrate(self, name: str, conditional: Conditional) -> Tensor:
        form, eta, extra = conditional.form, conditional.eta, conditional.extra
        if name == self.outcome_name:
            self.outcome = conditional
            return eta[..., 0]  # nothing reads it
        if name in self.plan.sampled:
            return form.value(form.family.value(eta, extra, conditional.noise))
        if name not in self.plan.summed:
            return conditional.mean
        level = torch.arange(form.family.levels, dtype=eta.dtype, device=eta.device)
        level = level.view(-1, *[1] * (self.plan.summed.index(name) + 2))
        chance = form.family.log_prob(eta, extra, level).exp()
        self.weight = chance if self.weight is None else self.weight * chance
        return form.value(level)
