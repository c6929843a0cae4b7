"""Normal densities in a few coordinates, with an entry for each row and particle.

The coordinates are too few for batched matrix routines to pay, and most entries are absent or the same in every row.
So a form is a dictionary of tensors that broadcast: {(i, j): a} with i <= j stands for exp(-sum of a x_i x_j / 2),
over both orders of each pair, where coordinate `ONE` is always 1.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import combinations_with_replacement
from math import inf
from operator import add
from typing import NamedTuple

from torch import Tensor

from chirho_mediation.model.families.normal import HALF_LOG_TAU

ONE = -1
MAX_PRECISION = 1e10  # of a coordinate. Past it, a sweep's rounding errors could pass for a very high density
Form = Mapping[tuple[int, int], Tensor]


def total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(add, terms)


def square(residual: Mapping[int, Tensor], constant: Tensor) -> Form:
    """Return exp(constant - residual^2 / 2), for a residual that is a sum of coordinates."""
    form = {(i, j): residual[i] * residual[j] for i, j in combinations_with_replacement(sorted(residual), 2)}
    return form | {(ONE, ONE): form[ONE, ONE] - 2 * constant}


def product(forms: Iterable[Form]) -> Form:
    sums: dict[tuple[int, int], Tensor] = {}
    for form in forms:
        for pair, entry in form.items():
            sums[pair] = sums[pair] + entry if pair in sums else entry
    return sums


def log_value(form: Form, x: Mapping[int, Tensor]) -> Tensor:
    """Nest the products, as Horner's rule does, since each is a pass over all points."""
    value = -0.5 * form.get((ONE, ONE), next(iter(form.values())).new_zeros(()))
    for i in x:
        slope = form[ONE, i].addcmul(0.5 * form[i, i], x[i])
        for j in x:
            if j < i:
                slope = slope.addcmul(form[j, i], x[j])
        value = value.addcmul(slope, x[i], value=-1)
    return value


class Integral(NamedTuple):
    log_total: Tensor
    mean: Sequence[Tensor]
    covariance: Sequence[Sequence[Tensor]]

    @classmethod
    def of(cls, form: Form, size: int) -> "Integral":
        """Sweep each coordinate in turn, which leaves minus the inverse and the regression on `ONE`."""
        zero = form[0, 0].new_zeros(())
        every = range(ONE, size)
        a = {pair: form.get(pair, zero) for pair in combinations_with_replacement(every, 2)}
        sharpest = reduce(Tensor.maximum, (a[k, k] for k in range(size)))
        log_volume = (zero + size * HALF_LOG_TAU).where(sharpest < MAX_PRECISION, -inf)
        for k in range(size):
            pivot = a[k, k]
            row = {i: a[min(i, k), max(i, k)] for i in every if i != k}
            log_volume = log_volume - 0.5 * pivot.log()
            column = {i: x / pivot for i, x in row.items()}
            for i, j in combinations_with_replacement(row, 2):
                a[i, j] = a[i, j].addcmul(row[i], column[j], value=-1)
            a |= {(min(i, k), max(i, k)): x for i, x in column.items()} | {(k, k): -1 / pivot}
        return cls(
            log_volume - 0.5 * a[ONE, ONE],
            [-a[ONE, j] for j in range(size)],
            [[-a[min(i, j), max(i, j)] for j in range(size)] for i in range(size)],
        )

    def factor(self, coordinates: Sequence[int]) -> list[list[Tensor]]:
        """Return the rows of the Cholesky factor of some coordinates' covariance."""
        rows: list[list[Tensor]] = []
        for number, i in enumerate(coordinates):
            row: list[Tensor] = []
            rows.append(row)
            for other, j in enumerate(coordinates[: number + 1]):
                rest = self.covariance[i][j] - sum(a * b for a, b in zip(row, rows[other], strict=False))
                row.append(rest.clamp(min=1e-300).sqrt() if i == j else rest / rows[other][other])
        return rows

    def at(
        self, coordinates: Sequence[int], factor: list[list[Tensor]], z: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Map standard normal values to those coordinates."""
        x = {}
        for i, row in zip(coordinates, factor, strict=True):
            x[i] = self.mean[i]
            for entry, standard in zip(row, z, strict=False):
                x[i] = x[i].addcmul(entry, standard)
        return x
