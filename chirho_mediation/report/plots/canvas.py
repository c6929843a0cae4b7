"""Figures that leave pyplot's global state alone, and labels that stay text."""

import warnings
from io import BytesIO
from textwrap import wrap
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from chirho_mediation.report.numbers import plain

INK, GREY, PALE = "black", "0.45", "0.85"
STYLES = ("-", "--", ":", "-.")


class Canvas(Figure):
    def _repr_png_(self) -> bytes:
        return self.rendered("png", 90)

    def rendered(self, suffix: str, dpi: int = 200) -> bytes:
        """SVG keeps text as text, so that a browser can supply scripts that matplotlib's font lacks."""
        stream, undated = BytesIO(), {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(suffix)
        with (
            rc_context({"svg.fonttype": "none", "svg.hashsalt": "chirho", "pdf.fonttype": 42}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self.savefig(stream, format=suffix, dpi=dpi, metadata=undated)
        return stream.getvalue()


def panels(
    count: int = 1, height: float = 3.2, width: float = 7.5, columns: int = 3
) -> tuple[Canvas, list[Any]]:
    """`height` is that of one row of panels, in inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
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
    getattr(axes, "axhline" if along == "y" else "axvline")(
        float(is_ratio), color=GREY, linewidth=0.8, zorder=1.5
    )
    if not is_ratio:
        return
    axes.set(**{f"{along}scale": "log"})
    axes.autoscale(axis=along)
    axis = getattr(axes, f"{along}axis")
    low, high = axis.get_view_interval()
    for steps in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), None):
        ticks = (LogLocator(subs=steps, numticks=9) if steps else MaxNLocator(5)).tick_values(low, high)
        if len(shown := sorted({1.0, *ticks[(ticks >= low) & (ticks <= high)].round(12)})) >= 3:
            break
    axis.set_ticks(shown, [plain(tick, 6) for tick in shown])
    axis.set_minor_locator(NullLocator())


def label(text: object, width: int = 32, lines: int = 3) -> str:
    """Wrap a user's text, and keep a dollar sign from starting mathematics."""
    return "\n".join(wrap(str(text), width, max_lines=lines, placeholder="…")).replace("$", r"\$")
