"""Peak memory above the weights as one prompt grows, beside the plain method. Needs Linux.

    python benchmarks/memory.py runs/bench

The prompt is the run's first gold question with other passages after its own, so that nearly every
token follows the key.
"""

from __future__ import annotations

import ctypes
import gc
import re
import resource
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import speed
import works
from plain import Numbers

from knowstream.cases import prompts
from knowstream.cases.case import Case
from knowstream.model.jobs import Runner
from knowstream.model.load import Loaded
from knowstream.model.tokens import Tokens
from knowstream.run.folder import Run

WORKS: dict[str, Callable[[Loaded, list[Tokens]], works.Work]] = {
    "02": works.attention_flow,
    "03": works.saliency,
    "04": partial(works.knockout, edge="key>query", windows=False),
    "08": works.logit_lens,
}


def status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak(call: Callable[[], Numbers], cap: float) -> tuple[Numbers, str]:
    """Its result, and its peak resident MB above what the process held before."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, limits = status("VmRSS"), resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + int(cap * 1e9), limits[1]))
    try:
        return call(), f"{(status('VmHWM') - before) / 1e6:.0f}"
    except RuntimeError as error:
        if "memory" not in str(error):
            raise
        return {}, f"over {cap * 1000:.0f}"
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def of_length(gold: list[Case], forms: list[str], chat: bool, loaded: Loaded, size: int) -> Tokens:
    """The first case, with so many words of the others' passages that it has `size` tokens."""
    words = " ".join(case.passage or "" for case in gold).split(" ")
    words *= size // len(words) + 1

    def with_words(count: int) -> Tokens:
        case = replace(gold[0], passage=" ".join(words[:count]))
        prompts.write_prompt(case, forms, chat)
        case.spans["key"] = gold[0].spans["key"]
        return loaded.encoder.encode(case)

    return with_words(bisect_left(range(size), size, key=lambda n: len(with_words(n).prompt)))


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.option(
    "--length", "lengths", type=int, multiple=True, default=[400, 4000], show_default=True
)
@click.option("--cap", default=8.0, show_default=True, help="GB at which a method is given up.")
def main(run: Path, lengths: tuple[int, ...], cap: float) -> None:
    folder, rows = Run(run), []
    loaded, plain = speed.load_both(folder.info["model"], "cpu", "float32", None)
    gold = [c for c in folder.cases if (c.kind, c.condition) == ("question", "gold")]
    gold = [case for case in gold if "key" in case.spans]
    prompt_of = partial(of_length, gold, folder.info["forms"], folder.info["chat"], loaded)
    for name, make in WORKS.items():
        for length in lengths:
            work = make(loaded, [prompt_of(length)])
            fast, ours = peak(partial(speed.ours, work, Runner(loaded.model, 4096, "float32")), cap)
            slow, theirs = peak(partial(speed.theirs, work, plain), cap)
            gap = f"{speed.gap(fast, slow, True):.0e}" if slow else ""
            tokens = len(next(iter(work.asked)).prompt)
            rows.append(
                {"work": name, "tokens": tokens, "our MB": ours, "plain MB": theirs, "gap": gap}
            )
    click.echo(works.table(rows))


if __name__ == "__main__":
    main()
