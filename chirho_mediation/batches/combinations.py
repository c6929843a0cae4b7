"""From `vary` and `by` to the list of analyses."""

import glob
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import file_digest, sha256
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import pandas as pd

from chirho_mediation.errors import DataError, MediationError, OptionError, suggestion
from chirho_mediation.paths import user_path
from chirho_mediation.spec.checked import listed
from chirho_mediation.spec.options import Options, ReadingOptions
from chirho_mediation.spec.other_options import BatchOptions
from chirho_mediation.spec.rows import column_names, read_columns
from chirho_mediation.tables.read import Source
from chirho_mediation.version import __version__

MAX_ANALYSES = 1_000_000
_ROLES = ("treatment", "mediators", "outcome", "covariates")


@dataclass(frozen=True, eq=False)
class Analysis:
    number: int
    shown: dict[str, Any]  # the varied options, as the table shows them
    data: Source
    options: Options | None  # None if they are refused
    group: tuple[str, str] | None = None  # the column of `by`, and its value here
    error: str | None = None


def plan_analyses(data: Source | None, asked: BatchOptions, fixed: Mapping[str, Any]) -> list[Analysis]:
    for name in (*asked.vary, *fixed):
        if name == "model":
            raise OptionError("model cannot go with batch; loop over mediate")
        if name not in Options.model_fields and name != "data":
            raise OptionError(
                f"there is no option {name!r}; "
                f"{suggestion(name, [*Options.model_fields, *BatchOptions.model_fields], 'options')}"
            )
        if name in asked.vary and name in fixed:
            raise OptionError(f"{name!r} is both fixed and varied; give it once")
    vary = {name: list(values) for name, values in asked.vary.items()}
    if (data is None) != ("data" in vary):
        raise OptionError(
            "give the data once: as the first argument, or as a list of files in vary={'data': [...]}"
        )
    if "data" in vary:
        vary["data"] = [file for entry in vary["data"] for file in _files(entry)]
    first, fixed = vary["data"][0] if data is None else data, dict(fixed)
    _expand_patterns(first, vary, fixed, asked.by)
    if prod(map(len, vary.values())) > MAX_ANALYSES:
        raise OptionError(f"vary has more than the limit of {MAX_ANALYSES:,} combinations")

    analyses: list[Analysis] = []
    groups: dict[tuple[int, str], list[tuple[str, str] | None]] = {}
    for combination in product(*vary.values()):
        varied = dict(zip(vary, combination, strict=True))
        source, shown = varied.get("data", data), {name: _shown(value) for name, value in varied.items()}
        try:
            options = Options.checked(
                fixed | {name: value for name, value in varied.items() if name != "data"}
            )
            key = (
                id(source),
                options.model_dump_json(include=set(ReadingOptions.model_fields)) if asked.by else "",
            )
            if key not in groups:
                groups[key] = list(_groups(source, asked.by, fixed, _reading(fixed | varied)))
        except MediationError as error:
            analyses.append(Analysis(len(analyses), shown, source, None, error=str(error)))
            continue
        for group in groups[key]:
            analyses.append(
                Analysis(
                    len(analyses), shown | ({"group": group[1]} if group else {}), source, options, group
                )
            )
    if len({analysis.error for analysis in analyses}) == 1 and analyses[0].error:
        raise OptionError(analyses[0].error)
    return analyses


def _files(entry: Any) -> list[Path]:
    if not isinstance(entry, str | Path):
        raise OptionError("vary can take data as files only; stack DataFrames and use by")
    path = user_path(entry)
    found = [Path(name) for name in sorted(glob.glob(str(path)))] if "*" in str(path) else [path]
    if not found:
        raise DataError(f"no file matches {entry}")
    return found


def _expand_patterns(data: Source, vary: dict[str, list[Any]], fixed: dict[str, Any], by: str | None) -> None:
    """In `vary`, a pattern stands for one analysis a column. In a fixed list, it stands for all its columns."""
    entries = [
        entry
        for role in _ROLES
        for entry in (*listed(fixed.get(role)), *vary.get(role, ()))
        if isinstance(entry, str)
    ]
    if not any("*" in entry for entry in entries):
        return
    named = [
        entry
        for role in _ROLES
        for entry in listed(fixed.get(role))
        if isinstance(entry, str) and "*" not in entry
    ]
    first = fixed | {name: values[0] for name, values in vary.items() if values}
    header = column_names(data, named, _reading(first))

    def expanded(entry: Any) -> list[Any]:
        if not isinstance(entry, str) or "*" not in entry or entry in header:
            return [entry]
        pattern = "*".join(map(glob.escape, entry.split("*")))
        if not (
            found := [
                name for name in header if name and fnmatchcase(name, pattern) and name not in (*named, by)
            ]
        ):
            raise DataError(f"no column matches {entry!r}; {suggestion(entry, header, 'columns')}")
        return found

    for role in _ROLES:
        if role in vary:
            vary[role] = [name for entry in vary[role] for name in expanded(entry)]
        elif role in fixed and role in ("mediators", "covariates"):
            fixed[role] = [name for entry in listed(fixed[role]) for name in expanded(entry)]


def _reading(options: Mapping[str, Any]) -> ReadingOptions:
    return ReadingOptions.checked(
        {name: options[name] for name in ReadingOptions.model_fields if name in options}
    )


def _groups(
    data: Source, by: str | None, fixed: Mapping[str, Any], reading: ReadingOptions
) -> Iterator[tuple[str, str] | None]:
    if by is None:
        yield None
        return
    # The columns that all analyses share show which row is the header, and which rows are summaries.
    shared = [name for role in _ROLES for name in listed(fixed.get(role)) if isinstance(name, str)]
    column = read_columns(data, [by, *shared], reading, by=by, may_be_stacked=True)[by]
    yield from ((by, label) for label in dict.fromkeys(map(column.label, column.distinct)))


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple) and all(isinstance(part, str) for part in value):
        return ", ".join(value)
    return (
        value
        if isinstance(value, str | int | float | None)
        else str(value)
        if isinstance(value, Path)
        else json.dumps(value, default=str)
    )


def fingerprints(analyses: list[Analysis]) -> list[str]:
    """Hash all that each result depends on: the data's content, the options, and this release."""
    digests: dict[int, str] = {}
    for data in (analysis.data for analysis in analyses):
        if id(data) not in digests:
            digests[id(data)] = _digest(data)
    described = (
        (digests[id(a.data)], a.options and a.options.model_dump_json(), a.group, __version__)
        for a in analyses
    )
    return [sha256(json.dumps(parts).encode()).hexdigest() for parts in described]


def _digest(data: Source) -> str:
    if isinstance(data, pd.DataFrame):
        kinds = [
            (str(name), str(kind), list(map(str, getattr(kind, "categories", ()))))
            for name, kind in data.dtypes.items()
        ]
        cells = pd.util.hash_pandas_object(
            data.astype(dict.fromkeys(data.columns[data.dtypes == "object"], str)), index=False
        )
        return sha256(json.dumps(kinds).encode() + cells.to_numpy().tobytes()).hexdigest()
    try:
        with user_path(str(data)).open("rb") as stream:
            return file_digest(stream, "sha256").hexdigest()
    except OSError:
        return ""  # its analyses will fail, and failures are not kept
