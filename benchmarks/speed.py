"""Time each script's measurement beside the plain method, and check that they agree.

    python benchmarks/speed.py runs/bench
    python benchmarks/speed.py runs/bench --only 05 --share 1
    python benchmarks/speed.py runs/bench --against cache-free
    python benchmarks/speed.py runs/bench --device cuda --dtype bfloat16 --llama-8b-layers 32

The run needs questions and facts. docs/performance.md has the figures for this one:

    knowstream build-passages --run runs/bench --model HuggingFaceTB/SmolLM2-135M --limit 128 \\
        --dataset nq-bm25-top10.json.gz --dataset known_1000.json --conditions gold --segments 9 \\
        --contexts other-subjects
    python benchmarks/speed.py runs/bench --share 0.01

Both sides run in this process, on the same weights, precision and threads, with loading left out.
In 05, the plain method runs only that share of the cells, and its time is scaled up.
The check of a trace is done once for a table, however many cases that has. So its seconds
stand in a column of their own, and not in the ratio.

`--against cache-free` puts the path that remote jobs take, which uses no key-value cache, in the
plain method's place. A ratio above 1 then says that the cache makes a local run faster.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch
import transformers
import works
from nnsight.modeling.transformers import TransformersModel
from plain import Numbers, Plain, Response
from torch import Tensor

from knowstream.model import comparison, measure
from knowstream.model.check import self_check
from knowstream.model.jobs import Runner
from knowstream.model.load import TASK, Loaded, wrap
from knowstream.model.tokens import Tokens
from knowstream.run.folder import Run

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.1}  # of a number, or of its size if that is above 1
CONTEXT = 100


def load_both(name: str, device: str, dtype: str, layers: int | None) -> tuple[Loaded, Plain]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if layers:
        module = random_llama(LLAMA_3_8B | {"num_hidden_layers": layers}, device, dtype)
    else:
        auto = transformers.AutoModelForCausalLM
        module = auto.from_pretrained(name, device_map=device, dtype=getattr(torch, dtype))
    return both(module, transformers.AutoTokenizer.from_pretrained(name), name)


def random_llama(shape: dict[str, Any], device: str, dtype: str) -> Any:
    """Its weights are drawn on the device, so that they need no room anywhere else."""
    config = transformers.LlamaConfig(**shape)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    torch.manual_seed(0)
    module.to_empty(device=device).initialize_weights()
    return module.eval().requires_grad_(False)


def both(module: Any, tokenizer: Any, name: str) -> tuple[Loaded, Plain]:
    """Two models over the same weights, so that nnsight's wrappers cost the plain one nothing."""
    module.eval().requires_grad_(False)
    twin = copy.deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})
    net = TransformersModel(module, task=TASK, tokenizer=tokenizer, device=module.device)
    loaded = wrap(net, name)
    if fault := self_check(loaded.model):
        raise click.ClickException(fault)
    return loaded, Plain(twin, loaded.model.line_ends, loaded.model.blanks)


def ours(work: works.Work, runner: Runner) -> Numbers:
    every: Numbers = {}
    for key, numbers in work.ours(runner):
        gather(every, key, numbers)
    return every


def theirs(work: works.Work, plain: Plain) -> Numbers:
    every: Numbers = {}
    for case, experiments in work.asked.items():
        gather(every, case.key, work.plain(plain, case, experiments))
    return every


def gather(every: Numbers, key: Any, numbers: Numbers) -> None:
    for name, value in numbers.items():
        if isinstance(value, Tensor):  # counts, which add up over the cases
            every[name] = every.get(name, 0) + value
        else:
            every[key, name] = value


def gap(fast: Numbers, slow: Numbers, whole: bool) -> float:
    """The largest difference; for counts, the share that differs."""
    if not slow or (whole and fast.keys() != slow.keys()):
        raise click.ClickException("The two methods did not compute the same cells.")
    gaps = []
    for name, value in slow.items():
        if isinstance(value, Tensor):
            gaps.append(float((fast[name] - value).abs().sum() / value.sum()))
        elif isinstance(value, Response):
            gaps.append(value.gap(fast[name]))
        elif isinstance(value, list):  # a response without its logits, so a tie cannot be excused
            gaps.append(float(value != fast[name]))
        else:
            gaps.append(abs(fast[name] - value) / max(abs(value), 1))
    return float(torch.tensor(gaps).max())  # NaN wins


def timed(call: Callable[[], Numbers]) -> tuple[Numbers, float, float | None]:
    """The result, its seconds, and on a GPU its peak GB above what was held before."""
    held = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    if held:
        torch.cuda.reset_peak_memory_stats()
    started, every = time.perf_counter(), call()  # its numbers are on the CPU, so it has ended
    seconds = time.perf_counter() - started
    return every, seconds, (torch.cuda.max_memory_allocated() - held) / 1e9 if held else None


def timed_with_check(
    work: works.Work, runner: Runner
) -> tuple[Numbers, float, float | None, float]:
    """As `timed` for our side. The seconds of the check come last, and are not in the others."""
    checks = []

    def compare(fast: Any, proof: Any, method: dict[str, Any]) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # or the check would pay for the end of the batch
        started = time.perf_counter()
        before = len(proof.compared)
        comparison.compare(fast, proof, method)
        if len(proof.compared) > before:  # A look that finds nothing new is part of every batch.
            checks.append(time.perf_counter() - started)

    with mock.patch.object(measure, "compare", compare):
        work.is_checked = True
        every, seconds, peak = timed(partial(ours, work, runner))
        work.is_checked = False
    return every, seconds - sum(checks), peak, sum(checks)


