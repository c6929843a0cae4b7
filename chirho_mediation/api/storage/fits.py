"""Saving a fit with its answer, and opening one."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from chirho_mediation.api.answering import as_resolved, with_question
from chirho_mediation.api.storage import format1, format2, schema
from chirho_mediation.api.storage.archive import is_archive, pack, unpack
from chirho_mediation.api.storage.module import describe_module, has_fingerprint, has_shapes, site_node
from chirho_mediation.api.storage.plans import plan_of
from chirho_mediation.defaults.equations.plan import with_stated_choices
from chirho_mediation.effects.answer import Answer
from chirho_mediation.errors import StorageError
from chirho_mediation.estimators.total.reduced_form import highest_against_lowest
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.cluster_mean import ClusterMean
from chirho_mediation.model.measurement import Item
from chirho_mediation.model.node import Node
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.parameters import ModuleParameters
from chirho_mediation.model.user.program import Program
from chirho_mediation.model.user.site import SiteNode
from chirho_mediation.report.files import FIT_FILE, write_atomically, write_folder
from chirho_mediation.study.demands import demands_of
from chirho_mediation.study.features import features_of, graph_features
from chirho_mediation.study.options.from_options import prevalence_in, settings_in, stated_in
from chirho_mediation.study.options.other_options import AnyOptions
from chirho_mediation.study.question import Question
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table

_OTHER_MODULE = "model is not the module that was fitted: its sites, its parameters or its likelihood differ"


class Saved(NamedTuple):
    options: AnyOptions
    fit: Fit
    answer: Answer


def packed(saved: Saved) -> bytes:
    options, fit, answer = saved
    return pack(
        {
            "data_sha256": fit.table.digest(),
            "options": schema.OPTIONS.dump(options),
            **_dump_fit(fit),
            "reduced_form": fit.reduced_form and _dump_fit(fit.reduced_form),
            "module": describe_module(fit) if fit.analysis.sites else None,
            "answer": schema.ANSWER.dump(answer),
        }
    )


def _dump_fit(fit: Fit) -> dict[str, Any]:
    analysis = SimpleNamespace(
        estimator=fit.settings.estimator,
        rows_read=fit.study.rows_read,
        gaps=fit.study.gaps,
        source=fit.study.source,
        study_notes=fit.study.notes,
        notes=fit.analysis.notes,
        identification=fit.analysis.identification,
    )
    return {
        "analysis": schema.ANALYSIS.dump(analysis),
        "fit": schema.FIT.dump(fit),
        "nodes": list(map(_dump_node, fit.model.nodes.values())),
    }


def _dump_node(node: Node) -> tuple[str, Any]:
    if isinstance(node, SiteNode):
        return "site", schema.SITE.dump(node.equation)
    if isinstance(node, ClusterMean):
        return "cluster_mean", schema.CLUSTER_MEAN.dump(node.equation)
    kind = "regression"
    if isinstance(node, ClusterEffects):
        kind = "cluster_effects"
    elif isinstance(node, Item):
        kind = "item"
    return kind, schema.NODES[kind].dump(node)


def save_fit(saved: Saved, path: Path) -> None:
    if os.path.isdir(path):
        write_folder(path, {FIT_FILE: packed(saved)}, saved.fit.digest())
    elif os.path.lexists(path) and not is_archive(path):
        raise StorageError(
            f"{path} exists, and is not a fit that we saved, so it is not overwritten; choose another name"
        )
    else:
        write_atomically({path: packed(saved)}, private=[path])


def load_fit(path: Path, module: object = None) -> Saved:
    path = path / FIT_FILE if os.path.isdir(path) else path
    version, tree = unpack(path)
    is_of_module = tree.get("module") is not None
    if is_of_module and module is None:
        raise StorageError(f"{path} is a fit of your own module; pass an instance of it as model=")
    if module is not None and not is_of_module:
        raise StorageError(f"{path} is a fit of equations; leave model out")
    with isolated():
        program = None if module is None else Program(module)
    try:
        if version < 2:
            tree = format1.upgraded(tree, program)
        if version < 3:
            tree = format2.upgraded(tree)
        return _restored(tree, program, is_current=version >= 3)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is not a saved fit that this release can read: {error!r:.200}") from error


def _restored(tree: dict[str, Any], program: Program | None, is_current: bool) -> Saved:
    # It may have been fitted on a GPU.
    options = schema.OPTIONS.load(tree["options"]).changed(device="auto")
    answer = schema.ANSWER.load(tree["answer"])
    if not is_current:  # the options were then those of the first question that the fit was asked
        table = schema.TABLE.load(tree["fit"]["table"])
        options = with_question(options, dict(answer.question), table)
    fit = _restored_fit(tree, options, answer.question, program)
    if program and not has_fingerprint(fit, tree["module"]):
        raise StorageError(_OTHER_MODULE)
    if tree["reduced_form"]:
        on_numbers = options.changed(outcome_level=None)  # its table codes two levels as 0 and 1
        fit = replace(fit, reduced_form=_restored_fit(tree["reduced_form"], on_numbers, None, None))
    return Saved(options, fit, answer)


def _restored_fit(
    tree: dict[str, Any], options: AnyOptions, question: Question | None, program: Program | None
) -> Fit:
    """An instrument's reduced form has no `question`: it compares the instrument's highest value with its lowest."""
    fields = schema.FIT.load(tree["fit"])
    saved = schema.ANALYSIS.load(tree["analysis"])
    roles = fields["roles"]
    table = fields["table"]
    nodes = _restored_nodes(tree, roles, program, saved["estimator"] == "network")
    model = StructuralModel(roles.treatment, nodes, roles.cluster)
    resolved = as_resolved(options, roles)
    study = Study(
        roles=roles,
        table=table,
        sampling=fields["sampling"],
        rows_read=saved["rows_read"],
        gaps=saved["gaps"],
        notes=saved["study_notes"],
        source=saved["source"],
        others=_other_imputations(table, fields.get("stacked", {})) if options.imputation else (),
        imputation=options.imputation,
        drops_incomplete=options.missing == "drop",
        prevalence=prevalence_in(resolved, table),
    )
    question = question or highest_against_lowest(table[roles.treatment])
    analysis = Analysis(
        study=study,
        question=question,
        settings=settings_in(resolved, saved["estimator"]),
        stated=stated_in(resolved, table),
        demands=demands_of(question, roles, table),
        features=features_of(resolved) | graph_features(roles),
        sites=tuple(node for node in nodes if isinstance(node, SiteNode)),
        identification=saved["identification"],
        notes=saved["notes"],
    )
    plans = (
        with_stated_choices(plan_of(node.equation, study), analysis) for node in model.regressions.values()
    )
    return Fit(replace(analysis, equations=tuple(plans)), model=model, **fields)


def _other_imputations(first: Table, stacked: Mapping[str, np.ndarray]) -> tuple[Table, ...]:
    """`stacked` has the columns that differ between imputations, each [imputations, rows]."""
    count = len(next(iter(stacked.values()))) if stacked else 1
    differing = stacked.keys() & first.columns.keys()

    def imputation(number: int) -> Table:
        columns = {name: replace(first[name], values=stacked[name][number]) for name in differing}
        return replace(first, columns={**first.columns, **columns})

    return tuple(map(imputation, range(1, count)))


def _restored_nodes(
    tree: dict[str, Any], roles: Roles, program: Program | None, is_network: bool
) -> list[Node]:
    shared = None
    if program:
        sites = [saved["spelling"] for kind, saved in tree["nodes"] if kind == "site"]
        if not has_shapes(program, tree["module"], sites):
            raise StorageError(_OTHER_MODULE)
        shared = ModuleParameters(program, tree["module"]["prior_sds"], is_network)
    nodes: dict[str, Any] = {}
    for kind, saved in tree["nodes"]:
        node: Node
        if shared and kind == "site":
            node = site_node(schema.SITE.load(saved), shared, roles.treatment)
        elif kind == "cluster_mean":
            equation = schema.CLUSTER_MEAN.load(saved)
            node = ClusterMean(equation, nodes[equation.mediator.name])
        else:
            node = schema.NODES[kind].load(saved)
        nodes[node.equation.name] = node
    return list(nodes.values())
