"""What a site tells the others of its data: counts, column names, levels and sums, and no record."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from mpiunlearn.common.errors import InputError
from mpiunlearn.data.checks.identifying_columns import levels_identify, words_identify
from mpiunlearn.data.checks.within_a_file import FEWEST_MEASUREMENTS, refuse_overlap, screen
from mpiunlearn.data.files.columns import Holds, Table, declared_levels, plain
from mpiunlearn.data.files.dataset import Dataset, Rows
from mpiunlearn.data.files.ids import RecordId
from mpiunlearn.data.files.images import ImageFiles, white_of
from mpiunlearn.data.files.reading import about, load_public, load_site
from mpiunlearn.data.preprocessing.scaling import Sums, sums_of
from mpiunlearn.data.settings import STANDARDISED, DataSettings

FEWEST_FOR_DECILES = 20


class Survey(BaseModel):
    """`counts` and `sums` are of the rows that train. The rest takes in the held-out rows too.

    `found` are those of the ids that the config's events name which the site has. `deciles` and `from_one` serve
    only to compare the sites of a new run: `from_one` is the survey if the labels of its `.npz` file count from 1.
    """

    model_config = ConfigDict(frozen=True)

    kind: str
    form: Literal["a table", "an array", "a folder"]
    shape: list[int]
    counts: dict[str, int]
    classes: list[str]
    held_out: int
    has_ids: bool
    columns: dict[str, Holds] = {}
    levels: dict[str, list[str]] = {}
    single_levels: dict[str, list[str]] = {}
    """Those of the `levels` that one person alone has."""
    traits: dict[str, Any] = {}
    sums: Sums = {}
    found: list[str] = []
    header: list[str] = []
    codes: list[int] = []
    unused: list[str] = []
    digest: str = ""
    deciles: dict[str, list[float]] = {}
    from_one: "Survey | None" = None

    def blank(self) -> "Survey":
        """Stands in for a site like this one that cannot be seen from here."""
        empty: dict[str, Any] = {"counts": {}, "classes": [], "held_out": 0, "levels": {}, "traits": {}, "digest": ""}
        empty |= {"columns": dict.fromkeys(self.columns, "nothing"), "single_levels": {}, "found": [], "unused": []}
        empty |= {"deciles": {}, "from_one": None}
        return self.model_copy(update=empty | {"sums": {key: [0.0] * len(sums) for key, sums in self.sums.items()}})


def survey(settings: DataSettings, client: int, sought: Iterable[RecordId] = (), private: bool = False) -> Survey:
    """Open one site, and raise InputError for what is wrong with it. A `private` one tells nothing of its rows."""
    site, public = load_site(settings, client), load_public(settings, with_ids=True)
    with about(*settings.site(client)):
        if not len(site.train) + len(site.test):
            raise InputError("it has no rows")
        refuse_mixtures(settings, site.train, site.test)
        screen(settings, site)
        if isinstance(site.train.x, ImageFiles):
            together(site.train, site.test).refuse_torn()
        if public:
            refuse_overlap(site, public, f"data.test ({settings.test})")
        told, found = summary(settings, site, site.train, site.test), {"found": site.holds(sought)}
        if private:
            if any(data.codes[0] for data in (site, public) if data and data.codes):
                raise InputError(
                    "under privacy sites cannot compare their labels, so count them from 0, or store names"
                )
            return _withheld(settings, told).model_copy(update=found)
    if site.other_codes:
        other = load_site(settings, client, site.other_codes)
        told = told.model_copy(
            update={"from_one": summary(settings, other, other.train, other.test).model_copy(update=found)}
        )
    return told.model_copy(update=found | {"deciles": deciles_of(site.train)})


def deciles_of(rows: Rows) -> dict[str, list[float]]:
    """The 1st, 5th and 9th deciles of each measurement, to two digits. 0 is left out, as the same in any unit."""
    deciles = {}
    for name, numbers in zip(rows.x.names, rows.x.numbers.T, strict=True) if isinstance(rows.x, Table) else ():
        sizes = numbers[np.abs(numbers) > 0]
        if len(sizes) >= FEWEST_FOR_DECILES and len(np.unique(sizes)) >= FEWEST_MEASUREMENTS:
            deciles[name] = [float(f"{size:.2g}") for size in np.quantile(sizes, [0.1, 0.5, 0.9])]
    return deciles


def without_people(
    settings: DataSettings, surveys: Sequence[Survey], test: Survey | None
) -> tuple[list[Survey], Survey | None]:
    """The same surveys, in which a column that identifies people anywhere is free text, and has no levels."""
    sources = [*surveys, test] if test else surveys
    people = {name for each in sources for name, holds in each.columns.items() if holds == "people"}
    if settings.owned and not settings.columns:
        worded = {name for each in surveys for name in each.levels} - set(declared_levels(settings.levels))
        people |= {name for name in worded if levels_identify([each.levels.get(name, ()) for each in surveys])}

    def cleared(each: Survey) -> Survey:
        columns = {name: "free text" if name in people else holds for name, holds in each.columns.items()}
        levels = {name: values for name, values in each.levels.items() if name not in people}
        return each.model_copy(update={"columns": columns, "levels": levels})

    return [cleared(each) for each in surveys], cleared(test) if test else None


def _holds(settings: DataSettings, table: Table, name: str) -> Holds:
    """What a column holds. One that data.columns lists is wanted, even if it identifies people."""
    holds = table.holds(name)
    if holds in ("levels", "free text") and not settings.columns:
        return "people" if words_identify(name, table.cells(name)) else holds
    return holds


def _withheld(settings: DataSettings, told: Survey) -> Survey:
    """Only the layout of the file remains, so the config or the public test set must say all the rest."""
    worded = [name for name, holds in told.columns.items() if holds == "levels"]
    wanted, declared = set(map(plain, settings.columns or ())), declared_levels(settings.levels)
    needed = {
        "classes": True,
        "columns": bool(told.columns) and told.kind != "text",
        "image_size": "size" in told.traits,
        "colour": "channels" in told.traits,
    }
    unsaid = [key for key, needs in needed.items() if needs and getattr(settings, key) is None]
    unsaid += [f"levels.{name}" for name in worded if name in wanted and name not in declared]
    unsaid += ["normalise"] * (told.kind in STANDARDISED and settings.normalise == "auto")
    if unsaid and not settings.test:
        keys = ", ".join(f"data.{key}" for key in unsaid)
        raise InputError(f"under privacy a site tells nothing of its rows, so state {keys}; or name a public data.test")
    if told.traits.get("white") and not settings.white:
        raise InputError("under privacy a site does not tell the range of its pixels, so state data.white")
    side, colour = settings.image_size, settings.colour
    stated = {"size": side and [side, side], "channels": colour is not None and 1 + 2 * colour}
    stated |= {"white": settings.white, "wide_white": settings.white}
    usual = ("size", "channels", "wide_white") if told.form == "a folder" else tuple(told.traits)
    traits = {trait: stated[trait] for trait in usual if stated[trait]}
    traits |= {"white": None} if told.traits.get("white", 1) is None else {}  # such arrays come standardised
    return told.blank().model_copy(update={"traits": traits, "codes": []})


def summary(
    settings: DataSettings, data: Dataset, train: Rows, held: Rows, columns: Mapping[str, Holds] | None = None
) -> Survey:
    """Of some rows of `data`. `columns` says what a table's columns hold, if that is not for these rows to say."""
    x, counts = train.x, np.bincount(train.y, minlength=len(data.classes))
    facts: dict[str, Any] = {"form": "a table", "shape": []}
    if isinstance(x, Table):
        table, declared = together(train, held), declared_levels(settings.levels)
        holds = columns or {name: "levels" if name in declared else _holds(settings, table, name) for name in x.names}
        levels = {name: table.levels(name) for name in x.names if holds[name] == "levels"}
        for name in levels.keys() & declared.keys():
            levels[name] = sorted({level if level in declared[name] else "" for level in levels[name]})
        singles = {name: _single_levels(table.cells(name), _people(train, held)) for name in levels.keys() - declared}
        facts |= {"header": x.names, "columns": holds, "levels": levels, "single_levels": dict(sorted(singles.items()))}
    elif isinstance(x, ImageFiles):
        files = together(train, held)
        facts = {"form": "a folder", "shape": [], "traits": files.traits() if len(files) else {}}
    elif data.kind != "text":
        facts = {"form": "an array", "shape": list(x.shape[1:])}
        if data.kind == "images" and len(train):
            facts["traits"] = {"white": white_of(x)}
    if data.kind in STANDARDISED and settings.owned and settings.normalise == "auto":
        facts["sums"] = sums_of(x.numbers if isinstance(x, Table) else x)
    return Survey(
        kind=data.kind,
        counts={name: int(count) for name, count in zip(data.classes, counts, strict=True) if count},
        classes=[data.classes[label] for label in np.union1d(train.y, held.y)],
        held_out=len(held),
        has_ids=data.has_ids,
        codes=list(data.codes),
        unused=list(data.unused),
        digest=train.digest(data.classes),
        **facts,
    )


