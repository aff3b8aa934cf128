"""12. Where does the difference between two conditions enter the answer?

Copies a span's states from a question's donor case (fake) into its case under another condition
(gold), in one component of one layer. A case's answer is the one that its passage states, at the
span `planted`. If the case names none, it is the key: the model's answer, right or wrong. In nats:

    margin = log p(the donor's answer) - log p(the case's answer)
    effect = margin with the donor's states - margin without

The span can differ in length between the two. Its mentions are paired in order. Within one, equal
tokens are paired, and text that differs is paired from its end. Tokens left over are not patched.

    python analyses/12_patching.py --run runs/a
    python analyses/12_patching.py --run runs/a --donor gold --conditions random --span last
    python analyses/12_patching.py --run runs/a --heads --span last

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

from difflib import SequenceMatcher
from itertools import product
from typing import Any

import click
import numpy as np
import pandas as pd

import knowstream as ks

COMPONENTS = ("residual", "attention", "mlp")
SPANS = ("planted", "query", "last")


def answer_of(case: ks.Tokens) -> list[int]:
    given = "internal" if case.text.condition == "closed_book" else "target"
    return case.answers.get("planted") or case.answer(given)


def mentions(span: list[int]) -> list[list[int]]:
    return [part.tolist() for part in np.split(span, np.flatnonzero(np.diff(span) > 1) + 1)]


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """The same patch twice: once to score the donor's answer, and once the case's."""
    donor = case.twin(experiment.donor)
    if answer_of(donor) == answer_of(case):
        raise ks.Skip("its donor has the same answer")
    span, donor_span = (
        [len(c.prompt) - 1] if experiment.span == "last" else c.span(experiment.span)
        for c in (case, donor)
    )
    pairs: list[tuple[int, int]] = []
    for here, there in zip(mentions(span), mentions(donor_span), strict=False):
        tokens = [case.prompt[p] for p in here], [donor.prompt[p] for p in there]
        for _, a, b, c, d in SequenceMatcher(None, *tokens, autojunk=False).get_opcodes():
            pairs += zip(reversed(here[a:b]), reversed(there[c:d]), strict=False)
    ours, theirs = zip(*pairs, strict=True)
    patch: dict[str, Any] = {"positions": ours, "donor": donor, "donor_positions": theirs}
    patch |= {"component": experiment.component, "lengths": [len(span), len(donor_span)]}
    windows = [range(layer, layer + 1) for layer in range(model.layers)]
    return [ks.Variant(case, answer=answer_of(c), windows=windows, **patch) for c in (donor, case)]


def trace(model: ks.Model, batch: ks.Batch) -> Any:
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            model.output(batch.component, layer)[batch.positions] = batch.donated(layer)
        logp = nnsight.save(model.score(batch))
    return logp


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    theirs, ours = measured
    row = dict(zip(("tokens", "donor_tokens"), ours.lengths, strict=True))
    row["patched"] = len(ours.positions)
    row["answer"], row["donor_answer"] = (case.tokenizer.decode(v.answer) for v in (ours, theirs))
    row["margin"] = theirs.result - ours.result
    row["margin_donor"] = theirs.donor_result - ours.donor_result
    patched = (a - b for a, b in zip(theirs.results, ours.results, strict=True))
    return [{**row, "layer": n, "margin_patched": margin} for n, margin in enumerate(patched)]


def head_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """Both variants for each head number. A window is one layer, so one head changes at a time."""
    each = []
    for chosen in np.eye(model.heads).tolist():
        for variant in variants(model, case, experiment):
            vars(variant).update(chosen=chosen)  # as if it had been given that label
            each.append(variant)
    return each


def trace_heads(model: ks.Model, batch: ks.Batch) -> Any:
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            gathered = model.output("heads", layer)  # (row, query, head * d_head)
            head_size = gathered.shape[-1] // model.heads
            chosen = batch.per_position("chosen", gathered).repeat_interleave(head_size, 1)
            own = gathered[batch.positions]
            gathered[batch.positions] = batch.donated(layer).where(chosen > 0, own)
        logp = nnsight.save(model.score(batch))
    return logp


def head_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        row | {"head": head}
        for head in range(len(measured) // 2)
        for row in rows(case, experiment, measured[2 * head : 2 * head + 2])
    ]


def with_effects(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(
        value=table.margin_patched - table.margin,
        whole_gap=table.margin_donor - table.margin,
        unequal=table.tokens != table.donor_tokens,
    )


def finding(by_layer: pd.DataFrame) -> list[str]:
    """Each component's peak. The stream comes last, since it can hold the whole difference."""
    wording = (
        "copying the {donor} case's {component} states at the span {span}, in layer {layer}, "
        "{changes} the margin of that case's answer {by}"
    )
    parts = (by_layer[by_layer.component == name] for name in ("attention", "mlp", "residual"))
    return [said for part in parts for said in ks.findings.change(part, wording, "nats")]


