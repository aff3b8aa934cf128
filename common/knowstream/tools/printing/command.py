"""The command `knowstream print`. docs/report.md describes it."""

from __future__ import annotations

import json
import re
from pathlib import Path

import click
import pandas as pd
import vl_convert

from knowstream import flags, start
from knowstream.errors import UserError, warn
from knowstream.files.storage import read_csv, write_file
from knowstream.results import charts
from knowstream.run.derived import current
from knowstream.run.folder import Run
from knowstream.tools.printing import latex, table
from knowstream.tools.printing.figure import Layout, size_of
from knowstream.tools.printing.labels import Labels

POINTS = {"in": 72, "cm": 72 / 2.54, "mm": 72 / 25.4, "pt": 72 / 72.27}  # PDF's, in each unit
WIDEST = 20 * 72
PAGE_WIDTH, PAGE_HEIGHT = 7 * 72, 8 * 72  # the room for a figure or table on a page


def points(width: str) -> int:
    given = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(in|cm|mm|pt)", width.strip().lower())
    if not given or not 1 <= float(given[1]) * POINTS[given[2]] <= WIDEST:
        raise UserError(
            f"--width takes up to 20in, with its unit: 3.25in, 8cm, 80mm or 219pt. Not {width!r}."
        )
    return int(float(given[1]) * POINTS[given[2]])


def pairs(option: str, given: tuple[str, ...]) -> list[tuple[str, str]]:
    if odd := [text for text in given if "=" not in text]:
        raise UserError(f"{option} takes two texts with = between them, and not {odd[0]!r}.")
    return [(before, after) for before, _, after in (text.partition("=") for text in given)]


def place_of(file: Path) -> tuple[Run, str] | None:
    """The run that holds a file, and the file's name there; None for a file outside any run."""
    holder = next((f for f in file.resolve().parents[:2] if (f / "run.json").is_file()), None)
    if holder is None:
        return None
    return Run(holder), file.resolve().relative_to(holder).as_posix()


def refuse_outdated(place: tuple[Run, str] | None) -> None:
    if place and current(*place) is None:
        raise UserError("it is out of date. Run the step that wrote it again.")


def recorded_caption(run: Run, name: str) -> str:
    """What the step that wrote a run's file says of it."""
    captions = (step.get("outputs", {}).get(name) for step in run.info.get("steps", {}).values())
    caption = next(filter(None, captions), f"{Path(name).stem.capitalize()}.")
    return f"{caption} Model: {run.model}."


def print_figure(
    file: Path, width: int, font: float, labels: Labels, panels: tuple[str, ...]
) -> dict[str, str | bytes]:
    name = file.name.removesuffix(".json").rpartition(".")[0]
    source = file.with_name(f"{name}.vl.json")
    if not source.is_file():
        raise UserError("it is no CSV file, and no figure with a .vl.json file beside it.")
    refuse_outdated(place_of(source))
    if "UNFINISHED" in (text := source.read_text("utf-8")):
        raise UserError("its experiment is unfinished. Finish that command first.")
    try:
        layout = Layout(json.loads(text), width, font, labels)
        caption = layout.caption()
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{source.name} is damaged. Run its step again, with --redraw.") from None
    if not charts.can_draw():
        raise UserError("it cannot be drawn here.")
    if panels:
        layout.keep(panels)
    if (height := size_of(svg := layout.svg(), "height")) > PAGE_HEIGHT:
        warn(
            f"{name}.pdf is {height / 72:.1f}in high, which may not fit on a page. Give a larger "
            "--width, or choose some of its panels with --panel."
        )
    body = [rf"\includegraphics{{{name}.pdf}}"]
    return {
        f"{name}.pdf": vl_convert.svg_to_pdf(svg),
        f"{name}.tex": latex.floating("figure", name, body, caption, width),
    }


def chosen_rows(
    rows: pd.DataFrame, texts: pd.DataFrame, where: list[tuple[str, str]]
) -> pd.DataFrame:
    """`texts` has the rows as the file spells them. Of a column's several values, any will do."""
    is_chosen = pd.Series(True, rows.index)
    for column, value in where:
        if column not in texts:
            raise UserError(f"it has no column {column}. Give --where one of {', '.join(texts)}.")
        if value not in (held := [*texts[column].unique()]):
            raise UserError(f"no row has {column}={value}. Choose from {', '.join(held[:30])}.")
        is_chosen &= texts[column].isin([value for name, value in where if name == column])
    if not is_chosen.any():
        raise UserError("no row is left. Check --where.")
    if "unfinished" in rows and (rows.unfinished[is_chosen] != "").any():
        raise UserError("an experiment in it is unfinished. Finish that command first.")
    return rows[is_chosen].drop(columns="unfinished", errors="ignore")


def chosen_columns(rows: pd.DataFrame, listed: str) -> pd.DataFrame:
    names = [*dict.fromkeys(name.strip() for name in listed.split(","))]
    if unknown := [name for name in names if name not in rows]:
        raise UserError(f"it has no column {unknown[0]}. Give --columns some of {', '.join(rows)}.")
    return rows[names]


