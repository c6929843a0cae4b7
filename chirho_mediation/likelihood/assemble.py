"""Grouping equations into blocks, each with the cheapest likelihood that is right for it."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from chirho_mediation.likelihood.base import Likelihood
from chirho_mediation.likelihood.block import Block
from chirho_mediation.likelihood.clusters import Clustered
from chirho_mediation.likelihood.gaps import Gaps, latent_rows
from chirho_mediation.likelihood.joint import Joint
from chirho_mediation.likelihood.piece import Piece, Term
from chirho_mediation.likelihood.sufficient import GaussianLikelihood, Quadratic
from chirho_mediation.model.build import Prepared
from chirho_mediation.model.regression import Regression
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table


def assemble(equations: Sequence[Prepared], table: Table, sampling: Sampling, seed: int) -> list[Block]:
    """`equations` are in causal order."""
    latent = latent_rows([equation.mechanism for equation in equations], table)
    groups: list[tuple[set[str], list[Prepared]]] = []
    for equation in equations:
        form = equation.mechanism.form
        ties = {equation.mechanism.site, *latent.keys() & {form.column, *form.parents}}
        joined = [group for group in groups if group[0] & ties]
        members = [
            other for other in equations if other is equation or any(other in group[1] for group in joined)
        ]
        groups = [group for group in groups if group not in joined]
        groups.append((ties.union(*(group[0] for group in joined)), members))
    return [
        _block(members, {name: rows for name, rows in latent.items() if name in ties}, table, sampling, seed)
        for ties, members in groups
    ]


def _block(
    equations: list[Prepared], latent: Mapping[str, np.ndarray], table: Table, sampling: Sampling, seed: int
) -> Block:
    by_site: dict[str, list[Prepared]] = {}
    for equation in equations:
        by_site.setdefault(equation.mechanism.site, []).append(equation)
    simpler = [on_complete_rows(sharing) for sharing in by_site.values()]
    mechanisms = [equation.mechanism for equation in equations]
    varying = [m for m in mechanisms if isinstance(m, Regression) and m.form.cluster_effects]
    if not latent and not varying:
        return simpler[0]
    plain: list[Likelihood] = []
    inside: list[Piece] = []
    for block, (equation, *_) in zip(simpler, by_site.values(), strict=True):
        if equation.mechanism in varying:
            inside += block.complete
        elif equation.for_gaps and equation.root is None:
            plain.append(Quadratic(equation.mechanism.site, block.likelihood, equation.scale))
        else:
            plain.append(block.likelihood)
    likelihood = Joint(
        plain,
        inside,
        Gaps(mechanisms, latent, table, sampling, seed) if latent else None,
        Clustered(varying, sampling.cluster_count) if varying else None,
    )
    start, scale = (
        torch.cat([block.start for block in simpler]),
        torch.block_diag(*(block.scale for block in simpler)),
    )
    return Block(
        mechanisms, likelihood, start, scale, [p for block in simpler for p in block.complete], simpler
    )


def on_complete_rows(sharing: list[Prepared]) -> Block:
    """Fit equations that share their parameters to their complete rows, with no cluster effects."""
    first = sharing[0]
    pieces = [Piece([Term(equation.mechanism, equation.observations)], equation.rows) for equation in sharing]
    likelihood: Likelihood = pieces[0] if len(pieces) == 1 else Joint(pieces, (), None, None)
    if first.root is not None:
        likelihood = GaussianLikelihood(first.mechanism.site, first.root)
    return Block([equation.mechanism for equation in sharing], likelihood, first.start, first.scale, pieces)
