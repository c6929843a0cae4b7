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
MIN_STACK = 4  # analyses: fewer are quicker when fitted one at a time
ANY_COLUMN = "candidate*"  # the placeholder for a column that varies, unless the user wrote a pattern
_ROLES = ("treatment", "mediators", "outcome", "covariates")


@dataclass(frozen=True, eq=False)
class Series:
    """Analyses that differ only in the column of one role, or in their group. Its `members` name those."""

    data: Source
    options: Options  # in a role that varies, they name `placeholder`
    varies: Literal["mediators", "outcome", "group", ""]
    members: Sequence[str]
    numbers: np.ndarray  # each member's number among all the batch's analyses
    by: str | None = None
    group: str | None = None  # unless that is what varies
    placeholder: str = ANY_COLUMN
    is_tested: bool = False  # whether its indirect effects get p-values and q-values

    def options_of(self, member: str) -> Options:
        if self.varies not in ("mediators", "outcome"):
            return self.options
        return with_column(self.options, self.placeholder, member)


class BatchPlan(NamedTuple):
    shown: pd.DataFrame  # each analysis's varied options
    series: list[Series]
    errors: dict[int, str]  # by the number of the analysis


class _Combination(NamedTuple):
    """One value of each varied option, apart from the role that takes many columns in turn."""

    positions: np.ndarray  # [members]: in the flattened grid of all varied options
    data: Any
    options: Options | str  # or the message that refuses them
    groups: list[Any]  # [None] if there are none


def with_column(options: Options, placeholder: str, name: str) -> Options:
    """Put a column's name wherever the options have the placeholder."""

    def renamed(text: str) -> str:
        return name if text == placeholder else text

    def rekeyed(by_column: Any) -> Any:
        if not isinstance(by_column, Mapping):
            return by_column
        return {renamed(key): value for key, value in by_column.items()}

    def rewritten(formula: str | None) -> str | None:
        return formula and substitute(formula, placeholder, quote(name), str)

    # An equation that was given for the column itself comes before the placeholder's.
    equations = {
        renamed(key): equation.changed(formula=rewritten(equation.formula), zero=rewritten(equation.zero))
        for key, equation in options.equations.items()
        if renamed(key) == key or name not in options.equations
    }
    return options.changed(
        mediators=tuple(map(renamed, options.mediators)),
        outcome=renamed(options.outcome),
        equations=equations,
        controlled=tuple(map(rekeyed, options.controlled)),
        reliability=rekeyed(options.reliability),
        missing_shift=rekeyed(options.missing_shift),
        priors=rekeyed(options.priors),
        rho_mediator=options.rho_mediator and renamed(options.rho_mediator),
    )


def plan_analyses(data: Source | None, asked: BatchOptions, fixed: Mapping[str, Any]) -> BatchPlan:
    """Analyses are numbered along the grid of varied options and, within each of its cells, by group."""
    _check_names(asked, fixed)
    vary = {name: list(values) for name, values in asked.vary.items()}
    if (data is None) != ("data" in vary):
        raise OptionError(
            "give the data once: as the first argument, or as a list of files in vary={'data': [...]}"
        )
    if "data" in vary:
        vary["data"] = [file for entry in vary["data"] for file in _files(entry)]
    first_source = vary["data"][0] if data is None else data
    fixed = dict(fixed)
    patterns = {
        role: vary[role][0] for role in _ROLES if len(vary.get(role, ())) == 1 and "*" in str(vary[role][0])
    }
    _expand_patterns(first_source, vary, fixed, asked.by)
    if prod(map(len, vary.values())) > MAX_ANALYSES:
        raise OptionError(f"vary has more than the limit of {MAX_ANALYSES:,} combinations")
    role, members = _varying_column(vary, patterns)
    placeholder = patterns.get(role, ANY_COLUMN)
    combinations = _combinations(data, vary, fixed, asked.by, role, placeholder)

    group_counts = np.zeros(len(combinations) * len(members), dtype=int)
    for combination in combinations:
        group_counts[combination.positions] = len(combination.groups)
    first_numbers = np.cumsum(group_counts) - group_counts
    group_of = np.full(group_counts.sum(), None)
    series: list[Series] = []
    errors: dict[int, str] = {}
    is_tested = "mediators" in vary
    for positions, source, checked, groups in combinations:
        numbers = first_numbers[positions] + np.arange(len(groups))[:, None]  # [groups, members]
        group_of[numbers] = np.array(groups, dtype=object)[:, None]
        if isinstance(checked, str):
            errors |= dict.fromkeys(numbers.ravel().tolist(), checked)
        # A series runs along the columns or along the groups, whichever are more.
        elif role and (len(members) >= len(groups) or not asked.by):
            series += [
                Series(source, checked, role, members, of_group, asked.by, group, placeholder, is_tested)
                for group, of_group in zip(groups, numbers, strict=True)
            ]
        else:
            varies: Literal["group", ""] = "group" if asked.by else ""
            names = groups if asked.by else [""]
            for member, of_member in zip(members, numbers.T, strict=True):
                options = with_column(checked, placeholder, member) if role else checked
                series.append(
                    Series(source, options, varies, names, of_member, asked.by, is_tested=is_tested)
                )

    shown = _varied_values(vary, group_counts)
    if asked.by:
        shown["group"] = pd.Series(group_of.tolist())
    return BatchPlan(pd.DataFrame(shown, index=range(len(group_of))), series, errors)


def _check_names(asked: BatchOptions, fixed: Mapping[str, Any]) -> None:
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


