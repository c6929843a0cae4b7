"""Figures of the data. They show counts in bins, and never a single row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.checks.predictive import replicate
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.plots.canvas import GREY, INK, PALE, STYLES, Canvas, label, panels
from chirho_mediation.study.imputations import unstacked
from chirho_mediation.study.labels import Labels
from chirho_mediation.tables.column import Column

MAX_PATTERNS = 15  # of missing values
MAX_LABELLED_LEVELS = 12
PREDICTIVE_BINS = 20
PROPENSITY_BINS = 25


def predictive(fit: Fit, labels: Labels) -> Canvas:
    replicated = replicate(fit)
    if not replicated:
        raise OptionError("no equation of this fit has a predictive check")
    figure, grid = panels(len(replicated), 2.4)
    for axes, (name, data) in zip(grid, replicated.items(), strict=True):
        levels = fit.model.equations[name].support
        if levels:
            edges = _edges_between(levels)
            _label_levels(axes, fit.table[name], levels)
        else:
            edges = _edges_over(data.observed, data.generated[0])
        weights = data.weights / data.weights.sum()
        observed, _ = np.histogram(data.observed, edges, weights=weights)
        generated = [np.histogram(values, edges, weights=weights)[0] for values in data.generated]
        low, high = np.quantile(generated, [0.025, 0.975], axis=0)
        axes.stairs(high, edges, baseline=low, fill=True, color=PALE, label="generated, 95%")
        axes.stairs(observed, edges, color=INK, label="observed")
        axes.set_title(label(labels.axis(name), 30), size=9)
        axes.set_ylim(0, None)
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, fontsize=8
    )
    figure.supylabel("share of rows", size=9)
    return figure


def _edges_between(levels: Sequence[float]) -> np.ndarray:
    """Give each level a bin, with its edges halfway to the next levels."""
    padded = np.array([levels[0] - 1, *levels, levels[-1] + 1])
    return (padded[:-1] + padded[1:]) / 2


def _edges_over(observed: np.ndarray, generated: np.ndarray) -> np.ndarray:
    """Cover the middle 99% of the values. For counts, every bin holds equally many whole numbers."""
    low, high = np.quantile(np.append(observed, generated), [0.005, 0.995])
    has_fractions = (observed % 1).any()
    if has_fractions:
        return np.histogram_bin_edges([low, high], PREDICTIVE_BINS)
    width = max(np.ceil((high - low) / PREDICTIVE_BINS), 1)
    return np.arange(np.floor(low) - 0.5, high + 1.5, width)


def _label_levels(axes: Any, column: Column, levels: Sequence[float]) -> None:
    if len(levels) <= MAX_LABELLED_LEVELS:
        texts = [label(column.label(level), 12, 2) for level in levels]
        axes.set_xticks(levels, texts, rotation=90 if len(levels) > 3 else 0)


def overlap(scores: pd.DataFrame) -> Canvas:
    figure, (axes,) = panels()
    edges = np.linspace(0, 1, PROPENSITY_BINS + 1)
    legend = {}
    for (arm, rows), style in zip(scores.groupby("arm"), STYLES, strict=False):
        counts, _ = np.histogram(rows["propensity"], edges)
        legend[label(arm)] = axes.stairs(counts, edges, color=INK, linestyle=style)
    is_extrapolated = scores["extrapolated"]
    counts, _ = np.histogram(scores["propensity"][is_extrapolated], edges)
    shading = axes.stairs(counts, edges, fill=True, color=PALE, zorder=0)
    legend[f"extrapolated ({is_extrapolated.mean():.0%})"] = shading
    axes.legend(legend.values(), legend, frameon=False, fontsize=8)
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
