"""`knowstream compare`: several runs in one set of figures."""

from __future__ import annotations

from pathlib import Path

import click
import pandas as pd

from knowstream import flags, start
from knowstream.errors import UserError, warn
from knowstream.files.storage import write_csv, write_file
from knowstream.results import charts, stats
from knowstream.run.folder import Run, side_by_side
from knowstream.tools.report import comparison
from knowstream.tools.report.step_state import StepState


def named(folders: tuple[Path, ...]) -> dict[str, Run]:
    """The runs by their models' names, or by their folders if two have the same model."""
    runs = side_by_side(folders)
    for run in runs:
        for step in run.info.get("steps", {}):
            for experiment in StepState.of(run, step).unfinished:
                warn(f"in {run.path}, an unfinished experiment is left out ({experiment}).")
    if len(runs) < 2:
        raise UserError("There is only one run. Give two or more run folders.")
    by_model = {Path(run.model).name: run for run in runs}
    return by_model if len(by_model) == len(runs) else {run.label: run for run in runs}


def draw(out: Path, name: str, runs: dict[str, Run]) -> tuple[list[pd.DataFrame], list[str]]:
    """One measure's two figures. Returns its two summaries, and the pictures' names."""
    measure, written = comparison.MEASURES[name], []
    means, differences, notes = comparison.curves(measure, runs)
    if len(means) and differences.empty:
        click.echo(
            f"{name} has no differences: the first run shares no measured case with another."
        )
    minus = f"{measure.title}, minus {next(iter(runs))}, paired by question"
    for stem, table, title in (
        (name, means, measure.title),
        (f"{name}_differences", differences, minus),
    ):
        files = {}
        if len(table):
            shown = stats.printable(table)
            subtitle = ["; ".join([charts.sample_size(shown), *stats.caveats(shown)]), *notes]
            chart = comparison.figure(table, measure, [*runs])
            files = charts.render(charts.finished(chart, title, subtitle))
            written.append(f"{stem}.png" if "png" in files else f"{stem}.vl.json")
        for suffix in charts.FORMATS:  # An earlier comparison's figure must not stay.
            if file := files.get(suffix):
                write_file(out / f"{stem}.{suffix}", file)
            else:
                (out / f"{stem}.{suffix}").unlink(missing_ok=True)
    return [table.assign(measure=name) for table in (means, differences)], written


@start.command(
    """Draw several runs' curves over relative depth, and their differences from the first run.

Needs no model. It says whether the runs have the same cases; only those are paired. Each figure is
saved as PNG, SVG and PDF, and its numbers are in curves.csv or differences.csv. claims.csv has the
claims' tests. docs/report.md says what can be compared.

    knowstream compare runs/base runs/instruct --out base-and-instruct""",
    [],
    "compare",
)
@click.argument("folders", nargs=-1, required=True, type=flags.PATH, metavar="RUN...")
@click.option(
    "--out",
    type=flags.PATH,
    help="The folder to write into. [default: `comparison` in the first run folder]",
)
def command(folders: tuple[Path, ...], out: Path | None) -> None:
    runs = named(folders)
    out = out or folders[0] / "comparison"
    if out.is_file() or (
        out.exists() and any(out.iterdir()) and not (out / "sharing.txt").exists()
    ):
        raise UserError(f"{out} holds other files. Give --out a new folder.")
    sharing = "\n".join(comparison.sharing([*runs.values()]))
    click.echo(sharing)
    listed = "".join(f"{run.label}: {run.model}\n" for run in runs.values())
    write_file(out / "sharing.txt", f"{listed}\n{sharing}\n")
    summaries, pictures = zip(*(draw(out, name, runs) for name in comparison.MEASURES), strict=True)
    tables = [pd.concat(parts, ignore_index=True) for parts in zip(*summaries, strict=True)]
    tables.append(claims := comparison.claims(runs))
    written = ["sharing.txt"]
    for name, table in zip(("curves.csv", "differences.csv", "claims.csv"), tables, strict=True):
        (out / name).unlink(missing_ok=True)
        if len(table):
            write_csv(out / name, table)
            written.append(name)
    if len(claims):
        verdicts = claims.pivot_table("claim_verdict", "claim", "run", "first", sort=False)
        verdicts = verdicts.reindex(columns=[*runs]).fillna("not run").rename_axis(columns=None)
        click.echo("\nVerdicts, each on all of that run's questions")
        click.echo(verdicts.reset_index().to_string(index=False))
    if not any(pictures):
        warn(
            "no two runs have measured the same curve on the same questions. The curves are those "
            "of 02, 03 and 08, 04's windows, and 05's residual stream."
        )
    click.echo(f"\nWrote in {out}: {', '.join(written + [p for some in pictures for p in some])}")
