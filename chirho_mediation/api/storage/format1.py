"""Upgrading the tree of a file in format 1. Nothing else in the package knows that format.

There, each equation had one unconstrained vector, `<column>.theta`: its coefficients, the logs of its family's other
parameters, the log sds and the correlations of any cluster effects, and any tables of residuals in the column's units.
A module had `model.theta`. Effects' keys were strings.
"""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch

from chirho_mediation.model.equation import site_prefix
from chirho_mediation.model.families.quantiles import table_means
from chirho_mediation.model.user.program import Program
from chirho_mediation.study.formula.terms import columns_of, quote
from chirho_mediation.study.formula.tokens import substitute

Tree = dict[str, Any]
_TABLE_KNOTS = 33  # in each table of residuals
_OTHER_PARAMETER = {
    "gaussian": "sd",
    "lognormal": "sd",
    "gamma": "shape",
    "weibull": "shape",
    "negative_binomial": "dispersion",
    "ordinal": "gap",
}
_TAKES_AN_ARGUMENT = ("via", "path", "cde", "int_ref", "mean", "effect")


def upgraded(old: Tree, program: Program | None) -> Tree:
    kept = (
        "versions",
        "options",
        "roles",
        "table",
        "source",
        "rows_read",
        "gaps",
        "notes",
        "sampling",
        "imputed",
    )
    fit: Tree = {"sampling": {}, "cluster_effects": {}} | {key: old[key] for key in kept if key in old}
    is_weighted = fit["sampling"].get("weights") is not None
    fit["options"] = fit["options"] | {
        "flexible": False,
        "cluster_effects": "independent",
        "intervals": "robust" if is_weighted else "model",
    }
    for equation in fit["options"]["equations"].values():
        if equation.get("event"):
            equation["family"] = "weibull"  # which was the default
    nodes: list[tuple[str, Tree]] = []
    draws: dict[str, np.ndarray] = {}
    module = None
    for form, prior in old["equations"]:
        nodes += _nodes(form, prior, old, draws)
        if form.get("by_cluster"):
            fit["cluster_effects"][nodes[-2][1]["equation"]["name"]] = old["cluster_effects"][form["column"]]
            fit["sampling"] = fit["sampling"] | {
                "groupings": {old["roles"]["cluster"]: old["sampling"]["clusters"]}
            }
    if program:
        nodes = [("site", _site(form, old)) for form in old["module"]["forms"]]
        module = _module(old, program, draws)
    diagnostics = []
    for check in old["checks"]:
        method = {"method": "bootstrap"} if is_weighted else {"resampled": "largest_weight" in check}
        diagnostics.append({**check, "effective": old["effective"], **method})
    fit["posterior"] = {"draws": draws, "diagnostics": diagnostics, "fitted_on": old["device"]}
    answer = old["answer"]
    columns = old["table"]["columns"]
    labels = [*columns, *(level for column in columns.values() for level in column["levels"])]
    labels += answer["question"].get("worlds") or ()
    bracketed = sorted({label for label in map(str, labels) if "][" in label}, key=len, reverse=True)
    effects = {text: _effect(effect, answer, bracketed) for text, effect in answer["effects"].items()}
    return {"fit": fit, "nodes": nodes, "module": module, "answer": answer | {"effects": effects}}


def _nodes(form: Tree, prior: Tree, old: Tree, draws: dict[str, np.ndarray]) -> Iterator[tuple[str, Tree]]:
    """Yield the equation's nodes, and add their sites to `draws`."""
    name = form["column"]
    family = form["family_name"]
    theta = old["draws"][f"{name}.theta"]
    prefix = site_prefix(name, old["table"]["columns"])
    arms = form.get("arms", ())
    predictors = len(form["support"]) - 1 if family == "categorical" else 1
    start = 0

    def next_site(ending: str, size: int, link: str, prefix: str = prefix) -> Tree:
        """Take the next `size` entries of theta as the draws of a site, and return its prior."""
        nonlocal start
        part = slice(start, start + size)
        start += size
        if not size:
            return {}
        draws[prefix + ending] = np.exp(theta[:, part]) if link == "log" else theta[:, part].copy()
        null_space = prior["blind"][:, part] if ending == "coefficients" and len(prior["blind"]) else None
        return {
            prefix + ending: {
                "mean": prior["mean"][part],
                "scale": prior["scale"][part, part],
                "link": link,
                "null_space": null_space,
            }
        }

    priors = next_site("coefficients", predictors * _width(form["design"]), "identity")
    if family in _OTHER_PARAMETER:
        size = len(form["support"]) - 2 if family == "ordinal" else len(arms) or 1
        priors |= next_site(_OTHER_PARAMETER[family], size, "log")
    varying = []
    if form.get("by_cluster"):
        effects = predictors * _width(form["by_cluster"])
        grouping = old["roles"]["cluster"]
        node = f"{name}|{grouping}"
        pairs = [(row, column) for row in range(effects) for column in range(row)]
        of_cluster = next_site("sd", effects, "log", f"{node}.")
        of_cluster |= next_site("correlation", len(pairs), "identity", f"{node}.")
        if pairs:  # format 1 kept the entries of the Cholesky factor untransformed
            draws[f"{node}.correlation"] = np.arcsinh(draws[f"{node}.correlation"])
        equation = {
            "name": node,
            "prefix": f"{node}.",
            "grouping": grouping,
            "effects": effects,
            "correlated": tuple(pairs),
        }
        varying.append({"grouping": grouping, "node": node, "start": 0, "design": form["by_cluster"]})
        yield "cluster_effects", {"equation": equation, "priors": of_cluster}
    if form.get("observed_noise"):
        tables = theta[:, start:] / draws[f"{prefix}sd"].repeat(_TABLE_KNOTS, 1)
        if _is_read_linearly(name, old):  # the effects then took its mean from the coefficients alone
            tables -= table_means(torch.from_numpy(tables)).numpy().repeat(_TABLE_KNOTS, 1)
        draws[f"{prefix}residuals"] = tables
    kept = {
        key: form[key]
        for key in ("link", "design", "support", "offset", "event", "observed_noise")
        if key in form
    }
    added = {
        "name": name,
        "prefix": prefix,
        "treatment": old["roles"]["treatment"],
        "family": family,
        "arms": arms,
        "varying": varying,
        "formula": _with_linear_treatment(form, old),
        "per_cluster": _is_per_cluster(form, old),
    }
    yield "regression", {"equation": kept | added, "priors": priors}


