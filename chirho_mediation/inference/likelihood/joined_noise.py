"""The correlations of parallel mediators' noises as parameters, where a latent variable must be inferred from them.

With all values seen, each equation can be fitted alone. But if two noises go together, one mediator says something of
the other's latent value. Were that ignored, part of the latent one's effect would go to its partner.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from chirho_mediation.inference.likelihood.normal_forms import total
from chirho_mediation.model.joint_noise import parallel_pairs
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.prior import Prior
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.structural import StructuralModel


class Residual(NamedTuple):
    """A normal density, exp(constant - r^2 / 2), whose standardised residual r is linear in some coordinates."""

    slopes: Mapping[int, Tensor]
    constant: Tensor


class Partners(NamedTuple):
    """The earlier mediators that are parallel to one, and the site with a parameter for each of them."""

    names: tuple[str, ...]
    site: str


def joined_partners(model: StructuralModel) -> dict[str, Partners]:
    """List, in causal order, the parallel mediators that are normal and linear, if any touches a latent variable."""
    latent = set(model.latent)
    if not latent:
        return {}
    linear = {
        name
        for name, node in model.regressions.items()
        if node.equation.traits.normal
        and not node.equation.point_masses
        and node.equation.has_predictor_linear_in(latent)
    }
    pairs = [pair for pair in parallel_pairs(model) if linear.issuperset(pair)]
    joined = {name for pair in pairs for name in pair}
    equations = [equation for name, equation in model.equations.items() if name in joined]
    if all(latent.isdisjoint(equation.columns) for equation in equations):
        return {}
    return {
        equation.name: Partners(
            names=tuple(earlier for earlier, later in pairs if later == equation.name),
            site=equation.site("partners"),
        )
        for equation in equations
    }


def with_partner_sites(model: StructuralModel, joined: Mapping[str, Partners]) -> StructuralModel:
    """Give each correlation a standard normal parameter g. For two mediators it is g / sqrt(1 + g^2)."""
    nodes = []
    for name, partners in joined.items():
        size = len(partners.names)
        if size:
            node = model.regressions[name]
            prior = Prior(np.zeros(size), np.eye(size))
            nodes.append(Regression(node.equation, {**node.priors, partners.site: prior}))
    return model.with_nodes(*nodes) if nodes else model


def whitened(
    residuals: Mapping[str, Residual], joined: Mapping[str, Partners], parameters: Parameters
) -> dict[str, Residual]:
    """Return each joined mediator's density given the earlier ones' noises.

    A row of the correlations' Cholesky factor is (g, 1) over its length. For a mediator's own cause, which is no
    partner, g is whatever leaves their noises uncorrelated.
    """
    rows: dict[str, dict[str, Tensor]] = {}
    independent: dict[str, Residual] = {}
    for name, partners in joined.items():
        row: dict[str, Tensor] = {}
        for earlier, its_row in rows.items():
            if earlier in partners.names:
                row[earlier] = parameters[partners.site][..., partners.names.index(earlier)]
            elif row.keys() & its_row.keys():
                row[earlier] = -total(row[key] * its_row[key] for key in row if key in its_row)
        rows[name] = row
        if not row:
            independent[name] = residuals[name]
            continue
        length = (1 + total(g.square() for g in row.values())).sqrt()
        slopes = {i: length * slope for i, slope in residuals[name].slopes.items()}
        for earlier, g in row.items():
            for i, slope in independent[earlier].slopes.items():
                slopes[i] = slopes.get(i, 0.0) - g * slope
        independent[name] = Residual(slopes, residuals[name].constant + length.log())
    return independent
