"""Refuse what is almost surely a mistake between the sites of a new run, or between them and the test set."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import networkx as nx

from mpiunlearn.common.errors import InputError, suggestion
from mpiunlearn.data.checks.within_a_file import refuse_overlap, screen
from mpiunlearn.data.clients.sources import Pool
from mpiunlearn.data.files.columns import NUMBER, Table, declared_levels, plain
from mpiunlearn.data.files.dataset import Dataset
from mpiunlearn.data.files.reading import about, load_public
from mpiunlearn.data.names import in_order, listed
from mpiunlearn.data.preprocessing.survey import Survey, deciles_of, summary
from mpiunlearn.data.settings import STANDARDISED, DataSettings

TEST = "data.test"
NO_AND_YES = [{"0", "1"}, {"no", "yes"}, {"n", "y"}, {"false", "true"}, {"neg", "pos"}, {"negative", "positive"}]
MOST_UNLISTED_NUMBERS = 15


def reconciled(settings: DataSettings, surveys: Sequence[Survey]) -> list[Survey]:
    """The sites' surveys, once they are found to agree, with labels that mean the same at every site."""
    names = settings.site_names or [f"client {client}" for client in range(len(surveys))]
    public = _screened_public(settings)
    from_one = _count_from_one([each.codes for each in surveys], public)
    surveys = [each.from_one if from_one and each.from_one else each for each in surveys]
    _compare(settings, dict(zip(names, surveys, strict=True)), public)
    return surveys


def screen_pool(pool: Pool) -> None:
    """The same checks for data in one place. Its owners count as sites, if it is not dealt out anew."""
    settings, data = pool.settings, pool.dataset
    if not settings.path:
        return
    public = _screened_public(settings)
    whole = replace(data, test=data.train[data.train.y < 0]) if public else data
    sets_scaling = not data.test_is_held_out and data.kind in STANDARDISED and settings.normalise == "auto"
    with about("data.path", settings.path):
        screen(settings, whole)
        if _count_from_one([data.codes], public) and data.other_codes:
            raise InputError(
                "its labels could count from 0, but those of data.test count from 1; store names as labels"
            )
        if settings.owned and public:
            refuse_overlap(whole, public, f"data.test ({settings.test})")
        elif settings.owned and sets_scaling:
            refuse_overlap(replace(data, test=data.test[data.test.y < 0]), data, "its own test split")
    if not isinstance(data.train.x, Table):
        return
    owners = {pool.names[c] if pool.names else f"client {c}": pool.of(c) for c in range(pool.clients) if settings.owned}
    _compare(settings, {name: _survey(settings, own) for name, own in (owners or {"data.path": whole}).items()}, public)


def _survey(settings: DataSettings, data: Dataset) -> Survey:
    return summary(settings, data, data.train, data.test).model_copy(update={"deciles": deciles_of(data.train)})


def _screened_public(settings: DataSettings) -> Dataset | None:
    public = load_public(settings, with_ids=True)
    if public:
        with about(TEST, settings.test or ""):
            screen(settings, public)
    return public


def _count_from_one(codes: list[Sequence[int]], public: Dataset | None) -> bool:
    """Whether the labels of `.npz` files with a list of classes count from 1, as far as any file shows."""
    starts = {each[0] for each in [*codes, public.codes if public else ()] if each}
    if starts == {1} and public and public.other_codes:
        raise InputError(f"{TEST}: its labels could count from 0, but the clients' count from 1; store names as labels")
    return starts == {1}


def _compare(settings: DataSettings, sources: dict[str, Survey], public: Dataset | None) -> None:
    if public and isinstance(public.test.x, Table):
        sources[TEST] = _survey(settings, replace(public, train=public.test, test=public.test[public.test.y < 0]))
    is_table = all(each.form == "a table" for each in sources.values())
    if not settings.classes:
        classes = {name: each.classes for name, each in sources.items() if each.classes}
        _refuse_two_spellings(classes | ({TEST: public.classes} if public else {}), is_table)
        if is_table:
            _refuse_a_measured_label(settings, in_order(itertools.chain(*classes.values())))
    columns = sorted({name for each in sources.values() for name in each.columns})
    coded = settings.missing if isinstance(settings.missing, dict) else ()
    for key, names in (("data.missing", coded), ("data.may_differ", settings.may_differ)):
        if unknown := [name for name in names if plain(name) not in columns]:
            raise InputError(f"{key}: the model gets no column {unknown[0]!r}; {suggestion(unknown[0], columns)}")
    for name in columns:
        if name not in declared_levels(settings.levels) and name not in map(plain, settings.may_differ):
            _refuse_other_units(name, sources)
            _refuse_abbreviations(name, sources)