def _is_read_linearly(name: str, old: Tree) -> bool:
    return all(
        form["family_name"] == "gaussian" and factor["expression"] == ("column", name)
        for form, _ in old["equations"]
        for factor in form["design"]["factors"]
        if name in columns_of(factor["expression"])
    )


def _width(design: Tree) -> int:
    levels = [len(factor["levels"]) for factor in design["factors"]]
    return sum(
        prod(levels[f] - reduced if levels[f] else 1 for f, reduced in term) for term in design["terms"]
    )


def _with_linear_treatment(form: Tree, old: Tree) -> str:
    """Return the formula, with I() around a treatment of a few whole numbers that it took as a straight line.

    Such a treatment now enters by level. The formula in the options is changed too, so that refits agree.
    """
    treatment = old["roles"]["treatment"]
    aliases = old["table"]["aliases"]
    x = old["table"]["columns"][treatment]["values"]
    values = np.unique(x[~np.isnan(x)])
    is_line = any(
        f["expression"] == ("column", treatment) and not f["levels"] for f in form["design"]["factors"]
    )
    written = [
        equation
        for name, equation in old["options"]["equations"].items()
        if aliases.get(name, name) == form["column"] and equation["formula"]
    ]
    if not (written and is_line and 2 < len(values) <= 6 and not (values % 1).any()):
        return form["formula"]
    for equation in (*written, form):
        equation["formula"] = substitute(
            equation["formula"],
            treatment,
            f"I({quote(treatment)})",
            lambda name: aliases.get(name, name),
            in_calls=False,
        )
    return form["formula"]


def _is_per_cluster(form: Tree, old: Tree) -> bool:
    sampling = old.get("sampling", {})
    values = old["table"]["columns"][form["column"]]["values"]
    if sampling.get("clusters") is None or sampling.get("weights") is not None or form.get("by_cluster"):
        return False
    return len(np.unique(np.c_[sampling["clusters"], values], axis=0)) == sampling["clusters"].max() + 1


def _site(form: Tree, old: Tree) -> Tree:
    return {
        "name": form["column"],
        "prefix": site_prefix(form["column"], old["table"]["columns"]),
        "spelling": form["site"],
        "formula": f"module({', '.join(form['parents'])})",
        "family": form["family_name"],
        "reads": form["parents"],
        "earlier": form["earlier"],
        "support": form["support"],
    }


def _module(old: Tree, program: Program, draws: dict[str, np.ndarray]) -> Tree:
    layout = old["module"]["layout"]
    theta = old["draws"]["model.theta"]
    start = 0
    module = {"prior_sds": {}, "shapes": dict(layout["plain"]), "fingerprint": old["module"]["fingerprint"]}
    for name, shape in (layout["plain"] | layout["sampled"]).items():
        free = torch.from_numpy(theta[:, start : start + prod(shape)].reshape(-1, *shape))
        if name in layout["plain"]:
            module["prior_sds"][name] = float(layout["spread"][start])
        elif name in program.priors:  # any other module is refused later
            free = torch.distributions.biject_to(program.priors[name]["fn"].support)(free)
        module["shapes"][name] = tuple(free.shape[1:])
        start += prod(shape)
        draws[f"model.{name}"] = free.reshape(len(theta), -1).contiguous().numpy()
    return module


def _effect(effect: Tree, answer: Tree, bracketed: list[str]) -> Tree:
    """A key was a name, any argument, and then tags for the readout, the dose, the group and the assumption.

    `bracketed` are the names and levels that themselves hold what separates two tags.
    """
    excess, interventional, name, rest = re.fullmatch(
        r"(excess_)?(interventional_)?(\w+)(?:\[(.*)\])?", effect["key"], re.DOTALL
    ).groups()  # type: ignore[union-attr]
    part = "|".join([*map(re.escape, bracketed), r"(?!\]\[)."])
    texts = re.findall(rf"((?:{part})+)(?:\]\[|\Z)", rest or "", re.DOTALL)
    of = texts.pop(0) if name in _TAKES_AN_ARGUMENT else ""
    kinds = []
    if texts and texts[0] in {readout["tag"] for readout in answer["readouts"]}:
        kinds.append("readout")
    if len(answer["contrasts"]) > 1:
        kinds.append("dose")
    question = answer["question"]
    has_groups = (
        len(question.get("at", ())) > 1 or len(question.get("among", ())) > 1 or question.get("subgroups")
    )
    if has_groups and len(texts) > len(kinds):
        kinds.append("comparison" if "between the two" in effect["definition"] else "group")
    kinds += [text.partition("=")[0] for text in texts[len(kinds) :]]
    tags = [{"kind": kind, "text": text} for kind, text in zip(kinds, texts, strict=False)]
    key = {
        "name": name,
        "of": of,
        "interventional": bool(interventional),
        "excess": bool(excess),
        "tags": tags,
    }
    is_excess = question.get("scale", "difference") != "difference" and (
        bool(excess) or name in ("int_ref", "int_med")
    )
    return effect | {"key": key, "is_excess": is_excess}
