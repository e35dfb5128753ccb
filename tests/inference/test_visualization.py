import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from mmfsod.data.records import Detections
from mmfsod.errors import UserError
from mmfsod.inference import captions
from mmfsod.inference.visualization import DrawingStyle, draw_detections, get_class_color


def draw_grid(count, **style):
    """Return which pixels are painted when `count` x `count` boxes of 38 pixels are drawn."""
    corners = np.array([(x, y) for x in range(count) for y in range(count)]) * 50.0 + 30
    detections = Detections(
        np.hstack([corners, corners + 38]), np.full(count**2, 0.9), np.zeros(count**2, int)
    )
    image = draw_detections(np.zeros((750, 750, 3), np.uint8), detections, ["pill"], 0, DrawingStyle(**style))
    return np.asarray(image).any(2)


def test_draw_detections_crowd_has_legend_instead_of_captions():
    automatic, bare = draw_grid(14), draw_grid(14, captions=False)
    assert (automatic[30:] == bare[30:]).all()
    assert automatic[:10].any() and not bare[:30].any()
    assert draw_grid(14, captions=True).sum() > 2 * bare.sum()


def test_draw_detections_style_switches_scores_captions_and_line_width():
    assert draw_grid(1).sum() > draw_grid(1, scores=False).sum() > draw_grid(1, captions=False).sum()
    assert draw_grid(1, captions=False, line_width=7)[50].sum() == 14
    with pytest.raises(UserError, match="line width"):
        DrawingStyle(line_width=0)


def test_get_class_color_twenty_classes_are_distinct():
    assert len(set(map(get_class_color, range(20)))) == 20


def test_render_caption_cjk_name_uses_system_font(tmp_path, monkeypatch):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in (0, 800), (1000, 800), (1000, 0):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord("猫"): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable(dict(familyName="Square", styleName="Regular"))
    builder.setupPost()
    builder.save(tmp_path / "square.ttf")
    (tmp_path / "damaged.ttf").write_text("no font")
    monkeypatch.setattr(captions, "_list_system_fonts", lambda: sorted(map(str, tmp_path.iterdir())))
    captions.find_font.cache_clear()
    try:
        pixels = np.asarray(captions.render_caption.__wrapped__("猫 0.90", (0, 0, 0), 20))
    finally:
        captions.find_font.cache_clear()
    assert (pixels[6:17, 3:19] == 255).all()
    assert pixels[:, 25:].any()  # The digits, which that font lacks.
