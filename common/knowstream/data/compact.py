"""Tables whose text is held as categories, which takes a quarter of the memory.

These categories are sorted, so such a table groups and sorts as the plain one does. That matters:
the bootstrap draws questions by their order. Unsorted or ordered categories were made by a user,
and are left alone.
"""

from __future__ import annotations

import pandas as pd


def categorical(table: pd.DataFrame) -> list[str]:
    """The columns that hold text as sorted categories."""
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
    """Sort a column's categories, which Parquet lists in the order of their first use."""
    return column.cat.set_categories(column.cat.categories.astype("str").sort_values())


def expanded(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(dict.fromkeys(categorical(table), "str"))


def alike(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Give all tables the same categories. Otherwise pandas makes plain text when it joins them."""
    used: dict[str, set[str]] = {}
    for table in tables:
        for name in categorical(table):
            used.setdefault(name, set()).update(table[name].cat.categories)
    types = {
        name: pd.CategoricalDtype(pd.Index(sorted(texts), "str")) for name, texts in used.items()
    }
    return [table.astype({name: types[name] for name in categorical(table)}) for table in tables]
