"""Build the measurements that criteria and preconditions take from a figure's table of values.

Keywords choose rows. Each names a column, and gives its value or a function that masks it: `arm="grpo", step=last`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from experiments.harness.verdicts import Effect
from rlx.statistics import mean

Measure = Callable[[pd.DataFrame], Effect]
Rows = str | Mapping[str, Any]  # An arm's name, or keywords that choose rows.


def as_rows(array: Any, column: str, **axes: Iterable[Any]) -> pd.DataFrame:
    """Turn an array into a table with a row for each entry. `axes` names each axis in turn, and labels its places."""
    index = pd.MultiIndex.from_product([list(labels) for labels in axes.values()], names=[*axes])
    return pd.DataFrame({column: np.ravel(array)}, index).reset_index()


def first(column: pd.Series) -> pd.Series:
    return column == column.min()


def last(column: pd.Series) -> pd.Series:
    return column == column.max()


def after(share: float) -> Callable[[pd.Series], pd.Series]:
    """Choose the steps that follow this share of the run."""
    return lambda column: column > share * column.max()


last_third = after(2 / 3)


def select(values: pd.DataFrame, **where: Any) -> pd.DataFrame:
    chosen = pd.Series(True, values.index)
    for name, wanted in where.items():
        chosen &= wanted(values[name]) if callable(wanted) else values[name] == wanted
    return values[chosen]


def by_seed(values: pd.DataFrame, column: str, rows: Rows | None = None, **where: Any) -> pd.Series:
    """Average each seed's chosen rows. A seed that lacks some gives NaN, since to drop it would flatter its arm."""
    seeds = select(values, **where, **({"arm": rows} if isinstance(rows, str) else rows or {})).groupby("seed")[column]
    return seeds.mean().where(last(seeds.size())).reindex(values["seed"].dropna().unique())


def level(column: str, **where: Any) -> Measure:
    return lambda values: mean(by_seed(values, column, **where))


def gap(column: str, one: Rows, other: Rows, **where: Any) -> Measure:
    """Measure `one` less `other`, seed by seed."""
    return lambda values: mean(by_seed(values, column, one, **where) - by_seed(values, column, other, **where))


def ratio(column: str, one: Rows, other: Rows, **where: Any) -> Measure:
    """Measure `one` over `other`, seed by seed."""
    return lambda values: mean(by_seed(values, column, one, **where) / by_seed(values, column, other, **where))


def exact(number: Callable[[pd.DataFrame], Any]) -> Measure:
    """Measure what involves no sampling, so that its interval has no width."""
    return lambda values: (value := number(values), value, value)


def average(column: str, **where: Any) -> Callable[[pd.DataFrame], float]:
    """For a precondition: the mean of the chosen rows."""
    return lambda values: select(values, **where)[column].mean()


def best_arm(column: str, **where: Any) -> Callable[[pd.DataFrame], float]:
    """For a precondition: the highest of the arms' means."""
    return lambda values: select(values, **where).groupby("arm")[column].mean().max()
