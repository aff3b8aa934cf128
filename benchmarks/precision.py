"""How far the results in bfloat16 and in float16 are from those in float32.

    python benchmarks/precision.py runs/bench --model openai-community/gpt2

It measures the run's first gold questions with the run's answers, so that every model and precision
gets the same text. An error is the root mean square of the differences, over that of the float32
numbers. For 04 the numbers are effects: log p(target) with `key>query` cut in a stage, minus that
without. `signs` is the share of those effects whose sign is right. `largest state` is the largest
number that a module puts out, in float32; float16 ends at 65,504.

Most CPUs multiply 16-bit matrices very slowly. So on a CPU they are multiplied in float32 and the
product is rounded, which is what a GPU does too.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import click
import pandas as pd
import speed
import torch
import works
from torch import Tensor

from knowstream.cases.case import Case
from knowstream.model.jobs import Row, Runner
from knowstream.model.load import load
from knowstream.run.folder import Run

linear, addmm = torch.nn.functional.linear, torch.addmm


def rounded_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(inputs.float(), weight.float(), bias if bias is None else bias.float()).to(weight)


def rounded_addmm(bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    return addmm(bias.float(), inputs.float(), weight.float()).to(weight)


@contextmanager
def products_in_float32() -> Iterator[None]:
    with (
        mock.patch.object(torch.nn.functional, "linear", rounded_linear),
        mock.patch.object(torch, "addmm", rounded_addmm),  # GPT-2's
    ):
        yield


def largest_state(module: Any, prompts: list[list[int]]) -> float:
    sizes = []

    def note(_: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            sizes.append(float(output.abs().max()))

    with torch.nn.modules.module.register_module_forward_hook(note):
        for prompt in prompts:
            module(torch.tensor([prompt], device=module.device), logits_to_keep=1)
    return max(sizes)


def measured(model: str, device: str, dtype: str, gold: list[Case]) -> tuple[dict[str, Any], float]:
    """Each script's numbers, and the largest state."""
    loaded = load(model, None, device, dtype)
    cases = [loaded.encoder.encode(case) for case in gold]
    asked = {
        "02": works.attention_flow(loaded, cases),
        "03": works.saliency(loaded, cases),
        "04": works.knockout(loaded, cases, "key>query", windows=False),
        "08": works.logit_lens(loaded, cases),
    }
    numbers = {
        name: speed.ours(work, Runner(loaded.model, 0, dtype)) for name, work in asked.items()
    }
    numbers["04"] = {
        (case, cell): logp - numbers["04"][case, ("clean",)]
        for (case, cell), logp in numbers["04"].items()
        if cell != ("clean",)
    }
    series = {name: pd.Series([of[key] for key in sorted(of)]) for name, of in numbers.items()}
    return series, largest_state(loaded.model.net._module, [case.prompt for case in cases])


def errors(rounded: dict[str, pd.Series], exact: dict[str, pd.Series]) -> Row:
    row = {}
    for name, numbers in exact.items():
        squares = ((rounded[name] - numbers) ** 2).mean(skipna=False)
        row[name] = f"{(squares / (numbers**2).mean()) ** 0.5:.2%}"
    return row | {"signs": f"{(rounded['04'] * exact['04'] > 0).mean():.0%}"}


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.option("--model", "models", multiple=True, help="Can be repeated. [default: the run's]")
@click.option("--cases", "count", default=12, show_default=True)
@click.option("--device", default="cpu", show_default=True)
def main(run: Path, models: tuple[str, ...], count: int, device: str) -> None:
    folder = Run(run)
    gold = [c for c in folder.cases if (c.kind, c.condition) == ("question", "gold")][:count]
    if not gold:
        raise click.ClickException(f"{run} has no gold questions. Build them with step 01.")
    rows = []
    with products_in_float32() if device == "cpu" else nullcontext():
        for model in models or [folder.info["model"]]:
            exact, largest = measured(model, device, "float32", gold)
            for dtype in ("bfloat16", "float16"):
                rounded, _ = measured(model, device, dtype, gold)
                about = {"model": model, "largest state": f"{largest:,.0f}", "dtype": dtype}
                rows.append(about | errors(rounded, exact))
            click.echo(works.table(rows[-2:]), err=True)
    click.echo(works.table(rows))


if __name__ == "__main__":
    main()
