"""Measure the scripts against their targets on one GPU, and count how often they wait for it.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --tokenizer tests/fixtures/model    # with no network
    python benchmarks/gpu.py --rehearse

The model has random weights of LLaMA-3-8B's shape, in bfloat16, and the cases come from the bundled
sample. The counts need no GPU.

The share of the card's rate is the operations per second in products with the weights, over the
rate at which the card repeats one large product. Generation answers 1,024 questions, beside
transformers' `generate` at the best of six batch sizes. Tracing takes eight facts after 100 tokens
of context, and the plain method's time is scaled up from a tenth of the cells. Memory is the most
that torch has reserved for one prompt of 32,000 tokens, the weights included.
"""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import click
import generation
import memory
import sample_cases
import speed
import torch
import transformers
import waits
import works
from plain import Numbers
from pretend_gpu import PretendGPUs
from torch.overrides import TorchFunctionMode

from knowstream.model.jobs import Row, Runner, TooLarge
from knowstream.model.tokens import Tokens

DTYPE = "bfloat16"
SHARE, GENERATION, TRACING, GIGABYTES = 0.5, 1.5, 45, 80  # the targets


class Size(NamedTuple):
    shape: dict[str, int]
    questions: int
    facts: int
    cells: float  # the share of tracing's cells that the plain method runs
    long_prompt: int  # tokens
    counted: int  # questions, for the counts


FULL = Size(speed.LLAMA_3_8B | {"num_hidden_layers": 32}, 1024, 8, 0.1, 32_000, 16)
REHEARSAL = Size(waits.NARROW | {"num_hidden_layers": 4, "vocab_size": 0}, 10, 1, 0.01, 1200, 4)


class Products(TorchFunctionMode):
    """Counts the floating-point operations of products with the model's weights, and the passes."""

    operations = passes = tokens = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("linear", "mm"):
            self.operations += 2 * result.numel() * args[0].shape[-1]
        elif func.__name__ == "embedding":
            self.passes, self.tokens = self.passes + 1, self.tokens + args[0].numel()
        return result


def matrix_rate(weight: torch.Tensor) -> float:
    """The operations per second of large products with this matrix, kept up for a second."""
    rates = []
    for rows in (4096, 16384):
        states = torch.randn(rows, weight.shape[1], dtype=weight.dtype, device=weight.device)
        torch.nn.functional.linear(states, weight).sum().item()
        started, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < 1:
            for _ in range(20):
                torch.nn.functional.linear(states, weight)
            torch.cuda.synchronize()
            products += 20
        rates.append(products * 2 * rows * weight.numel() / seconds)
    return max(rates)


def result(name: str, target: str, value: str, met: bool, details: str) -> Row:
    verdict = "yes" if met else "no"
    return {"measure": name, "target": target, "measured": value, "met": verdict, "from": details}


def ratio(name: str, target: float, times: float, agree: bool, details: str) -> Row:
    value = f"{times:.1f}x" if agree else "DISAGREE"
    return result(name, f"{target}x", value, agree and times >= target, details)