def head_finding(by_head: pd.DataFrame) -> list[str]:
    wording = (
        "copying what head {layer}.{head} gathers in the {donor} case, at the span {span}, "
        "{changes} the margin of that case's answer {by}"
    )
    return ks.findings.change(by_head, wording, "nats")


def summarise_layers(step: ks.Step, table: ks.Chunks) -> pd.DataFrame:
    title = "Shift towards the donor's answer when one layer is patched"
    cuts = step.borders("quarters")
    how = {"cuts": cuts, "usual": {"donor": None}}
    return step.report("patching_summary", title, table, "Effect (nats)", **how)


def summarise_heads(step: ks.Step, table: ks.Chunks) -> pd.DataFrame:
    title = "Shift towards the donor's answer when one head is patched"
    summary = ks.stats.summarise(table, ["donor", "span", "layer", "head"])
    step.summary("patching_heads_summary", summary, f"{title}, in nats.")

    def plot(shown: pd.DataFrame) -> Any:
        reach = shown["mean"].abs().max()
        maps = {
            ", ".join(names): ks.charts.heatmap(part, "layer", "head", "Nats", reach, False)
            for names, part in ks.charts.panels(shown, span=None, condition=None)
        }
        return ks.charts.grid(maps, 3)

    step.figures("patching_heads", title, summary, plot, {"donor": None})
    return summary


@ks.script("patching", __doc__)
@click.option("--donor", type=str.lower, default="fake", help="Copy from this. [default: fake]")
@click.option("--span", multiple=True, default=SPANS, show_default=True, help="Can be repeated.")
@click.option("--components", type=ks.flags.Names(COMPONENTS), default="all", help="What to copy.")
@click.option("--heads", is_flag=True, help="Copy one head at a time, in place of --components.")
def main(
    step: ks.Step, donor: str, span: tuple[str, ...], components: tuple[str, ...], heads: bool
) -> None:
    step.check_spans(*span)
    held = {case.condition for case in step.run.cases}
    if donor not in held:
        raise ks.UserError(f"No case is {donor}. Give --donor one of {', '.join(sorted(held))}.")
    if heads and components != COMPONENTS:
        raise ks.UserError("--heads does not go with --components. Leave one of them out.")
    cases = [case for case in step.cases(("gold",), ("gold",)) if case.condition != donor]
    name = "patching_heads" if heads else "patching"
    experiments = [
        ks.Experiment(name, cases, donor=donor, span=s, component=c)
        for s, c in product(span, ["heads"] if heads else components)
    ]
    if heads:
        step.measure(experiments, head_variants, trace_heads, head_rows)
    else:
        step.measure(experiments, variants, trace, rows)

    # Both tables are summarised, since a summary that is not written again counts as out of date.
    tables = [step.chunks(each).map(with_effects) for each in ("patching", "patching_heads")]
    by_layer = summarise_layers(step, tables[0]) if tables[0] else pd.DataFrame()
    by_head = summarise_heads(step, tables[1]) if tables[1] else pd.DataFrame()
    asked = by_head if heads else by_layer[by_layer.component.isin(components)]
    asked = asked[(asked.donor == donor) & asked.span.isin(span)]
    step.conclude(head_finding if heads else finding, asked)
    values = tables[heads].map(lambda chunk: ks.stats.long(chunk, ["whole_gap", "unequal"]))
    overall = ks.stats.summarise(values, ["donor", "span", "measure"])
    title = (
        "whole_gap: the donor's margin minus the case's, in nats. unequal: the share of spans "
        "that differ in length"
    )
    step.summary("patching_overall", overall, f"{title}.")
    step.finish({title: ks.stats.brief(overall, ["condition", "donor", "span"], "measure")})


if __name__ == "__main__":
    main()
