"""Plotting utilities. A figure is a grid of equal tiles: one page in its PDF, separate images in the HTML."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, patheffects, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.transforms import blended_transform_factory, offset_copy
from PIL import Image

from mmfsod.data.images import read_image
from mmfsod.data.records import Box, Record, boxes_to_xyxy

# The Okabe-Ito palette, which color-blind readers can distinguish.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
MAGENTA, GRAY = "#ff2bd6", "#8c8c8c"
PALETTE = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])[:, :3]  # Saturated colors first.
STYLE = {
    "text.parse_math": False,  # A class name such as $x_1$ must stay plain text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "figure.dpi": 170,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.borderaxespad": 0.1,
    "legend.handlelength": 1.6,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
}
THUMBNAIL_SIZE = 400


class FigureGrid:
    """A matplotlib figure with one axes per tile.

    Args:
        count: The number of tiles.
        columns: The maximum number of tiles per row.
        size: A tile's width and height, in inches.
        margins: The left, bottom and top margins around each axes, in inches.
    """

    def __init__(
        self,
        count: int,
        columns: int = 3,
        size: tuple[float, float] = (3.8, 3.2),
        margins: tuple[float, float, float] = (0.62, 0.95, 0.3),
    ) -> None:
        self.columns, self.size = min(columns, count), size
        (width, height), (left, bottom, top), rows = size, margins, -(-count // self.columns)
        self.figure = Figure((width * self.columns, height * rows))
        tiles = self.figure.subfigures(rows, self.columns, squeeze=False, wspace=0, hspace=0).flat[:count]
        right = min(left, 0.15)
        bounds = left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height
        self.axes: list[Axes] = [tile.add_axes(bounds) for tile in tiles]

    @classmethod
    def for_images(cls, count: int, columns: int, size: tuple[float, float] = (1.9, 1.85)) -> FigureGrid:
        """Create a grid for images: no axis lines and narrow margins."""
        grid = cls(count, columns, size, margins=(0.04, 0.04, 0.36))
        for axes in grid.axes:
            axes.set_axis_off()
            axes.set_anchor("N")
        return grid


class Plot(NamedTuple):
    """A figure and its plain-text caption."""

    grid: FigureGrid
    caption: str


def shorten(name: str, max_length: int = 16) -> str:
    """Replace unprintable characters with spaces, and truncate to `max_length` with an ellipsis."""
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def add_legend(axes: Axes, columns: int = 2, fontsize: float = 8) -> None:
    """Add a legend centered on the tile, below the x axis label."""
    tile: Any = axes.figure
    under_label = offset_copy(blended_transform_factory(tile.transSubfigure, axes.transAxes), tile, y=-0.43)
    position: dict[str, Any] = dict(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=under_label)
    axes.legend(ncols=columns, fontsize=fontsize, **position)


def set_log_scale(axes: Axes, linear_below: float) -> None:
    """Use a logarithmic y axis that is linear below `linear_below`, with tick labels that need no
    mathtext.
    """
    axes.set_yscale("symlog", linthresh=linear_below, linscale=0.4)
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set_ylim(0, 1.5 * max(axes.dataLim.y1, linear_below))
    axes.grid(axis="y", color="#e5e5e5")


def label_class_rows(axes: Axes, names: Sequence[str], novel: Sequence[str]) -> None:
    """Label the y axis with one class per row from the top down, novel classes in bold."""
    axes.set_yticks(range(len(names)), [shorten(name) for name in names], fontsize=8)
    axes.set_ylim(len(names) - 0.4, -0.6)
    for label, name in zip(axes.get_yticklabels(), names, strict=True):
        label.set_fontweight("bold" if name in novel else "normal")


def crop_image(record: Record, window: Sequence[float]) -> Image.Image:
    """Read the xyxy `window` of the record's image, at least one pixel wide and high."""
    left, top, right, bottom = (round(value) for value in window)
    image = Image.fromarray(read_image(record.path))
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def show_image(axes: Axes, record: Record, title: str, around: Sequence[Box] = ()) -> None:
    """Show the image, or a crop `around` some boxes. Axes coordinates are original image pixels."""
    window = np.array([0, 0, record.width, record.height], float)
    if around:
        points = boxes_to_xyxy(around).reshape(-1, 2)
        center, radius = (points.min(0) + points.max(0)) / 2, max(0.7 * np.ptp(points, axis=0).max(), 16)
        window = np.concatenate([center - radius, center + radius]).clip(0, np.tile(window[2:], 2)).round()
    image = crop_image(record, window.tolist())
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    left, top, right, bottom = window
    axes.imshow(image, extent=(left, right, bottom, top), interpolation="none")
    axes.set_autoscale_on(False)
    axes.set_title(title, fontsize=8, pad=3)


def draw_boxes(axes: Axes, boxes: np.ndarray, color: Any, width: float = 1.6, dashed: bool = False) -> None:
    """Draw (N, 4) xyxy boxes. Lines wider than 1 get a black edge for contrast."""
    edge = [patheffects.withStroke(linewidth=width + 1.2, foreground="black")] if width > 1 else []
    polygons = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    style: dict[str, Any] = dict(linewidths=width, linestyles="--" if dashed else "-", path_effects=edge)
    axes.add_collection(PolyCollection(list(polygons), facecolors="none", edgecolors=color, **style))
