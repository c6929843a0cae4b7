"""Priors that the user states, on the columns' own scale."""

from collections.abc import Mapping
from math import log, log1p, sqrt

import numpy as np

from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.model.coefficients import entry_names, raw_scale, same_term
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.prior import Prior
from chirho_mediation.study.equation_options import NormalPrior
from chirho_mediation.tables.column import Table


def with_stated(
    priors: dict[str, Prior], stated: Mapping[str, NormalPrior], equation: FormulaEquation, table: Table
) -> dict[str, Prior]:
    """Give the named parameters their priors, and the others the default prior given those."""
    if not stated:
        return priors
    names, matrix = raw_scale(equation.design, equation, table)
    # What each name speaks of: a site, and some combinations of its entries. `sd` speaks of every arm's.
    known = {
        name: (equation.site("coefficients"), row[None]) for name, row in zip(names, matrix, strict=True)
    }
    if equation.zero:
        names, matrix = raw_scale(equation.zero, equation, table)
        known |= {
            f"zero/{name}": (equation.site("zero"), row[None])
            for name, row in zip(names, matrix, strict=True)
        }
    for parameter in equation.family.parameters:
        site = equation.site(parameter.name)
        if site not in priors:
            continue
        eye = np.eye(len(priors[site].mean))
        for name, row in zip(entry_names(parameter, equation, table, len(eye)), eye, strict=True):
            known[name] = site, row[None]
        if not parameter.is_vector:
            known[parameter.name] = site, eye
    by_site: dict[str, list[tuple[np.ndarray, float, float]]] = {}
    for name, prior in stated.items():
        matches = [known[other] for other in known if same_term(_bare(other), _bare(name))]
        if not matches:
            raise OptionError(
                f"priors names {name!r}, which the equation for {equation.name!r} lacks; "
                f"{suggestion(name, known, 'parameters')}"
            )
        site, rows = matches[0]
        mean = prior.mean
        sd = prior.sd
        if priors[site].link == "log":  # the lognormal with this mean and sd
            if mean <= 0:
                raise OptionError(f"the prior mean of {name!r} must be above 0")
            sd = sqrt(log1p((sd / mean) ** 2))
            mean = log(mean) - sd**2 / 2
        by_site.setdefault(site, []).extend((row, mean, sd) for row in rows)
    try:
        return priors | {
            site: _given(priors[site], *map(np.array, zip(*part, strict=True)))
            for site, part in by_site.items()
        }
    except np.linalg.LinAlgError:
        raise OptionError(
            f"the priors for {equation.name!r} name one parameter twice, among {listing(stated)}"
        ) from None


def _given(default: Prior, combinations: np.ndarray, means: np.ndarray, sds: np.ndarray) -> Prior:
    """Give some combinations of the entries, [named, size], independent normal priors, and keep the rest given them."""
    loadings = combinations @ default.scale  # from the whitened prior to the named parameters
    lengths = np.linalg.norm(loadings, axis=1)
    if np.linalg.matrix_rank(loadings / lengths[:, None]) < len(loadings):
        raise np.linalg.LinAlgError
    inverse = np.linalg.pinv(loadings / lengths[:, None]) / lengths
    factor = default.scale @ np.hstack([np.eye(len(default.mean)) - inverse @ loadings, inverse * sds])
    scale = np.transpose(np.linalg.qr(factor.T, mode="r"))
    mean = default.mean + default.scale @ inverse @ (means - combinations @ default.mean)
    null_space = default.null_space
    # What the data cannot see is no longer arbitrary once the user has spoken of it.
    if null_space is not None:
        null_space = null_space[np.abs(null_space @ combinations.T / lengths).max(1) <= 1e-6]
    return Prior(mean, scale * np.sign(np.diag(scale)), default.link, null_space)


def _bare(name: str) -> str:
    return name.replace("`", "").replace(" ", "").replace("**", "^")
