"""Boxes and arrows at places given in inches, on a figure that is cut to fit them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from chirho_mediation.report.plots.canvas import INK, Canvas

MARGIN, LINE = 0.15, 0.2  # inches
Point = tuple[float, float]


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    text: str
    line: str = "-"
    is_round: bool = False

    def edge(self, towards: Point) -> np.ndarray:
        """Where the line from its centre to a point leaves it."""
        step = np.subtract(towards, self[:2])
        return self[:2] + step / np.max(np.abs(step) / (np.array(self[2:4]) / 2 + 0.02))


class Link(NamedTuple):
    start: np.ndarray
    end: np.ndarray
    shade: str = INK
    text: str = ""
    line: str = "-"
    bend: float = 0.0
    along: float = 0.5  # where its text stands
    has_head: bool = True

    def at(self, share: float) -> np.ndarray:
        return self.start + share * (self.end - self.start)


def between(first: Box, second: Box) -> tuple[np.ndarray, np.ndarray]:
    return first.edge(second[:2]), second.edge(first[:2])


@dataclass
class Sketch:
    boxes: list[Box] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)

    def drawn(self, heading: list[str], footing: list[str]) -> Canvas:
        corners = np.array(
            [(b.x + side * b.width / 2, b.y + side * b.height / 2) for b in self.boxes for side in (-1, 1)]
        )
        (left, bottom), (right, top) = corners.min(0) - MARGIN, corners.max(0) + MARGIN
        floor, ceiling = bottom - LINE * len(footing) - MARGIN, top + LINE * len(heading) + MARGIN
        figure = Canvas(figsize=(right - left, ceiling - floor))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(floor, ceiling))
        axes.set_axis_off()
        for link in self.links:
            axes.add_patch(
                FancyArrowPatch(
                    tuple(link.start),
                    tuple(link.end),
                    color=link.shade,
                    arrowstyle="-|>" if link.has_head else "-",
                    mutation_scale=10,
                    linewidth=0.8,
                    linestyle=link.line,
                    connectionstyle=f"arc3,rad={link.bend}",
                    shrinkA=0,
                    shrinkB=0,
                )
            )
            if link.text:
                backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
                x, y = link.at(link.along)
                axes.text(x, y, link.text, ha="center", va="center", size=8, bbox=backing)
        for box in self.boxes:
            corner, style = (
                (box.x - box.width / 2, box.y - box.height / 2),
                f"round,pad=0,rounding_size={box.height / 2 * box.is_round + 1e-6}",
            )
            axes.add_patch(
                FancyBboxPatch(
                    corner,
                    *box[2:4],
                    style,
                    facecolor="white",
                    edgecolor=INK,
                    linestyle=box.line,
                    linewidth=0.9,
                )
            )
            axes.text(box.x, box.y, box.text, ha="center", va="center", size=9 if box.height > 0.45 else 7.5)
        middle = (left + right) / 2
        axes.text(middle, top, "\n".join(heading), ha="center", va="bottom", size=9.5, linespacing=1.4)
        axes.text(middle, bottom, "\n".join(footing), ha="center", va="top", size=8, linespacing=1.4)
        return figure
