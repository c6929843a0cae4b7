"""The filled copies of a stack, in which each analysis has a chain of its own."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.defaults.filling.chain import Chain
from chirho_mediation.defaults.filling.codings import Coding
from chirho_mediation.defaults.filling.copies import count_of_copies, left_open
from chirho_mediation.defaults.filling.equations import Columns
from chirho_mediation.defaults.filling.setting import Setting
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.model.stack import Stack
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling

MIN_STACKED_COPIES = 3
# A stack has donors and no weighed candidates, so an analysis with more gaps in a column is fitted on its own.
MAX_GAP_SHARE = 0.25
MAX_GAP_SHARE_IN_A_CURVE = 0.05


def copies_of(
    template: Template, columns: Mapping[str, Tensor], weights: Tensor, sampling: Sampling
) -> tuple[np.ndarray, list[Stack]]:
    """Return the positions of the analyses that can be filled together, and a stack of those for each copy.

    The arguments are those of `Stack.with_gaps`.
    """
    settings = template.settings
    roles = template.fit.roles
    analyses = max(len(x) for x in (weights, *columns.values()) if x.dim() > 1)
    to_fill = _to_fill(roles, columns)
    if template.fit.study.drops_incomplete or not to_fill:
        return np.arange(analyses), [Stack.with_gaps(columns, weights, sampling)]

    # The chain takes arrays of [1 or analyses, rows].
    values = {name: x.reshape(-1, x.shape[-1]).cpu().numpy() for name, x in columns.items()}
    row_weights = weights[:, 0].cpu().numpy()
    has_few_gaps = _have_few_gaps(template.setting, values, row_weights > 0, to_fill)
    positions = np.flatnonzero(np.broadcast_to(has_few_gaps, analyses))
    if not len(positions):
        return positions, []
    index = torch.as_tensor(positions, device=weights.device)
    columns = {name: x[index] if x.dim() > 1 else x for name, x in columns.items()}
    if len(weights) > 1:
        weights = weights[index]
    to_fill = _to_fill(roles, columns)
    if not to_fill:  # only the analyses that were left out had gaps
        return positions, [Stack.with_gaps(columns, weights, sampling)]

    values = {name: x[positions] if len(x) > 1 else x for name, x in values.items()}
    if len(row_weights) > 1:
        row_weights = row_weights[positions]
    chain = Chain(_setting(template, values, row_weights), values, Stream.FILLING.generator(settings.seed))
    gaps = [np.isnan(values[name]) for name in to_fill]
    copy_count = count_of_copies(gaps, settings.draws, MIN_STACKED_COPIES)
    stacks = []
    for copy in chain.copies(copy_count):
        filled_columns = {name: weights.new_tensor(copy[name][:, None]) for name in to_fill}
        stacks.append(Stack.with_gaps(columns | filled_columns, weights, sampling))
    return positions, stacks


def _to_fill(roles: Roles, columns: Mapping[str, Tensor]) -> list[str]:
    unfilled = left_open(roles)
    return [name for name in roles.measured if name not in unfilled and columns[name].isnan().any()]


def _have_few_gaps(setting: Setting, values: Columns, present: np.ndarray, names: list[str]) -> np.ndarray:
    """Mark the analyses in which each named column has few gaps, and a seen value in every arm.

    The `values` and `present`, which marks the rows that an analysis has, are [1 or analyses, rows].
    """
    treatment = values[setting.roles.treatment]
    arms = np.unique(treatment[0][~np.isnan(treatment[0])])
    can_be_filled = np.ones(1, dtype=bool)
    for name in names:
        seen = ~np.isnan(values[name]) & present
        is_bent = any(equation.is_bent_in(name) for equation in setting.equations)
        max_gap_share = MAX_GAP_SHARE_IN_A_CURVE if is_bent else MAX_GAP_SHARE
        can_be_filled = can_be_filled & (seen.sum(1) >= (1 - max_gap_share) * present.sum(1))
        if len(arms) <= MAX_ARMS:
            for arm in arms:
                can_be_filled = can_be_filled & (seen & (treatment == arm)).any(1)
    return can_be_filled


def _setting(template: Template, values: Columns, weights: np.ndarray) -> Setting:
    """Return the template's setting. A column that differs between the analyses is coded over all of them."""
    setting = template.setting
    codings = {
        name: Coding.of(values[name], bool(len(coding.levels))) if len(values[name]) > 1 else coding
        for name, coding in setting.codings.items()
    }
    units = setting.units if len(setting.units) == weights.shape[1] else np.arange(weights.shape[1])
    return replace(setting, codings=codings, weights=weights / weights[weights > 0].mean(), units=units)
