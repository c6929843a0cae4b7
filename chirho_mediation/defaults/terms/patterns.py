"""A test of an equation's residuals that assumes no shape.

The rows are sorted into cells by one, two or three columns. If the equation is right, the residuals' mean is 0 in each.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from math import sqrt
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.terms.candidates import strongest
from chirho_mediation.defaults.terms.columns import Columns
from chirho_mediation.defaults.terms.working_model import WorkingModel
from chirho_mediation.errors import listing
from chirho_mediation.model.chunks import slices

PATTERN_FALSE_ALARMS = 0.002  # in one equation
MAX_CROSSED = 8  # of more columns, only the strongest are crossed
ROWS_A_CELL = 10
SINGLE_BINS = (8, 32, 128)
MAX_CROSSED_BINS = {2: 8, 3: 4}  # for each of two columns, and of three
MAX_CHUNK_CELLS = 2**20  # cell numbers of rows, at once


class Pattern(NamedTuple):
    equation: str
    columns: tuple[str, ...]
    p_value: float  # with Bonferroni's correction for all that were tried
    is_sizeable: bool  # it could bias an effect by a posterior sd, were it in another equation too

    @property
    def is_fault(self) -> bool:
        return self.is_sizeable and self.p_value < PATTERN_FALSE_ALARMS

    @property
    def message(self) -> str:
        together = " together" if len(self.columns) > 1 else ""
        return (
            f"What the equation for {self.equation} leaves unexplained still varies with {listing(self.columns)}"
            f"{together}, so the effects may be biased. Write that into its formula, or see robustness() for "
            "the multiply robust estimate."
        )


def single_resolutions(rows: int) -> list[int]:
    return [SINGLE_BINS[0], *(count for count in SINGLE_BINS[1:] if count * ROWS_A_CELL <= rows)]


def strongest_pattern(
    equation: str,
    models: Sequence[WorkingModel],
    columns: Columns,
    names: Sequence[str],
    strength: Callable[[str], float],
) -> Pattern | None:
    if not (models and names):
        return None
    rows = len(models[0].scores)
    grids = list(_grids(names, strongest(names, strength, MAX_CROSSED), rows))
    bins = {(name, count): columns.bins(name, count) for crossed, count in grids for name in crossed}
    sizes = {key: int(index.max()) + 1 for key, index in bins.items()}

    def cells_of(crossed: tuple[str, ...], count: int) -> np.ndarray:
        first, *others = crossed
        cells = bins[first, count]
        for name in others:
            cells = cells * sizes[name, count] + bins[name, count]
        return cells

    # Levels that are many for the rows leave too few in each cell.
    grids = [
        grid for grid in grids if np.prod([sizes[name, grid[1]] for name in grid[0]], dtype=float) <= rows
    ]
    found = []
    for chunk in slices(len(grids), MAX_CHUNK_CELLS // rows):
        cells = np.array([cells_of(*grid) for grid in grids[chunk]])
        for model in models:
            test = model.cell_test(cells)
            clearest = int(test.p_value.argmin())
            p_value = min(float(test.p_value[clearest]) * len(grids) * len(models), 1.0)
            excess = float((test.statistic - test.degrees_of_freedom)[clearest])
            found.append((p_value, -excess, grids[chunk][clearest][0]))
    if not found:
        return None
    p_value, shortfall, crossed = min(found)
    return Pattern(equation, crossed, p_value, -shortfall > sqrt(rows))


def _grids(names: Sequence[str], crossed: Sequence[str], rows: int) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield some columns, and the number of bins for each."""
    for count in single_resolutions(rows):
        yield from (((name,), count) for name in names)
    for size, max_bins in MAX_CROSSED_BINS.items():
        count = int(np.clip((rows / ROWS_A_CELL) ** (1 / size), 2, max_bins))
        yield from ((subset, count) for subset in combinations(crossed, size))
