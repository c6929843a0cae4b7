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
from chirho_mediation.report.numbers import decimals_for, fixed, interval_decimals, plain
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.study.graph.notation import latex_text
from chirho_mediation.study.imputations import restacked
from chirho_mediation.study.labels import Labels

MAX_TABULATED_LEVELS = 12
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
        meaning = ", ".join(filter(None, (title, phrases.tags(effect.key.tags))))
        figures = [None] * 4 if effect.caveat else [effect.estimate, effect.sd, effect.lower, effect.upper]
        rows.append(
            (str(effect.key), meaning + f"; not meaningful: {effect.caveat}" * bool(effect.caveat), *figures)
        )
    table = pd.DataFrame(rows, columns=["effect", "meaning", "estimate", "sd", "lower", "upper"])
    return table.astype(dict.fromkeys(table.columns[2:], float))


def sample_table(fit: Fit, labels: Labels) -> pd.DataFrame:
    """Means and counts, by arm where the treatment has a few values. Means and percentages take any weights."""
    table, copies = restacked(fit.tables), len(fit.tables)
    treatment, weights = (
        table[fit.roles.treatment],
        np.tile(fit.sampling.weights_of(np.arange(len(fit.table))), copies),
    )
    groups = {"all": np.ones(len(table), dtype=bool)}
    if len(treatment.distinct) <= 6:
        groups = {
            f"{labels(treatment.name)} = {treatment.label(arm)}": treatment.values == arm
            for arm in treatment.distinct
        } | groups

    def count(marks: np.ndarray) -> str:
        return f"{marks.sum() / copies:,.0f}"

    def mean_and_sd(x: np.ndarray, weights: np.ndarray) -> str:
        mean, sd = np.average(x, weights=weights), float(np.cov(x, aweights=weights)) ** 0.5
        return "{} ({})".format(*(fixed(each, decimals_for(sd / 2, mean)) for each in (mean, sd)))

    rows = [["observations", *map(count, groups.values())]]
    for column in (table[name] for name in fit.roles.columns[len(groups) > 1 :]):
        seen = [
            (column.values[marked & ~column.gaps], weights[marked & ~column.gaps])
            for marked in groups.values()
        ]
        if column.name == fit.roles.outcome and fit.roles.event:
            causes, events = fit.model.equations[column.name].causes, table[fit.roles.event]
            each = [
                FollowUp.of(table, fit.roles, causes, marked & ~column.gaps) for marked in groups.values()
            ]
            kinds = {
                f"events, {labels(events.name)} = {events.label(code)}": n for n, code in enumerate(causes, 1)
            } | {"censored": 0}
            rows += [
                [
                    kind,
                    *(
                        f"{count(own.cause == n)} ({np.average(own.cause == n, weights=own.weights):.0%})"
                        for own in each
                    ),
                ]
                for kind, n in kinds.items()
            ]
            rows.append(
                [
                    f"follow-up in {labels.unit(column.name) or labels(column.name)}, total",
                    *(plain((own.time - own.entry).sum() / copies) for own in each),
                ]
            )
            rows.append(
                [
                    f"follow-up in {labels.unit(column.name) or labels(column.name)}, median",
                    *(
                        plain(
                            np.quantile(own.time - own.entry, 0.5, weights=own.weights, method="inverted_cdf")
                        )
                        for own in each
                    ),
                ]
            )
        elif column.levels or len(column.distinct) <= 2:
            for level in pd.Series(column.values).value_counts().index[:MAX_TABULATED_LEVELS].sort_values():
                cells = (
                    f"{count(x == level)} ({np.average(x == level, weights=w):.0%})" if len(x) else ""
                    for x, w in seen
                )
                rows.append([f"{labels(column.name)} = {column.label(level)}", *cells])
        else:
            rows.append(
                [
                    f"{labels.axis(column.name)}, mean (sd)",
                    *(mean_and_sd(x, w) if len(x) > 2 * copies else "" for x, w in seen),
                ]
            )
        if column.gaps.any():
            rows.append(
                [
                    f"{labels(column.name)}, missing",
                    *(count(marked & column.gaps) for marked in groups.values()),
                ]
            )
    return pd.DataFrame(rows, columns=["variable", *groups])


def readable(table: pd.DataFrame) -> list[list[str]]:
    """The header, then the rows, as text. An estimate has the digits that its interval supports."""

    def cells(row: dict[str, Any]) -> Iterator[str]:
        centre = next((row[name] for name in _ESTIMATES if name in row), np.nan)
        figures = [centre, row.get("lower", np.nan), row.get("upper", np.nan)]
        decimals = (
            interval_decimals(figures[0], figures[1], figures[2], float("ratio" in row))
            if np.isfinite(figures).all()
            else None
        )
        for name, value in row.items():
            if isinstance(value, tuple):
                yield " \N{MULTIPLICATION SIGN} ".join(map(plain, value))
            elif isinstance(value, float) and not np.isnan(value):
                is_figure = decimals is not None and name in (*_ESTIMATES, "sd", "lower", "upper")
                yield fixed(value, decimals) if is_figure else plain(value)
            else:
                yield "" if pd.isna(value) else str(value).replace(" -> ", " \N{RIGHTWARDS ARROW} ")

    return [
        [_TITLES.get(name, str(name)) for name in table.columns],
        *(list(cells(row)) for row in table.to_dict("records")),
    ]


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
