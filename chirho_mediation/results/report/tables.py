"""The report's tables, and how they are written for people and for LaTeX."""

import numpy as np
import pandas as pd

from chirho_mediation.equations.baseline import FollowUp
from chirho_mediation.graph.notation import latex_text
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.estimates import FIGURES
from chirho_mediation.spec.imputations import restacked
from chirho_mediation.worlds.summary import Effect

MAX_LEVELS = 12


def effect_table(effects: list[Effect]) -> pd.DataFrame:
    """An effect that is not meaningful has the reason in place of figures."""
    rows = []
    for effect in effects:
        figures = (
            dict.fromkeys(FIGURES) if effect.caveat else {name: getattr(effect, name) for name in FIGURES}
        )
        estimate = None if effect.caveat else effect.estimate
        meaning = f"{effect.title}; not meaningful: {effect.caveat}" if effect.caveat else effect.title
        rows.append((str(effect.key), meaning, estimate, figures["sd"], figures["lower"], figures["upper"]))
    table = pd.DataFrame(rows, columns=["effect", "meaning", "estimate", "sd", "lower", "upper"])
    return table.astype(dict.fromkeys(table.columns[2:], float))


def sample_table(fit: Fit) -> pd.DataFrame:
    """Means and counts, by arm where the treatment has a few values. Means and percentages take any weights."""
    table, copies = restacked(fit.tables), len(fit.tables)
    treatment, weights = (
        table[fit.roles.treatment],
        np.tile(fit.sampling.weights_of(np.arange(len(fit.table))), copies),
    )
    groups = {"all": np.ones(len(table), dtype=bool)}
    if len(treatment.distinct) <= 6:
        groups = {
            f"{treatment.name} = {treatment.label(arm)}": treatment.values == arm
            for arm in treatment.distinct
        } | groups

    def count(marks: np.ndarray) -> str:
        return f"{marks.sum() / copies:,.0f}"

    def mean_and_sd(x: np.ndarray, weights: np.ndarray) -> str:
        return (
            f"{number(np.average(x, weights=weights))} ({number(float(np.cov(x, aweights=weights)) ** 0.5)})"
        )

    rows = [["rows", *map(count, groups.values())]]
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
                f"events, {events.name} = {events.label(code)}": n for n, code in enumerate(causes, 1)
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
                    f"follow-up in {column.name}, total",
                    *(number((own.time - own.entry).sum() / copies) for own in each),
                ]
            )
            rows.append(
                [
                    f"follow-up in {column.name}, median",
                    *(
                        number(
                            np.quantile(own.time - own.entry, 0.5, weights=own.weights, method="inverted_cdf")
                        )
                        for own in each
                    ),
                ]
            )
        elif column.levels or len(column.distinct) <= 2:
            for level in pd.Series(column.values).value_counts().index[:MAX_LEVELS].sort_values():
                cells = (
                    f"{count(x == level)} ({np.average(x == level, weights=w):.0%})" if len(x) else ""
                    for x, w in seen
                )
                rows.append([f"{column.name} = {column.label(level)}", *cells])
        else:
            rows.append(
                [
                    f"{column.name}, mean (sd)",
                    *(mean_and_sd(x, w) if len(x) > 2 * copies else "" for x, w in seen),
                ]
            )
        if column.gaps.any():
            rows.append(
                [f"{column.name}, missing", *(count(marked & column.gaps) for marked in groups.values())]
            )
    return pd.DataFrame(rows, columns=["variable", *groups])


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z#.3g}".rstrip(".")


def readable(table: pd.DataFrame) -> list[list[str]]:
    """The header, then the rows, as text."""

    def cell(value: object) -> str:
        if isinstance(value, bool | np.bool_):
            return "yes" if value else "no"
        return "" if pd.isna(value) else number(value) if isinstance(value, float) else str(value)

    return [
        list(map(str, table.columns)),
        *([cell(value) for value in row] for row in table.itertuples(index=False)),
    ]


def is_numeric(table: pd.DataFrame) -> list[bool]:
    return [pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]


def latex(table: pd.DataFrame) -> bytes:
    """A plain tabular, which needs no package.

    A row starts with {} so that a * is no part of the line break before it.
    """
    header, *rows = ("{}" + " & ".join(map(latex_text, row)) + r" \\" for row in readable(table))
    columns = "".join("r" if numeric else "l" for numeric in is_numeric(table))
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
