"""Figures that leave pyplot's global state alone, and labels that stay text."""

import warnings
from io import BytesIO
from math import ceil
from textwrap import wrap
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from chirho_mediation.report.numbers import null_value, plain

INK = "black"
GREY = "0.45"
PALE = "0.85"
STYLES = ("-", "--", ":", "-.")


class Canvas(Figure):
    def _repr_png_(self) -> bytes:
        return self.rendered("png", 90)

    def rendered(self, suffix: str, dpi: int = 200) -> bytes:
        """SVG keeps text as text, so that a browser can supply scripts that matplotlib's font lacks."""
        stream = BytesIO()
        # With no date and a fixed salt, the same figure gives the same bytes.
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(suffix)
        with (
            rc_context({"svg.fonttype": "none", "svg.hashsalt": "chirho", "pdf.fonttype": 42}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(stream, format=suffix, dpi=dpi, metadata=undated)
        return stream.getvalue()

    def rendered_alike(self, *suffixes: str) -> dict[str, bytes]:
        """The figure is laid out for the first form, which costs more than drawing it, and then stays as it is."""
        forms = {}
        for suffix in suffixes:
            forms[suffix] = self.rendered(suffix)
            self.set_layout_engine(None)
        return forms


def panels(
    count: int = 1, height: float = 3.2, width: float = 7.5, columns: int = 3
) -> tuple[Canvas, list[Any]]:
    """`height` is that of one row of panels, in inches."""
    columns = min(count, columns)
    rows = ceil(count / columns)
    figure = Canvas(figsize=(width, height * rows), layout="constrained")
    axes = list(np.ravel(figure.subplots(rows, columns)))
    for unused in axes[count:]:
        unused.remove()
    for panel in axes[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    return figure, axes[:count]


def mark_null(axes: Any, is_ratio: bool, along: str = "y") -> None:
    """Draw the line of no effect. Ratios get a logarithmic axis with plain numbers, so call this last."""
    draw_line = axes.axhline if along == "y" else axes.axvline
    draw_line(null_value(is_ratio), color=GREY, linewidth=0.8, zorder=1.5)
    if not is_ratio:
        return
    axes.set(**{f"{along}scale": "log"})
    axes.autoscale(axis=along)
    axis = axes.yaxis if along == "y" else axes.xaxis
    ticks = _ratio_ticks(*axis.get_view_interval())
    axis.set_ticks(ticks, [plain(tick, 6) for tick in ticks])
    axis.set_minor_locator(NullLocator())


def _ratio_ticks(low: float, high: float) -> list[float]:
    """Take the coarsest round numbers that give at least three ticks. There is always one at 1."""
    locators = [LogLocator(subs=steps, numticks=9) for steps in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7))]
    for locator in (*locators, MaxNLocator(5)):
        candidates = np.asarray(locator.tick_values(low, high))
        in_view = candidates[(candidates >= low) & (candidates <= high)]
        ticks = sorted({1.0, *in_view.round(12)})
        if len(ticks) >= 3:
            break
    return ticks


def label(text: object, width: int = 32, lines: int = 3) -> str:
    """Wrap a user's text, and keep it from being read as mathematics."""
    return escaped("\n".join(wrap(str(text), width, max_lines=lines, placeholder="…")))


def escaped(text: str) -> str:
    """Keep a dollar sign from starting mathematics."""
    return text.replace("$", r"\$")
