"""09's sources beside those of the `context-cite` package (Cohen-Wang et al., 2024).

    pip install -e ".[bench]"
    python benchmarks/context_cite_peer.py NQ_FILE HOTPOTQA_FILE --out FOLDER

Both get the same prompt, the model's own response, and the same sentences as sources. A ranking is
judged by removing text from the prompt of a plain model: how far log p(response) falls without the
best source and without the best three, and how well summed scores rank fresh random removals.
ContextCite's part is slow, so it is kept in FOLDER.

The figures in docs/sources.md are for --limit 15. Each prompt has three passages, and ContextCite
fits its linear model to 64 random removals. 09's time is that of --only sources.
"""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import pandas as pd
import torch
import transformers
from nnsight.modeling.transformers import TransformersModel

import knowstream as ks
from knowstream.build.sources import read_sources
from knowstream.cases.records import Question
from knowstream.cases.sentences import sentences

with mock.patch("nltk.download"):  # its splitter is not used, so nothing has to be fetched
    from context_cite import ContextCiter
    from context_cite.context_citer import DEFAULT_PROMPT_TEMPLATE
    from context_cite.context_partitioner import BaseContextPartitioner

REMOVALS = 32
RESPONSE_TOKENS = 48
MEASURES = ["top 1", "top 3", "correlation"]


class Sentences(BaseContextPartitioner):
    """09's sentences. Each is removed with the white space before it."""

    def __init__(self, passages: list[str]) -> None:
        super().__init__("\n\n".join(passages))
        self.ranges = []
        start = 0
        for passage in passages:
            self.ranges += [(start + a, start + b) for a, b in sentences(passage)]
            start += len(passage) + 2

    @property
    def num_sources(self) -> int:
        return len(self.ranges)

    def split_context(self) -> None:
        pass

    def get_source(self, index: int) -> str:
        return self.context[slice(*self.ranges[index])]

    def get_context(self, mask: Any = None) -> str:
        ends = [0, *(end for _, end in self.ranges)]
        kept = range(self.num_sources) if mask is None else np.flatnonzero(mask)
        return "".join(self.context[ends[index] : ends[index + 1]] for index in kept).lstrip()


def passages_of(question: Question, count: int) -> list[str]:
    """The file's first passages, among which stand those that the answer needs."""
    needed = [p for p in question.passages if question.is_supported_by(p)]
    needed = needed or [p for p in question.passages if question.is_answered_by(p)][:1]
    chosen = [*dict.fromkeys(needed + question.passages)][:count]
    return [str(p) for p in question.passages if p in chosen] if needed else []


class Prompt:
    def __init__(self, model: Any, tokenizer: Any, question: str, passages: list[str]) -> None:
        self.model, self.tokenizer, self.question = model, tokenizer, question
        self.sentences = Sentences(passages)

    def messages(self, mask: Any = None) -> list[dict[str, str]]:
        context = self.sentences.get_context(mask)
        text = DEFAULT_PROMPT_TEMPLATE.format(context=context, query=self.question)
        return [{"role": "user", "content": text}]

    def text(self, mask: Any = None) -> str:
        chat = self.tokenizer.apply_chat_template
        return chat(self.messages(mask), tokenize=False, add_generation_prompt=True)

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def respond(self) -> str:
        ids = torch.tensor([self.ids(self.text())])
        written = self.model.generate(ids, max_new_tokens=RESPONSE_TOKENS, do_sample=False)
        return self.tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True).strip()

    @torch.no_grad()
    def logp(self, response: str, mask: Any = None) -> float:
        answer = self.ids(response)
        ids = torch.tensor([self.ids(self.text(mask)) + answer[:-1]])
        logits = self.model(ids, logits_to_keep=len(answer), use_cache=False).logits[0]
        return float(logits.log_softmax(-1)[range(len(answer)), answer].sum())

    def with_context_cite(self) -> dict[str, Any]:
        """The response, ContextCite's scores and seconds, and the fresh removals."""
        response, count = self.respond(), self.sentences.num_sources
        context = self.sentences.context
        citer = ContextCiter(
            self.model, self.tokenizer, context, self.question, partitioner=self.sentences
        )
        citer._cache["output"] = self.text() + response  # so that generating is not timed
        started = time.process_time()
        scores = citer.get_attributions(verbose=False).tolist()
        seconds = time.process_time() - started
        masks = np.random.RandomState(1000 + count).rand(REMOVALS, count) < 0.5
        kept = {"masks": masks.tolist(), "logps": [self.logp(response, mask) for mask in masks]}
        return {"response": response, "scores": scores, "seconds": seconds, **kept}

    def judge(self, scores: np.ndarray, kept: dict[str, Any]) -> dict[str, float]:
        ranks, whole = np.argsort(np.argsort(-scores, kind="stable")), self.logp(kept["response"])
        falls = {f"top {k}": whole - self.logp(kept["response"], ranks >= k) for k in (1, 3)}
        pairs = pd.DataFrame({"told": np.array(kept["masks"]) @ scores, "seen": kept["logps"]})
        return falls | {"correlation": pairs.corr("spearman").fillna(0).iloc[0, 1]}