class Bench:
    """The model and the cases. `shares`, `generation`, `tracing` and `peaks` give the rows."""

    def __init__(self, tokenizer: Any, size: Size, batch_tokens: int, caches: bool) -> None:
        needed = 64 * math.ceil((len(tokenizer) + works.LONGEST) / 64)  # with the countdown
        self.size, self.vocabulary = size, max(size.shape["vocab_size"], needed)
        shape = {"vocab_size": self.vocabulary, "max_position_embeddings": 2 * size.long_prompt}
        module = speed.random_llama(size.shape | shape, "cuda", DTYPE)
        self.noise = 3 * float(module.get_input_embeddings().weight[:1000].float().std())
        self.loaded, self.plain = speed.both(module, tokenizer, "random")
        generation.plant_countdown(self.plain)
        self.runner = partial(Runner, self.loaded.model, batch_tokens, DTYPE, caches=caches)
        encoder = self.loaded.encoder
        self.gold, self.closed = (
            [*map(encoder.encode, sample_cases.questions(size.questions, condition))]
            for condition in ("gold", "closed_book")
        )
        self.facts = [*map(encoder.encode, sample_cases.facts(size.facts, encoder, speed.CONTEXT))]
        self.ours(works.logit_lens(self.loaded, self.gold[:2]))  # what is done only once a command

    def ours(self, work: works.Work) -> Numbers:
        return speed.ours(work, self.runner())

    def timed(self, call: Callable[[], Numbers]) -> tuple[Numbers, float]:
        """Of the second call. In the first, CUDA chooses its kernels."""
        call()
        return speed.timed(call)[:2]

    def shares(self) -> Iterator[Row]:
        rate, loaded = matrix_rate(self.plain.blocks[0].mlp.up_proj.weight), self.loaded
        half, sixteenth = (self.gold[: max(len(self.gold) // part, 1)] for part in (2, 16))
        for name, work in {
            "02": works.attention_flow(loaded, half),
            "04": works.knockout(loaded, sixteenth, "key>query", windows=True),
            "05": works.tracing(loaded, self.facts, self.noise, 1),
            "06": works.kape(loaded, half + self.closed[: len(half)]),
            "08": works.logit_lens(loaded, half),
        }.items():
            with Products() as products:  # counting takes time, so another run is timed
                self.ours(work)
            _, seconds, _ = speed.timed(partial(self.ours, work))
            share = products.operations / seconds / rate
            details = f"{len(work.asked)} cases in {seconds:.1f} s; "
            details += f"{products.tokens // products.passes} tokens a pass; "
            details += f"the card reaches {rate / 1e12:.0f} TFLOP/s"
            title = f"{name}, share of the matrix rate"
            yield result(title, f"{SHARE:.0%}", f"{share:.0%}", share >= SHARE, details)

    def generation(self) -> Iterator[Row]:
        for name, given in (("closed book", self.closed), ("with a passage", self.gold)):
            cases = generation.counting_down(given, self.vocabulary)
            fast, seconds = self.timed(partial(self.ours, works.answers(self.loaded, cases)))
            slow, their_seconds, size = self.best_batches(cases)
            mean = sum(map(len, slow.values())) / len(slow)
            details = f"{seconds:.1f} s against {their_seconds:.1f} s in batches of {size}; "
            details += f"{mean:.1f} tokens a response"
            times = their_seconds / seconds
            yield ratio(f"generation, {name}", GENERATION, times, fast == slow, details)

    def best_batches(self, cases: list[Tokens]) -> tuple[Numbers, float, int]:
        """transformers' responses, and its seconds at its best batch size, and that size."""
        tried = []
        with suppress(torch.OutOfMemoryError):
            for size in sorted({max(len(cases) // 2**halvings, 4) for halvings in range(6)}):
                call = partial(generation.batched, self.plain, cases, size)
                tried.append((*self.timed(call), size))
        if not tried:
            raise click.ClickException("transformers runs out of memory at every batch size.")
        return min(tried, key=lambda attempt: attempt[1])

    def tracing(self) -> Iterator[Row]:
        work = works.tracing(self.loaded, self.facts, self.noise, self.size.cells)
        fast, seconds = self.timed(partial(self.ours, work))
        slow, their_seconds = self.timed(partial(speed.theirs, work, self.plain))
        their_seconds /= work.share
        # A random model's probabilities are tiny, so it is their logarithms that have to agree.
        fast, slow = ({cell: math.log(p) for cell, p in side.items()} for side in (fast, slow))
        gap = speed.gap(fast, slow, whole=False)
        details = f"{seconds:.1f} s against {their_seconds:.0f} s; largest gap {gap:.0e}"
        name, agree = f"tracing after {speed.CONTEXT} tokens", gap <= speed.TOLERANCE[DTYPE]
        yield ratio(name, TRACING, their_seconds / seconds, agree, details)

    def peaks(self) -> Iterator[Row]:
        gold = [case.text for case in self.gold]
        case = memory.of_length(gold, sample_cases.FORMS, False, self.loaded, self.size.long_prompt)
        for name, make in memory.WORKS.items():
            title, target = f"{name} on {self.size.long_prompt:,} tokens", f"{GIGABYTES} GB"
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            started = time.perf_counter()
            try:
                self.ours(make(self.loaded, [case]))
            except TooLarge:
                card = torch.cuda.mem_get_info()[1] / 1e9
                yield result(title, target, "does not fit", False, f"a card of {card:.0f} GB")
                continue
            peak, seconds = torch.cuda.max_memory_reserved() / 1e9, time.perf_counter() - started
            details = f"{seconds:.0f} s; the weights are included"
            yield result(title, target, f"{peak:.1f} GB", peak <= GIGABYTES, details)


def not_measured() -> list[Row]:
    targets = {
        "share of the matrix rate in 02, 04, 05, 06 and 08": f"{SHARE:.0%}",
        "generation, against transformers' batched generate": f"{GENERATION}x",
        f"tracing after {speed.CONTEXT} tokens, against the plain method": f"{TRACING}x",
        f"02, 03, 04 and 08 on {FULL.long_prompt:,} tokens": f"{GIGABYTES} GB",
    }
    return [{"measure": m, "target": t, "measured": "not measured"} for m, t in targets.items()]


def measure_targets(tokenizer: Any, size: Size, batch_tokens: int, caches: bool) -> list[Row]:
    bench, rows = Bench(tokenizer, size, batch_tokens, caches), []
    click.echo(
        f"On {torch.cuda.get_device_name()}, with torch {torch.__version__} and "
        f"--batch-tokens {bench.runner().batch_tokens}:"
    )
    try:
        for part in (bench.shares, bench.generation, bench.tracing, bench.peaks):
            for row in part():
                rows.append(row)
                click.echo(f"{row['measure']}: {row['measured']}", err=True)
    finally:  # what was measured is worth having, even if a later row fails
        click.echo(works.table(rows))
    return rows


def print_counts(tokenizer: Any, size: Size, caches: bool, lines: bool) -> None:
    layers = size.shape["num_hidden_layers"]
    counted = waits.count(tokenizer, layers, size.counted, caches).items()
    click.echo(f"Counted on a pretend GPU, with {layers} layers and {size.counted} questions:")
    click.echo(works.table([{"script": name, **counts.row()} for name, counts in counted]))
    for name, counts in counted if lines else ():
        click.echo(f"{name} fetches: {dict(counts.fetches.most_common(5))}")
        click.echo(f"{name} uploads: {dict(counts.uploads.most_common(5))}")


@click.command(help=__doc__)
@click.option(
    "--tokenizer",
    "name",
    default="HuggingFaceTB/SmolLM2-135M",
    show_default=True,
    help="A Hub id or a folder. No weights are read.",
)
@click.option(
    "--batch-tokens", type=click.IntRange(min=0), default=0, help="[default: from free memory]"
)
@click.option(
    "--caches/--no-caches",
    default=True,
    help="--no-caches takes the path of remote jobs, which uses no key-value cache.",
)
@click.option("--only", type=click.Choice(["counts", "targets"]), help="Print one table only.")
@click.option("--lines", is_flag=True, help="Also name the lines of code that wait most often.")
@click.option(
    "--rehearse",
    is_flag=True,
    help="Try all of this on a pretend GPU and a tiny model. The figures then mean nothing.",
)
def main(
    name: str, batch_tokens: int, caches: bool, only: str | None, lines: bool, rehearse: bool
) -> None:
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        raise click.ClickException(
            f"Cannot load the tokenizer {name}. With no network, give --tokenizer a folder."
        ) from None
    size = REHEARSAL if rehearse else FULL
    if rehearse:
        click.echo("This is a rehearsal on the CPU. Its figures say nothing about a GPU.")
    rows: list[Row] = []
    if only != "counts" and (rehearse or torch.cuda.is_available()):
        with PretendGPUs() if rehearse else nullcontext():
            rows = measure_targets(tokenizer, size, batch_tokens, caches)
    elif only != "counts":
        click.echo("There is no CUDA device here, so speed and memory were not measured.")
        click.echo(works.table(not_measured()))
    if only != "targets":
        print_counts(tokenizer, size, caches, lines)
    if any(row["measured"] == "DISAGREE" for row in rows):
        raise click.ClickException("Some results disagree, so their ratio is not given.")


if __name__ == "__main__":
    main()
