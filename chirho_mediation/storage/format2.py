"""Reading format 2, whose likelihood weighed the gaps by equations of their own and by mixed noise.

The draws stay as they were saved, and so do the values that filled the gaps. A refit fills them afresh.
"""

from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, softmax

from chirho_mediation.families.quantiles import SCORES, table_means

Tree = dict[str, Any]
_GRID = np.linspace(-12, 12, 481)  # of standardised noise


def upgraded(old: Tree) -> Tree:
    fit, nodes = old["fit"], []
    draws = dict(fit["posterior"]["draws"])
    for kind, node in old["nodes"]:
        if kind == "cluster_mean":
            node = node | {"mediator": _equation(node["mediator"], fit)}
        elif kind == "regression":
            saved, site = node["equation"], node["equation"]["prefix"] + "mixture"
            if saved.get("for_gaps") and not saved.get("latent"):
                continue
            equation = _equation(saved, fit)
            if equation.get("observed_noise") and not saved.get("observed_noise"):
                draws[saved["prefix"] + "residuals"] = np.tile(
                    _quantiles(draws[site]), len(saved["arms"]) or 1
                )
            node = {
                "equation": equation,
                "priors": {name: x for name, x in node["priors"].items() if name != site},
            }
        nodes.append((kind, node))
    return old | {"fit": fit | {"posterior": fit["posterior"] | {"draws": draws}}, "nodes": nodes}


def _equation(saved: Tree, fit: Tree) -> Tree:
    """A mediator's mixed noise becomes a table of quantiles. No effect depends on the shape of the outcome's."""
    equation = {key: value for key, value in saved.items() if key not in ("scores", "mixture", "min_sd")}
    if saved.get("mixture") and saved["name"] != fit["roles"]["outcome"]:
        equation["observed_noise"] = True
    return equation


def _quantiles(shapes: np.ndarray) -> np.ndarray:
    """A shape has, for two normal components against a first, the log odds, the shifts and the log sd ratios."""
    log_odds, means, log_sds = np.pad(shapes.reshape(-1, 3, 2), ((0, 0), (0, 0), (1, 0))).swapaxes(0, 1)
    tables = []
    for weights, mean, sd in zip(softmax(log_odds, -1), means, np.exp(log_sds), strict=True):
        mean = mean - weights @ mean
        spread = np.sqrt(weights @ (mean**2 + sd**2))
        tables.append(np.interp(ndtr(SCORES), ndtr((spread * _GRID[:, None] - mean) / sd) @ weights, _GRID))
    quantiles = torch.from_numpy(np.array(tables))
    return (quantiles - table_means(quantiles)).numpy()
