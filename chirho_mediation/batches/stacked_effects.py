"""The effects of a stack's analyses, under the keys and in the order that `answer` gives for one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.batches.templates import Template
from chirho_mediation.inference.bootstrap import bootstrap_of
from chirho_mediation.inference.residual_tables import stacked_tables
from chirho_mediation.inference.rubin import imputation_error, widening
from chirho_mediation.model.chunks import in_order
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.stack import Stack
from chirho_mediation.spec.contrast import Arms
from chirho_mediation.worlds.answer import wanted_effects
from chirho_mediation.worlds.evaluator import AnyWorlds
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.query import People
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.stacked import stacked_means
from chirho_mediation.worlds.world import Estimand, World

MAX_ERROR = 0.25  # of the posterior sd


class Figures(NamedTuple):
    keys: list[Key]
    values: (
        np.ndarray
    )  # [analyses, effects, 7]: mean, median, sd, lower, upper, mcse, and 1 if it is meaningful
    is_ratio: list[bool]
    is_sound: np.ndarray  # [analyses]

    def take(self, analyses: np.ndarray) -> "Figures":
        return self._replace(values=self.values[analyses], is_sound=self.is_sound[analyses])


class _Drawn(NamedTuple):
    key: Key
    draws: Tensor  # [analyses, draws]
    error: float = 0.0
    is_ratio: bool = False
    meaningful: Tensor | None = None  # for a proportion, [analyses]


def stacked_effects(
    template: Template,
    stack: Stack,
    draws: Parameters,
    effective: np.ndarray,
    imputations: int,
    units: Tensor | None,
    rng: np.random.Generator,
) -> Figures:
    query, found = template.query, list[_Drawn]()
    for arms in query.contrasts:
        groups = [list(_drawn(template, stack, draws, arms, people, units, rng)) for people in query.people]
        labels, dose = (
            [people.label if len(groups) > 1 else "" for people in query.people],
            query.dose_tag(arms),
        )
        for label, group in zip(labels, groups, strict=True):
            found += [
                each._replace(key=each.key.tagged("dose", dose).tagged("group", label)) for each in group
            ]
        for label, group in zip(labels[1:], groups[1:], strict=True):
            found += [
                later._replace(
                    key=later.key.tagged("dose", dose).tagged("comparison", f"{label} vs {labels[0]}"),
                    draws=later.draws / first.draws if later.is_ratio else later.draws - first.draws,
                )
                for later, first in zip(group, groups[0], strict=True)
                if later.meaningful is None
            ]
    worth = found[0].draws.new_tensor(effective)
    values = torch.stack([_summary(each, template.options.level, worth, imputations) for each in found], 1)
    is_sound = values[..., [1, 3, 4]].isfinite().all(-1).all(-1).cpu().numpy()
    is_sound &= all(each.error < MAX_ERROR for each in found)
    return Figures(
        [each.key for each in found], values.cpu().numpy(), [each.is_ratio for each in found], is_sound
    )


def _drawn(
    template: Template,
    stack: Stack,
    draws: Parameters,
    arms: Arms,
    people: People,
    units: Tensor | None,
    rng: np.random.Generator,
) -> Iterator[_Drawn]:
    options, model, readouts, like = template.options, template.model, template.query.readouts, stack.weights
    estimands, split = wanted_effects(template.query, options, arms)
    evaluate = AnyWorlds(
        model, [world for each in estimands for world in each.signs], readouts, like, batch_dims=1
    )
    for node in (node for node in model.regressions.values() if node.equation.observed_noise):
        if evaluate.noises or node.equation.link != "identity":
            centre = {site: draws[site].mean(1, keepdim=True) for site in node.priors}
            draws = {**draws, node.equation.site("residuals"): stacked_tables(node, stack, centre)}
    columns = {name: x[:, 0] if x.dim() > 1 else x for name, x in stack.tensors.items()}
    weights = stack.weights[:, 0]
    for name, value in people.among.items():
        weights = weights * (columns[name] == value)
    fixed = {name: like.new_full((stack.rows,), x) for name, x in {model.treatment: 0.0, **people.at}.items()}
    fixed |= {model.treatment: columns[model.treatment]} if arms.is_shift else {}
    means, errors = stacked_means(
        evaluate,
        draws,
        {name: columns[name] for name in model.given} | fixed,
        weights,
        like.new_tensor(np.kron(evaluate.signs(estimands), np.eye(len(readouts)))),
        bootstrap_of(stack.sampling, stack.rows, options.seed)
        if options.average_over == "population"
        else None,
        rng,
    )
    means = means if units is None else units[0, :, None].addcmul(units[1, :, None], means)
    baseline = next(world for world, sign in split["te"].signs.items() if sign < 0)
    for number, readout in enumerate(readouts):
        own = dict(zip(evaluate.worlds, means[number :: len(readouts)], strict=True))
        found = [
            _Drawn(
                each.key,
                _on_scale(each, own, baseline, options.scale, readout),
                error,
                options.scale != "difference" and each.kind == "effect",
            )
            for each, error in zip(estimands, errors[number :: len(readouts)].tolist(), strict=True)
        ]
        parts = {key: found[estimands.index(each)].draws for key, each in split.items()}
        if options.scale != "difference":
            parts = {
                key: _on_scale(each, own, baseline, "difference", readout) for key, each in split.items()
            }
        after = max(map(estimands.index, split.values())) + 1
        for each in (*found[:after], *_proportions(split["te"].key, parts, options.level), *found[after:]):
            yield each._replace(
                key=each.key.tagged("readout", readout.tag).tagged("horizon", readout.horizon_tag)
            )


def _on_scale(
    estimand: Estimand, means: dict[World, Tensor], baseline: World, scale: str, readout: Readout
) -> Tensor:
    """As `scales.on_scale` does for one analysis. What that would refuse is not finite here."""

    def total(values: dict[World, Tensor]) -> Tensor:
        found = torch.zeros_like(means[baseline])
        for world, sign in estimand.signs.items():
            found.add_(values[world], alpha=sign)
        return found

    if scale == "difference" or estimand.kind == "mean":
        return total(means)
    used = {world: means[world] for world in (*estimand.signs, baseline)}
    used = {world: x / (1 - x) if scale == "odds_ratio" else x for world, x in used.items()}
    if scale == "hazard_ratio":
        used = {world: -(1 - x if readout.is_risk else x).log() for world, x in used.items()}
    if estimand.kind == "excess":
        return total(used) / used[baseline]
    return total({world: x.log() for world, x in used.items()}).exp()


def _proportions(total: Key, parts: dict[str, Tensor], level: float) -> Iterator[_Drawn]:
    def sign(draws: Tensor) -> Tensor:
        above = (draws > 0).sum(-1) / draws.shape[-1]
        return (above > (1 + level) / 2).int() - (above < (1 - level) / 2).int()

    is_clear = sign(parts["te"]) != 0
    for name, indirect, direct in (("mediated", "tnie", "pnde"), ("explained", "pnie", "tnde"))[
        : len(parts) // 2
    ]:
        meaningful = is_clear & (sign(parts[indirect]) * sign(parts[direct]) >= 0)
        meaningful &= parts[indirect].any(-1) & parts[direct].any(-1)  # or the model fixes one at 0
        yield _Drawn(
            replace(total, name=f"proportion_{name}"), parts[indirect] / parts["te"], meaningful=meaningful
        )


def _summary(drawn: _Drawn, level: float, effective: Tensor, imputations: int) -> Tensor:
    """Return [analyses, 7]. Once centred, the draws need only single precision, which sorts twice as fast."""
    draws, count = drawn.draws, drawn.draws.shape[-1]
    centre = draws.mean(-1, keepdim=True) if drawn.meaningful is None else draws.new_zeros(1, 1)
    ordered, wobble = in_order((draws - centre).float()), 0.5 / effective.clamp(min=1).sqrt()
    shares = draws.new_tensor([(1 - level) / 2, 0.5, (1 + level) / 2]).expand(len(draws), -1)
    places = torch.cat([shares, 0.5 - wobble[:, None], 0.5 + wobble[:, None]], -1) * (count - 1)
    low, high = (ordered.gather(-1, (places.long() + step).clamp(max=count - 1)).double() for step in (0, 1))
    lower, median, upper, below, above = (low.lerp(high, places % 1) + centre).unbind(-1)
    if drawn.meaningful is not None:
        none = torch.full_like(median, torch.nan)
        return torch.stack(
            [none, median, none, lower, upper, (above - below) / 2, drawn.meaningful.double()], -1
        )
    sd = ordered.norm(dim=-1).double() / (count - 1) ** 0.5
    squared_error = 1 / effective + drawn.error**2
    if imputations > 1:
        on_host = (draws.log() if drawn.is_ratio else draws).cpu().numpy()
        squared_error = squared_error + draws.new_tensor(imputation_error(on_host, imputations)).square()
        wider = draws.new_tensor(widening(on_host, level, imputations)[:, 0])
        lower, upper = (
            median * (end / median) ** wider if drawn.is_ratio else median.lerp(end, wider)
            for end in (lower, upper)
        )
    mcse = sd * squared_error.sqrt()
    return torch.stack([centre[:, 0], median, sd, lower, upper, mcse, torch.ones_like(sd)], -1)