def _people(train: Rows, held: Rows) -> np.ndarray:
    """Whose each row is, in the order of `together`."""
    if train.groups is None or held.groups is None:
        return np.arange(len(train) + len(held))
    return np.concatenate([train.groups, held.groups])


def _single_levels(cells: np.ndarray, people: np.ndarray) -> list[str]:
    holders = Counter(level for level, _ in set(zip(cells, people, strict=True)) if level)
    return sorted(level for level, count in holders.items() if count == 1)


def together(train: Rows, held: Rows) -> Any:
    """The inputs of both, which come from one table or folder."""
    one, other = train.x, held.x
    if isinstance(one, ImageFiles):
        return ImageFiles(np.sort(np.concatenate([one.paths, other.paths])))
    return Table.joined([one, other])


def refuse_mixtures(settings: DataSettings, train: Rows, held: Rows) -> None:
    if not isinstance(train.x, Table):
        return
    table = together(train, held)
    for name, words in zip(table.names, table.words.T, strict=True):
        if name not in declared_levels(settings.levels) and table.holds(name) == "a mixture":
            row = (words != "").argmax()
            raise InputError(
                f"{table.places[row]} has {words[row]!r:.40} among the numbers of {name};"
                " correct it, list it under data.missing, or list the column's values under data.levels"
            )
