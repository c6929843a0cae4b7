"""Priors that the user states, on the columns' own scale."""

from collections.abc import Mapping
from math import log, log1p, sqrt

import numpy as np

from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.model.coefficients import own_scale, same_term
from chirho_mediation.model.form import Form
from chirho_mediation.model.prior import Prior
from chirho_mediation.spec.options import NormalPrior
from chirho_mediation.tables.column import Table


def with_stated(default: Prior, stated: Mapping[str, NormalPrior], form: Form, table: Table) -> Prior:
    """Give the named parameters their priors, and the others the default prior given those."""
    if not stated:
        return default
    names, matrix = own_scale(form, table)
    coefficients = len(names)
    names += form.extra_names
    matrix = np.vstack([matrix, np.eye(form.size)[form.coefficients : form.coefficients + form.extras]])
    chosen, means, sds = [], [], []
    if form.arms and "sd" in stated:  # it speaks of every arm's
        stated = {name: prior for name, prior in stated.items() if name != "sd"} | dict.fromkeys(
            form.extra_names, stated["sd"]
        )
    for name, prior in stated.items():
        found = [i for i, known in enumerate(names) if same_term(_bare(known), _bare(name))]
        if not found:
            raise OptionError(
                f"priors names {name!r}, which the equation for {form.column!r} lacks; "
                f"{suggestion(name, names, 'parameters')}"
            )
        mean, sd = prior.mean, prior.sd
        if found[0] >= coefficients:  # a positive parameter: the lognormal with this mean and sd
            if mean <= 0:
                raise OptionError(f"the prior mean of {name!r} must be above 0")
            sd = sqrt(log1p((sd / mean) ** 2))
            mean = log(mean) - sd**2 / 2
        chosen.append(found[0])
        means.append(mean)
        sds.append(sd)

    reach = matrix[chosen] @ default.scale  # from the whitened prior to the named parameters
    lengths = np.linalg.norm(reach, axis=1)
    if np.linalg.matrix_rank(reach / lengths[:, None]) < len(chosen):
        raise OptionError(f"the priors for {form.column!r} name one parameter twice, among {listing(stated)}")
    back = np.linalg.pinv(reach / lengths[:, None]) / lengths
    root = default.scale @ np.hstack([np.eye(form.size) - back @ reach, back * sds])
    scale = np.transpose(np.linalg.qr(root.T, mode="r"))
    mean_theta = default.mean + default.scale @ back @ (means - matrix[chosen] @ default.mean)
    # A direction that the data cannot see is no longer blind once the user has spoken about it.
    spoken = np.abs(default.blind @ matrix[chosen].T / lengths).max(1, initial=0.0) > 1e-6
    return Prior(mean_theta, scale * np.sign(np.diag(scale)), default.blind[~spoken])


def _bare(name: str) -> str:
    return name.replace("`", "").replace(" ", "").replace("**", "^")
