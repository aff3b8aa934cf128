"""Say which of the papers' claims hold in one or more runs, on a page that opens with no network.

Needs no model. The page has a summary in words, the claims with their evidence, the papers'
figures, Table 2, a viewer of single questions and every file of the steps. Several runs stand side
by side. Beside it go claims.csv, claims_tests.csv, and table2 as .csv, .md and .tex.

    knowstream report runs/a
    knowstream report runs/a runs/b --out both.html
"""

from __future__ import annotations

from pathlib import Path

import click

from knowstream import flags, start
from knowstream.tools.report import command as report


@start.command(__doc__, [flags.REDRAW], "report")
@click.argument("folders", nargs=-1, required=True, type=flags.PATH, metavar="RUN...")
@click.option(
    "--out",
    type=flags.PATH,
    help="The page to write. With NAME.html, the files beside it begin with NAME_. "
    "[default: report.html in the first run folder]",
)
@click.option(
    "--viewed",
    type=click.IntRange(min=0),
    default=200,
    show_default=True,
    help="Questions per data set in the viewer, which holds their passages; and answers of 09. "
    "With 0, the page holds no passage and no response.",
)
def main(folders: tuple[Path, ...], out: Path | None, viewed: int, redraw: bool) -> None:
    report.write(folders, out, viewed)


if __name__ == "__main__":
    main()
