"""How far the results move when the cases are batched otherwise, as after a kill or in shards.

    python benchmarks/precision.py runs/bench --dtype bfloat16

It measures the run's first gold questions in full batches, and again one by one. A gap is a
difference between the two, divided by the number's size where that is above 1.
"""

from __future__ import annotations

from pathlib import Path

import click
import pandas as pd
import speed
import works
from plain import Numbers

from knowstream.model.jobs import Row, Runner
from knowstream.run.folder import Run


def gaps(together: Numbers, alone: Numbers) -> Row:
    """Of single cases' numbers, and of each cell's mean over the cases."""
    both = pd.DataFrame(
        [(str(cell), together[case, cell], value) for (case, cell), value in alone.items()],
        columns=["cell", "together", "alone"],
    )
    single, means = (
        (pair.together - pair.alone).abs() / pair.alone.abs().clip(lower=1)
        for pair in (both, both.groupby("cell").mean())
    )
    sizes = {"mean gap": single.mean(), "largest": single.max(), "largest of means": means.max()}
    return {name: f"{gap:.1e}" for name, gap in sizes.items()}


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.option("--cases", "count", default=24, show_default=True)
@click.option("--device", default="cpu", show_default=True)
@click.option(
    "--dtype", type=click.Choice(list(speed.TOLERANCE)), default="bfloat16", show_default=True
)
def main(run: Path, count: int, device: str, dtype: str) -> None:
    folder = Run(run)
    gold = [c for c in folder.cases if (c.kind, c.condition) == ("question", "gold")][:count]
    if not gold:
        raise click.ClickException(f"{run} has no gold questions. Build them with step 01.")
    loaded, _ = speed.load_both(folder.info["model"], device, dtype, None)
    cases = [loaded.encoder.encode(case) for case in gold]

    def twice(work: works.Work) -> tuple[Numbers, Numbers]:
        together, alone = (speed.ours(work, Runner(loaded.model, n, dtype)) for n in (4096, 1))
        return together, alone

    measures = {
        "02": works.attention_flow(loaded, cases),
        "03": works.saliency(loaded, cases),
        "04": works.knockout(loaded, cases, "key>query", windows=False),
        "08": works.logit_lens(loaded, cases),
    }
    click.echo(works.table([{"work": n, **gaps(*twice(work))} for n, work in measures.items()]))
    differing = speed.gap(*twice(works.answers(loaded, cases)), whole=True)
    click.echo(f"01: {differing:.0%} of {len(cases)} responses differ.")


if __name__ == "__main__":
    main()
