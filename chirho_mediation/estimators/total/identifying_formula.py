"""A total effect by the graph's identifying formula, on a Dirichlet posterior for a table of discrete variables."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.model.chunks import slices
from chirho_mediation.study.graph.expressions import Expression, evaluate
from chirho_mediation.tables.column import Table

MAX_VALUES = 20
MAX_CELLS = 20_000


def means_by_formula(
    formula: Expression,
    table: Table,
    outcome: str,
    scores: np.ndarray,
    settings: Sequence[Mapping[str, int]],
    treatment: tuple[str, int],
    draws: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws, and how far each quantity depends on empty cells, [quantities, draws] and [quantities].

    The quantities are the mean of the outcome's `scores` under each setting of the formula's symbols, then its
    observed mean among the rows with the given treatment value, their share, and its observed mean in the others.
    """
    columns = list(table.columns.values())
    shape = [len(column.distinct) for column in columns]
    if max(shape) > MAX_VALUES or prod(shape) > MAX_CELLS:
        raise DataError(
            f"the general formula is estimated for discrete variables only, with at most {MAX_VALUES} values each and "
            f"{MAX_CELLS:,} combinations, but these have "
            f"{listing(f'{c.name}: {n:,}' for c, n in zip(columns, shape, strict=True))}"
        )
    axes = {column.name: position - len(columns) for position, column in enumerate(columns)}
    counts = np.zeros(shape)
    np.add.at(counts, tuple(np.searchsorted(column.distinct, column.values) for column in columns), 1)
    weight = scores.reshape(-1, *[1] * (-axes[outcome] - 1))
    is_treated = (np.arange(shape[axes[treatment[0]]]) == treatment[1]).reshape(
        -1, *[1] * (-axes[treatment[0]] - 1)
    )

    def quantities(joint: np.ndarray) -> np.ndarray:
        def total(x: np.ndarray) -> np.ndarray:
            return np.broadcast_to(x.sum(tuple(axes.values())), len(joint))

        joint = joint / total(joint).reshape(-1, *[1] * len(shape))
        share = total(joint * is_treated)
        observed = [
            total(joint * is_treated * weight) / share,
            share,
            total(joint * ~is_treated * weight) / (1 - share),
        ]
        return np.array(
            [*(total(evaluate(formula, joint, axes, setting) * weight) for setting in settings), *observed]
        )

    prior = shape[axes[outcome]] ** -1 * min(1, 64 / counts.size)  # a few rows' worth at most
    parts = [
        quantities(rng.standard_gamma(counts + prior, (some.stop - some.start, *shape)) + 1e-100)
        for some in slices(draws, 2**21 // counts.size)
    ]
    return np.concatenate(parts, 1), quantities(
        counts + 1e-9 * rng.standard_exponential((16, *shape)) ** 3
    ).std(1)
