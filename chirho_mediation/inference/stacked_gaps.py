"""What the incomplete rows of a stack add to posteriors that were drawn from its complete rows.

They are few, so their likelihood is close to a quadratic, whose slope moves the draws and whose curvature narrows them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.likelihood.target import Normal, Target
from chirho_mediation.model.chunks import by_analyses
from chirho_mediation.model.dataset import ALL, Observed
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.model.stack import Stack

COMPLETIONS = 7  # a prime, so that every gap of a row can take them in an order of its own
MAX_STEPS = 4
SETTLED = 1.0  # posterior sds
NUDGE = 1e-5


def with_incomplete_rows(
    targets: Sequence[Target],
    modes: Sequence[Normal],
    points: list[Tensor],
    of_gaps: Sequence[Node],
    pinned: Parameters,
    rng: np.random.Generator,
) -> tuple[list[Tensor], Tensor | bool]:
    """Return each target's draws, and mark the analyses that settled.

    The nodes `of_gaps` model the covariates that the analyses share, with the `pinned` parameters.
    """
    stack, model = targets[0].data, targets[0].model
    assert isinstance(stack, Stack)
    nodes, sizes = [model.nodes[name] for name in model.generated], [mode.mean.shape[-1] for mode in modes]
    counted = _counted(nodes, stack)
    marked = torch.stack(torch.broadcast_tensors(*counted.values())).any(0)
    if not (count := int(marked.sum(-1).max())):
        return points, True
    joint = Normal.joined(modes)
    joint = Normal(torch.cat([x.mean(1) for x in points], -1), joint.scale)

    def constrained(x: Tensor) -> dict[str, Tensor]:
        parts = zip(targets, x.split(sizes, -1), strict=True)
        return {site: value for target, part in parts for site, value in target.constrain(part)[0].items()}

    rows = marked.to(torch.uint8).topk(count, sorted=False).indices.expand(stack.analyses, -1, -1)
    centre = {site: x[..., None, :] for site, x in constrained(joint.mean[:, None]).items()}
    incomplete = _Incomplete(stack, rows, nodes, counted, [*of_gaps, *nodes], {**pinned, **centre}, rng)
    eye = joint.mean.new_ones(sum(sizes)).diag()
    shift, nearby = torch.zeros_like(joint.mean[:, None]), torch.cat([0 * eye[:1], NUDGE * eye])
    for _ in range(MAX_STEPS):
        with torch.enable_grad():
            z = (shift + nearby).requires_grad_()
            total = by_analyses(incomplete, constrained(joint(z)), count * COMPLETIONS * len(nodes)).sum()
            gradient = torch.autograd.grad(total, z)[0].nan_to_num(0, 0, 0)
        curvature = (gradient[:, :1] - gradient[:, 1:]) / NUDGE
        factor, faults = torch.linalg.cholesky_ex(eye + (curvature + curvature.mT) / 2)
        factor = factor.where(faults[:, None, None] == 0, eye)
        step = torch.cholesky_solve((gradient[:, :1] - shift).mT, factor).mT
        shift, settled = shift + step, (step.abs().amax((1, 2)) < SETTLED) & (faults == 0)
        if settled.double().mean() > 0.99:
            break
    narrowing = torch.linalg.solve(factor @ joint.scale.mT, joint.scale.mT)
    moved = torch.baddbmm(joint(shift) - joint.mean[:, None] @ narrowing, torch.cat(points, -1), narrowing)
    return list(moved.split(sizes, -1)), settled


def _counted(nodes: Sequence[Node], stack: Stack) -> dict[str, Tensor]:
    """Mark, for each node, the rows that are incomplete for it and have it or something below it observed."""
    needed = {node.equation.name: stack.is_seen(node.equation.responses) for node in nodes}
    for equation in (node.equation for node in reversed(nodes)):
        for parent in needed.keys() & set(equation.parents):
            needed[parent] = needed[parent] | needed[equation.name]
    return {n.equation.name: needed[n.equation.name] & ~stack.is_seen(n.equation.columns) for n in nodes}


class _Incomplete:
    """The log-likelihood of some rows of each analysis, whose gaps are drawn from their equations and weighed."""

    def __init__(
        self,
        stack: Stack,
        rows: Tensor,
        nodes: Sequence[Node],
        counted: dict[str, Tensor],
        filling: Sequence[Node],
        centre: Parameters,
        rng: np.random.Generator,
    ) -> None:
        def own(x: Tensor) -> Tensor:
            return x.expand(stack.analyses, 1, -1).gather(-1, rows).repeat_interleave(COMPLETIONS, -1)

        values = {name: own(x) for name, x in stack.tensors.items()}
        self.nodes, self.masks = nodes, {name: own(x) for name, x in counted.items()}
        self.counts, self.log_weights = own(stack.weights)[..., ::COMPLETIONS], own(stack.weights) * 0
        for number, node in enumerate(n for n in filling if n.equation.name in stack.seen):
            name, conditional = node.equation.name, node.forward(centre, dict(values))
            seen, turns = own(stack.seen[name]), np.arange(COMPLETIONS) * (number % (COMPLETIONS - 1) + 1)
            uniform = (
                turns[:, None] / COMPLETIONS + rng.random((rows.shape[-1], 1, node.equation.noises))
            ) % 1
            noise = torch.special.ndtri(self.counts.new_tensor(uniform).flatten(0, 1).clamp(min=1e-9))
            values[name] = values[name].where(seen, conditional.value(noise))
            density = conditional.log_prob(values[name])
            self.log_weights += (
                density * seen if node.equation.for_gaps else -density * (~seen & self.masks[name])
            )
        self.values = Observed(values)

    def __call__(self, parameters: Parameters, some: slice) -> Tensor:
        values, total = self.values.part(ALL, {}, some), self.log_weights[some]
        own = {site: x[..., None, :] for site, x in parameters.items()}
        for node in self.nodes:
            total = total.addcmul(node.log_prob(own, values), self.masks[node.equation.name][some].to(total))
        return (total.unflatten(-1, (-1, COMPLETIONS)).logsumexp(-1) @ self.counts[some].mT)[..., 0]
