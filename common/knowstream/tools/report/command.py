"""What `knowstream report` does: it writes the page and its tables, and prints the verdicts."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from knowstream.errors import UserError, warn
from knowstream.files.storage import write_file
from knowstream.run.folder import REPORT, UNTRAINED, Run
from knowstream.run.receipt import Receipt, code_state, stamps_of, state_of
from knowstream.run.seal import check_run
from knowstream.tools import recorded
from knowstream.tools.report import page

READ = ["run.json", "cases.jsonl", "*.parquet", "*.csv", "figures/*.svg"]
READ += [f"{UNTRAINED}/cases.jsonl", f"{UNTRAINED}/*.parquet"]


def step_command(run: Run, name: str) -> str:
    """The command that runs a step, with its recorded options if it is out of date. A name such
    as logit_lens-NAME was written by --as NAME."""
    step = run.info.get("steps", {}).get(name, {})
    start = ["knowstream", name.replace("_", "-")]
    if name not in page.QUESTIONS:
        start = ["python", step.get("script", "YOUR_SCRIPT.py")]
    end = ["--run", str(run.path)]
    if "-" in name:
        end += ["--as", name.partition("-")[2]]
    each = recorded.repeats(name, step) if step.get("stale") or step.get("behind") else [[]]
    return " && ".join(shlex.join([*start, *options, *end]) for options in each)


def inputs(runs: list[Run]) -> list[Path]:
    """The files that a report is made from."""
    files = [file for run in runs for pattern in READ for file in run.path.glob(pattern)]
    return [file for file in files if not file.name.endswith(REPORT)] + [*page.TEMPLATES.iterdir()]


def verdict_lines(by_claim: list[list[dict[str, Any]]]) -> Iterator[str]:
    """A line per claim with each run's verdict, and under it whatever qualifies one."""
    for rows in by_claim:
        cells = [f"{rows[0]['claim']:<4}"]
        for row in rows:
            n = f" (n = {row['n']})" if row["n"] else ""
            cells.append(f"{row['verdict'] + n:<24}")
        yield " ".join([*cells, rows[0]["words"]])
        for row in rows:
            if row["remarks"]:
                run = f"{row['run']}: " if len(rows) > 1 else ""
                yield f"       {run}{row['remarks']}"


def write(runs: list[Run], out: Path | None, viewed: int) -> list[Path]:
    """Write the page and the files beside it, and print the verdicts. Returns those files."""
    for run in runs:
        check_run(run)
    out = out or runs[0].path / "report.html"
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file, such as {out / 'report.html'}.")
    if out.suffix in (".csv", ".json", ".jsonl", ".parquet", ".md", ".tex"):
        raise UserError(f"--out is the page. Give it a name such as {out.with_suffix('.html')}.")
    text, files, by_claim = page.compose(runs, viewed, step_command)
    write_file(out, text)
    prefix = "" if out.stem == "report" else f"{out.stem}_"
    beside = {out.with_name(prefix + name): content for name, content in files.items()}
    for file, content in beside.items():
        write_file(file, content)
    old = out.with_name(f"{prefix}table2.csv")
    if old not in beside and old.exists():
        warn(f"this report has no Table 2, so {old} and its .md and .tex are another report's.")
    click.echo("\n" + "\n".join(verdict_lines(by_claim)))
    click.echo(f"\nBeside the report: {', '.join(file.name for file in beside)}\nReport: {out}")
    return [out, *beside]


def update(folders: tuple[Path, ...], out: Path | None, viewed: int, redraw: bool) -> None:
    """Write the report of these run folders, unless nothing has changed since it was written."""
    distinct = {path.resolve(): path for path in folders}
    runs = [Run(folder) for folder in distinct.values()]
    receipt = Receipt(runs[0], "report")
    given = [str(Path.cwd()), repr([folders, out, viewed])]
    settings = given, code_state(write), state_of(inputs(runs))
    if redraw or not receipt.replay("The report is up to date.", *settings):
        with receipt.listening():
            written = write(runs, out, viewed)
        receipt.write(stamps_of(written), *settings)
