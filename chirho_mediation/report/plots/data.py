"""Figures of the data. They show counts in bins, and never a single row."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chirho_mediation.checks.predictive import replicate
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.plots.canvas import GREY, INK, PALE, STYLES, Canvas, label, panels
from chirho_mediation.study.imputations import unstacked
from chirho_mediation.study.labels import Labels

MAX_PATTERNS = 15


def predictive(fit: Fit, labels: Labels) -> Canvas:
    replicated = replicate(fit)
    if not replicated:
        raise OptionError("no equation of this fit has a predictive check")
    figure, grid = panels(len(replicated), 2.4)
    for axes, (name, data) in zip(grid, replicated.items(), strict=True):
        equation, column = fit.model.equations[name], fit.table[name]
        ends = np.quantile(np.append(data.observed, data.generated[0]), [0.005, 0.995])
        edges = np.histogram_bin_edges(ends, 20)
        if equation.support:
            edges = np.convolve(
                [equation.support[0] - 1, *equation.support, equation.support[-1] + 1], [0.5, 0.5], "valid"
            )
            if len(equation.support) <= 12:
                axes.set_xticks(
                    equation.support,
                    [label(column.label(v), 12, 2) for v in equation.support],
                    rotation=90 * (len(equation.support) > 3),
                )
        elif not (data.observed % 1).any():
            edges = np.arange(np.floor(ends[0]) - 0.5, ends[1] + 1.5, np.ceil(np.ptp(ends) / 20) or 1)
        shares = np.array(
            [
                np.histogram(x, edges, weights=data.weights / data.weights.sum())[0]
                for x in (data.observed, *data.generated)
            ]
        )
        low, high = np.quantile(shares[1:], [0.025, 0.975], axis=0)
        axes.stairs(high, edges, baseline=low, fill=True, color=PALE, label="generated, 95%")
        axes.stairs(shares[0], edges, color=INK, label="observed")
        axes.set_title(label(labels.axis(name), 30), size=9)
        axes.set_ylim(0, None)
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, fontsize=8
    )
    figure.supylabel("share of rows", size=9)
    return figure


def overlap(scores: pd.DataFrame) -> Canvas:
    figure, (axes,) = panels()
    edges, lines = np.linspace(0, 1, 26), {}
    for (arm, rows), style in zip(scores.groupby("arm"), STYLES, strict=False):
        lines[label(arm)] = axes.stairs(
            np.histogram(rows["propensity"], edges)[0], edges, color=INK, linestyle=style
        )
    beyond = np.histogram(scores["propensity"][scores["extrapolated"]], edges)[0]
    lines[f"extrapolated ({scores['extrapolated'].mean():.0%})"] = axes.stairs(
        beyond, edges, fill=True, color=PALE, zorder=0
    )
    axes.legend(lines.values(), lines, frameon=False, fontsize=8)
    axes.set(xlabel="propensity score", ylabel="rows", xlim=(0, 1))
    return figure


def missingness(fit: Fit, labels: Labels) -> Canvas:
    table = fit.study.as_read
    if fit.study.imputation:
        table = unstacked(table, fit.study.imputation)[0]
    table = replace(table, columns={name: table[name] for name in fit.study.gaps})
    names = [name for name, column in table.columns.items() if column.gaps.any()] or list(table.columns)
    counts = pd.DataFrame({position: table[name].gaps for position, name in enumerate(names)}).value_counts()
    shown = counts.head(MAX_PATTERNS)
    figure, (axes,) = panels(height=1.3 + 0.36 * len(names))
    axes.pcolormesh(
        np.array(shown.index.tolist(), dtype=float).T,
        cmap="Greys",
        vmin=0,
        vmax=1.4,
        edgecolors=GREY,
        linewidth=0.5,
    )
    axes.set_yticks(
        np.arange(len(names)) + 0.5,
        [label(f"{labels(name)} ({table[name].gaps.mean():.1%})", 36, 2) for name in names],
    )
    axes.set_xticks(np.arange(len(shown)) + 0.5, [f"{count:,}" for count in shown])
    axes.invert_yaxis()
    axes.set_xlabel(
        f"rows with each pattern; dark is missing ({len(shown)} of {len(counts)} patterns)", size=9
    )
    return figure
