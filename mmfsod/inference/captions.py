"""Text labels for drawings, with system fonts for the characters that the default font lacks."""

from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

# Rec. 601 luma above which black text is more legible than white.
LIGHT_LUMA = 170


@lru_cache(maxsize=1024)
def render_caption(text: str, color: tuple[int, int, int], font_size: int) -> Image.Image:
    """Render `text` as one line on `color`. Cached, because text rendering dominates the drawing time."""
    runs = [
        (ImageFont.truetype(path, font_size), "".join(characters))
        for path, characters in groupby(" ".join(text.split()), find_font)
    ]
    ascent, descent = ImageFont.truetype(find_font("0"), font_size).getmetrics()
    widths = [font.getlength(run) for font, run in runs]
    caption = Image.new("RGB", (int(sum(widths)) + 2, ascent + descent), color)
    text_color = "black" if 0.299 * color[0] + 0.587 * color[1] + 0.114 * color[2] > LIGHT_LUMA else "white"
    for index, (font, run) in enumerate(runs):
        ImageDraw.Draw(caption).text((1 + sum(widths[:index]), ascent), run, text_color, font, anchor="ls")
    return caption


@cache
def find_font(character: str) -> str:
    """Return the path of a font with a glyph for `character`: DejaVu Sans, or else a system font."""
    default_path = str(font_manager.findfont("DejaVu Sans"))
    if _has_glyph(default_path, character):
        return default_path
    return next((path for path in _list_system_fonts() if _has_glyph(path, character)), default_path)


@cache
def _list_system_fonts() -> list[str]:
    """Regular weights come first. LastResort has a placeholder glyph for every character."""
    paths = [path for path in font_manager.findSystemFonts() if "LastResort" not in path]
    return sorted(paths, key=lambda path: ("Regular" not in path, path))


def _has_glyph(path: str, character: str) -> bool:
    with suppress(OSError, RuntimeError):  # An unreadable font file.
        font = FT2Font(path)
        return font.scalable and font.get_char_index(ord(character)) != 0
    return False