def print_table(
    file: Path,
    width: int,
    where: list[tuple[str, str]],
    across: str | None,
    only: str | None,
    labels: Labels,
) -> dict[str, str | bytes]:
    place = place_of(file)
    refuse_outdated(place)
    caption = recorded_caption(*place) if place else ""
    stored = read_csv(file)
    rows = chosen_rows(stored, read_csv(file, numbers=False), where)
    measures = {*rows.get("measure", [])}
    for measure in {*stored.get("measure", [])} - measures:
        caption = re.sub(rf" {re.escape(measure)}: .*?\.(?= |$)", "", caption)
    if len(measures) == 1:
        caption = caption.replace(f" {measures.pop()}: ", " ")
    caption = labels.name(caption or f"{file.stem}.")
    if only:
        columns = table.listing(chosen_columns(rows, only), labels)
    elif {"group", "dataset", "mean", "low", "high", "n"} <= {*rows}:
        columns, note = table.of_means(rows, across, labels)
        caption += f" {note[:1].upper()}{note[1:]}."
    else:
        columns = table.listing(rows, labels)
    needed, length = sum(column.width for column in columns), len(columns[0].cells)
    if needed > PAGE_WIDTH or table.height(columns) > PAGE_HEIGHT:
        warn(
            f"{file.name} gives {length} rows of about {needed / 72:.1f}in, which may not fit on a "
            "page. Choose its rows with --where, and its columns with --columns or --across."
        )
    elif width < needed and width <= latex.COLUMN:
        warn(f"{file.name} needs about {needed / 72:.1f}in, so its table spans both columns.")
    spans = max(width, latex.COLUMN + 1) if needed > width else width
    text = latex.floating("table", file.stem, table.tabular(columns), caption, spans)
    return {f"{file.stem}_table.tex": text}


@start.command(
    """Write a run's figures as PDFs, and its summaries as LaTeX tables, for a paper.

A figure gets the width that you ask for, plain labels and no title. Its caption is in a .tex file
beside it. Include either kind with \\input, and load the package graphicx. If your document
is in another folder than --out, name that one in \\graphicspath.

    knowstream print runs/a/figures/saliency_questions.png --width 3.25in --out paper
    knowstream print runs/a/saliency_stages.csv --where measure=total --out paper""",
    [],
    "print",
)
@click.argument("files", nargs=-1, required=True, type=flags.PATH, metavar="FILE...")
@click.option("--out", type=flags.PATH, required=True, help="The folder to write into.")
@click.option(
    "--width",
    default="3.25in",
    show_default=True,
    help="In in, cm, mm or pt. In LaTeX, \\the\\columnwidth prints your column's.",
)
@click.option(
    "--font-size",
    type=click.FloatRange(7, 24),
    default=7,
    show_default=True,
    help="Of a figure's text, in points.",
)
@click.option(
    "--label", multiple=True, metavar="OLD=NEW", help="Your words for a label. Can be repeated."
)
@click.option(
    "--panel", multiple=True, metavar="TITLE", help="Only this panel of a figure. Can be repeated."
)
@click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="Only these rows of a summary. Can be repeated, for one column too.",
)
@click.option(
    "--across",
    metavar="COLUMN",
    help="Give each of its values a column of the table, or say `none`. [default: stage, or else "
    "condition]",
)
@click.option(
    "--columns",
    metavar="NAME,...",
    help="List just these columns of a CSV file, such as claim,verdict,n of claims.csv.",
)
def command(
    files: tuple[Path, ...],
    out: Path,
    width: str,
    font_size: float,
    label: tuple[str, ...],
    panel: tuple[str, ...],
    where: tuple[str, ...],
    across: str | None,
    columns: str | None,
) -> None:
    room, labels = points(width), Labels(dict(pairs("--label", label)))
    if out.is_file() or any(out.glob("*.vl.json")):  # Its PDFs have the same names as ours.
        raise UserError(f"{out} is a file, or holds a run's figures. Give --out another folder.")
    if (where or across or columns) and not any(file.suffix == ".csv" for file in files):
        raise UserError("--where, --across and --columns are for tables. No FILE ends in .csv.")
    if across and columns:
        raise UserError("--across and --columns both choose the columns. Leave one out.")
    made: dict[str, str | bytes] = {}
    folders: dict[str, Path] = {}
    for file in files:
        try:
            if not file.is_file():
                raise UserError("there is no such file. A step lists its files when it ends.")
            if file.suffix == ".csv":
                texts = print_table(file, room, pairs("--where", where), across, columns, labels)
            else:
                texts = print_figure(file, room, font_size, labels, panel)
            if any(folders.setdefault(name, file.parent) != file.parent for name in texts):
                raise UserError("another FILE has the same name. Print each with its own --out.")
        except UserError as error:
            raise UserError(f"{file}: {error.message}") from None
        made |= texts
    for old in labels.own.keys() - labels.used:
        warn(f"no label reads {old!r}, so that --label has no effect.")
    for name, content in made.items():
        if isinstance(content, str) and (sign := latex.BEYOND_PDFLATEX.search(content)):
            warn(f"{name} has the sign {sign[0]}, so it needs XeLaTeX or LuaLaTeX.")
        write_file(out / name, content)
    click.echo(f"Wrote in {out}: {', '.join(made)}")
