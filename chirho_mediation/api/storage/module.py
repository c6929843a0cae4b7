"""What is saved of a user's module: its structure and a fingerprint, and never its code."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.user.noise import traits_of, unwrapped
from chirho_mediation.model.user.parameters import ModuleParameters
from chirho_mediation.model.user.program import Program
from chirho_mediation.model.user.site import SiteEquation, SiteNode


def describe_module(fit: Fit) -> dict[str, Any]:
    shared = fit.model.nodes[fit.roles.outcome].shared
    return {"prior_sds": shared.spread, "shapes": shared.shapes, "fingerprint": _fingerprint(fit)}


def site_node(saved: Mapping[str, Any], shared: ModuleParameters, treatment: str) -> SiteNode:
    traits = traits_of(unwrapped(shared.program.sites[saved["spelling"]]["fn"]))
    return SiteNode(SiteEquation(**saved, site_traits=traits), shared, treatment)


def has_shapes(program: Program, saved: Mapping[str, Any], sites: list[str]) -> bool:
    plain = {name: tuple(x.shape) for name, x in program.parameters.items() if name in saved["prior_sds"]}
    sampled = {name: tuple(site["value"].shape) for name, site in program.priors.items()}
    return plain | sampled == saved["shapes"] and set(sites) <= set(program.variables)


def has_fingerprint(fit: Fit, saved: Mapping[str, Any]) -> bool:
    try:
        return np.allclose(_fingerprint(fit), saved["fingerprint"])
    except OptionError:
        return False


def _fingerprint(fit: Fit) -> np.ndarray:
    """The log-likelihood of some rows under one draw, which other code would not match."""
    equations = fit.model.equations
    first_draw = {site: x[:1] for site, x in fit.draws.items()}
    columns = [name for equation in equations.values() for name in equation.columns]
    rows = np.flatnonzero(fit.table.observed(columns))
    values = fit.values(fit.table.columns, rows[:: len(rows) // 50 + 1])
    with isolated():
        log_likelihoods = [fit.model.nodes[name].log_prob(first_draw, values) for name in equations]
        return torch.stack(log_likelihoods).cpu().numpy()
