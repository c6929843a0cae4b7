"""Holding a graph against a table, which may have more of its variables than an analysis reads."""

from collections.abc import Sequence
from typing import Any, Unpack

import pandas as pd

from chirho_mediation.api.keywords import ReadingKeywords
from chirho_mediation.api.signatures import takes
from chirho_mediation.checks.independence import independence_tests
from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.graph.dag import SELECTION, Graph
from chirho_mediation.study.graph.dagitty import read_graph
from chirho_mediation.study.imputations import unstacked
from chirho_mediation.study.options.options import FitOptions, ReadingOptions
from chirho_mediation.study.rows import read_present
from chirho_mediation.tables.read import Source

GRAPH_NOTES = ("among_selected", "graph_untested", "graph_contradicted")


@takes("Reading")
def check_graph(data: Source, graph: Any, **options: Unpack[ReadingKeywords]) -> pd.DataFrame:
    """Test each independence that the graph implies between two columns of the data.

    Returns a row for each: the two variables, those `given`, the `p_value`, and whether it `fails` after Holm's
    correction at 1%. The options are those for reading the table.
    """
    return _tested(data, read_graph(graph), ReadingOptions.checked(options))


def graph_notes(
    data: Source, options: FitOptions, treatments: Sequence[str], feedback: Sequence[str] = ()
) -> list[Note]:
    graph = read_graph(options.graph, feedback)
    notes = _independence_notes(data, graph, options)
    later = graph.descendants(graph.find(name, "the treatment") for name in treatments)
    if graph.selected and SELECTION not in later:
        message = "In the graph, selection does not follow the treatment, so the effects are those among the selected."
        notes.append(Note("among_selected", message))
    return notes


def _independence_notes(data: Source, graph: Graph, options: FitOptions) -> list[Note]:
    try:
        tests = _tested(data, graph, options, options.cluster, options.imputation)
    except DataError as error:  # in a column that the model does not use
        return [Note("graph_untested", f"The graph's independencies were not tested: {error}.")]
    claims = [
        f"{test.first} and {test.second} given {test.given}"
        if test.given
        else f"{test.first} and {test.second}"
        for test in tests[tests.fails].itertuples()
    ]
    message = (
        f"The graph says that these are independent, but in the data they are not: {listing(claims)}. It "
        "may lack an arrow."
    )
    return [Note("graph_contradicted", message)] if claims else []


def _tested(
    data: Source,
    graph: Graph,
    options: ReadingOptions,
    cluster: str | None = None,
    imputation: str | None = None,
) -> pd.DataFrame:
    names, table = read_present(data, graph.order, list(filter(None, [cluster, imputation])), options)
    if imputation:
        table = unstacked(table, imputation)[0]
    return independence_tests(table, names, graph, cluster)
