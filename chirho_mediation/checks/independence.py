"""Testing the independencies that a graph implies."""

from collections.abc import Sequence
from itertools import combinations, islice

import numpy as np
import pandas as pd

from chirho_mediation.numerics.regressions import linear, sampled_rows, with_constant
from chirho_mediation.numerics.score_test import joint_test
from chirho_mediation.study.graph.dag import Graph
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.patterns import equal_rows

# Each pair costs two regressions, so their number and their rows are limited.
MAX_PAIRS = 300
MAX_ROWS_PER_PAIR = 20_000
GRAPH_FALSE_ALARMS = 0.01  # for all the tests together


def independence_tests(table: Table, names: Sequence[str], graph: Graph, cluster: str | None) -> pd.DataFrame:
    """Test each pair of these variables that the graph separates, with Holm's correction."""
    rows = []
    non_adjacent = (pair for pair in combinations(names, 2) if pair[0] not in graph.parents[pair[1]])
    for first, second in islice(non_adjacent, MAX_PAIRS):
        given = graph.separator([first], [second], set(names) - {first, second})
        if given is not None:
            rows.append((first, second, ", ".join(given), _p_value(table, first, second, given, cluster)))
    tests = pd.DataFrame(rows, columns=["first", "second", "given", "p_value"])
    tests = tests.sort_values("p_value", ignore_index=True)
    adjusted = tests.p_value * (len(tests) - tests.index)
    return tests.assign(fails=(adjusted < GRAPH_FALSE_ALARMS).cummin().astype(bool))


def _p_value(table: Table, first: str, second: str, given: list[str], cluster: str | None) -> float:
    """Regress both on the rest, and test whether their residuals' products average 0."""
    needed = [first, second, *given]
    if cluster:
        needed.append(cluster)
    rows = sampled_rows(table.observed(needed), MAX_ROWS_PER_PAIR)
    if len(rows) < 20:
        return np.nan
    example, cell = equal_rows((table[name].values[rows] for name in given), len(rows))
    design = coded(table, given, rows)
    if len(example) <= min(len(rows) / 10, 100):  # few combinations of values: each gets its own mean
        design = (cell[:, None] == np.arange(len(example))).astype(float)
    elif design.shape[1] ** 2 <= min(len(rows) / 10, 200):  # few columns: add curves and products
        interactions = (design[:, :, None] * design[:, None]).reshape(len(rows), -1)
        design = np.hstack([design, np.tanh(design), design**3, interactions])
    design = with_constant(design)

    def residuals(name: str) -> np.ndarray:
        y = coded(table, [name], rows)[:, :10]
        return y - design @ linear(design, y, np.ones(len(rows)))

    products = pd.DataFrame(
        (residuals(first)[:, :, None] * residuals(second)[:, None]).reshape(len(rows), -1)
    )
    if cluster:
        products = products.groupby(table[cluster].values[rows]).sum()
    return p_of_zero_mean(products.to_numpy())


def p_of_zero_mean(terms: np.ndarray) -> float:
    """A score test that the columns of [independent units, any] average 0, with their empirical variance."""
    covariance = terms.T @ terms
    negligible = max(1e-10 * np.linalg.norm(covariance, 2), 1e-20)  # terms that are all rounding show nothing
    return float(joint_test(terms.sum(0), covariance, covariance, negligible).p_value)
