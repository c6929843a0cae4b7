"""The report's tables, and how they are written for people and for LaTeX."""

import re
from collections import UserString
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.effects.effect import Effect
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.baseline import FollowUp
from chirho_mediation.report.files import spreadsheet_csv
from chirho_mediation.report.numbers import decimals_for, fixed, interval_decimals, null_value, plain
from chirho_mediation.report.phrases import NOT_MEANINGFUL, Phrases, with_commas
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.graph.notation import latex_text
from chirho_mediation.study.imputations import restacked
from chirho_mediation.study.labels import Labels
from chirho_mediation.tables.column import Column

MAX_SAMPLE_LEVELS = 12  # of one variable in the table of the sample. The commonest are kept
_ESTIMATES = ("estimate", "mean", "ratio")
_SIGNS = str.maketrans({"\N{MULTIPLICATION SIGN}": r"$\times$", "\N{RIGHTWARDS ARROW}": r"$\to$"})
_NUMBER = r"-?[0-9][0-9,.]*%?"
_RANGE = rf"{_NUMBER}( to ({_NUMBER}|infinity))?"
_FIGURES = re.compile(rf"{_RANGE}( \({_RANGE}\))?")  # such as -0.5 (-0.8 to -0.2)
_TITLES = {"e_value": "E-value", "e_value_interval": "of its interval"}


def effect_table(phrases: Phrases, effects: list[Effect]) -> pd.DataFrame:
    """An effect that is not meaningful has the reason in place of figures."""
    rows = []
    for effect in effects:
        is_world = str(effect.key) in phrases.answer.means
        title = f"{effect.key.name} of {effect.key.of}" if is_world else phrases.title(effect)
        meaning = with_commas(title, phrases.tags(effect.key.tags))
        figures = [effect.estimate, effect.sd, effect.lower, effect.upper]
        if effect.caveat:
            meaning += f"; {NOT_MEANINGFUL}: {effect.caveat}"
            figures = [None] * len(figures)
        rows.append((str(effect.key), meaning, *figures))
    table = pd.DataFrame(rows, columns=["effect", "meaning", "estimate", "sd", "lower", "upper"])
    return table.astype(dict.fromkeys(table.columns[2:], float))


def sample_table(fit: Fit, labels: Labels) -> pd.DataFrame:
    """Means and counts, by arm where the treatment has a few values. Means and percentages take any weights."""
    sample = _Sample(fit, labels)
    return pd.DataFrame(list(sample.rows()), columns=["variable", *sample.groups])


