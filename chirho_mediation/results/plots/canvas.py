"""Figures that leave pyplot's global state alone, and labels that stay text."""

import warnings
from io import BytesIO
from textwrap import wrap
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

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


def label(text: object, width: int = 32, lines: int = 3) -> str:
    """Wrap a user's text, and keep a dollar sign from starting mathematics."""
    return "\n".join(wrap(str(text), width, max_lines=lines, placeholder="…")).replace("$", r"\$")
