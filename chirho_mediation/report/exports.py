"""A fit's parameters on the columns' own scale, as a table and for ArviZ."""

from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.checks.pointwise import complete_rows, log_likelihood
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.path_products import path_table
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import require
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.coefficients import component_draws, parameter_draws
from chirho_mediation.model.user.parameters import PREFIX
from chirho_mediation.numerics.rubin import interval

MAX_POINTWISE = 2 * 10**8


def paths_of(fit: Fit, answer: Answer) -> pd.DataFrame:
    require(fit.analysis, "paths()")
    return path_table(fit, answer)


def parameters(fit: Fit) -> dict[str, dict[str, np.ndarray]]:
    """Return draws by equation and name. A module's are those of its own parameters."""
    require(fit.analysis, "coefficients()")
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


def _figures(fit: Fit, draws: np.ndarray, level: float, is_positive: bool) -> tuple[float, ...]:
    return draws.mean(), draws.std(ddof=1), *interval(draws, level, fit.pooled_imputations, is_positive)


def _is_positive(fit: Fit, equation: str, name: str) -> bool:
    """Whether a parameter is an sd, a shape or the like, and so no coefficient."""
    if equation not in fit.model.regressions:
        return False
    family = fit.model.regressions[equation].equation.family
    logged = [parameter.name for parameter in family.parameters if parameter.link == "log"]
    return name.startswith("sd(") or name.partition("[")[0] in logged


def coefficient_table(fit: Fit, level: float) -> pd.DataFrame:
    rows = [
        (equation, name, *_figures(fit, draws, level, _is_positive(fit, equation, name) and draws.min() > 0))
        for equation, named in parameters(fit).items()
        for name, draws in named.items()
    ]
    return pd.DataFrame(rows, columns=["equation", "parameter", "mean", "sd", "lower", "upper"])


def variance_components(fit: Fit, level: float) -> pd.DataFrame:
    if not fit.model.cluster_effects:
        raise OptionError("this fit has no cluster effects, so it has no variance components")
    rows = [
        (cluster, kind, first, second, *_figures(fit, draws, level, kind == "sd"))
        for cluster, kind, first, second, draws in component_draws(fit.model, fit.table, fit.draws)
    ]
    table = pd.DataFrame(rows, columns=["cluster", "kind", "of", "and", "mean", "sd", "lower", "upper"])
    ends = table.kind == "correlation", ["lower", "upper"]
    table.loc[ends] = table.loc[ends].clip(-1, 1)
    return table


def to_arviz(fit: Fit, answer: Answer) -> Any:
    from arviz_base import from_dict

    require(fit.analysis, "to_arviz()")
    named = {
        f"{equation}: {name}": draws
        for equation, part in parameters(fit).items()
        for name, draws in part.items()
    }
    groups = {"parameter": named, "effect": {key: effect.draws for key, effect in answer.effects.items()}}
    posterior = {f"{kind}s": np.stack(list(part.values()), -1)[None] for kind, part in groups.items()}
    rows, tree = complete_rows(fit), {"posterior": posterior}
    dims = {f"{kind}s": [kind] for kind in groups}
    if (
        0 < len(rows) * len(fit.posterior) * len(fit.model.equations) <= MAX_POINTWISE
        and not fit.roles.latent
    ):
        pointwise = {
            f"log_p({name.replace('/', '_')})": x[None] for name, x in log_likelihood(fit, rows).items()
        }
        tree["log_likelihood"], dims = pointwise, dims | {name: ["row"] for name in pointwise}
    return from_dict(
        tree,
        dims=dims,
        coords={**{kind: list(part) for kind, part in groups.items()}, "row": fit.table.places[rows]},
    )
