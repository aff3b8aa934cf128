"""Count what crosses the socket of NDIF's sandbox per case, for LLaMA-3-70B's shape in bfloat16.

    python benchmarks/traffic.py
    python benchmarks/traffic.py --only 04,05

Each script's remote path is counted beside the plain nnsight way, which takes one trace per cell.
Both run in this process on a narrow random model, so this needs no GPU, server or key.
traffic_counter.py says how it is counted, and traffic_plain.py what the plain way is.

The cases come from the bundled sample. Costs that a job has only once are listed apart. Round trips
are paid per batch, so a run of one or two cases can take more of them than the plain way.
"""

from __future__ import annotations

import io
import math
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest import mock

import click
import nnsight
import torch
import traffic_works
import transformers
import works
from nnsight.modeling.transformers import TransformersModel
from traffic_counter import Traffic, counting
from traffic_model import HEADS, KEY_HEADS, REAL, real_bytes, save_model, without_arithmetic

from knowstream.cases.case import Case
from knowstream.model import jobs
from knowstream.model.check import check_generation, has_gradients, self_check
from knowstream.model.estimate import crossing_bytes
from knowstream.model.load import TASK, load
from knowstream.model.tokens import Tokens
from knowstream.model.traced import Model
from knowstream.model.unembedding import Unembedding
from knowstream.run.folder import Run
from knowstream.run.options import Caller
from knowstream.shipped import script

PRECISION = "bfloat16"
ANSWER_TOKENS = 3  # a random model never ends its answer, so it is cut to the length of a real one
PASSAGES = 5  # in a prompt of 09 and 13


def build_cases(*options: str) -> list[Case]:
    """Step 01 on the bundled sample. The answers are random anyway, so one layer gives them."""
    with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        save_model(model := Path(scratch, "model"), layers=1)
        run = Path(scratch, "run")
        arguments = [f"--run={run}", f"--model={model}", "--device=cpu", "--dataset=sample"]
        arguments += [f"--max-new-tokens={ANSWER_TOKENS}", "--subjects=given", *options]
        arguments += ["--ner=none", "--untyped-fakes"]
        script("build-passages").main(arguments, standalone_mode=False, obj=Caller(draws=False))
        return Run(run).cases


