"""Tables whose text is held as categories, which takes a quarter of the memory.

These categories are sorted, so such a table groups and sorts as the plain one does. That matters:
the bootstrap draws questions by their order. Other categories are a user's, and are left alone.
"""

from __future__ import annotations

import pandas as pd


def categorical(table: pd.DataFrame) -> list[str]:
    """The columns that are compact text."""
    kinds = table.select_dtypes("category").dtypes.items()
    return [
        name
        for name, kind in kinds
        if kind.categories.dtype == "str"
        and kind.categories.is_monotonic_increasing
        and not kind.ordered
    ]


def is_compact(table: pd.DataFrame) -> bool:
    return "id" in categorical(table)


def compacted(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype({name: "category" for name, kind in table.dtypes.items() if kind == "str"})


def in_order(column: pd.Series) -> pd.Series:
    """Compact text from categories as Parquet lists them."""
    return column.cat.set_categories(column.cat.categories.astype("str").sort_values())


def expanded(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(dict.fromkeys(categorical(table), "str"))


def alike(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """With the same categories in all, so that they stay compact when joined or merged."""
    found: dict[str, set[str]] = {}
    for table in tables:
        for name in categorical(table):
            found.setdefault(name, set()).update(table[name].cat.categories)
    types = {name: pd.CategoricalDtype(pd.Index(sorted(own), "str")) for name, own in found.items()}
    return [table.astype({name: types[name] for name in categorical(table)}) for table in tables]
