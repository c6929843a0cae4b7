"""From `vary` and `by` to the list of analyses."""

import glob
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from hashlib import file_digest, sha256
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from chirho_mediation.api.resolve import refuse_options
from chirho_mediation.errors import DataError, MediationError, OptionError, suggestion
from chirho_mediation.study.checked import listed
from chirho_mediation.study.formula.terms import quote
from chirho_mediation.study.formula.tokens import substitute
from chirho_mediation.study.options.options import Options, ReadingOptions
from chirho_mediation.study.options.other_options import BatchOptions
from chirho_mediation.study.options.patterns import matches
from chirho_mediation.study.rows import column_names, read_columns
from chirho_mediation.tables.read import Source
from chirho_mediation.user_paths import user_path
from chirho_mediation.version import __version__

MAX_ANALYSES = 1_000_000
_ROLES = ("treatment", "mediators", "outcome", "covariates")


MIN_STACK = 4  # analyses: fewer are quicker on their own
ANY_COLUMN = "candidate*"


@dataclass(frozen=True, eq=False)
class Series:
    """Analyses that differ only in the column of one role, or in their group. Its `members` name those."""

    data: Source
    options: Options  # in a role that varies, they name `placeholder`
    varies: Literal["mediators", "outcome", "group", ""]
    members: Sequence[str]
    numbers: np.ndarray
    by: str | None = None
    group: str | None = None  # unless that is what varies
    placeholder: str = ANY_COLUMN
    is_tested: bool = False

    def options_of(self, member: str) -> Options:
        if self.varies not in ("mediators", "outcome"):
            return self.options
        return with_column(self.options, self.placeholder, member)


class Plan(NamedTuple):
    shown: pd.DataFrame  # each analysis's varied options
    series: list[Series]
    errors: dict[int, str]


def with_column(options: Options, placeholder: str, name: str) -> Options:
    """Put a column's name wherever the options have the placeholder."""

    def own(text: str) -> str:
        return name if text == placeholder else text

    def written(formula: str | None) -> str | None:
        return formula and substitute(formula, placeholder, quote(name), str)

    equations = {
        own(key): e.changed(formula=written(e.formula), zero=written(e.zero))
        for key, e in options.equations.items()
        if own(key) == key or name not in options.equations
    }
    controlled = tuple({own(key): value for key, value in each.items()} for each in options.controlled)
    roles = {"mediators": tuple(map(own, options.mediators)), "outcome": own(options.outcome)}
    return options.changed(**roles, equations=equations, controlled=controlled)


