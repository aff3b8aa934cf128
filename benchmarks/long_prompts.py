"""How many prompts share a pass, at 1,000, 4,000 and 16,000 tokens.

    python benchmarks/long_prompts.py

It takes about three minutes, and needs no GPU. The counts are from a narrow model on a pretend
one, with the --batch-tokens that LLaMA-3-8B gets on a card of 80 GB. Each figure is the most rows
that any pass has.
"""

from __future__ import annotations

import click
import sample_cases
import speed
import transformers
import waits
import works
from pretend_gpu import PretendGPUs
from traffic_model import sample_tokenizer

from knowstream.model.jobs import Runner
from knowstream.model.load import Loaded
from knowstream.model.tokens import Tokens

LENGTHS = (1000, 4000, 16000)


def cases_of(loaded: Loaded, length: int) -> list[Tokens]:
    """More than a batch holds. Each has this many tokens, by a filler before its passage."""
    count = 2 * waits.BATCH_TOKENS // length + 1
    cases = [*map(loaded.encoder.encode, sample_cases.questions(count, "gold", words=50))]
    for number, case in enumerate(cases):
        start, added = case.spans["context"][0], length - len(case.prompt)
        case.prompt[start:start] = [10 + number] * added
        for span, positions in case.spans.items():
            case.spans[span] = [at + added if at >= start else at for at in positions]
    return cases


def most_rows(work: works.Work, loaded: Loaded) -> int:
    rows = []
    embedding = loaded.model.net._module.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        speed.ours(work, Runner(loaded.model, waits.BATCH_TOKENS, "float32"))
    return max(rows)


@click.command(help=__doc__)
def main() -> None:
    transformers.logging.set_verbosity_error()
    tokenizer = sample_tokenizer()
    shape = waits.NARROW | {"num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    shape["max_position_embeddings"] = 2 * max(LENGTHS)
    table = []
    with PretendGPUs():
        loaded, _ = speed.both(speed.random_llama(shape, "cuda", "float32"), tokenizer, "random")
        for length in LENGTHS:
            cases = cases_of(loaded, length)
            asked = {
                "01": works.answers(loaded, cases),
                "02": works.attention_flow(loaded, cases),
                "03": works.saliency(loaded, cases),
                "04": works.knockout(loaded, cases, "key>query", windows=False),
                "08": works.logit_lens(loaded, cases),
            }
            counts = {name: most_rows(work, loaded) for name, work in asked.items()}
            table.append({"tokens": length, **counts})
    click.echo(works.table(table))


if __name__ == "__main__":
    main()
