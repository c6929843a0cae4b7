"""Least squares on NumPy arrays. Where columns are collinear, the shortest coefficients are taken."""

import numpy as np

NEGLIGIBLE = 1e-9  # the share of a column's sum of squares that is only rounding


def least_squares(x: np.ndarray, y: np.ndarray, tolerance: float | None = None) -> np.ndarray:
    """Regress y, [rows] or [rows, responses], on x, [rows, columns]. Return [columns] or [columns, responses].

    Many regressions may be stacked, as x [..., rows, columns] and y [..., rows, responses]. Singular values below
    `tolerance` times the largest count as 0. By default, only those that are rounding do.
    """
    if tolerance is None:
        tolerance = max(x.shape[-2:]) * float(np.finfo(float).eps)
    if x.ndim > 2:  # LAPACK's solver takes one matrix at a time
        return np.linalg.pinv(x, tolerance) @ y
    return np.linalg.lstsq(x, y, rcond=tolerance)[0]


def by_normal_equations(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None, tolerance: float | None = None
) -> np.ndarray:
    """The same from X'WX and X'Wy, for one x. With many rows it is several times as fast, but keeps half the digits.

    `weights` is [rows], and `tolerance` applies to the singular values of X'WX.
    """
    weighted = x.T if weights is None else x.T * weights
    return least_squares(weighted @ x, weighted @ y, tolerance)


def whitener(products: np.ndarray) -> np.ndarray:
    """For X'X, [..., width, width], return W such that XW has orthonormal columns, and columns of 0 for the rest."""
    # Scaling the columns to length 1 keeps their units from deciding which are collinear.
    lengths = np.sqrt(np.einsum("...kk->...k", products))[..., None] + 1e-300
    eigenvalues, eigenvectors = np.linalg.eigh(products / lengths / lengths.swapaxes(-1, -2))
    inverse_roots = (eigenvalues > NEGLIGIBLE) / np.sqrt(eigenvalues.clip(min=NEGLIGIBLE))
    return eigenvectors / lengths * inverse_roots[..., None, :]


def orthonormal(x: np.ndarray) -> np.ndarray:
    """Return orthonormal rows, [rank, rows], that span those of `x`, [columns, rows]."""
    combinations = whitener(x @ x.T).T
    return combinations[combinations.any(1)] @ x