def _are_numbers(classes: Sequence[str]) -> bool:
    return all(re.fullmatch(NUMBER, name.replace(",", ".")) for name in classes)


def _refuse_two_spellings(classes: Mapping[str, list[str]], is_table: bool) -> None:
    mend = "spell them alike, or list them all under data.classes if they are different classes"
    if sites := _spelling_differently(classes, is_table):
        one, other = (f"{site} has {listed(classes[site])}" for site in sites)
        raise InputError(f"data.label: of the classes, {one}, but {other}; {mend}")
    everywhere = {name.lower() for names in classes.values() for name in names}
    spellings = ["/".join(sorted(pair)) for pair in NO_AND_YES if pair <= everywhere]
    if is_table and len(spellings) > 1 and len(everywhere) == 2 * len(spellings):
        raise InputError(f"data.label: the classes are {' and '.join(spellings)}; {mend}")


def _spelling_differently(classes: Mapping[str, list[str]], is_table: bool) -> list[str]:
    """Two sites that seem to have the same classes under other names. Sites may also just have different classes."""
    graph = nx.Graph((("site", site), ("class", name)) for site, names in classes.items() for name in names)
    # Sites that are linked by common classes form a camp, which goes by the name of its first site.
    camps = {}
    for nodes in nx.connected_components(graph):
        first = next(site for site in classes if ("site", site) in nodes)
        camps[first] = [name for kind, name in nodes if kind == "class"]
    numbered = [site for site in camps if _are_numbers(camps[site])]
    worded = [site for site in camps if site not in numbered]
    if numbered and worded:
        return [worded[0], numbered[0]]
    if not is_table:
        return []
    sizes = [len(names) for names in camps.values()]
    if sizes == [2, 2] or (worded and len(sizes) == 2 and sizes[0] == sizes[1] > 2):
        return list(camps)
    codings = {frozenset(names): site for site, names in classes.items()}
    is_shifted = any(set(codings) == {frozenset({"0", "1"}), frozenset({"1", other})} for other in ("2", "-1"))
    return list(codings.values()) if is_shifted else []


def _refuse_a_measured_label(settings: DataSettings, classes: list[str]) -> None:
    """Many classes that are numbered from 0 or 1, without a gap, are meant as classes."""
    numbered = any(classes == list(map(str, range(first, first + len(classes)))) for first in (0, 1))
    if len(classes) > MOST_UNLISTED_NUMBERS and _are_numbers(classes) and not numbered:
        raise InputError(
            f"data.label: {settings.label} holds {len(classes)} different numbers, as a measurement does;"
            " name a column of classes under data.label, or list the classes under data.classes"
        )


def _refuse_other_units(name: str, sources: Mapping[str, Survey]) -> None:
    """Each site is held against the middle one. Those whose classes differ a lot may differ in anything."""
    deciles = {site: each.deciles[name] for site, each in sources.items() if name in each.deciles}
    if any(each[0] < 0 for each in deciles.values()):
        return  # on a scale with both signs, a ratio says nothing
    sites = sorted(deciles, key=lambda site: deciles[site][1])
    for site in sites:
        low, high = sorted((site, sites[len(sites) // 2]), key=sites.index)
        small, large = deciles[low], deciles[high]
        if (
            small[2] < large[0]
            and 2 * small[1] <= large[1]
            and _overlap(sources[low].counts, sources[high].counts) > 0.5
        ):
            raise InputError(
                f"data: the column {name} is about {small[1]:g} at {low}, but about {large[1]:g} at {high};"
                " give it in one unit everywhere, or list it under data.may_differ if the difference is real"
            )


def _overlap(one: Mapping[str, int], other: Mapping[str, int]) -> float:
    """The share that two mixes of classes have in common."""
    totals = sum(one.values()), sum(other.values())
    return sum(min(one[name] / totals[0], other[name] / totals[1]) for name in one.keys() & other.keys())


def _refuse_abbreviations(name: str, sources: Mapping[str, Survey]) -> None:
    """Such as f and m at one site, and female and male at another."""
    spellings = {tuple(each.levels[name]): site for site, each in sources.items() if len(each.levels.get(name, ())) > 1}
    for short, long in itertools.permutations(spellings, 2):
        if len(short) == len(long) and all(b.startswith(a) and a != b for a, b in zip(short, long, strict=True)):
            raise InputError(
                f"data: the column {name} has {listed(short)} at {spellings[short]}, but {listed(long)} at"
                f" {spellings[long]}; spell them alike, or list it under data.may_differ if they are different levels"
            )
