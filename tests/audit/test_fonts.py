"""Names in any script, whichever fonts the machine has."""

import io

import matplotlib
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from mpiunlearn.report import pictures
from mpiunlearn.report.fonts import Fonts
from mpiunlearn.report.page import STYLE


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """The folder of the system's fonts, which are none at first."""
    own = [font for font in font_manager.fontManager.ttflist if font.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.glob("*.ttf"))))
    return tmp_path


def write_font(path, characters):
    """Each character is a triangle."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((500, 900))
    pen.lineTo((900, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Medium", "psName": "Triangles"})
    builder.setupOS2(usWeightClass=500)
    builder.setupPost()
    builder.save(path)


def drawn(fonts, *names):
    with matplotlib.rc_context(STYLE):
        figure = pictures.client_classes([[1, 2]] * len(names), ["no", "$yes_$"], list(names))
        with fonts.chosen_for(figure):
            figure.savefig(io.BytesIO(), format="pdf")
            figure.savefig(image := io.BytesIO(), format="rgba")
    return image.getvalue()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_hint_takes_the_place_of_warnings_until_a_font_is_installed(installed, caplog):
    before, after = Fonts(), Fonts()
    boxes = drawn(before, "北京", "Zürich")
    [hint] = before.hints()
    assert "No installed font has 京北," in hint
    assert "fonts-noto-cjk" in hint
    (installed / "damaged.ttf").write_text("no font")
    write_font(installed / "triangles.ttf", "北京")
    assert drawn(after, "北京", "Zürich") != boxes
    assert (after.families[-1], after.hints(), caplog.text) == ("Triangles", [], "")
