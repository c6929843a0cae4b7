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
from chirho_mediation.study.sampling import Sampling

MIN_COPIES = 3
# A stack has donors and no weighed candidates, so an analysis with more gaps in a column is fitted on its own.
MAX_GAPS = 0.25
MAX_GAPS_IN_A_BEND = 0.05


def copies_of(
    template: Template, columns: Mapping[str, Tensor], weights: Tensor, sampling: Sampling
) -> tuple[np.ndarray, list[Stack]]:
    """Return the positions of the analyses that can be filled together, and a stack of those for each copy.

    The arguments are those of `Stack.with_gaps`.
    """
    settings = template.settings
    roles = template.fit.roles
    analyses = max(len(x) for x in (weights, *columns.values()) if x.dim() > 1)
    names = [name for name in roles.measured if name not in left_open(roles) and columns[name].isnan().any()]
    if template.fit.study.drops_incomplete or not names:
        return np.arange(analyses), [Stack.with_gaps(columns, weights, sampling)]
    values = {name: x.reshape(-1, x.shape[-1]).cpu().numpy() for name, x in columns.items()}
    present = weights[:, 0].cpu().numpy()
    suit = np.broadcast_to(_have_few_gaps(template.setting, values, present > 0, names), analyses)
    if not suit.any():
        return np.flatnonzero(suit), []
    values = {name: x[suit] if len(x) > 1 else x for name, x in values.items()}
    present = present[suit] if len(present) > 1 else present
    chain = Chain(_setting(template, values, present), values, Stream.FILLING.generator(settings.seed))
    count = count_of_copies([np.isnan(values[name]) for name in names], settings.draws, MIN_COPIES)
    index = torch.as_tensor(np.flatnonzero(suit), device=weights.device)
    columns = {name: x[index] if x.dim() > 1 else x for name, x in columns.items()}
    weights = weights[index] if len(weights) > 1 else weights
    return np.flatnonzero(suit), [
        Stack.with_gaps(
            columns | {name: weights.new_tensor(copy[name][:, None]) for name in names}, weights, sampling
        )
        for copy in chain.copies(count)
    ]


def _have_few_gaps(setting: Setting, values: Columns, present: np.ndarray, names: list[str]) -> np.ndarray:
    treatment = values[setting.roles.treatment]
    arms = np.unique(treatment[0][~np.isnan(treatment[0])])
    suit = np.ones(1, dtype=bool)
    for name in names:
        seen = ~np.isnan(values[name]) & present
        is_bent = any(equation.is_bent_in(name) for equation in setting.equations)
        suit = suit & (seen.sum(1) >= (1 - (MAX_GAPS_IN_A_BEND if is_bent else MAX_GAPS)) * present.sum(1))
        for arm in arms if len(arms) <= MAX_ARMS else ():
            suit = suit & (seen & (treatment == arm)).any(1)
    return suit


def _setting(template: Template, values: Columns, weights: np.ndarray) -> Setting:
    """The template's, with the analyses' own columns coded as they are over all of them."""
    setting = template.setting
    codings = {
        name: Coding.of(values[name], bool(len(coding.levels))) if len(values[name]) > 1 else coding
        for name, coding in setting.codings.items()
    }
    units = setting.units if len(setting.units) == weights.shape[1] else np.arange(weights.shape[1])
    return replace(setting, codings=codings, weights=weights / weights[weights > 0].mean(), units=units)
