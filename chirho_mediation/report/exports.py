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

MAX_LOG_LIKELIHOOD_VALUES = 2 * 10**8  # rows x draws x equations, which take 1.6 GB as doubles


def paths_of(fit: Fit, answer: Answer) -> pd.DataFrame:
    require(fit.analysis, "paths()")
    return path_table(fit, answer)


def parameters(fit: Fit) -> dict[str, dict[str, np.ndarray]]:
    """Return draws by equation and name. A module's are those of its own parameters."""
    require(fit.analysis, "coefficients()")
    model = fit.model
    draws = fit.draws
    if model.regressions:
        return {name: parameter_draws(model, name, fit.table, draws) for name in model.regressions}
    shapes = model.nodes[fit.roles.outcome].shared.shapes
    by_entry = {}
    for name, shape in shapes.items():
        entries = draws[PREFIX + name].cpu().numpy().T
        for index, entry in zip(np.ndindex(shape), entries, strict=True):
            subscript = str(list(index)) if index else ""
            by_entry[name + subscript] = entry
    return {"model": by_entry}


def summary_of(fit: Fit, draws: np.ndarray, level: float, is_positive: bool) -> tuple[float, ...]:
    """Return the mean, the sd and the interval's limits."""
    lower, upper = interval(draws, level, fit.pooled_imputations, is_positive)
    return draws.mean(), draws.std(ddof=1), lower, upper


def _is_positive(fit: Fit, equation: str, name: str) -> bool:
    """Whether a parameter is an sd, a shape or the like, and so no coefficient."""
    if equation not in fit.model.regressions:
        return False
    family = fit.model.regressions[equation].equation.family
    logged = [parameter.name for parameter in family.parameters if parameter.link == "log"]
    return name.startswith("sd(") or name.partition("[")[0] in logged


def coefficient_table(fit: Fit, level: float) -> pd.DataFrame:
    rows = []
    for equation, by_name in parameters(fit).items():
        for name, draws in by_name.items():
            is_positive = _is_positive(fit, equation, name) and draws.min() > 0
            rows.append((equation, name, *summary_of(fit, draws, level, is_positive)))
    return pd.DataFrame(rows, columns=["equation", "parameter", "mean", "sd", "lower", "upper"])


def variance_components(fit: Fit, level: float) -> pd.DataFrame:
    if not fit.model.cluster_effects:
        raise OptionError("this fit has no cluster effects, so it has no variance components")
    rows = [
        (cluster, kind, first, second, *summary_of(fit, draws, level, kind == "sd"))
        for cluster, kind, first, second, draws in component_draws(fit.model, fit.table, fit.draws)
    ]
    table = pd.DataFrame(rows, columns=["cluster", "kind", "of", "and", "mean", "sd", "lower", "upper"])
    is_correlation = table.kind == "correlation"
    limits = ["lower", "upper"]
    table.loc[is_correlation, limits] = table.loc[is_correlation, limits].clip(-1, 1)
    return table


def to_arviz(fit: Fit, answer: Answer) -> Any:
    from arviz_base import from_dict

    require(fit.analysis, "to_arviz()")
    by_parameter = {
        f"{equation}: {name}": draws
        for equation, by_name in parameters(fit).items()
        for name, draws in by_name.items()
    }
    by_effect = {key: effect.draws for key, effect in answer.effects.items()}
    # ArviZ expects [chains, draws, ...], and all our draws count as one chain.
    posterior = {
        "parameters": np.stack(list(by_parameter.values()), -1)[None],
        "effects": np.stack(list(by_effect.values()), -1)[None],
    }
    tree = {"posterior": posterior}
    dims = {"parameters": ["parameter"], "effects": ["effect"]}

    rows = complete_rows(fit)
    value_count = len(rows) * len(fit.posterior) * len(fit.model.equations)
    if 0 < value_count <= MAX_LOG_LIKELIHOOD_VALUES and not fit.roles.latent:
        tree["log_likelihood"] = {}
        for name, values in log_likelihood(fit, rows).items():
            # A slash would be read as a path in the tree.
            variable = f"log_p({name.replace('/', '_')})"
            tree["log_likelihood"][variable] = values[None]
            dims[variable] = ["row"]
    coords = {"parameter": list(by_parameter), "effect": list(by_effect), "row": fit.table.places[rows]}
    return from_dict(tree, dims=dims, coords=coords)
