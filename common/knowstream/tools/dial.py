"""`knowstream dial`: the scripts that lead to a dial, in a row."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from knowstream import flags, start
from knowstream.errors import UserError
from knowstream.run.folder import UNTRAINED
from knowstream.shipped import as_arguments, script
from knowstream.tools.row import run_in_a_row

# Each use of the command, and the options that not every use takes.
TAKEN = {
    "--select effect": ("find_share", "lowest", "name", "key_source"),
    "--method neurons": ("neurons", "compare", "strength", "max_f1_drop"),
    "--method gates": ("find_share", "strength", "max_f1_drop"),
    "--method heads": ("find_share", "strength", "max_f1_drop"),
}


@start.command(
    """Find a dial that turns the model towards its passage or its memory, and export it.

`--method gates` and `--method heads` run 14_gates.py and then 15_peers.py.
`--select effect` runs 11_dial.py, which only selects neurons.
Otherwise 15_peers.py measures and exports a dial of neurons that were selected before.
`knowstream gates` and `knowstream peers` have further options. docs/dial.md explains the results.

    knowstream dial --run runs/a --method gates
    knowstream dial --run runs/a --select effect
    knowstream dial --run runs/a --neurons runs/a/effect.parquet""",
    [*flags.SHARED, *flags.ANALYSIS],
    "dial",
)
@click.option(
    "--method",
    type=click.Choice(["neurons", "gates", "heads"]),
    default="neurons",
    show_default=True,
    help="What the dial turns. `gates` fits a gate for every attention head, and `heads` takes a "
    "few heads from 10_heads.py, with no gradients.",
)
@click.option(
    "--neurons",
    type=flags.PATH,
    help="A neuron file, from any run of the same model. [default: this run's kape.parquet]",
)
@click.option(
    "--compare",
    type=flags.PATH,
    multiple=True,
    help="Measure this neuron file too. Can be repeated.",
)
@click.option(
    "--strength",
    metavar="NUMBERS",
    help="Try these strengths, in both directions. [default: 0.25,0.5,1]",
)
@click.option(
    "--max-f1-drop", type=float, help="A chosen setting may cost so many points of F1. [default: 3]"
)
@click.option(
    "--select",
    type=click.Choice(["effect"]),
    help="Select neurons and write effect.parquet, instead of measuring a dial. This needs "
    "gradients.",
)
@click.option(
    "--find-share",
    type=float,
    help="The share of the subjects on which gates or neurons are found. [default: 0.5]",
)
@click.option("--lowest", type=float, help="The share of neurons to select. [default: 0.01]")
@click.option("--name", help="Write the selected neurons to effect-NAME.parquet.")
def command(method: str, select: str | None, **options: Any) -> None:
    if select and method != "neurons":
        raise UserError(f"--select does not go with --method {method}. Leave one of them out.")
    use = f"--select {select}" if select else f"--method {method}"
    own = take_own(options, use)
    if select:
        run_alone("dial", options | own)
    elif method == "neurons":
        folder = options["run"] / UNTRAINED if options["untrained"] else options["run"]
        first: Path = own.pop("neurons") or folder / "kape.parquet"
        files = [first, *own.pop("compare")]
        run_alone("peers", options | own | {"dial": files, "random_neurons": True})
    else:
        fitting = {"method": method, "find_share": own.pop("find_share")}
        row = {"gates": as_arguments(options | fitting), "peers": as_arguments(options | own)}
        run_in_a_row(row, options["dry_run"])


def take_own(options: dict[str, Any], use: str) -> dict[str, Any]:
    """Leave only the shared options in `options`, and return the others that this use takes."""
    own = {name: options.pop(name) for name in TAKEN[use]}
    for name in sorted(set().union(*TAKEN.values()) - own.keys()):
        if options.pop(name) not in (None, ()):
            raise UserError(f"--{name.replace('_', '-')} does not go with {use}. Leave it out.")
    return own


def run_alone(name: str, options: dict[str, Any]) -> None:
    caller = click.get_current_context().obj  # `ks.analyse` hands its loaded model on in this
    script(name).main(as_arguments(options), standalone_mode=False, obj=caller)
