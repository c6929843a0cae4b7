"""Bayesian causal mediation analysis: from a table to posterior direct and indirect effects."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from chirho_mediation.errors import (
    DataError,
    FitError,
    FormulaError,
    GraphError,
    MediationError,
    NotIdentified,
    OptionError,
    StorageError,
)
from chirho_mediation.version import __version__

if TYPE_CHECKING:
    from chirho_mediation.api.attribution import attribute
    from chirho_mediation.api.batches.batch import batch
    from chirho_mediation.api.batches.power import power
    from chirho_mediation.api.functions import decompose, effect, mediate
    from chirho_mediation.api.graph_check import check_graph
    from chirho_mediation.api.result import Result, load
    from chirho_mediation.report.plots.effects import plot_screen
    from chirho_mediation.study.graph.identification import identify

__all__ = [
    "DataError",
    "FitError",
    "FormulaError",
    "GraphError",
    "MediationError",
    "NotIdentified",
    "OptionError",
    "Result",
    "StorageError",
    "__version__",
    "attribute",
    "batch",
    "check_graph",
    "decompose",
    "effect",
    "identify",
    "load",
    "mediate",
    "plot_screen",
    "power",
]

# Most of these pull in torch, which takes seconds, so they load on first use.
_HOMES = {
    "Result": "api.result",
    "attribute": "api.attribution",
    "batch": "api.batches.batch",
    "plot_screen": "report.plots.effects",
    "power": "api.batches.power",
    "check_graph": "api.graph_check",
    "decompose": "api.functions",
    "effect": "api.functions",
    "identify": "study.graph.identification",
    "load": "api.result",
    "mediate": "api.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
