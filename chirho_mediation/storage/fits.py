"""Saving a fit with its answer, and opening one."""

import os
from pathlib import Path
from typing import Any

from chirho_mediation.errors import StorageError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.cluster_mean import ClusterMean
from chirho_mediation.model.measurement import Item
from chirho_mediation.model.node import Node
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.parameters import ModuleParameters
from chirho_mediation.model.user.program import Program
from chirho_mediation.model.user.site import SiteNode
from chirho_mediation.storage import format1, format2, schema
from chirho_mediation.storage.archive import is_archive, pack, unpack
from chirho_mediation.storage.files import FIT_FILE, write_atomically, write_folder
from chirho_mediation.storage.module import describe_module, has_fingerprint, has_shapes, site_node
from chirho_mediation.worlds.answer import Answer

_OTHER_MODULE = "model is not the module that was fitted: its sites, its parameters or its likelihood differ"


def packed(fit: Fit, answer: Answer) -> bytes:
    return pack(
        {
            "data_sha256": fit.table.digest(),
            "fit": schema.FIT.dump(fit),
            "nodes": list(map(_dump_node, fit.model.nodes.values())),
            "module": None if fit.model.regressions or not fit.has_equations else describe_module(fit),
            "answer": schema.ANSWER.dump(answer),
        }
    )


def _dump_node(node: Node) -> tuple[str, Any]:
    if isinstance(node, SiteNode):
        return "site", schema.SITE.dump(node.equation)
    if isinstance(node, ClusterMean):
        return "cluster_mean", schema.CLUSTER_MEAN.dump(node.equation)
    kind = (
        "cluster_effects"
        if isinstance(node, ClusterEffects)
        else "item"
        if isinstance(node, Item)
        else "regression"
    )
    return kind, schema.NODES[kind].dump(node)


def save_fit(fit: Fit, answer: Answer, path: Path) -> None:
    if os.path.isdir(path):
        write_folder(path, {FIT_FILE: packed(fit, answer)}, fit.digest())
    elif os.path.lexists(path) and not is_archive(path):
        raise StorageError(
            f"{path} exists, and is not a fit that we saved, so it is not overwritten; choose another name"
        )
    else:
        write_atomically({path: packed(fit, answer)}, private=[path])


def load_fit(path: Path, module: object = None) -> tuple[Fit, Answer]:
    path = path / FIT_FILE if os.path.isdir(path) else path
    version, tree = unpack(path)
    if (module is None) != (tree.get("module") is None):
        wanted = (
            "of your own module; pass an instance of it as model="
            if module is None
            else "of equations; leave model out"
        )
        raise StorageError(f"{path} is a fit {wanted}")
    with isolated():
        program = None if module is None else Program(module)
    try:
        if version < 2:
            tree = format1.upgraded(tree, program)
        if version < 3:
            tree = format2.upgraded(tree)
        return _restored(tree, program)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is not a saved fit that this release can read: {error!r:.200}") from error


def _restored(tree: dict[str, Any], program: Program | None) -> tuple[Fit, Answer]:
    fields, module, nodes = schema.FIT.load(tree["fit"]), tree["module"], list[Node]()
    roles, sites = fields["roles"], [saved["spelling"] for kind, saved in tree["nodes"] if kind == "site"]
    if program and not has_shapes(program, module, sites):
        raise StorageError(_OTHER_MODULE)
    shared = program and ModuleParameters(program, module["prior_sds"])
    for kind, saved in tree["nodes"]:
        if shared and kind == "site":
            nodes.append(site_node(schema.SITE.load(saved), shared, roles.treatment))
        elif kind == "cluster_mean":
            equation = schema.CLUSTER_MEAN.load(saved)
            mediator = next(
                n for n in nodes if isinstance(n, Regression) and n.equation.name == equation.mediator.name
            )
            nodes.append(ClusterMean(equation, mediator))
        else:
            nodes.append(schema.NODES[kind].load(saved))
    # It may have been fitted on a GPU.
    fields["options"] = fields["options"].model_copy(update={"device": "auto"})
    fit = Fit(**fields, model=StructuralModel(roles.treatment, nodes, roles.cluster))
    if program and not has_fingerprint(fit, module):
        raise StorageError(_OTHER_MODULE)
    return fit, schema.ANSWER.load(tree["answer"])
