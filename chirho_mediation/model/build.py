"""From equations and a table to the structural model and the blocks that fit it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import DataError, listing
from chirho_mediation.families import family_for
from chirho_mediation.families.base import Family
from chirho_mediation.model.block import Block
from chirho_mediation.model.chunks import slices
from chirho_mediation.model.design import build_design
from chirho_mediation.model.domains import check_domains
from chirho_mediation.model.likelihood import GaussianLikelihood, Likelihood, RowLikelihood
from chirho_mediation.model.mechanism import Form, Mechanism
from chirho_mediation.model.prior import RANK_TOLERANCE, default_prior, outlier_weights
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.spec.equations import Equation
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.patterns import equal_rows

MAX_PARAMETERS = 2_000
EXACT = 1e-5  # residual sd over the response's sd: below this, only rounding is left


def build_model(
    equations: Sequence[Equation], treatment: str, table: Table, device: torch.device
) -> tuple[StructuralModel, list[Block]]:
    forms = {equation.column: _form(equation, table) for equation in equations}
    check_domains(forms, table)
    blocks = [_block(form, table, device) for form in forms.values()]
    return StructuralModel(treatment, [block.mechanisms[0] for block in blocks]).to(device), blocks


def _form(equation: Equation, table: Table) -> Form:
    column = table[equation.column]
    if len(column.distinct) < 2:
        raise DataError(
            f"{column.name!r} has {column.describe_values()} only, in the rows used; "
            "a mediator or an outcome must vary"
        )
    family = family_for(column.name, equation.family, equation.link, len(column.distinct))
    _check_support(family, equation.column, table)
    design = build_design(equation.formula.terms, table, column.name)
    support = tuple(column.distinct.tolist()) if family.has_levels else ()
    form = Form(column.name, equation.formula.text, family.name, family.link, design, support)
    if form.size > MAX_PARAMETERS:
        raise DataError(
            f"the equation for {column.name!r} has {form.size:,} parameters, past the limit of "
            f"{MAX_PARAMETERS:,}; group its levels or drop terms"
        )
    return form


def _check_support(family: Family, name: str, table: Table) -> None:
    column = table[name]
    takes = f"the {family.name} family takes {family.accepts}"
    if column.kind == "text" and not family.has_levels:
        raise DataError(f"{takes}, but {name!r} has {column.describe_values()}; choose a family with levels")
    rows = np.flatnonzero(~column.gaps)
    y = column.values[rows]
    fits = family.supports(np.searchsorted(column.distinct, y) if family.has_levels else y)
    if not fits.all():
        row = rows[np.argmin(fits)]
        raise DataError(
            f"{takes}, but {name!r} is {column.label(column.values[row])} on {table.place(row)}; "
            "correct the value or choose another family"
        )


def _block(form: Form, table: Table, device: torch.device) -> Block:
    names = (form.column, *form.parents)
    example, pattern = equal_rows((table[name].values for name in names), len(table))
    values = {name: torch.from_numpy(table[name].values[example]) for name in names}
    matrix, y = form.design.matrix(values), form.position(values[form.column])
    counts = torch.from_numpy(np.bincount(pattern).astype(float))

    width, rows = form.design.width, len(table)
    root = _root(matrix, y, counts)
    solved = np.linalg.lstsq(root[:, :width], root[:, width:], rcond=RANK_TOLERANCE)
    constant, least_squares = solved[0].T
    observed = y.numpy()[pattern]
    residual_sd = np.linalg.norm(root[:, :width] @ least_squares - root[:, -1]) / np.sqrt(rows)
    if residual_sd < EXACT * observed.std():
        _refuse_exact(form, least_squares / observed.std(), rows, int(solved[2]))

    defaults = form.family.defaults(observed)
    separable = form.family.link != "identity"
    bulk = outlier_weights(form.design, values) if separable else None
    prior_root = root if bulk is None else _root(matrix, y, counts * bulk)
    prior = default_prior(form.design, prior_root[:, :width] / np.sqrt(rows), constant, defaults, separable)
    likelihood: Likelihood
    if form.family.name == "gaussian":
        likelihood = GaussianLikelihood(torch.tensor(np.delete(root, width, axis=1), device=device), rows)
        start = np.append(least_squares, np.log(residual_sd))
    else:
        likelihood = RowLikelihood(form, matrix.to(device), y.to(device), counts.to(device))
        start = prior.mean
    return Block([Mechanism(form, prior)], likelihood, torch.tensor(start, device=device))


def _root(matrix: Tensor, y: Tensor, counts: Tensor) -> np.ndarray:
    """Return the triangular factor of [X 1 y], with each row counted `counts` times."""
    roots = []
    for rows in slices(len(y), max(8192, 8 * matrix.shape[1])):
        part = torch.column_stack([matrix[rows], torch.ones_like(y[rows]), y[rows]])
        roots.append(torch.linalg.qr(part * counts[rows, None].sqrt(), mode="r").R)
    return torch.linalg.qr(torch.cat(roots), mode="r").R.numpy()


def _refuse_exact(form: Form, coefficients: np.ndarray, rows: int, rank: int) -> None:
    if rows <= rank:
        raise DataError(
            f"the equation for {form.column!r} has {form.design.width} coefficients and only {rows} rows; "
            "use fewer terms or more rows"
        )
    design = form.design
    used = [pieces for pieces, c in zip(design.products, coefficients, strict=True) if abs(c) > 1e-3]
    names = dict.fromkeys(name for pieces in used for f, _, _ in pieces for name in design.factors[f].columns)
    raise DataError(
        f"{form.column!r} is an exact function of {listing(names)}, so it has no variation of its own to "
        "explain. Leave out any column that was computed from it, or that it was computed from"
    )
