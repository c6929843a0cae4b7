"""Filling the gaps under several posterior draws, so that effects can average over every row."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.likelihood.block import Block
from chirho_mediation.likelihood.joint import Joint
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.mechanism import Mechanism
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table


def impute(
    blocks: Sequence[Block],
    mechanisms: Sequence[Mechanism],
    draws: Mapping[str, Tensor],
    table: Table,
    sampling: Sampling,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return [imputations, gaps] for each column with gaps. Imputation i belongs to draw i."""
    rows = np.flatnonzero(~table.observed([name for m in mechanisms for name in m.form.responses]))
    if not len(rows):
        return {}
    like = next(iter(draws.values()))
    count = min(len(like), 32 if len(rows) <= 10_000 else 8)
    thetas = {site: theta[:count] for site, theta in draws.items()}
    values = {name: np.tile(column.values[rows], (count, 1)) for name, column in table.columns.items()}
    cluster: dict[str, Tensor] = {}
    for joint in (block.likelihood for block in blocks if isinstance(block.likelihood, Joint)):
        cluster |= joint.cluster_modes
        _choose_completions(joint, thetas, values, rows, rng)

    for mechanism in mechanisms:  # what nothing observed depends on is drawn from its own equation
        form, column = mechanism.form, table[mechanism.form.column]
        open_ = np.isnan(values[form.column])
        which = open_.any(0)
        if not which.any():
            continue
        given = {name: like.new_tensor(values[name][:, which]) for name in (form.column, *form.parents)}
        noise = like.new_tensor(rng.standard_normal((count, which.sum(), form.noises)))
        effects = cluster[form.column][sampling.clusters_of(rows[which])] if form.column in cluster else None
        conditional = mechanism(thetas[mechanism.site][:, None], given, noise, tuple(given), cluster=effects)
        drawn = (
            conditional.sample().cpu().numpy().clip(*column.distinct[[0, -1]])
        )  # where every transform is defined
        values[form.column][open_] = drawn[open_[:, which]]
        for event in form.responses[1:]:
            values[event][open_] = 1.0
    return {
        name: values[name][:, column.gaps[rows]]
        for name, column in table.columns.items()
        if column.gaps.any()
    }


def _choose_completions(
    joint: Joint,
    thetas: Mapping[str, Tensor],
    values: dict[str, np.ndarray],
    rows: np.ndarray,
    rng: np.random.Generator,
) -> None:
    for piece in joint.completed:
        assert joint.gaps is not None
        effects = joint.gaps.effects(thetas, piece, joint.cluster_modes)
        parts = [
            piece.by_completion(thetas, some, {name: x[:, some] for name, x in effects.items()}).softmax(-1)
            for some in slices(len(piece.rows), chunk_size(piece.counts.device) // piece.width)
        ]
        pattern, where = piece.rows.pattern, np.searchsorted(rows, piece.rows.members)
        filled = {name: options.cpu().numpy() for name, options in piece.filled.items()}
        offsets = rng.random(len(pattern))
        for number, cumulative in enumerate(torch.cat(parts, 1).cumsum(-1).cpu().numpy()):
            mark = (offsets + number * 0.618034) % 1  # the golden ratio spreads a row's choices evenly
            chosen = (cumulative[pattern, :-1] < mark[:, None]).sum(1)
            for name, options in filled.items():
                choice = options[pattern, chosen]
                values[name][number, where] = np.where(np.isnan(choice), values[name][number, where], choice)