def plan_analyses(data: Source | None, asked: BatchOptions, fixed: Mapping[str, Any]) -> Plan:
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
    patterns = {
        role: vary[role][0] for role in _ROLES if len(vary.get(role, ())) == 1 and "*" in str(vary[role][0])
    }
    _expand_patterns(first, vary, fixed, asked.by)
    if prod(map(len, vary.values())) > MAX_ANALYSES:
        raise OptionError(f"vary has more than the limit of {MAX_ANALYSES:,} combinations")
    role, members = _varying_column(vary, patterns)
    placeholder, others = patterns.get(role, ANY_COLUMN), [name for name in vary if name != role]
    places = np.arange(prod(map(len, vary.values()))).reshape([len(values) for values in vary.values()])
    places = (np.moveaxis(places, list(vary).index(role), -1) if role else places).reshape(-1, len(members))
    found: list[tuple[np.ndarray, Any, Options | str, list[Any]]] = []
    groups: dict[tuple[int, str], list[Any]] = {}
    for own, combination in zip(places, product(*(vary[name] for name in others)), strict=True):
        given = fixed | dict(zip(others, combination, strict=True)) | ({role: placeholder} if role else {})
        source = given.pop("data", data)
        try:
            key = (id(source), _reading(given).model_dump_json())
            options = Options.checked(given)
            refuse_options(options)
            if key not in groups:
                groups[key] = _groups(source, asked.by, fixed, _reading(given))
            found.append((own, source, options, groups[key]))
        except MediationError as error:
            found.append((own, source, str(error), [None]))
    if (
        len(refusals := {x if isinstance(x, str) else None for _, _, x, _ in found}) == 1
        and None not in refusals
    ):
        raise OptionError(str(*refusals))

    counts = np.zeros(places.size, dtype=int)
    for own, *_, labels in found:
        counts[own] = len(labels)
    starts, group_of = np.cumsum(counts) - counts, np.full(counts.sum(), None)
    series, errors, is_tested = list[Series](), dict[int, str](), "mediators" in vary
    for own, source, checked, labels in found:
        numbers = starts[own] + np.arange(len(labels))[:, None]
        group_of[numbers] = np.array(labels, dtype=object)[:, None]
        if isinstance(checked, str):
            errors |= dict.fromkeys(numbers.ravel().tolist(), checked)
        elif role and (len(members) >= len(labels) or not asked.by):
            series += [
                Series(source, checked, role, members, each, asked.by, label, placeholder, is_tested)
                for label, each in zip(labels, numbers, strict=True)
            ]
        else:
            for member, each in zip(members, numbers.T, strict=True):
                options = with_column(checked, placeholder, member) if role else checked
                names = labels if asked.by else [""]
                series.append(
                    Series(
                        source,
                        options,
                        "group" if asked.by else "",
                        names,
                        each,
                        asked.by,
                        is_tested=is_tested,
                    )
                )
    indexes = np.unravel_index(
        np.repeat(np.arange(len(counts)), counts), [len(x) for x in vary.values()] or [1]
    )
    shown = {
        name: pd.Series([_shown(value) for value in values]).take(index).reset_index(drop=True)
        for (name, values), index in zip(vary.items(), indexes, strict=False)
    }
    shown |= {"group": pd.Series(group_of.tolist())} if asked.by else {}
    return Plan(pd.DataFrame(shown, index=range(len(group_of))), series, errors)


def _varying_column(vary: Mapping[str, list[Any]], patterns: Collection[str]) -> tuple[Any, list[str]]:
    """Return the role that takes most single columns in turn, if any does, and those columns."""
    found = {"": [""]}
    for role in (role for role in ("mediators", "outcome") if role in vary):
        names = [x[0] if isinstance(x, list | tuple) and len(x) == 1 else x for x in vary[role]]
        are_columns = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        if are_columns and (len(names) >= MIN_STACK or role in patterns):
            found[role] = names
    role = max(reversed(found), key=lambda role: len(found[role]) + (role == "mediators") / 2)
    return role, found[role]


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
        return matches([entry], header, {*named, by}) if isinstance(entry, str) and "*" in entry else [entry]

    for role in _ROLES:
        if role in vary:
            vary[role] = [name for entry in vary[role] for name in expanded(entry)]
        elif role in ("mediators", "covariates") and role in fixed and not isinstance(fixed[role], Mapping):
            fixed[role] = [name for entry in listed(fixed[role]) for name in expanded(entry)]


def _reading(options: Mapping[str, Any]) -> ReadingOptions:
    return ReadingOptions.checked(
        {name: options[name] for name in ReadingOptions.model_fields if name in options}
    )


def _groups(data: Source, by: str | None, fixed: Mapping[str, Any], reading: ReadingOptions) -> list[Any]:
    if by is None:
        return [None]
    # The columns that all analyses share show which row is the header, and which rows are summaries.
    shared = [name for role in _ROLES for name in listed(fixed.get(role)) if isinstance(name, str)]
    column = read_columns(data, [by, *shared], reading, by=by, may_be_stacked=True)[by]
    return list(dict.fromkeys(map(column.label, column.distinct)))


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


def fingerprints(every: Sequence[Series]) -> list[str]:
    """Hash all that a series' results depend on: the data's content, the options, and this release."""
    digests = {key: _digest(data) for key, data in {id(series.data): series.data for series in every}.items()}
    described = (
        (digests[id(s.data)], s.options.model_dump_json(), s.varies, s.by, s.group, s.is_tested, __version__)
        for s in every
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
