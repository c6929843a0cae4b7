"""The shares of the total effect that run through the mediators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.summary import Caveat, Effects, interval_ranks, quantiles, sorted_draws
from chirho_mediation.effects.world import Estimand
from chirho_mediation.numerics.rubin import imputation_error, widening

# The name of each, the word in its title, and the indirect and the direct effect of its split.
_SHARES = (("mediated", "owed to", "tnie", "pnde"), ("explained", "explained by", "pnie", "tnde"))


def proportions(split: Mapping[str, Effects], scale: str = "difference") -> list[Effects]:
    """`split` holds differences, under the natural effects' names, whatever `scale` the effects are shown on."""
    total = split["te"]
    shares = []
    for name, word, indirect, direct in _SHARES:
        if indirect not in split:
            continue
        definition = f"{split[indirect].key} / {Key('te', disparity=total.key.disparity)}"
        named = Estimand(
            replace(total.key, name=f"proportion_{name}"),
            "proportion that would close" if total.key.disparity else f"proportion {word} mediation",
            definition if scale == "difference" else f"{definition}, as differences",
            {},
        )
        shares.append(_proportion(named, total, split[indirect], split[direct]))
    return shares


def unless_assumed(shares: Sequence[Effects], split: Mapping[str, Effects]) -> list[Effects]:
    """Add a caveat where the model fixes the direct or the indirect effect at 0, so that the share is assumed."""
    marked = []
    for share, (_, _, indirect, direct) in zip(shares, _SHARES, strict=False):
        if share.key.disparity:
            nouns = ("the remaining disparity", "the reduction")
        else:
            nouns = ("the direct effect", "the indirect effect")
        no_direct = split[direct].is_ruled_out
        no_indirect = split[indirect].is_ruled_out
        share = share.with_caveat(no_direct, f"the model fixes {nouns[0]} at 0")
        share = share.with_caveat(no_indirect, f"the model fixes {nouns[1]} at 0")
        marked.append(
            share.with_caveat(no_direct & no_indirect, f"the model fixes {' and '.join(nouns)} at 0")
        )
    return marked


def _proportion(named: Estimand, total: Effects, indirect: Effects, direct: Effects) -> Effects:
    is_disparity = named.key.disparity
    whole = "the disparity" if is_disparity else "the total effect"
    parts = "its two parts" if is_disparity else "the direct and indirect effects"
    caveats = (
        Caveat(total.sign == 0, f"{whole} may be 0"),
        Caveat(indirect.sign * direct.sign < 0, f"{parts} have opposite signs"),
        Caveat(~(indirect.is_meaningful & direct.is_meaningful), "its parts are not determined by the data"),
    )
    draws = indirect.draws / total.draws
    return Effects(
        key=named.key,
        title=named.title,
        definition=named.definition,
        draws=draws,
        figures=_figures(draws, total, indirect),
        simulation_error=torch.zeros_like(total.simulation_error),
        precision=total.precision,
        caveats=caveats,
    )


def _figures(draws: Tensor, total: Effects, indirect: Effects) -> Tensor:
    """Map a proportion's draws, [analyses, draws], to its figures, [analyses, FIGURES].

    A ratio of effects has no mean or sd: its tails are too heavy. Its `mcse` is that of its median.
    """
    level, effective, imputations = total.precision
    ordered = sorted_draws(draws)
    lower, median, upper = quantiles(ordered, interval_ranks(level, draws)).unbind(-1)
    squared_error = 1 / effective + torch.maximum(total.simulation_error, indirect.simulation_error).square()
    if imputations > 1:
        # The ratio has no variance, so Rubin's rules are applied to its linear approximation.
        linear = (indirect.draws - median.nan_to_num(0, 0, 0)[:, None] * total.draws).cpu().numpy()
        squared_error = squared_error + draws.new_tensor(imputation_error(linear, imputations)).square()
        factor = draws.new_tensor(widening(linear, level, imputations)[:, 0])
        lower = median.lerp(lower, factor)
        upper = median.lerp(upper, factor)
    error_in_rank = 0.5 * squared_error.sqrt().nan_to_num(1.0).clamp(max=1)
    below, above = quantiles(ordered, torch.stack([0.5 - error_in_rank, 0.5 + error_in_rank], -1)).unbind(-1)
    absent = torch.full_like(median, torch.nan)
    figures = torch.stack([absent, median, absent, lower, upper, (above - below) / 2], -1)
    is_finite = ordered[:, :1].isfinite() & ordered[:, -1:].isfinite()
    return figures.where(is_finite, torch.nan)