def all_works(run: Run, loaded: Loaded, share: float) -> Iterator[tuple[str, works.Work]]:
    def cases(kind: str, condition: str) -> list[Tokens]:
        chosen = (c for c in run.cases if (c.kind, c.condition) == (kind, condition))
        return [loaded.encoder.encode(case) for case in chosen]

    closed, gold = cases("question", "closed_book"), cases("question", "gold")
    # The three facts whose context is nearest to 100 tokens, with it and without.
    facts = sorted(cases("fact", "gold"), key=lambda c: abs(len(c.spans["context"]) - CONTEXT))[:3]
    bare = [c for c in cases("fact", "closed_book") if c.key[0] in {f.key[0] for f in facts}]
    if not gold or not facts:
        raise click.ClickException(f"{run.path} needs gold questions and gold facts.")
    std = 3 * float(loaded.model.embedding.weight.float().std())
    silenced = partial(works.deactivate, loaded)
    cut = partial(works.knockout, loaded)

    yield "01 closed book", works.answers(loaded, closed)
    yield "01 with a passage", works.answers(loaded, gold[:48])
    yield "02", works.attention_flow(loaded, gold[:32])
    yield "03", works.saliency(loaded, gold[:32])
    yield "04 stages, key>query", cut(gold[:12], "key>query", windows=False)
    yield "04 windows, key>query", cut(gold[:8], "key>query", windows=True)
    yield "04 windows, key>last", cut(gold[:8], "key>last", windows=True)
    yield "05 no context", works.tracing(loaded, bare, std, min(4 * share, 1))
    yield "05 after 100 tokens", works.tracing(loaded, facts, std, share)
    yield "06", works.kape(loaded, gold[:32] + closed[:32])
    yield "07 closed book", silenced(closed[:96])
    yield "07 with a passage", silenced(gold[:16])
    yield "08", works.logit_lens(loaded, gold[:32])


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.option("--only", default="", help="The beginnings of rows' names, such as 02,05.")
@click.option(
    "--share",
    type=click.FloatRange(0.002, 1),
    default=0.02,
    show_default=True,
    help="Of 05's cells that the plain method runs (four times as many without context). Each "
    "takes one pass of the same shape, so its time is scaled up.",
)
@click.option(
    "--against", type=click.Choice(["plain", "cache-free"]), default="plain", show_default=True
)
@click.option("--batch-tokens", default=0, help="[default: as the scripts choose]")
@click.option("--device", default="cpu", show_default=True)
@click.option("--dtype", type=click.Choice(list(TOLERANCE)), default="float32", show_default=True)
@click.option(
    "--llama-8b-layers", type=int, help="Random weights of LLaMA-3-8B's shape; it has 32."
)
def main(
    run: Path,
    only: str,
    share: float,
    against: str,
    batch_tokens: int,
    device: str,
    dtype: str,
    llama_8b_layers: int | None,
) -> None:
    folder = Run(run)
    if not folder.cases:
        raise click.ClickException(f"{run} has no cases. Build them with step 01.")
    loaded, plain = load_both(folder.info["model"], device, dtype, llama_8b_layers)
    runner = partial(Runner, loaded.model, batch_tokens, dtype)

    def other(work: works.Work) -> Numbers:
        return theirs(work, plain) if against == "plain" else ours(work, runner(caches=False))

    if against == "cache-free":
        share = 1
    plain.run(list(range(256)))  # the first large pass is slow, for whichever side has it
    for caches in (True, False):  # so is nnsight's first trace of each kind
        ours(works.answers(loaded, [loaded.encoder.encode(folder.cases[0])]), runner(caches=caches))
    shape = f"{llama_8b_layers} random layers of LLaMA-3-8B's shape" if llama_8b_layers else ""
    click.echo(
        f"{shape or folder.info['model']}, {device}, {dtype}, {torch.get_num_threads()} threads"
    )

    rows = []
    for name, work in all_works(folder, loaded, share):
        if not name.startswith(tuple(only.split(","))):
            continue
        fast, seconds, peak, check = timed_with_check(work, runner())
        count = len(work.asked)
        tokens = round(sum(len(case.prompt) for case in work.asked) / count)
        slow, their_seconds, their_peak = timed(partial(other, work))
        their_seconds /= work.share
        differs = gap(fast, slow, work.share == 1)
        ratio = f"{their_seconds / seconds:.1f}x" if differs <= TOLERANCE[dtype] else "DISAGREE"
        row = {
            "work": name,
            "cases": count,
            "tokens": tokens,
            "against": against,
            "their s/case": round(their_seconds / count, 3),
            "our s/case": round(seconds / count, 3),
            "gap": f"{differs:.0e}",
            "ratio": ratio,
            "check s": round(check, 1),
        }
        if peak:
            row |= {"their GB": their_peak, "our GB": peak}
        rows.append(row)
        click.echo(f"{name}, against {against}: {ratio}", err=True)
    click.echo(works.table(rows))
    if any(row["ratio"] == "DISAGREE" for row in rows):
        raise click.ClickException("Some results disagree, so their ratio is not given.")


if __name__ == "__main__":
    main()
