"""What `knowstream report` does: it writes the page and its tables, and prints the verdicts."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from knowstream.errors import UserError, warn
from knowstream.files.storage import write_file
from knowstream.run.derived import editions, record_snapshot
from knowstream.run.folder import side_by_side
from knowstream.tools.report import opening, page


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


def write(folders: tuple[Path, ...], out: Path | None, viewed: int) -> None:
    """Write the page of these run folders and the files beside it, and print the verdicts."""
    runs = side_by_side(folders)
    out = out or runs[0].path / "report.html"
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file, such as {out / 'report.html'}.")
    if out.suffix in (".csv", ".json", ".jsonl", ".parquet", ".md", ".tex"):
        raise UserError(f"--out is the page. Give it a name such as {out.with_suffix('.html')}.")
    sources = editions(runs[0])
    text, files, by_claim = page.compose(runs, viewed)
    write_file(out, text)
    prefix = "" if out.stem == "report" else f"{out.stem}_"
    beside = {out.with_name(prefix + name): content for name, content in files.items()}
    for file, content in beside.items():
        write_file(file, content)
    record_snapshot(runs[0], [out, *beside], sources)
    old = out.with_name(f"{prefix}table2.csv")
    if old not in beside and old.exists():
        warn(f"this report has no Table 2, so {old} and its .md and .tex are another report's.")
    lines = [*filter(None, map(opening.served_answers, runs)), *verdict_lines(by_claim)]
    click.echo("\n" + "\n".join(lines))
    click.echo(f"\nBeside the report: {', '.join(file.name for file in beside)}\nReport: {out}")