def plain_net(model: str, attention: str) -> Any:
    options = {"dtype": PRECISION, "attn_implementation": attention}
    module = transformers.AutoModelForCausalLM.from_pretrained(model, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    module.eval().requires_grad_(False)
    return TransformersModel(module, task=TASK, tokenizer=tokenizer, device=module.device)


def once_per_job(model: Model) -> dict[str, Traffic]:
    """This also leaves the model ready, so that no script's count includes these."""
    model.caches = False
    state = torch.zeros(1, model.width, dtype=getattr(torch, PRECISION))
    model.unembedding = Unembedding(model.head, state)  # It is counted apart, below.
    with counting(real_bytes) as check:
        fault = self_check(model)
    with counting(real_bytes) as generation:
        fault = fault or check_generation(model)
    model.checked.add("generation")
    if fault:
        raise click.ClickException(fault)
    with counting(real_bytes) as probe:
        has_gradients(model)
    # The number of its calls depends on the width. So it is counted on a head of the real shape,
    # whose meta tensors have a size but no memory.
    with torch.device("meta"):
        head = torch.nn.Linear(REAL["hidden_size"], REAL["vocab_size"], False)
        head = head.to(getattr(torch, PRECISION))
    costs = {"self-check": check, "check of generation": generation, "test for gradients": probe}
    with model.net.trace(input_ids=torch.tensor([[0]])):  # noqa: SIM117
        with counting() as costs["unembedding matrix"]:
            Unembedding(nnsight.NNsight(head), head.weight.detach()[:1])
    return costs


def count_ours(
    comparison: traffic_works.Comparison, model: Model, batch_tokens: int
) -> tuple[Traffic, float]:
    """The traffic, and the bytes that --dry-run foretells."""
    foretold = []

    class Pricing(jobs.Runner):
        def map(self, task: jobs.Task, items: list[jobs.Item]) -> Any:
            config = transformers.LlamaConfig(**REAL, num_key_value_heads=KEY_HEADS)
            real = SimpleNamespace(config=config, heads=HEADS, width=REAL["hidden_size"])
            foretold.append(crossing_bytes(real, task, items))  # type: ignore[arg-type]
            return super().map(task, items)

    runner = Pricing(model, batch_tokens, PRECISION, gives_gradients=True, caches=False)
    # A local job would end after a few seconds, and a remote one does not.
    with mock.patch.object(jobs, "LOCAL_JOB_SECONDS", math.inf), counting(real_bytes) as traffic:
        list(comparison.work.ours(runner))
    return traffic, sum(foretold)


def count_plain(comparison: traffic_works.Comparison, model: Model, nets: list[Any]) -> Traffic:
    """`nets` are the models with sdpa and with eager attention."""
    total = Traffic()
    for case in comparison.work.asked:
        traces = [(repr(trace), trace) for trace in comparison.plain_traces(model, case)]
        repeats = Counter(text for text, _ in traces)
        for text, (function, *arguments) in dict(traces).items():
            with counting(real_bytes) as traffic:
                function(nets[function in traffic_works.NEED_WEIGHTS], *arguments)
            total.add(traffic, repeats[text])
    return total


def figure(number: float) -> str:
    """Whole from 100 on, and below that with three significant digits."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def row_of(
    name: str, cases: list[Tokens], ours: Traffic, foretold: float, plain: Traffic
) -> dict[str, Any]:
    tokens = round(sum(len(case.prompt) for case in cases) / len(cases))
    not_lower = [what for what in vars(ours) if vars(ours)[what] >= vars(plain)[what]]
    return {
        "script": name,
        "cases": len(cases),
        "tokens": tokens,
        "our trips": figure(ours.round_trips / len(cases)),
        "plain trips": figure(plain.round_trips / len(cases)),
        "our MB": figure(ours.bytes / len(cases) / 1e6),
        "dry run MB": figure(foretold / len(cases) / 1e6),
        "plain MB": figure(plain.bytes / len(cases) / 1e6),
        "ours is not lower in": ", ".join(not_lower).replace("_", " "),
    }


@click.command(help=__doc__)
@click.option("--only", default="", help="The beginnings of rows' names, such as 02,05.")
@click.option("--batch-tokens", type=click.IntRange(1), default=4096, show_default=True)
def main(only: str, batch_tokens: int) -> None:
    transformers.logging.disable_progress_bar()
    cases, rows = build_cases(f"--limit={traffic_works.MANY}"), []
    long_cases = build_cases("--limit=2", "--conditions=gold", f"--passages={PASSAGES}")
    with TemporaryDirectory() as folder, without_arithmetic():
        save_model(Path(folder))
        loaded = load(folder, None, "cpu", PRECISION)
        nets = [plain_net(folder, attention) for attention in ("sdpa", "eager")]
        once = once_per_job(loaded.model)
        encoded = [loaded.encoder.encode(case) for case in cases]
        with_passages = [loaded.encoder.encode(case) for case in long_cases if case.passages]
        for name, make in traffic_works.comparisons(loaded, encoded, with_passages).items():
            if name.startswith(tuple(only.split(","))):
                comparison = make()
                ours = count_ours(comparison, loaded.model, batch_tokens)
                plain = count_plain(comparison, loaded.model, nets)
                rows.append(row_of(name, [*comparison.work.asked], *ours, plain))
                click.echo(f"Counted {name}.", err=True)
    if not rows:
        raise click.ClickException(f"No row begins with {only}. Give --only numbers from 01 to 13.")
    click.echo(f"Per case\n{works.table(rows)}")
    rows = [
        {"work": name, "trips": figure(traffic.round_trips), "MB": figure(traffic.bytes / 1e6)}
        for name, traffic in once.items()
    ]
    click.echo(f"\nOurs, once per job\n{works.table(rows)}")


if __name__ == "__main__":
    main()
