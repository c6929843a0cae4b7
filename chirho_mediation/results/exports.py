"""A fit's parameters on the columns' own scale, as a table and for ArviZ."""

from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.checks.pointwise import complete_rows, log_likelihood
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.coefficients import component_draws, parameter_draws
from chirho_mediation.model.user.parameters import PREFIX
from chirho_mediation.worlds.answer import Answer

MAX_POINTWISE = 2 * 10**8


def parameters(fit: Fit) -> dict[str, dict[str, np.ndarray]]:
    """Return draws by equation and name. A module's are those of its own parameters."""
    fit.need_equations("a table of coefficients")
    model, draws = fit.model, fit.draws
    if model.regressions:
        return {name: parameter_draws(model, name, fit.table, draws) for name in model.regressions}
    shapes = model.nodes[fit.roles.outcome].shared.shapes
    return {
        "model": {
            name + (str(list(index)) if index else ""): entry
            for name, shape in shapes.items()
            for index, entry in zip(np.ndindex(shape), draws[PREFIX + name].cpu().numpy().T, strict=True)
        }
    }


def coefficient_table(fit: Fit, level: float) -> pd.DataFrame:
    tails = [(1 - level) / 2, (1 + level) / 2]
    rows = [
        (equation, name, draws.mean(), draws.std(ddof=1), *np.quantile(draws, tails))
        for equation, named in parameters(fit).items()
        for name, draws in named.items()
    ]
    return pd.DataFrame(rows, columns=["equation", "parameter", "mean", "sd", "lower", "upper"])


def variance_components(fit: Fit, level: float) -> pd.DataFrame:
    if not fit.model.cluster_effects:
        raise OptionError("this fit has no cluster effects, so it has no variance components")
    tails, columns = (
        [(1 - level) / 2, (1 + level) / 2],
        ["cluster", "kind", "of", "and", "mean", "sd", "lower", "upper"],
    )
    rows = [
        (*names, x.mean(), x.std(ddof=1), *np.quantile(x, tails))
        for *names, x in component_draws(fit.model, fit.table, fit.draws)
    ]
    return pd.DataFrame(rows, columns=columns)


def to_arviz(fit: Fit, answer: Answer) -> Any:
    from arviz_base import from_dict

    fit.need_equations("to_arviz")
    if fit.has_means:
        raise OptionError(
            "a network's weights are not a posterior that ArviZ could check; see draws for its effects"
        )
    named = {
        f"{equation}: {name}": draws
        for equation, part in parameters(fit).items()
        for name, draws in part.items()
    }
    groups = {"parameter": named, "effect": {key: effect.draws for key, effect in answer.effects.items()}}
    posterior = {f"{kind}s": np.stack(list(part.values()), -1)[None] for kind, part in groups.items()}
    rows, tree = complete_rows(fit), {"posterior": posterior}
    dims = {f"{kind}s": [kind] for kind in groups}
    if len(rows) * len(fit.posterior) * len(fit.model.equations) <= MAX_POINTWISE and not fit.roles.latent:
        pointwise = {
            f"log_p({name.replace('/', '_')})": x[None] for name, x in log_likelihood(fit, rows).items()
        }
        tree["log_likelihood"], dims = pointwise, dims | {name: ["row"] for name in pointwise}
    return from_dict(
        tree,
        dims=dims,
        coords={**{kind: list(part) for kind, part in groups.items()}, "row": fit.table.places[rows]},
    )
