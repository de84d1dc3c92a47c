"""Statistics over seeds: means and spreads, paired differences, and which is best."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import stats

from mpiunlearn.audit.cells import FLOOR, TWIN
from mpiunlearn.report.columns import BY_HEADING, COLUMNS

BEFORE = "before the request"
ROW = ["setting", "method"]
WRECKED = 10
"""The points of test accuracy below the twin's, right after unlearning, beyond which a method is never the best."""


def by_seed(results: pd.DataFrame) -> pd.DataFrame:
    """A value for each setting, method, column and seed. A seed with several requests counts as their mean."""
    # The cells start from one model. The first that has a figure for it gives it.
    starts = results[results.moment == "before"].groupby(["setting", "seed", "request"], as_index=False, sort=False)
    before = starts.first().assign(method=BEFORE)
    after, later, parts = results[results.moment == "after"], results[results.moment == "later"], []
    # Where no training follows the request, `later` says nothing new.
    trained_on = pd.concat([after, later]).drop(columns="moment").drop_duplicates(keep=False).setting
    for column in (column for column in COLUMNS if column.metric in results):
        rows = after if column.moment == "after" else later[later.setting.isin(trained_on)]
        if column.moment == "after" and not column.is_cost:
            rows = pd.concat([before, rows])
        values = column.factor * rows.groupby([*ROW, "seed"], sort=False)[column.metric].mean().dropna()
        parts.append(values.rename("value").reset_index().assign(column=column.heading))
    return pd.concat(parts or [pd.DataFrame(columns=[*ROW, "seed", "value", "column"])], ignore_index=True)


def summary(seeds: pd.DataFrame) -> pd.DataFrame:
    groups = seeds.astype({"value": float}).groupby([*ROW, "column"], sort=False).value
    frame = groups.agg(mean="mean", std="std", seeds="count").reset_index()
    frame["best"] = False
    for _, own in frame[frame.method != BEFORE].groupby("setting"):
        # A wrecked model forgets everything, and quickly.
        accuracy = own[own.column == "test %"].set_index("method")["mean"]
        wrecked = accuracy.index[accuracy < accuracy.get(TWIN, 0) - WRECKED]
        for heading, rows in own[~own.method.isin(wrecked)].groupby("column"):
            frame.loc[_best(rows, BY_HEADING[heading].best), "best"] = True
    return frame


def _best(rows: pd.DataFrame, rule: str) -> pd.Index:
    """The rows to print in bold, ties included. Retraining competes only if there is no other rival."""
    twin, rivals = rows["mean"][rows.method == TWIN], rows[~rows.method.isin([TWIN, FLOOR])]
    means = (rivals if len(rivals) > 1 else rows[rows.method != FLOOR])["mean"]
    if len(means) < 2 or (rule == "twin" and twin.empty):
        return means.index[:0]
    badness = {"high": -means, "low": means, "zero": means.abs(), "twin": (means - twin.mean()).abs()}[rule]
    return means.index[means.round(1) == means.round(1)[badness.idxmin()]]


def differences(seeds: pd.DataFrame, against: str) -> pd.DataFrame:
    """Each method less `against`, seed by seed, with Student's 95% interval and the p-value of the paired t-test."""
    pairs = seeds[~seeds.method.isin([against, BEFORE])].merge(
        seeds[seeds.method == against].drop(columns="method"), on=["setting", "column", "seed"], suffixes=("", "_other")
    )
    pairs["difference"] = (pairs.value - pairs.value_other).astype(float)
    groups = pairs.groupby([*ROW, "column"], sort=False).difference
    frame = groups.agg(difference="mean", error="sem", seeds="count").reset_index()
    half = stats.t.ppf(0.975, frame.seeds - 1) * frame.error
    frame = frame.assign(against=against, low=frame.difference - half, high=frame.difference + half)
    frame["p"] = 2 * stats.t.sf((frame.difference / frame.error).abs(), frame.seeds - 1)
    return frame[[*ROW, "against", "column", "difference", "low", "high", "p", "seeds"]]


def number(value: float, signed: bool = False) -> str:
    return f"{round(value, 1) + 0.0:{'+' if signed and round(value, 1) else ''}.1f}"


def with_spread(summary: pd.DataFrame) -> pd.Series:
    cells = zip(summary["mean"], summary["std"], strict=True)
    texts = [number(mean) if np.isnan(std) else f"{number(mean)} ± {number(std)}" for mean, std in cells]
    return pd.Series(texts, summary.index, object)


def with_interval(differences: pd.DataFrame) -> pd.Series:
    """Each difference as text, with half of its interval. A star marks an interval that leaves out 0."""
    texts = [
        number(row.difference, signed=True)
        + ("" if np.isnan(row.low) else f" ± {number(row.high - row.difference)}{'*' * (row.low * row.high > 0)}")
        for row in differences.itertuples()
    ]
    return pd.Series(texts, differences.index, object)


def laid_out(frame: pd.DataFrame, cells: pd.Series, rows: Mapping[tuple[str, str], str]) -> pd.DataFrame:
    """The cells of a tidy frame, with a row for each of `rows`, which also says what each rests on."""
    found = dict(zip(zip(frame.setting, frame.method, frame.column, strict=True), cells, strict=True))
    headings = [column.heading for column in COLUMNS if column.heading in set(frame.column)]
    lines = [[*row, seeds, *(found.get((*row, heading), "") for heading in headings)] for row, seeds in rows.items()]
    return pd.DataFrame(lines, columns=[*ROW, "seeds", *headings])
