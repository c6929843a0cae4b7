"""Reading format 2, whose likelihood integrated the gaps out, with extra equations and mixtures of normal noise.

The draws stay as they were saved, and so do the values that filled the gaps. A refit fills them afresh. The options,
the rows read and all notes were part of the fit, and a note or a key had all its parts in one text.
"""

from itertools import permutations
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, softmax

from chirho_mediation.model.families.quantiles import SCORES, table_means

Tree = dict[str, Any]
_GRID = np.linspace(-12, 12, 481)  # of standardised noise
_MAX_COMPARED = 4  # mediators or blocks: of more, no differences were given
_OF_THE_ANALYSIS = ("options", "rows_read", "gaps", "source", "notes")
_ON_EQUATIONS = ("covariate_unused", "mediator_unused", "terms_added", "levels_coded")
_FINDINGS = (
    *("arm_means", "extreme_weights", "sparse_prior", "graph_contradicted", "graph_untested"),
    *("poor_overlap", "curvature", "interaction", "varying_slopes", "within_between"),
)


def upgraded(old: Tree) -> Tree:
    fit = old["fit"]
    nodes = []
    draws = dict(fit["posterior"]["draws"])
    for kind, node in old["nodes"]:
        if kind == "cluster_mean":
            node = node | {"mediator": _equation(node["mediator"], fit)}
        elif kind == "regression":
            saved = node["equation"]
            site = saved["prefix"] + "mixture"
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
    notes = list(map(_note, fit["notes"]))
    kept = {key: value for key, value in fit.items() if key not in _OF_THE_ANALYSIS}
    kept["posterior"] = fit["posterior"] | {"draws": draws}
    kept["findings"] = [note for note in notes if note["code"] in _FINDINGS]
    analysis = {
        "estimator": _estimator(old),
        "rows_read": fit["rows_read"],
        "gaps": fit["gaps"],
        "source": fit.get("source"),
        "study_notes": [note for note in notes if note["code"] not in (*_ON_EQUATIONS, *_FINDINGS)],
        "notes": [note for note in notes if note["code"] in _ON_EQUATIONS],
        "identification": None,
    }
    return {
        "options": fit["options"],
        "analysis": _with_notes_of_tables(analysis, "source"),
        "fit": _with_notes_of_tables(kept, "table"),
        "nodes": nodes,
        "reduced_form": None,
        "module": old["module"],
        "answer": _answer(old["answer"], fit["roles"]),
    }


def _estimator(old: Tree) -> str:
    fit = old["fit"]
    if old["module"]:
        return "network" if "means" in fit["posterior"]["draws"] else "module"
    if fit["roles"].get("pooled"):
        return "sparse"
    return "multiply_robust" if fit["options"].get("estimator") == "multiply_robust" else "equations"


def _note(saved: Tree) -> Tree:
    finding, _, fix = saved["message"].partition(" To fix them as they are, write ")
    return {"code": saved["code"], "finding": finding, "fix": fix.removesuffix(".")}


def _with_notes_of_tables(tree: Tree, key: str) -> Tree:
    table = tree[key]
    if table is None:
        return tree
    notes = list(map(_note, table.get("notes", ())))
    return tree | {key: table | {"notes": notes}}


def _answer(saved: Tree, roles: Tree) -> Tree:
    """A difference between two mediators had both names in the key's `of`, as "a vs b". The second is now `versus`."""
    routes = [*roles.get("blocks", ()), *(roles.get("pooled") or roles["mediators"])]
    pairs = {}
    if any(" vs " in effect["key"]["of"] for effect in saved["effects"].values()):
        in_blocks = {name for members in roles.get("blocks", {}).values() for name in members}
        compared = [name for name in routes if name not in in_blocks][:_MAX_COMPARED]
        pairs = {
            f"{first} vs {second}": {"of": first, "versus": second}
            for first, second in permutations(compared, 2)
        }
    effects = {}
    for text, effect in saved["effects"].items():
        key = effect["key"]
        is_difference = key["name"] in ("via", "path") and key["of"] in pairs
        effects[text] = effect | {"key": key | pairs[key["of"]]} if is_difference else effect
    return saved | {"effects": effects, "notes": list(map(_note, saved["notes"]))}


def _equation(saved: Tree, fit: Tree) -> Tree:
    """A mediator's mixed noise becomes a table of quantiles. No effect depends on the shape of the outcome's."""
    equation = {key: value for key, value in saved.items() if key not in ("scores", "mixture", "min_sd")}
    if saved.get("mixture") and saved["name"] != fit["roles"]["outcome"]:
        equation["observed_noise"] = True
    return equation


def _quantiles(shapes: np.ndarray) -> np.ndarray:
    """Map mixtures of three normals, [draws, 6], to centred quantiles of the standardised noise, [draws, knots].

    Each has the log odds, the shifts and the log sd ratios of its second and third component against the first.
    """
    log_odds, means, log_sds = np.pad(shapes.reshape(-1, 3, 2), ((0, 0), (0, 0), (1, 0))).swapaxes(0, 1)
    tables = []
    for weights, mean, sd in zip(softmax(log_odds, -1), means, np.exp(log_sds), strict=True):
        mean = mean - weights @ mean
        spread = np.sqrt(weights @ (mean**2 + sd**2))
        tables.append(np.interp(ndtr(SCORES), ndtr((spread * _GRID[:, None] - mean) / sd) @ weights, _GRID))
    quantiles = torch.from_numpy(np.array(tables))
    return (quantiles - table_means(quantiles)).numpy()