def _combinations(
    data: Source | None,
    vary: Mapping[str, list[Any]],
    fixed: dict[str, Any],
    by: str | None,
    role: str,
    placeholder: str,
) -> list[_Combination]:
    """Check the options of each combination. If all are refused with the same message, raise that."""
    shape = [len(values) for values in vary.values()]
    grid = np.arange(prod(shape)).reshape(shape)
    if role:
        grid = np.moveaxis(grid, list(vary).index(role), -1)
    grid = grid.reshape(-1, len(vary[role]) if role else 1)  # [combinations, members]
    others = [name for name in vary if name != role]
    combinations = []
    groups: dict[tuple[int, str], list[Any]] = {}  # by the data, and how they are read
    for positions, values in zip(grid, product(*(vary[name] for name in others)), strict=True):
        given = fixed | dict(zip(others, values, strict=True))
        if role:
            given[role] = placeholder
        source = given.pop("data", data)
        try:
            key = (id(source), _reading(given).model_dump_json())
            options = Options.checked(given)
            refuse_options(options)
            if key not in groups:
                groups[key] = _groups(source, by, _shared_columns(fixed, options.latent), _reading(given))
            combinations.append(_Combination(positions, source, options, groups[key]))
        except MediationError as error:
            combinations.append(_Combination(positions, source, str(error), [None]))
    refusals = [combination.options for combination in combinations if isinstance(combination.options, str)]
    if len(refusals) == len(combinations) and len(set(refusals)) == 1:
        raise OptionError(refusals[0])
    return combinations


def _varied_values(vary: Mapping[str, list[Any]], group_counts: np.ndarray) -> dict[str, pd.Series]:
    """Return each varied option's value in each analysis. `group_counts` are the analyses in each cell of the grid."""
    cells = np.repeat(np.arange(len(group_counts)), group_counts)
    indexes = np.unravel_index(cells, [len(values) for values in vary.values()] or [1])
    return {
        name: pd.Series([_shown(value) for value in values]).take(index).reset_index(drop=True)
        for (name, values), index in zip(vary.items(), indexes, strict=False)
    }


def _varying_column(vary: Mapping[str, list[Any]], patterns: Collection[str]) -> tuple[Any, list[str]]:
    """Return the role that takes most single columns in turn, if any does, and those columns."""
    columns: dict[str, list[str]] = {}
    for role in ("mediators", "outcome"):
        if role not in vary:
            continue
        names = [x[0] if isinstance(x, list | tuple) and len(x) == 1 else x for x in vary[role]]
        are_columns = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
        if are_columns and (len(names) >= MIN_STACK or role in patterns):
            columns[role] = names
    if not any(columns.values()):
        return "", [""]
    role = max(columns, key=lambda role: len(columns[role]))  # in a tie, the mediators
    return role, columns[role]


def _files(entry: Any) -> list[Path]:
    if not isinstance(entry, str | Path):
        raise OptionError("vary can take data as files only; stack DataFrames and use by")
    path = user_path(entry)
    files = [Path(name) for name in sorted(glob.glob(str(path)))] if "*" in str(path) else [path]
    if not files:
        raise DataError(f"no file matches {entry}")
    return files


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
    first = fixed | {name: values[0] for name, values in vary.items() if values}
    named = [name for name in _shared_columns(fixed, first.get("latent")) if "*" not in name]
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


def _shared_columns(fixed: Mapping[str, Any], latent: Any) -> list[str]:
    """The columns that all analyses share. They show which row is the header, and which rows are summaries."""
    unmeasured = latent if isinstance(latent, Mapping) else {}
    names = (name for role in _ROLES for name in listed(fixed.get(role)))
    return [name for name in names if isinstance(name, str) and name not in unmeasured]


def _groups(data: Source, by: str | None, shared: Sequence[str], reading: ReadingOptions) -> list[Any]:
    if by is None:
        return [None]
    column = read_columns(data, [by, *shared], reading, by=by, may_be_stacked=True)[by]
    return list(dict.fromkeys(map(column.label, column.distinct)))


def _shown(value: Any) -> Any:
    if isinstance(value, list | tuple) and all(isinstance(part, str) for part in value):
        return ", ".join(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Path):
        return str(value)
    return json.dumps(value, default=str)


def fingerprints(all_series: Sequence[Series]) -> list[str]:
    """Hash all that a series' results depend on: the data's content, the options, and this release."""
    sources = {id(series.data): series.data for series in all_series}
    digests = {key: _digest(data) for key, data in sources.items()}
    described = (
        (digests[id(s.data)], s.options.model_dump_json(), s.varies, s.by, s.group, s.is_tested, __version__)
        for s in all_series
    )
    return [sha256(json.dumps(parts).encode()).hexdigest() for parts in described]


def _digest(data: Source) -> str:
    if isinstance(data, pd.DataFrame):
        kinds = [
            (str(name), str(kind), list(map(str, getattr(kind, "categories", ()))))
            for name, kind in data.dtypes.items()
        ]
        as_text = dict.fromkeys(data.columns[data.dtypes == "object"], str)
        cells = pd.util.hash_pandas_object(data.astype(as_text), index=False)
        return sha256(json.dumps(kinds).encode() + cells.to_numpy().tobytes()).hexdigest()
    try:
        with user_path(str(data)).open("rb") as stream:
            return file_digest(stream, "sha256").hexdigest()
    except OSError:
        return ""  # its analyses will fail, and failures are not kept