def report(rows: pd.DataFrame) -> None:
    wide = rows.pivot_table([*MEASURES, "seconds"], ["dataset", "id"], "method")
    draws = np.random.RandomState(1).randint(len(wide), size=(2000, len(wide)))
    for measure in [*MEASURES, "seconds"]:
        ours, theirs = (wide[measure, name].to_numpy() for name in ("09", "ContextCite"))
        low, high = np.quantile(ours[draws].mean(1) / theirs[draws].mean(1), [0.025, 0.975])
        click.echo(
            f"{measure:<12} 09 {ours.mean():.2f}, ContextCite {theirs.mean():.2f}: "
            f"{ours.mean() / theirs.mean():.1%} [{low:.1%}, {high:.1%}]"
        )
    click.echo(f"{len(wide)} prompts, of {rows.sources.mean():.1f} sentences on average")
    click.echo(rows.groupby(["dataset", "method"])[MEASURES].mean().round(2).to_string())


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True)
@click.option("--out", type=ks.flags.PATH, required=True)
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--half", type=int, default=1, help="Choices were made on half 0 of the questions.")
@click.option("--limit", default=20, help="Prompts per file.")
@click.option("--passages", default=3)
@click.option("--only-theirs", is_flag=True, help="Only fill FOLDER.")
def main(
    files: tuple[str, ...],
    out: Path,
    name: str,
    half: int,
    limit: int,
    passages: int,
    only_theirs: bool,
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts, served = {}, []
    for source in read_sources([*files]):
        questions = [q for q in source.questions if ks.half_of(q.question) == half]
        for question in [q for q in questions if passages_of(q, passages)][:limit]:
            texts = passages_of(question, passages)
            prompt = Prompt(model, tokenizer, question.question, texts)
            file = out / f"{Path(name).name}-{passages}-{question.id}.json"
            if not file.exists():
                about = {"question": question.question, "passages": texts}
                file.write_text(json.dumps(about | prompt.with_context_cite()))
            kept = json.loads(file.read_text())
            prompts[question.id] = source.name, prompt, kept
            given = {field: kept[field] for field in ("question", "passages", "response")}
            served.append({"id": question.id, "messages": prompt.messages(), **given})
    if only_theirs:
        return

    # Ours is timed as a whole command on a loaded model: building the cases, checks and tables too.
    lent = TransformersModel(model, task="text-generation", tokenizer=tokenizer)
    started = time.process_time()
    effects = ks.analyse("sources", lent, served, only="sources", max_new_tokens=1)
    seconds = (time.process_time() - started) / len(served)
    ours = effects[effects.level == "sentence"].groupby(["id", "source"]).score.sum()
    rows = []
    for case, (dataset, prompt, kept) in prompts.items():
        names = {"dataset": dataset, "id": case, "sources": prompt.sentences.num_sources}
        for method, scores, spent in (
            ("09", ours[case].to_numpy(), seconds),
            ("ContextCite", np.array(kept["scores"]), kept["seconds"]),
        ):
            rows.append(names | {"method": method, "seconds": spent} | prompt.judge(scores, kept))
    report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