class _Sample:
    """The rows of all imputations in one table. Counts and totals are divided by the number of imputations."""

    def __init__(self, fit: Fit, labels: Labels) -> None:
        self.fit = fit
        self.labels = labels
        self.table = restacked(fit.tables)
        self.imputations = len(fit.tables)
        self.weights = np.tile(fit.sampling.weights_of(np.arange(len(fit.table))), self.imputations)
        # Each column of the printed table, with a mask of the rows that it describes.
        self.groups: dict[str, np.ndarray] = {}
        treatment = self.table[fit.roles.treatment]
        self.is_by_arm = len(treatment.distinct) <= MAX_ARMS
        if self.is_by_arm:
            for arm in treatment.distinct:
                self.groups[f"{labels(treatment.name)} = {treatment.label(arm)}"] = treatment.values == arm
        self.groups["all"] = np.ones(len(self.table), dtype=bool)

    def rows(self) -> Iterator[list[str]]:
        roles = self.fit.roles
        yield ["observations", *map(self._count, self.groups.values())]
        for name in roles.columns:
            if name == roles.treatment and self.is_by_arm:
                continue
            column = self.table[name]
            observed = [in_group & ~column.gaps for in_group in self.groups.values()]
            if name == roles.outcome and roles.event:
                yield from self._follow_up_rows(column, self.table[roles.event], observed)
            elif column.levels or len(column.distinct) <= 2:
                yield from self._level_rows(column, observed)
            else:
                cells = [self._mean_and_sd(column.values[rows], self.weights[rows]) for rows in observed]
                yield [f"{self.labels.axis(name)}, mean (sd)", *cells]
            if column.gaps.any():
                cells = [self._count(in_group & column.gaps) for in_group in self.groups.values()]
                yield [f"{self.labels(name)}, missing", *cells]

    def _level_rows(self, column: Column, observed: list[np.ndarray]) -> Iterator[list[str]]:
        commonest = pd.Series(column.values).value_counts().index[:MAX_SAMPLE_LEVELS]
        for level in commonest.sort_values():
            cells = [
                self._count_and_share(column.values[rows] == level, self.weights[rows]) if rows.any() else ""
                for rows in observed
            ]
            yield [f"{self.labels(column.name)} = {column.label(level)}", *cells]

    def _follow_up_rows(self, time: Column, event: Column, observed: list[np.ndarray]) -> Iterator[list[str]]:
        causes = self.fit.model.equations[time.name].causes
        groups = [FollowUp.of(self.table, self.fit.roles, causes, rows) for rows in observed]
        # FollowUp numbers the causes from 1, and has 0 for censoring.
        endings = {
            f"events, {self.labels(event.name)} = {event.label(code)}": number
            for number, code in enumerate(causes, 1)
        }
        endings["censored"] = 0
        for title, number in endings.items():
            yield [title, *(self._count_and_share(group.cause == number, group.weights) for group in groups)]

        totals = []
        medians = []
        for group in groups:
            durations = group.time - group.entry
            totals.append(durations.sum() / self.imputations)
            medians.append(np.quantile(durations, 0.5, weights=group.weights, method="inverted_cdf"))
        unit = self.labels.unit(time.name) or self.labels(time.name)
        yield [f"follow-up in {unit}, total", *map(plain, totals)]
        yield [f"follow-up in {unit}, median", *map(plain, medians)]

    def _count(self, mask: np.ndarray) -> str:
        return f"{mask.sum() / self.imputations:,.0f}"

    def _count_and_share(self, mask: np.ndarray, weights: np.ndarray) -> str:
        return f"{self._count(mask)} ({np.average(mask, weights=weights):.0%})"

    def _mean_and_sd(self, values: np.ndarray, weights: np.ndarray) -> str:
        if len(values) <= 2 * self.imputations:
            return ""
        mean = np.average(values, weights=weights)
        sd = float(np.cov(values, aweights=weights)) ** 0.5
        decimals = decimals_for(sd / 2, mean)
        return f"{fixed(mean, decimals)} ({fixed(sd, decimals)})"


def readable(table: pd.DataFrame) -> list[list[str]]:
    """The header, then the rows, as text. An estimate has the digits that its interval supports."""
    rows = [[_TITLES.get(name, str(name)) for name in table.columns]]
    for row in table.to_dict("records"):
        decimals = _decimals_of(row)
        rows.append([_cell(column, value, decimals) for column, value in row.items()])
    return rows


def _decimals_of(row: dict[str, Any]) -> int | None:
    estimate = next((row[name] for name in _ESTIMATES if name in row), np.nan)
    lower = row.get("lower", np.nan)
    upper = row.get("upper", np.nan)
    if not np.isfinite([estimate, lower, upper]).all():
        return None
    return interval_decimals(estimate, lower, upper, null_value(is_ratio="ratio" in row))


def _cell(column: str, value: Any, decimals: int | None) -> str:
    if isinstance(value, tuple):  # the coefficients along a path
        return " \N{MULTIPLICATION SIGN} ".join(map(plain, value))
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        is_rounded_with_estimate = decimals is not None and column in (*_ESTIMATES, "sd", "lower", "upper")
        return fixed(value, decimals) if is_rounded_with_estimate else plain(value)
    return str(value).replace(" -> ", " \N{RIGHTWARDS ARROW} ")


def is_numeric(table: pd.DataFrame) -> list[bool]:
    return [pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]


def csv(table: pd.DataFrame) -> bytes:
    """Rounded figures are strings, but a minus sign there starts no formula, so they are not guarded as text is."""

    def unguarded(cell: object) -> object:
        return UserString(cell) if isinstance(cell, str) and _FIGURES.fullmatch(cell) else cell

    return spreadsheet_csv(table.map(unguarded))


def latex(cells: Sequence[Sequence[str]], right: Sequence[bool]) -> bytes:
    """A plain tabular, which needs no package.

    A row starts with {} so that a * is no part of the line break before it.
    """
    header, *rows = (
        "{}" + " & ".join(latex_text(cell).translate(_SIGNS) for cell in row) + r" \\" for row in cells
    )
    columns = "".join("r" if numeric else "l" for numeric in right)
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\hline",
            header,
            r"\hline",
            *rows,
            r"\hline",
            r"\end{tabular}",
            "",
        ]
    ).encode()
