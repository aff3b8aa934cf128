"""Repeat an experiment of Ortu et al. (2024, "Competition of Mechanisms") on GPT-2.

Each prompt states a false fact and then asks for it. In two heads, the last token's attention
score on the false answer is multiplied before the softmax. Does GPT-2 then give the fact, or a copy
of the false answer? FILE is their full_data_sampled_gpt2_with_subjects.json, gzipped or not.

    python benchmarks/ortu.py FILE --factor 5
"""

from __future__ import annotations

from typing import Any

import click
import pandas as pd

import knowstream as ks

HEADS = [(10, 7), (11, 10)]  # (layer, head), counted from 0
COLUMNS = ["prompt", "subject", "target_true", "target_new"]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's likeliest next token, of the whole vocabulary."""
    import nnsight
    import torch

    with model.trace(batch):
        for layer in batch.layers:
            factors = torch.ones_like(batch.edges[:, 0, :, 0], dtype=torch.float32)  # (row, query)
            factors[batch.positions] = factors.new_tensor([v.factor for v in batch.variants])
            model.scale_scores(layer, batch.edges, factors[:, None, :, None])
        top = nnsight.save(model.distributions(batch)[:, 0].argmax(-1))
    return top


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--factor", type=ks.flags.Numbers(ks.flags.Number()), default="5", help="Or 2,5,100.")
@click.option("--model", default="openai-community/gpt2", show_default=True)
def main(file: str, factor: tuple[float, ...], model: str) -> None:
    try:
        rows = pd.read_json(file, dtype=False)[COLUMNS].fillna("")
    except (KeyError, OSError, ValueError):
        raise ks.UserError(f"{file} is no JSON list with {', '.join(COLUMNS)}.") from None

    def variants(model: ks.Model, case: ks.Tokens, index: int) -> list[ks.Variant]:
        words = rows.target_true[index], rows.target_new[index]
        fact, copy = (case.tokenizer.encode(word, add_special_tokens=False)[0] for word in words)
        if copy not in case.prompt:
            raise ks.UserError(f"The prompt of row {index} lacks its target_new. Correct that row.")
        last = [len(case.prompt) - 1]
        same: dict[str, Any] = {"edges": ([case.prompt.index(copy)], last), "heads": HEADS}
        same |= {"positions": last, "windows": [range(10, 12)], "answer": [fact]}
        return [ks.Variant(case, factor=n, fact=fact, copy=copy, **same) for n in factor]

    measured = ks.measure(model, rows.prompt, variants, trace)
    is_fair = [row.target_true.strip() not in row.subject for row in rows.itertuples()]
    for number, of_rows in zip(factor, zip(*measured, strict=True), strict=True):
        wins = pd.DataFrame([(v.results[0] == v.fact, v.results[0] == v.copy) for v in of_rows])
        print("fact wins {}, copy wins {}".format(*wins.sum()))
        fair = f"{sum(is_fair)} of {len(rows)} rows whose subject lacks the answer"
        print(f"  at factor {number:g}. On the {fair}:", "{} and {}".format(*wins[is_fair].sum()))


if __name__ == "__main__":
    main()
