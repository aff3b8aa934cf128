"""How long `ks.show` takes on a loaded model, up to the figure that a notebook shows.

python benchmarks/show.py --model HuggingFaceTB/SmolLM2-135M
"""

from __future__ import annotations

import time
from typing import Any

import click
from nnsight.modeling.transformers import TransformersModel

import knowstream as ks

FACT = "The Eiffel Tower is in"
CONFLICT = f"{FACT} Rome. {FACT}"
PICTURES: list[tuple[str, str, dict[str, Any]]] = [
    ("lens", FACT, {}),  # the first call also starts the program that draws
    ("lens", FACT, {}),
    ("attention", CONFLICT, {}),
    ("saliency", CONFLICT, {}),
    ("knockout", CONFLICT, {}),
    ("sources", CONFLICT, {"answer": "Rome"}),
    ("tracing", FACT, {"subject": "The Eiffel Tower"}),
    ("tracing", FACT, {"subject": "The Eiffel Tower", "components": "all"}),
    ("patching", FACT, {"donor": "Big Ben is in", "answer": "Paris", "donor_answer": "London"}),
]


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M", show_default=True)
def main(model: str) -> None:
    net = TransformersModel(model, task="text-generation", dtype="float32", dispatch=True)
    for analysis, prompt, options in PICTURES:
        started = time.perf_counter()
        picture = ks.show(analysis, net, prompt, **options)
        measured = time.perf_counter()
        picture._repr_svg_()
        drawing = time.perf_counter() - measured
        click.echo(f"{analysis:<10}{measured - started:6.1f} s, and {drawing:.1f} s to draw")


if __name__ == "__main__":
    main()
