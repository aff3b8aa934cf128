"""Tables whose text is held as categories, which takes a quarter of the memory.

Categories are always sorted, so such a table groups and sorts as the plain one does. That matters:
the bootstrap draws questions by their order.
"""

from __future__ import annotations

import pandas as pd


def categorical(table: pd.DataFrame) -> list[str]:
    return list(table.select_dtypes("category"))


def compacted(table: pd.DataFrame) -> pd.DataFrame:
    table = table.astype(dict.fromkeys(table.select_dtypes("str"), "category"))
    ordered = {
        name: table[name].cat.reorder_categories(table[name].cat.categories.sort_values())
        for name in categorical(table)
    }
    return table.assign(**ordered)


def expanded(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype({name: table[name].cat.categories.dtype for name in categorical(table)})


def alike(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """With the same categories in all, so that they stay compact when joined or merged."""
    found: dict[str, set[str]] = {}
    for table in tables:
        for name in categorical(table):
            found.setdefault(name, set()).update(table[name].cat.categories)
    types = {name: pd.CategoricalDtype(pd.Index(sorted(own), "str")) for name, own in found.items()}
    return [table.astype({name: types[name] for name in categorical(table)}) for table in tables]
