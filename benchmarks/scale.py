"""Whole commands on 100 and on 1,000 cases: seconds and peak memory, with loading and drawing.

    python benchmarks/scale.py known_1000.json

The cases are closed-book facts. Their passes are short, so what storing and summarising cost shows.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import pandas as pd

STEPS = (
    "attention-flow",
    "knockout",
    "causal-tracing --method attribution --samples 1",
    "logit-lens --kind fact --conditions closed_book",
)


def measured(arguments: list[str]) -> str:
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "knowstream", *arguments], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"knowstream {' '.join(arguments)} failed.")
    return f"{time.monotonic() - started:.0f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


@click.command(help=__doc__)
@click.argument("facts", type=Path)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M", show_default=True)
@click.option("--dtype", default="float32", show_default=True)
def main(facts: Path, model: str, dtype: str) -> None:
    costs: dict[int, dict[str, str]] = {}
    for limit in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            shared = ["--run", folder, "--batch-tokens", "512"]  # 100 cases fill such batches too
            build = ["build-passages", f"--model={model}", f"--dataset={facts}", f"--limit={limit}"]
            commands = [
                [*build, "--conditions=closed_book", "--max-new-tokens=3", f"--dtype={dtype}"],
                *map(str.split, STEPS),
            ]
            costs[limit] = {words[0]: measured(words + shared) for words in commands}
    click.echo(pd.DataFrame(costs).to_string())


if __name__ == "__main__":
    main()
