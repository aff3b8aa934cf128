"""Seconds and peak memory of summarising and reporting 3,000 and 30,000 questions on 32 layers.

    python benchmarks/scale.py nq-bm25-top10.json.gz known_1000.json --folder /tmp/scale

A few questions and facts are measured on a tiny random model, and copied under new ids. Each
command then merges some new rows into its tables, and summarises them.
30,000 take about 4 GB of disk.
"""

from __future__ import annotations

import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import click

LAYERS = 32
COMMANDS = {  # by the kind of cases in the run
    "questions": ["attention-flow", "saliency", "knockout", "deactivate", "logit-lens", "report"],
    "facts": ["causal-tracing --samples 1", "attention-flow", "knockout", "report"],
}


def knowstream(command: str, run: Path, *options: str) -> str:
    """Run a command. Returns its seconds, those in which it had a core, and its peak memory."""
    place = [str(run)] if command == "report" else ["--run", str(run)]
    words = [*command.split(), *place, *options]
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "knowstream", *words], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"knowstream {' '.join(words)} failed.")
    seconds = time.monotonic() - started
    busy = usage.ru_utime + usage.ru_stime
    return f"{seconds:4.0f} s ({busy:4.0f} s of CPU) {usage.ru_maxrss * 1024 / 1e6:5.0f} MB"


def apart(file: str, function: str, *arguments: object, **named: object) -> None:
    """Call a file's function in another process. A command's peak starts at that of the process
    that has started it, so this one has to stay small."""
    process = multiprocessing.Process(target=call, args=(file, function, arguments, named))
    process.start()
    process.join()
    if process.exitcode:
        raise click.ClickException(f"{function} of {file} failed.")


def call(file: str, function: str, arguments: tuple, named: dict[str, object]) -> None:
    runpy.run_path(str(Path(__file__).parent.parent / file))[function](*arguments, **named)


def small_run(folder: Path, kind: str, dataset: Path) -> Path:
    """A real run of a few questions or facts. It is kept for the next time."""
    model = folder / "model"
    run = folder / f"small-{kind}"
    if not model.exists():
        shape = {"num_hidden_layers": LAYERS, "max_position_embeddings": 2048}
        apart("tests/support/tiny.py", "save", model, "llama-3", **shape)
    if not (run / "report.html").exists():
        options = f"--model={model}", f"--dataset={dataset}", "--max-new-tokens=4", "--ner=none"
        knowstream("build-passages", run, *options, f"--limit={12 if kind == 'questions' else 40}")
        if kind == "facts":  # under the tiny tokenizer, the shortest are as long as a usual fact
            apart("benchmarks/synthetic_run.py", "keep_shortest", run, 2)
        else:
            knowstream("kape --lowest 0.2", run)
        for command in COMMANDS[kind]:
            knowstream(command, run)
    return run


@click.command(help=__doc__)
@click.argument("questions", type=Path)
@click.argument("facts", type=Path)
@click.option("--folder", type=Path, required=True, help="Where the runs are made.")
@click.option("--size", "sizes", type=int, multiple=True, default=(3000, 30000), show_default=True)
@click.option("--new", default=50, show_default=True, help="Questions that are still to be merged.")
@click.option("--only", multiple=True, help="Time only this command, such as logit-lens.")
def main(folder: Path, sizes: tuple[int], new: int, only: tuple[str], **datasets: Path) -> None:
    small = {kind: small_run(folder.resolve(), kind, datasets[kind]) for kind in COMMANDS}
    for size in sizes:
        for kind, commands in COMMANDS.items():
            chosen = [command for command in commands if not only or command.split()[0] in only]
            if not chosen:
                continue
            run = folder / f"{size}-{kind}"
            shutil.rmtree(run, ignore_errors=True)
            apart("benchmarks/synthetic_run.py", "enlarge", small[kind], run, size, min(new, size))
            for command in chosen:
                costs = knowstream(command, run)
                click.echo(f"{size:>6} {kind:<10}{command.split()[0]:<16}{costs}")
            shutil.rmtree(run)


if __name__ == "__main__":
    main()
