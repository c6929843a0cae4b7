"""Bayesian causal mediation analysis: from a table to posterior direct and indirect effects."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from chirho_mediation.errors import (
    DataError,
    FitError,
    FormulaError,
    MediationError,
    OptionError,
    StorageError,
)
from chirho_mediation.version import __version__

if TYPE_CHECKING:
    from chirho_mediation.analysis import decompose, mediate
    from chirho_mediation.results.result import Result, load

__all__ = [
    "DataError",
    "FitError",
    "FormulaError",
    "MediationError",
    "OptionError",
    "Result",
    "StorageError",
    "__version__",
    "decompose",
    "load",
    "mediate",
]

# These pull in torch, which takes seconds, so they load on first use.
_HOMES = {
    "mediate": "analysis",
    "decompose": "analysis",
    "Result": "results.result",
    "load": "results.result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
