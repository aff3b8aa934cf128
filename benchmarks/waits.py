"""Count how often each script waits for a GPU, and how much it gives the GPU at a time.

The scripts run on a pretend GPU, so this needs no real one. A batch is the cases that are measured
together, and a pass is one call of the model; in generation, each token takes a pass. The check of
a trace is left out, since a table has it only once.

Python waits at every fetch, which reads a value back from the GPU, and at every blocking upload.
"""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import speed
from plain import Plain
from pretend_gpu import PretendGPUs

from knowstream.build.sources import read_sources
from knowstream.model import jobs
from knowstream.model.jobs import Item, Row, Runner, Task
from knowstream.model.load import Loaded
from knowstream.model.tokens import Tokens
from knowstream.run.options import Caller
from knowstream.shipped import script

# LLaMA-3-8B's layers and grouping of heads, but narrow enough for a CPU. No count depends on width.
NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 32}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 1, "max_position_embeddings": 8192}
BATCH_TOKENS = 28_000  # about what the scripts choose for LLaMA-3-8B on a card of 80 GB
LONGEST = 4  # tokens of a response
BUILD = "build-passages --dataset sample --ner none --subjects given --limit {questions}"
# Each script's number and command. A command without a number makes the cases for those after it.
COMMANDS = [
    ("01", f"{BUILD} --conditions closed_book,gold,fake"),
    ("02", "attention-flow --conditions gold"),
    ("03", "saliency --conditions gold"),
    ("04", "knockout --conditions gold --kind question"),
    ("05", "causal-tracing --conditions gold --kind fact --limit {few}"),
    ("06", "kape --lowest 0.2"),
    ("07", "deactivate --conditions gold"),
    ("08", "logit-lens --conditions gold"),
    ("10", "heads --measure flow --conditions gold"),
    ("12", "patching --kind fact --limit {few}"),
    ("", f"{BUILD} --conditions closed_book,gold --passages 3 --overwrite"),
    ("09", "sources --conditions gold --limit {few}"),
    ("", "kape --lowest 0.2 --kind fact --cases {known} --overwrite"),
    ("15", "peers --strength 1"),
]


@dataclass
class Counts:
    """Of one script. `fetches` and `uploads` are by the line of code that waits."""

    batches: int = 0
    passes: int = 0
    rows: int = 0
    tokens: int = 0  # padding included
    fetches: Counter[str] = field(default_factory=Counter)
    uploads: Counter[str] = field(default_factory=Counter)

    def row(self) -> Row:
        return {
            "batches": self.batches,
            "passes": self.passes,
            "fetches per batch": round(self.fetches.total() / self.batches, 1),
            "uploads per pass": round(self.uploads.total() / self.passes, 1),
            "rows per pass": round(self.rows / self.passes, 1),
            "tokens per pass": round(self.tokens / self.passes),
        }


def counting_runner(gpus: PretendGPUs, module: Any, counts: Counts, caches: bool) -> type[Runner]:
    """A `Runner` that adds to `counts` what happens within its batches."""

    def note_pass(module: Any, arguments: Any, named: dict[str, Any]) -> None:
        counts.passes += 1
        counts.rows += len(named["input_ids"])
        counts.tokens += named["input_ids"].numel()

    class Counting(Runner):
        def __post_init__(self) -> None:
            self.caches = caches
            super().__post_init__()

        def run(self, task: Task, items: list[Item]) -> dict[str, Any]:
            def measure(*arguments: Any, **settings: Any) -> list[Row]:
                gpus.fetches.clear()
                gpus.uploads.clear()
                with module.base_model.register_forward_pre_hook(note_pass, with_kwargs=True):
                    rows = task.measure(*arguments, **settings)
                counts.batches += 1
                counts.fetches += gpus.fetches
                counts.uploads += gpus.uploads
                return rows

            return super().run(replace(task, measure=measure, proof=None), items)

    return Counting


def write_known_facts(file: Path, loaded: Loaded, plain: Plain, count: int) -> None:
    """Cases for 15, which needs facts that the model knows. So each fact's answer is the word with
    which the model goes on, and a second passage contradicts it."""
    rows: list[Row] = []
    for fact in read_sources(["sample"])[1].facts:
        ids = loaded.encoder.opening + loaded.encoder.split(fact.prompt)[0]
        said = loaded.encoder.decode(plain.respond(Tokens(("", "", ""), ids), LONGEST).tokens)
        if word := re.match(r"[A-Za-z]+\b", said):
            known = {"id": fact.id, "prompt": fact.prompt, "answers": [word[0]]}
            rows.append(known | {"passage": f"It is {word[0]}."})
            rows.append(known | {"passage": "It is Oslo.", "condition": "fake", "planted": "Oslo"})
        if len(rows) == 2 * count:
            break
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def count(tokenizer: Any, layers: int, questions: int, caches: bool = True) -> dict[str, Counts]:
    """Each script's counts on so many of the sample's questions and facts. The three scripts that
    make the most passes take a quarter of them."""
    shape, counted = NARROW | {"num_hidden_layers": layers, "vocab_size": len(tokenizer)}, {}
    with TemporaryDirectory() as folder, PretendGPUs() as gpus:
        module = speed.random_llama(shape, "cuda", "float32")
        loaded, plain = speed.both(module, tokenizer, "random")
        write_known_facts(known := Path(folder, "known.jsonl"), loaded, plain, 2 * questions)
        slots = {"questions": questions, "few": -(-questions // 4), "known": known}
        shared = [f"--run={Path(folder, 'run')}", "--model=random", "--dtype=float32"]
        shared += [f"--batch-tokens={BATCH_TOKENS}", f"--max-new-tokens={LONGEST}"]
        for number, command in COMMANDS:
            name, *options = (word.format(**slots) for word in command.split())
            counts, caller = Counts(), Caller(loaded=loaded, draws=False)
            with (
                mock.patch.object(jobs, "Runner", counting_runner(gpus, module, counts, caches)),
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
            ):
                script(name).main([*options, *shared], standalone_mode=False, obj=caller)
            counted[number] = counts
    return {number: counted[number] for number in sorted(counted) if number}
