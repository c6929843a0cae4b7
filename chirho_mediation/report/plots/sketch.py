"""Boxes and arrows at places given in inches, on a figure that is cut to fit them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from chirho_mediation.report.plots.canvas import INK, Canvas

MARGIN = 0.15
LINE_HEIGHT = 0.2  # of the text above and below the sketch
ARROW_GAP = 0.02  # between a box and the end of an arrow
Point = tuple[float, float]


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    text: str
    line: str = "-"
    is_round: bool = False

    @property
    def centre(self) -> Point:
        return self.x, self.y

    def edge(self, towards: Point) -> np.ndarray:
        """Where the line from its centre to a point leaves it."""
        direction = np.subtract(towards, self.centre)
        half_size = np.array([self.width, self.height]) / 2 + ARROW_GAP
        return self.centre + direction / np.max(np.abs(direction) / half_size)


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
    return first.edge(second.centre), second.edge(first.centre)


@dataclass
class Sketch:
    boxes: list[Box] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)

    def drawn(self, heading: list[str], footing: list[str]) -> Canvas:
        left = min(box.x - box.width / 2 for box in self.boxes) - MARGIN
        right = max(box.x + box.width / 2 for box in self.boxes) + MARGIN
        bottom = min(box.y - box.height / 2 for box in self.boxes) - MARGIN
        top = max(box.y + box.height / 2 for box in self.boxes) + MARGIN
        floor = bottom - LINE_HEIGHT * len(footing) - MARGIN
        ceiling = top + LINE_HEIGHT * len(heading) + MARGIN
        figure = Canvas(figsize=(right - left, ceiling - floor))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(floor, ceiling))
        axes.set_axis_off()
        for link in self.links:
            _draw_link(axes, link)
        for box in self.boxes:
            _draw_box(axes, box)
        middle = (left + right) / 2
        axes.text(middle, top, "\n".join(heading), ha="center", va="bottom", size=9.5, linespacing=1.4)
        axes.text(middle, bottom, "\n".join(footing), ha="center", va="top", size=8, linespacing=1.4)
        return figure


def _draw_link(axes: Any, link: Link) -> None:
    arrow = FancyArrowPatch(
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
    axes.add_patch(arrow)
    if link.text:
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
        x, y = link.at(link.along)
        axes.text(x, y, link.text, ha="center", va="center", size=8, bbox=backing)


def _draw_box(axes: Any, box: Box) -> None:
    corner = (box.x - box.width / 2, box.y - box.height / 2)
    radius = box.height / 2 if box.is_round else 0
    # matplotlib takes a radius of exactly 0 to mean its default.
    style = f"round,pad=0,rounding_size={radius + 1e-6}"
    outline = FancyBboxPatch(
        corner,
        box.width,
        box.height,
        style,
        facecolor="white",
        edgecolor=INK,
        linestyle=box.line,
        linewidth=0.9,
    )
    axes.add_patch(outline)
    axes.text(box.x, box.y, box.text, ha="center", va="center", size=9 if box.height > 0.45 else 7.5)
