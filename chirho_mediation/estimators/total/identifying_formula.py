"""A total effect by the graph's identifying formula, on a Dirichlet posterior for a table of discrete variables."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.model.chunks import slices
from chirho_mediation.study.graph.expressions import Expression, evaluate_on_table
from chirho_mediation.tables.column import Table

MAX_DISCRETE_VALUES = 20
MAX_JOINT_CELLS = 20_000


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
    if max(shape) > MAX_DISCRETE_VALUES or prod(shape) > MAX_JOINT_CELLS:
        sizes = listing(f"{column.name}: {size:,}" for column, size in zip(columns, shape, strict=True))
        raise DataError(
            f"the general formula is estimated for discrete variables only, with at most {MAX_DISCRETE_VALUES} "
            f"values each and {MAX_JOINT_CELLS:,} combinations, but these have {sizes}"
        )
    # Axes are counted from the end, so that the draws can come first.
    axes = {column.name: position - len(columns) for position, column in enumerate(columns)}
    counts = np.zeros(shape)
    np.add.at(counts, tuple(np.searchsorted(column.distinct, column.values) for column in columns), 1)

    def along_axis(name: str, values: np.ndarray) -> np.ndarray:
        """Shape a value for each level of a variable, so that it broadcasts over the table."""
        later_axes = -axes[name] - 1
        return np.expand_dims(values, tuple(range(1, 1 + later_axes)))

    treatment_name, treated_level = treatment
    outcome_scores = along_axis(outcome, scores)
    is_treated = along_axis(treatment_name, np.arange(shape[axes[treatment_name]]) == treated_level)

    def quantities(joint: np.ndarray) -> np.ndarray:
        """From tables of weights, [draws, *shape], compute [quantities, draws]."""

        def total(x: np.ndarray) -> np.ndarray:
            return np.broadcast_to(x.sum(tuple(axes.values())), len(joint))

        joint = joint / total(joint).reshape(-1, *[1] * len(shape))
        means = [
            total(evaluate_on_table(formula, joint, axes, setting) * outcome_scores) for setting in settings
        ]
        share_treated = total(joint * is_treated)
        mean_if_treated = total(joint * is_treated * outcome_scores) / share_treated
        mean_if_not = total(joint * ~is_treated * outcome_scores) / (1 - share_treated)
        return np.array([*means, mean_if_treated, share_treated, mean_if_not])

    # The prior is worth a few rows at most. Gamma draws, once they are normalised, are Dirichlet.
    prior = shape[axes[outcome]] ** -1 * min(1, 64 / counts.size)
    parts = []
    for chunk in slices(draws, 2**21 // counts.size):
        gammas = rng.standard_gamma(counts + prior, (chunk.stop - chunk.start, *shape))
        parts.append(quantities(gammas + 1e-100))

    # Tiny uneven counts in every cell move only the quantities that rest on empty cells.
    jittered = counts + 1e-9 * rng.standard_exponential((16, *shape)) ** 3
    return np.concatenate(parts, 1), quantities(jittered).std(1)
