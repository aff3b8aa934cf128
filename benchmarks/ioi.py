"""Repeat TransformerLens's two grids of GPT-2's heads with the code of 16_circuit.py.

    python benchmarks/ioi.py FILE

The task is indirect object identification (Wang et al., 2023): "When John and Mary went to the
shops, John gave the bag to" goes on with "Mary". FILE is JSON, with the published numbers by layer
and head in `direct_effect` and `head_patching`. Each of its `prompts` has a `prompt`, the `right`
and the `wrong` name, and in `corrupted` the index of the prompt that swaps them.

A direct effect is on logit(right) - logit(wrong), as a mean over the prompts. TransformerLens takes
each head's value bias out of the head and we leave it in, which explains a small difference.
A patch copies one head, at all positions, from a prompt into its corrupted one. Its value is the
share of the mean gap that this closes. The command fails if any number is off by over 0.005.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click
import numpy as np

import knowstream as ks
from knowstream.shipped import script

MODEL = "openai-community/gpt2"
TOLERANCE = 0.005
circuit = script("circuit")


def with_prompt(case: ks.Tokens, text: str) -> ks.Tokens:
    """The file's prompts begin with a control token, which knowstream would take as text."""
    return ks.Tokens(case.key, case.tokenizer.encode(text))


def answers(case: ks.Tokens, row: dict[str, Any]) -> dict[str, Any]:
    encode = case.tokenizer.encode
    return {"answer": encode(row["right"]), "rival": encode(row["wrong"])}


def direct_effects(rows: list[dict[str, Any]], texts: list[str]) -> np.ndarray:
    def variants(model: ks.Model, case: ks.Tokens, index: int) -> list[ks.Variant]:
        whole = with_prompt(case, rows[index]["prompt"])
        return [circuit.reading(model, whole, **answers(case, rows[index]))]

    measured = [one for (one,) in ks.measure(MODEL, texts, variants, circuit.trace_direct)]
    shape = *measured[0].shape, len(circuit.SOURCES)
    means = np.mean([variant.result for variant in measured], axis=0)
    return means[: np.prod(shape)].reshape(shape).sum(2)


def head_patching(rows: list[dict[str, Any]], texts: list[str]) -> np.ndarray:
    def variants(model: ks.Model, case: ks.Tokens, index: int) -> list[ks.Variant]:
        row = rows[index]
        donor = with_prompt(case, row["prompt"])
        corrupted = with_prompt(case, rows[row["corrupted"]]["prompt"])
        patch = {"donor": donor, "positions": range(len(donor.prompt))}
        patch["component"] = "heads", "mlp"
        return circuit.each_alone(model, corrupted, **patch, **answers(case, row))[: model.heads]

    measured = ks.measure(MODEL, texts, variants, circuit.trace_patches)
    effects = [[np.subtract(v.results, v.result) for v in by_head] for by_head in measured]
    gaps = [by_head[0].donor_result - by_head[0].result for by_head in measured]
    return np.mean(effects, axis=0).T / np.mean(gaps)


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(file: Path) -> None:
    try:
        stored = json.loads(file.read_bytes())
        rows = stored["prompts"]
        texts = [row["prompt"].removeprefix("<|endoftext|>") for row in rows]
        grids = {direct_effects: stored["direct_effect"], head_patching: stored["head_patching"]}
    except (KeyError, TypeError, ValueError):
        raise ks.UserError(f"{file} is not the JSON file that --help describes.") from None
    worst = 0.0
    for measure, published in grids.items():
        ours = measure(rows, texts)
        layer, head = np.unravel_index(np.abs(ours).argmax(), ours.shape)
        difference = np.abs(ours - published).max()
        worst = np.maximum(worst, difference)
        print(
            f"{measure.__name__}: the {ours.size} heads differ by at most {difference:.5f}. The "
            f"largest is {layer}.{head}: {ours[layer, head]:.4f}, for {published[layer][head]:.4f}."
        )
    if not worst <= TOLERANCE:
        raise click.ClickException(f"A grid is off by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
