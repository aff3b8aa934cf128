"""Tables whose text is held as categories, which takes a quarter of the memory.

These categories are sorted, so such a table groups and sorts as the plain one does. That matters:
the bootstrap draws questions by their order. Unsorted or ordered categories were made by a user,
and are left alone.
"""

from __future__ import annotations

from typing import Any

import pandas as pd

# `str` from pandas 3 on, and `object` before. There, `astype(str)` makes "nan" of a missing value.
TEXT_TYPE = pd.Series([""]).dtype
# pandas 2 gives `groupby` and `pivot_table` a group for every category, even one without rows,
# unless each call says `observed=True`. So there a run hands out its tables as plain text.
ARE_CATEGORIES_SAFE = int(pd.__version__.partition(".")[0]) >= 3


def is_text(values: pd.Series | pd.Index) -> bool:
    return values.dtype == TEXT_TYPE and pd.api.types.infer_dtype(values) in ("string", "empty")


def categorical(table: pd.DataFrame) -> list[str]:
    """The columns that hold text as sorted categories."""
    return [name for name, kind in table.dtypes.items() if is_sorted_text(kind)]


def is_sorted_text(kind: Any) -> bool:
    if not isinstance(kind, pd.CategoricalDtype) or kind.ordered:
        return False
    return is_text(kind.categories) and kind.categories.is_monotonic_increasing


def is_compact(table: pd.DataFrame) -> bool:
    return is_sorted_text(table.dtypes.get("id"))


def compacted(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype({name: "category" for name, column in table.items() if is_text(column)})


def in_order(column: pd.Series) -> pd.Series:
    """Sort a column's categories, which Parquet lists in the order of their first use."""
    return column.cat.set_categories(column.cat.categories.astype(TEXT_TYPE).sort_values())


def expanded(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(dict.fromkeys(categorical(table), TEXT_TYPE))


def alike(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Give all tables the same categories. Otherwise pandas makes plain text when it joins them."""
    held = [
        {name: table[name].dtype.categories.tolist() for name in categorical(table)}
        for table in tables
    ]
    used = {
        name: sorted({text for each in held for text in each.get(name, [])})
        for name in set().union(*held)
    }
    changed = []
    for table, categories in zip(tables, held, strict=True):
        table = table.copy(deep=False)
        for name in (name for name, texts in categories.items() if texts != used[name]):
            table[name] = table[name].cat.set_categories(pd.Index(used[name], TEXT_TYPE))
        changed.append(table)
    return changed
