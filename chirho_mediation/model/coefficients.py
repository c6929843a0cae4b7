"""Coefficients on the columns' own scale, with a reference level for each factor, as R would print them."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np
from torch import Tensor

from chirho_mediation.families.contrasts import sum_to_zero
from chirho_mediation.model.design import Design, Piece
from chirho_mediation.model.form import Form
from chirho_mediation.tables.column import Table

INTERCEPT = "Intercept"


def own_scale(form: Form, table: Table) -> tuple[list[str], np.ndarray]:
    """Return names such as `age`, `town[west]` and `arm:dose`, and the map [names, size] from `theta` to them.

    With a categorical response each name is prefixed by a level, which is compared with the first.
    """
    rows: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(form.design.width))
    for position, pieces in enumerate(form.design.products):
        for parts in product(*(_expand(form.design, piece, table) for piece in pieces)):
            name = ":".join(label for label, _ in parts if label) or INTERCEPT
            same = next((known for known in rows if same_term(known, name)), name) if ":" in name else name
            rows[same][position] += prod(weight for _, weight in parts)
    names, matrix = list(rows), np.array(list(rows.values()))
    if form.family_name == "categorical":
        coding, label = sum_to_zero(len(form.support)), table[form.column].label
        names = [f"{label(level)}/{name}" for level in form.support[1:] for name in names]
        matrix = np.kron(coding[1:] - coding[0], matrix)
    return names, np.pad(matrix, ((0, 0), (0, form.fitted_size - form.coefficients)))


def same_term(first: str, second: str) -> bool:
    return sorted(first.split(":")) == sorted(second.split(":"))


def _expand(design: Design, piece: Piece, table: Table) -> list[tuple[str, float]]:
    """Write one coded column as a sum of raw ones. The empty label is the constant."""
    position, reduced, column = piece
    factor = design.factors[position]
    if not factor.levels:
        return [(factor.label, 1 / factor.scale), *([("", -factor.centre / factor.scale)] if reduced else [])]
    labels = [f"{factor.label}[{table[factor.columns[0]].label(level)}]" for level in factor.levels]
    if not reduced:
        return [(labels[column], 1.0)]
    first, *others = sum_to_zero(len(labels))[:, column]
    return [("", first), *((label, weight - first) for label, weight in zip(labels[1:], others, strict=True))]


def parameter_draws(form: Form, table: Table, theta: Tensor) -> dict[str, np.ndarray]:
    """Return the draws of the coefficients, of the family's other parameters, and of the cluster effects' sds."""
    names, matrix = own_scale(form, table)
    found = dict(zip(names, matrix @ theta[:, : form.fitted_size].cpu().numpy().T, strict=True))
    extras = (
        [f"sd[{table[form.treatment].label(arm)}]" for arm in form.arms]
        if form.treatment
        else form.extra_names
    )
    found |= zip(extras, form.split(theta)[1].exp().cpu().numpy().T, strict=True)
    if form.by_cluster:
        varying = replace(form, design=form.by_cluster, by_cluster=None)
        names, matrix = own_scale(varying, table)
        scale = matrix[:, : form.cluster_effects] @ form.cluster_scale(theta).cpu().numpy()
        found |= zip(
            (f"sd({name} | cluster)" for name in names), np.linalg.norm(scale, axis=-1).T, strict=True
        )
    return found
