"""Drawing what the likelihood integrated out, under several posterior draws, so that every row has all its values."""

from collections.abc import Sequence

import numpy as np
import torch

from chirho_mediation.inference.likelihood.marginal import MarginalLikelihood
from chirho_mediation.inference.likelihood.target import Target
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.node import Parameters
from chirho_mediation.tables.column import Table


def impute(
    targets: Sequence[Target], draws: Parameters, table: Table, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return [imputations, gaps] for each column with gaps. Imputation i belongs to draw i.

    A latent variable has a gap in every row, and its imputations are plausible values.
    """
    imputed = _gaps(targets, draws, table, rng)
    for target in targets:
        block = target.block
        if block is None:
            continue
        data = target.data
        like = next(iter(draws.values()))
        count = len(next(iter(imputed.values()))) if imputed else _count(like, data.rows)
        filled = {}
        for name in imputed.keys() & set(block.equation.parents):
            filled[name] = np.tile(data.values[name], (count, 1))
            filled[name][:, data.gaps[name]] = imputed[name]
        drawn = []
        for chunk in slices(count, 4 * chunk_size(like.device) // data.rows):
            parameters = {site: x[chunk, None] for site, x in draws.items()}
            values = {name: like.new_tensor(x[chunk]) for name, x in filled.items()}
            drawn.append(block.draw(parameters, values, rng))
        imputed |= {name: torch.cat([part[name] for part in drawn]).cpu().numpy() for name in block.latent}
    return imputed


def _count(like: torch.Tensor, rows: int) -> int:
    return min(len(like), 32 if rows <= 10_000 else 8)


def _gaps(
    targets: Sequence[Target], draws: Parameters, table: Table, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    model = targets[0].model
    data = targets[0].data
    nodes = [
        node for name, node in model.nodes.items() if name in data.values and name not in model.moving_means
    ]
    rows = np.flatnonzero(~data.observed(name for node in nodes for name in node.equation.responses))
    if not len(rows):
        return {}
    like = next(iter(draws.values()))
    count = _count(like, data.rows if model.latent else len(rows))
    values = {
        name: np.tile(data.values.get(name, column.values)[rows], (count, 1))
        for name, column in table.columns.items()
    }
    modes: dict[str, torch.Tensor] = {}
    for marginal in filter(None, (target.marginal for target in targets)):
        modes |= marginal.cluster_modes
        _choose_completions(marginal, {site: x[:count] for site, x in draws.items()}, values, rows, rng)

    parameters = {site: x[:count, None] for site, x in draws.items()}
    for node in nodes:  # what nothing observed depends on is drawn from its own equation
        equation = node.equation
        column = table[node.equation.name]
        is_missing = np.isnan(values[equation.name])
        which = is_missing.any(0)
        if not which.any():
            continue
        given = {name: like.new_tensor(values[name][:, which]) for name in (equation.name, *equation.parents)}
        for name in equation.cluster_nodes:
            given[name] = model.nodes[name].forward(parameters, {}).value(modes[name][rows[which]])
        noise = like.new_tensor(rng.standard_normal((count, which.sum(), equation.noises)))
        # Within the observed range, every transform is defined.
        drawn = node(parameters, given).value(noise).cpu().numpy().clip(*column.distinct[[0, -1]])
        values[equation.name][is_missing] = drawn[is_missing[:, which]]
        if equation.event:
            values[equation.event][is_missing] = equation.causes[0]
        if equation.entry:
            values[equation.entry] = np.nan_to_num(values[equation.entry])
    return {
        name: values[name][:, data.gaps[name][rows]]
        for node in nodes
        for name in (*node.equation.responses, *filter(None, [node.equation.entry]))
        if name in table.columns and data.gaps[name].any()
    }


def _choose_completions(
    marginal: MarginalLikelihood,
    parameters: Parameters,
    values: dict[str, np.ndarray],
    rows: np.ndarray,
    rng: np.random.Generator,
) -> None:
    for part in marginal.completed:
        parts = [
            part.by_completion(parameters, chunk, {}).softmax(-1)
            for chunk in slices(len(part.patterns), chunk_size(part.counts.device) // part.width)
        ]
        pattern = part.patterns.pattern
        where = np.searchsorted(rows, part.patterns.members)
        filled = {name: options.cpu().numpy() for name, options in part.filled.items()}
        offsets = rng.random(len(pattern))
        for number, cumulative in enumerate(torch.cat(parts, 1).cumsum(-1).cpu().numpy()):
            mark = (offsets + number * 0.618034) % 1  # the golden ratio spreads a row's choices evenly
            chosen = (cumulative[pattern, :-1] < mark[:, None]).sum(1)
            for name, options in filled.items():
                choice = options[pattern, chosen]
                values[name][number, where] = np.where(np.isnan(choice), values[name][number, where], choice)
