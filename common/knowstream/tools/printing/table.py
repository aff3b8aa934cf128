"""A CSV file as a LaTeX table, in which the numbers of a column align at their decimal points."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

import pandas as pd

from knowstream.errors import UserError
from knowstream.results import stats
from knowstream.results.rounding import ROUNDING, is_below
from knowstream.run.neurons import FEW_QUESTIONS
from knowstream.tools.printing.labels import Labels
from knowstream.tools.printing.latex import escaped

DIGITS = 3  # significant ones, of a row's largest mean
NO_LABELS = (*stats.STATISTICS, stats.SMALL, "shown", "questions")
NUMBER = re.compile(r"-?\d+(\.\d+)?")
LETTER, GAP = 4.1, 6  # points: a letter's usual width in the table's font, and between two columns
LINE, CAPTION = 10, 50  # points: the height of a line, and the usual room for a caption


@dataclass
class Column:
    heading: list[str]  # its lines
    cells: list[str]  # one for each row
    is_numeric: bool = False
    intervals: list[str] = field(default_factory=list)  # which stand below the cells

    @property
    def width(self) -> float:
        longest = max(map(len, [*self.heading, *self.cells]))
        return GAP + LETTER * max(longest, 0.8 * max(map(len, self.intervals), default=0))

    def aligned(self) -> list[str]:
        """Blanks of a digit's width fill each number up to the column's longest, on both sides."""
        if not self.is_numeric:
            return [*map(escaped, self.cells)]
        numbers = [cell for cell in self.cells if NUMBER.fullmatch(cell)]
        whole = max((len(cell.lstrip("-").partition(".")[0]) for cell in numbers), default=0)
        decimals = max((len(cell.partition(".")[2]) for cell in numbers), default=0)
        has_minus = any(cell.startswith("-") for cell in numbers)
        texts = []
        for cell in self.cells:
            if not NUMBER.fullmatch(cell):
                texts.append(escaped(cell))
                continue
            before, point, after = cell.lstrip("-").partition(".")
            left = "{-}" * (has_minus and cell[0] != "-") + "0" * (whole - len(before))
            right = "." * (decimals > 0 and not point) + "0" * (decimals - len(after))
            texts.append(f"${blank(left)}{cell.replace('-', '{-}')}{blank(right)}$")
        return texts


def height(columns: list[Column]) -> float:
    heading = max(len(column.heading) for column in columns)
    lines_per_row = 2 if any(any(column.intervals) for column in columns) else 1
    return CAPTION + LINE * (heading + lines_per_row * len(columns[0].cells))


def blank(text: str) -> str:
    return rf"\phantom{{{text}}}" if text else ""


def decimals_for(values: pd.Series) -> int:
    largest = values.abs().replace(math.inf, 0).max()
    return max(DIGITS - 1 - math.floor(math.log10(largest)), 0) if largest > 0 else 0


def fixed(value: float, decimals: int) -> str:
    return "" if pd.isna(value) else f"{value:z.{decimals}f}"


def listing(rows: pd.DataFrame, labels: Labels) -> list[Column]:
    """A table that has no means, column for column."""
    columns = []
    for name in rows:
        texts = rows[name].astype(object).fillna("").astype(str)
        numbers = pd.to_numeric(texts, errors="coerce")
        if is_numeric := bool((numbers.notna() | (texts == "")).all()):
            is_whole = (numbers.dropna() % 1 == 0).all()
            cells = [fixed(number, 0 if is_whole else decimals_for(numbers)) for number in numbers]
        else:
            cells = [*map(labels, texts)]
        columns.append(Column([labels(name)], cells, is_numeric))
    return columns


def of_means(rows: pd.DataFrame, across: str | None, labels: Labels) -> tuple[list[Column], str]:
    """A summary's columns, and a note for its caption. Each value of `across` gets a column."""
    rows = stats.printable(rows).reset_index(drop=True)
    plain = rows.drop(columns=[*NO_LABELS], errors="ignore").astype(str).map(labels)
    plain = plain.loc[:, ~plain.T.duplicated(keep="last")]  # as with a flow and its edge
    varying = [name for name in plain if plain[name].nunique() > 1]
    if across is None:
        across = next((name for name in ("stage", "condition") if name in varying), "none")
    elif across != "none" and across not in plain:
        raise UserError(f"it has no column {across}. Give --across one of {', '.join(plain)}.")
    heads = [] if across == "none" else [across, *{"layers"} & {*varying}]
    heads = heads[:1] if across != "stage" else heads
    sides = [name for name in varying if name not in heads]
    if "layers" in heads:
        plain["layers"] = "layers " + plain["layers"]
    line = [*map(tuple, plain[sides].to_numpy())]
    head = [tuple(values) or ("mean",) for values in plain[heads].to_numpy()]
    lines = {key: rows[[other == key for other in line]] for key in dict.fromkeys(line)}
    at = dict(zip(zip(line, head, strict=True), rows.iloc, strict=True))
    if len(at) < len(rows):
        raise UserError("two of its rows have the same labels. Choose one with --where.")

    columns = listing(pd.DataFrame([*lines], columns=sides), Labels({}))
    for heading in dict.fromkeys(head):
        cells = [cell(at.get((key, heading)), decimals_for(lines[key]["mean"])) for key in lines]
        means, intervals = zip(*cells, strict=True)
        columns.append(Column([*heading], [*means], True, [*intervals]))
    if "n" in rows:
        columns.append(Column(["n"], [stats.count_range(part.n) for part in lines.values()], True))
    shared = [name for name in plain if name not in (*varying, *heads) and plain[name].iloc[0]]
    notes = [f"{labels(name)}: {plain[name].iloc[0]}" for name in shared] + stats.caveats(rows)
    return columns, "; ".join([*notes, *legend(rows)])


def cell(row: pd.Series | None, decimals: int) -> tuple[str, str]:
    """A mean and its interval."""
    if row is None:
        return "", ""
    if is_below(row):
        return f"below {row[ROUNDING]:.2g}", ""
    mean, low, high = (fixed(row[name], decimals) for name in ("mean", "low", "high"))
    return mean, f"[{low}, {high}]" if low else ""


def legend(rows: pd.DataFrame) -> list[str]:
    notes = []
    if rows["low"].notna().any():
        notes.append("brackets hold 95% bootstrap intervals")
    if (rows["low"].isna() & rows["mean"].notna()).any():
        notes.append(f"an interval needs n = {FEW_QUESTIONS}")
    if is_below(rows).any():
        notes.append("a mean that is below its rounding in 16 bits has no sign")
    return notes


def tabular(columns: list[Column]) -> list[str]:
    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    def small(interval: str) -> str:
        return rf"{{\scriptsize ${interval.replace('-', '{-}')}$}}" if interval else ""

    depth = max(len(column.heading) for column in columns)
    headings = [[*column.heading, *[""] * depth][:depth] for column in columns]
    lines = [line([*map(escaped, cells)]) for cells in zip(*headings, strict=True)] + [r"\hline"]
    for index, cells in enumerate(zip(*(column.aligned() for column in columns), strict=True)):
        lines.append(line([*cells]))
        below = [small(column.intervals[index]) if column.intervals else "" for column in columns]
        if any(below):
            lines.append(line(below) + "[2pt]")
    layout = "".join("c" if column.is_numeric else "l" for column in columns)
    start = [r"\footnotesize", rf"\setlength{{\tabcolsep}}{{{GAP // 2}pt}}"]
    return [
        *start,
        rf"\begin{{tabular}}{{{layout}}}",
        r"\hline",
        *lines,
        r"\hline",
        r"\end{tabular}",
    ]
