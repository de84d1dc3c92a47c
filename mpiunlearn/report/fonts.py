"""Find fonts for names in scripts that matplotlib's own font lacks, such as Chinese."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text


class Fonts:
    """The font families of one report, and the characters that no installed font has."""

    def __init__(self) -> None:
        self.families = list(matplotlib.rcParams["font.family"])
        self.missing: set[str] = set()

    @contextmanager
    def chosen_for(self, figure: Figure) -> Iterator[None]:
        """Save the figure inside this block. It keeps matplotlib's warnings back, as `hints` says the same once."""
        texts = figure.findobj(Text)
        with _quietly():
            self._cover({character for text in texts for character in text.get_text() if character.isprintable()})
            for text in texts:
                text.set_fontfamily(self.families)
            # As TrueType, the outlines of fonts such as Noto CJK would make a faulty PDF.
            has_others = self.families != matplotlib.rcParams["font.family"]
            with matplotlib.rc_context({"pdf.fonttype": 3} if has_others else {}):
                yield

    def hints(self) -> list[str]:
        """What to install, if anything."""
        if not self.missing:
            return []
        return [
            f"No installed font has {''.join(sorted(self.missing)[:10])}, so the figures show boxes there. Install one"
            " and report again: on Debian, fonts-noto-cjk has Chinese, Japanese and Korean, and fonts-noto-core has"
            " most other scripts."
        ]

    def _cover(self, characters: set[str]) -> None:
        wanted = characters - self.missing
        for family in self.families:
            wanted -= _among(wanted, family)
        for family in _installed_families() if wanted else []:
            if found := _among(wanted, family):
                self.families.append(family)
                wanted -= found
            if not wanted:
                break
        self.missing |= wanted


def _among(characters: set[str], family: str) -> set[str]:
    """Those of the characters that the family can draw."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
    return {character for character in characters if font.get_char_index(ord(character))}


def _installed_families() -> list[str]:
    """Those without serifs come first, as they match the rest of a figure."""
    manager = font_manager.fontManager
    # matplotlib lists the fonts once and for all, so it misses any that were installed after a hint.
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        with suppress(OSError, RuntimeError):  # damaged, or made of bitmaps
            manager.addfont(path)
    # Last Resort has a box for every character.
    names = {font.name for font in manager.ttflist if not font.name.startswith("Last Resort")}
    return sorted(names, key=lambda name: ("Sans" not in name, "Mono" in name, name))


@contextmanager
def _quietly() -> Iterator[None]:
    log = logging.getLogger(font_manager.__name__)
    level = log.level
    log.setLevel(logging.ERROR)  # it warns of each font that has no regular weight
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not support")
            yield
    finally:
        log.setLevel(level)
