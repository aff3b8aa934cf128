"""08. In which layers, and through which component, does each answer become likely?

Reads every layer as if it were the last (Wang et al., Eq. 10):

    logits = unembed(final_norm(x))

for x the block's output (residual), its attention output and its MLP output. Records the logit,
log-probability and rank of three answers:

    internal  the model's closed-book answer     } right or wrong, at the first token where the two
    external  its answer from the passage        } differ, with their beginning teacher-forced
    planted   what the passage states: the right answer under gold, its replacement under fake,
              at the first token where those two differ

Each is read where the response gives its answer: after the words that come before the key.

In early layers the lens often gives even the model's own answer less than a blind guess would.
Those layers are faded in the figures, and count in none of this script's stage means or sentences.

Takes gold, fake and random questions.

    python analyses/08_logit_lens.py --run runs/a
    python 08_logit_lens.py --run out --model HuggingFaceTB/SmolLM2-135M --cases mine.jsonl

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import knowstream as ks

TARGETS = ("internal", "external", "planted")
RIVALS = {"internal": "external", "external": "internal", "planted": "rival"}
COMPONENTS = ("attention", "mlp", "residual")  # in the order in which a layer computes them
AXES = {"logprob": "Log-probability (nats)", "logit": "Logit", "log10_rank": "Rank (log 10)"}
BY = ["measure", "component", "target", "layer"]


def first_difference(case: ks.Tokens, one: str, other: str) -> int | None:
    """The first token at which two answers differ, if there is one."""
    pairs = zip(case.answers.get(one, []), case.answers.get(other, []), strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), None)


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The answer up to the token that is read, and the position that predicts that token."""
    answer = case.answer(experiment.target)
    differing = first_difference(case, experiment.target, RIVALS[experiment.target])
    offset = max(differing or 0, case.blanks[experiment.target])  # skip leading white space
    return [
        ks.Variant(case, answer=answer[: offset + 1], positions=[len(case.prompt) - 1 + offset])
    ]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    """For each variant, layer and component: its token's logit, log-probability and rank."""
    import nnsight
    import torch

    tokens = model.index([variant.answer[-1] for variant in batch.variants])
    # Answers that follow the same tokens share a position, which is unembedded only once.
    # So `logits[at]` below has each variant's logits, and `logits[at, tokens]` its token's.
    positions, at = torch.stack(batch.positions).unique(dim=1, return_inverse=True)
    with model.trace(batch):
        states = [
            model.output(name, layer)[*positions] for layer in batch.layers for name in COMPONENTS
        ]
        readings = nnsight.save([])
        for logits in model.lens(states):  # unembed(final_norm(state)): (position, vocabulary)
            logit = logits[at, tokens]
            logprob = logits.log_softmax(-1)[at, tokens]
            rank = 1 + (logits[at] > logit[:, None]).sum(-1, dtype=torch.int32)
            readings.append(torch.stack([logit, logprob, rank], -1))
    return torch.stack(readings, 1)


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    (variant,) = measured
    read: dict[str, Any] = {"differ": first_difference(case, "internal", "external") is not None}
    read |= {"offset": len(variant.answer) - 1, "token": variant.answer[-1]}
    read |= {"token_text": case.tokenizer.decode(variant.answer[-1:])}
    places = product(range(len(variant.result) // len(COMPONENTS)), COMPONENTS)
    return [
        {**read, "layer": layer, "component": component}
        | {"logit": logit, "logprob": logprob, "rank": int(rank)}
        for (layer, component), (logit, logprob, rank) in zip(places, variant.result, strict=True)
    ]


def with_log_rank(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(log10_rank=np.log10(table["rank"]))


def first_readable(step: ks.Step, table: ks.Chunks) -> dict[str, int]:
    """For each group, the layer from which on the lens beats guessing. That is, the stream gives
    the external answer a mean log-probability above log(1 / vocabulary)."""
    # An older run does not record the vocabulary, which is at least as large as every rank.
    vocabulary = step.run.info.get("vocabulary") or max(chunk["rank"].max() for chunk in table)
    guess = -np.log(vocabulary)
    stream = table.query("component == 'residual' and target == 'external'")
    if not stream:
        return {}
    readings = stream.map(lambda chunk: chunk[["group", "key_source", "layer", "logprob"]])
    first = {}
    for group, part in readings.collect().groupby("group", observed=True):
        own = part[part.key_source != "constrained"]  # A forced answer can be unlikely to the end.
        means = (own if len(own) else part).groupby("layer").logprob.mean()
        first[group] = int(max(means.index[means <= guess], default=-1)) + 1
    listed = pd.DataFrame({"group": [*first], "first_layer": [*first.values()], "guess": guess})
    caption = "The layer from which on the lens beats guessing, and a guess's log-probability."
    step.summary("logit_lens_readable", listed, caption)
    return first


def comparable(table: pd.DataFrame) -> pd.DataFrame:
    """Where the internal answer is read depends on the external one, and so on the condition."""
    gold = table[(table.condition == "gold") & (table.target == "internal")]
    alike = table.offset == np.asarray(table.id.map(gold.groupby("id").offset.first()))
    return table[alike | (table.target != "internal")]


def keys_of(rows: pd.DataFrame) -> pd.MultiIndex:
    """For each row, the key of its case."""
    return pd.MultiIndex.from_frame(rows[ks.KEY_COLUMNS])


def rivals(step: ks.Step, table: ks.Chunks) -> ks.Chunks:
    """The rows of the internal and the external answer, where those compete. "Thames" and "The
    Thames" differ in their tokens, but are one answer. "1970" and "1970s" part in no token."""
    words = ks.metrics.normalise
    alike = table.query("not differ and layer == 0")
    never_parting = {key for rows in alike for key in keys_of(rows)}
    agreeing = [
        case
        for case in step.run.cases
        if case.key in never_parting
        or words(case.internal_key or case.internal_answer or "")
        == words(case.external_answer or "")
    ]
    step.explain_n(agreeing, "whose two answers do not compete")
    keys = [case.key for case in agreeing]
    table = table.query("target != 'planted'")
    return table.map(lambda rows: rows[~keys_of(rows).isin(keys)])


def compare_logits(
    step: ks.Step, table: ks.Chunks, cuts: list[int], first: dict[str, int]
) -> pd.DataFrame:
    """Conditions against gold, and one answer against the other. Returns the stream's contest."""
    logits = table.map(lambda chunk: ks.stats.long(chunk, ["logit"]))
    minus_gold = ks.stats.differences(logits.map(comparable), BY, "condition", "gold")
    caption = "Logits minus gold's; the internal answer's only where both read the same token."
    step.summary("logit_lens_differences", ks.stages.marked(minus_gold, first), caption)
    contest = ks.stats.differences(rivals(step, logits), BY, "target", "internal")
    title = "External minus internal logit, where the two answers differ"
    step.summary("logit_lens_contest", ks.stages.marked(contest, first), f"{title}.")
    plot = step.plot("External minus internal logit", ["component"], cuts=cuts, first=first)
    step.figures("logit_lens_contest", title, contest, plot)
    return ks.stages.from_layer(contest[contest.component == "residual"], first)


def finding(by_layer: pd.DataFrame, contest: pd.DataFrame, first: dict[str, int]) -> list[str]:
    """Which answer is ahead after the last layer, and since when. It is about the fake passages
    if there are any, since those contradict the model."""
    if by_layer.empty:
        return ["The lens beats guessing in no layer, so nothing is concluded from it."]
    if contest.empty:  # no case has two answers that differ
        place = "for the {target} answer in layer {layer}"
        return ks.findings.largest(by_layer, "the stream's log-probability", place, "nats")
    shown = ks.stats.printable(contest).sort_values("layer")
    is_fake = shown.condition == "fake"
    shown = shown[is_fake | ~shown.group.isin(shown.group[is_fake])]
    ends = []
    for (group, _), curve in shown.groupby(["group", "condition"], observed=True):
        signs = np.sign(curve["mean"].mask(ks.stats.is_below(curve), 0).to_numpy())
        since = max(curve.layer[signs != signs[-1]] + 1, default=curve.layer.min())
        where = f"from layer {since} on"
        if since > 0 and since == first.get(group):  # The sign may have come earlier.
            where = f"wherever the lens beats guessing, which is {where}"
        lasting = f", and the mean has that sign {where}" if signs[-1] else ""
        ends.append(curve.tail(1).assign(lasting=lasting))
    wording = "the external answer {changes} the internal one {by} after the last layer{lasting}"
    return ks.findings.change(pd.concat(ends), wording, "logits", ("leads", "trails"))


@ks.script("logit_lens", __doc__)
@ks.flags.stages
def main(step: ks.Step, stages: str | None) -> None:
    cuts = step.borders(stages)
    cases = step.cases(questions=("gold", "fake", "random"))
    experiments = [ks.Experiment("logit_lens", cases, target=target) for target in TARGETS]
    step.measure(experiments, variants, trace, rows)

    table = step.chunks("logit_lens").map(with_log_rank)
    first = first_readable(step, table)
    title = "Logit lens, by answer and component"
    how: dict[str, Any] = {"cuts": cuts, "usual": {"measure": "logit"}, "same_y": False}
    # One component's output is no prediction, so its log-probabilities are far below a guess's.
    how["printed"] = "component == 'residual'"
    # Not every reading can be paired with gold's, so `compare_logits` takes the differences.
    by_layer = step.report(
        "logit_lens_summary", title, table, AXES, by=["component"], minus=None, first=first, **how
    )
    contest = compare_logits(step, table, cuts, first)
    step.conclude(finding, by_layer, contest, first)
    forced = sum(case.key_source == "constrained" for case in cases)
    title = (
        "External minus internal answer's logit, after these layers\nThe internal answer is the "
        "model's own, closed book. The external one is its answer from the passage; in "
        f"{forced} of {len(cases)} cases it had to be forced to copy one (see --by key_source)"
    )
    ends = contest[contest.layer.isin([cut - 1 for cut in [*cuts, step.layers]])]
    step.finish({title: ks.stats.brief(ends, ["condition"], "layer")})


if __name__ == "__main__":
    main()
