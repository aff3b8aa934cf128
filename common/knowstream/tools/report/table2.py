"""Wang et al.'s Table 2 as CSV, Markdown and LaTeX."""

from __future__ import annotations

import re

import pandas as pd

from knowstream.results import charts, stats
from knowstream.run.derived import read_summary
from knowstream.run.folder import Run
from knowstream.tools.printing.latex import escaped

SCORES = ("em", "cem", "f1")


def table2(runs: list[Run]) -> pd.DataFrame:
    """A row per condition and setting; each data set's EM, CEM, F1 in percent, and n."""
    parts = [(run, read_summary(run, "deactivate_summary.csv")) for run in runs]
    parts = [part.assign(run=run.label, model=run.model) for run, part in parts if len(part)]
    if not parts:
        return pd.DataFrame()
    rows = pd.concat(parts, ignore_index=True)
    rows = rows[rows.shown & rows.measure.isin(SCORES) & (rows.condition != "fake")]
    orders = {"condition": stats.ordered_conditions(rows.condition), "setting": [*charts.COLOURS]}
    index = ["run", "model", "group", "neurons", "condition", "setting"]
    labels = rows[index].drop_duplicates()
    table = labels.sort_values(
        index,
        key=lambda c: c.map({name: n for n, name in enumerate(orders.get(c.name, c.unique()))}),
    )
    for dataset in sorted(set(rows.dataset), key=lambda name: (name == stats.AVERAGE, name)):
        part = rows[rows.dataset == dataset].pivot(
            index=index, columns="measure", values=["mean", "n"]
        )
        columns = {f"{dataset} {s.upper()}": (100 * part["mean"][s]).round(2) for s in SCORES}
        columns[f"{dataset} n"] = part["n"]["f1"].astype("Int64")
        table = table.merge(pd.DataFrame(columns).reset_index(), how="left")
    return table


def cells(table: pd.DataFrame) -> list[list[str]]:
    """The header and the rows as text, without labels that every row shares."""

    def text(value: object) -> str:
        return "" if pd.isna(value) else f"{value:.2f}" if isinstance(value, float) else str(value)

    alike = [name for name in ("model", "group", "neurons") if table[name].nunique() == 1]
    alike += ["run"] * (table.run.nunique() == table.model.nunique())
    table = table.drop(columns=alike).astype(object)
    return [
        [" ".join(text(value).split()) for value in row] for row in [[*table], *table.to_numpy()]
    ]


def source(table: pd.DataFrame) -> str:
    """The labels that `cells` leaves out."""
    labels = (table[name] for name in ("model", "group", "neurons"))
    return " ".join(", ".join(column.iloc[0] for column in labels if column.nunique() == 1).split())


def as_markdown(table: pd.DataFrame) -> str:
    (caption,), header, *rows = (
        [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", c) for c in row]
        for row in [[source(table)], *cells(table)]
    )
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return "\n".join([*lines, "", f"In percent. {caption}".strip(), ""])


def as_latex(table: pd.DataFrame) -> str:
    """A tabular that needs no package. Each data set's name stands over its four columns."""
    header, *rows = ([*map(escaped, row)] for row in cells(table))
    labels = header.index("setting") + 1
    names, scores = zip(*(name.rsplit(" ", 1) for name in header[labels:]), strict=True)
    above = [""] * labels + [rf"\multicolumn{{4}}{{c}}{{{name}}}" for name in names[::4]]
    lines = [" & ".join(row) + r" \\" for row in (above, [*header[:labels], *scores], *rows)]
    start, rule = rf"\begin{{tabular}}{{{'l' * labels}{'r' * len(scores)}}}", r"\hline"
    end = rf"\end{{tabular}} % In percent. {source(table)}"
    return "\n".join([start, rule, *lines[:2], rule, *lines[2:], rule, end, ""])
