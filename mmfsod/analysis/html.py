"""Render report.html as one self-contained file without scripts."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from mmfsod.analysis.plotting import FigureGrid, Plot

PIXELS_PER_INCH = 96


def render_figure(title: str, plot: Plot, pdf: str) -> str:
    """Render `plot` as a <figure> of embedded images, with its caption and a link to the URL `pdf`."""
    width = round(plot.grid.size[0] * PIXELS_PER_INCH)
    return (
        f'<figure><h3>{escape(title)}</h3>\n<div class="tiles" style="--tile:{width}px;'
        f'--columns:{plot.grid.columns}">{"".join(_render_tiles(plot.grid, title))}</div>\n'
        f'<figcaption>{escape(plot.caption)} <a href="{escape(pdf)}">PDF</a></figcaption></figure>'
    )


def _render_tiles(grid: FigureGrid, title: str) -> Iterator[str]:
    canvas = FigureCanvasAgg(grid.figure)
    canvas.draw()
    rendered = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    for axes in grid.axes:
        left, bottom, right, top = map(int, axes.figure.bbox.extents)
        data, image_format = io.BytesIO(), "jpeg" if axes.images else "png"
        tile = rendered.crop((left, max(rendered.height - top, 0), right, rendered.height - bottom))
        tile.save(data, image_format, quality=88, subsampling=0)
        source = f"data:image/{image_format};base64,{base64.b64encode(data.getvalue()).decode()}"
        yield f'<img alt="{escape(axes.get_title() or title)}" src="{source}">'


def render_page(
    title: str, summary: Mapping[str, str], sections: Mapping[str, Sequence[str]], omitted: Mapping[str, str]
) -> str:
    """Render the page. All arguments but `sections` are plain text and are escaped.

    Args:
        title: The page title.
        summary: The terms and values at the top of the page.
        sections: The HTML of each section's figures. Empty sections are skipped.
        omitted: The reason for omitting each missing figure, by title.
    """
    bodies = {name: "\n".join(figures) for name, figures in sections.items() if figures}
    if omitted:
        bodies["Left out"] = _render_definitions(omitted)
    links = " ".join(f'<a href="#part{index}">{escape(name)}</a>' for index, name in enumerate(bodies))
    content = "\n".join(
        f'<section id="part{index}"><h2>{escape(name)}</h2>\n{body}</section>'
        for index, (name, body) in enumerate(bodies.items())
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{Path(__file__).with_name("report.css").read_text(encoding="utf-8")}</style></head>
<body><h1>{escape(title)}</h1>
{_render_definitions(summary)}
<nav>{links}</nav>
{content}
</body></html>
"""


def _render_definitions(entries: Mapping[str, str]) -> str:
    rows = "".join(f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in entries.items())
    return f"<dl>{rows}</dl>"
