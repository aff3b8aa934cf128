"""Time and peak memory of reading a sample of a large file, and of building a BM25 index.

    python benchmarks/reading.py questions nq-open-20_total_documents_gold_at_0.jsonl.gz
    python benchmarks/reading.py questions --as-list nq-open-20_total_documents_gold_at_0.jsonl.gz
    python benchmarks/reading.py index psgs_sample.tsv.gz

All repeat a real file's rows until it has the size to test, and measure in a fresh process.
"""

import itertools
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from knowstream.build import bm25
from knowstream.build.corpus import Corpus
from knowstream.build.sources import read_sources
from knowstream.cases.rows import Columns
from knowstream.files.formats import records_and_faults


def timed(work: Callable[[Path], Any], file: Path) -> str:
    started = time.monotonic()
    work(file)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return f"{time.monotonic() - started:.1f} s, peak {int(peak) / 1000:.0f} MB"


def measure(work: Callable[[Path], Any], file: Path) -> str:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(timed, (work, file))


def sample(file: Path) -> None:
    read_sources([str(file)], limit=100)


def search(file: Path) -> None:
    bm25.search(Corpus(file, Columns(), file.with_suffix("")), ["who wrote the first novel"], 20)


@click.group(help=__doc__)
def main() -> None:
    click.echo(f"Python and the imports alone: {measure(str, Path())}")


@main.command()
@click.argument("real", type=Path)
@click.option("--as-list", is_flag=True, help="Write one JSON list instead of JSON Lines.")
def questions(real: Path, as_list: bool) -> None:
    rows = [row for _, row in records_and_faults(real, {"question"})]
    start, between, end = ("[", ",", "]") if as_list else ("", "\n", "\n")
    for megabytes in (5, 50, 1000):
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            for count, row in enumerate(itertools.cycle(rows)):
                file.write(between if count else start)
                file.write(json.dumps({**row, "id": count}))
                if file.tell() > megabytes * 1e6:
                    break
            file.write(end)
            file.flush()
            click.echo(f"{megabytes} MB, {count + 1} rows: {measure(sample, Path(file.name))}")


@main.command()
@click.argument("real", type=Path)
def index(real: Path) -> None:
    rows = [row for _, row in records_and_faults(real, {"text"})]
    for size in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "corpus.jsonl")
            with file.open("w") as lines:
                for row in itertools.islice(itertools.cycle(rows), size):
                    print(json.dumps(row), file=lines)
            built, reused = measure(search, file), measure(search, file)
            disk = sum(part.stat().st_size for part in file.with_suffix("").rglob("*")) / 1e6
            click.echo(f"{size} passages: build {built}; reuse {reused}; {disk:.0f} MB on disk")


if __name__ == "__main__":
    main()
