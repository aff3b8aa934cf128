"""Causal tracing and patching: what one state of one token does, by token and layer."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
import regex

from knowstream.cases.keys import is_content
from knowstream.cases.text import words
from knowstream.errors import UserError, warn
from knowstream.model.tokens import Tokens
from knowstream.model.variant import Variant
from knowstream.run import embeddings
from knowstream.run.experiment import Experiment
from knowstream.tools.show import drawing, labels
from knowstream.tools.show.picture import Picture
from knowstream.tools.show.prompt import Prompt, Span

COMPONENTS = ("residual", "mlp", "attention")
NAME = regex.compile(r"\p{Lu}[\w'\u2019-]*( \p{Lu}[\w'\u2019-]*)*")


def grids(table: pd.DataFrame, legend: str, titles: dict[str, tuple[str, str]]) -> Any:
    """A panel for each component. `titles` has its heading and the title of its layers."""
    panels = [
        drawing.titled(
            drawing.token_grid(rows, legend, titles[name][1], not index), titles[name][0]
        )
        for index, (name, rows) in enumerate(table.groupby("component", sort=False))
    ]
    panels = [panel.properties(width=500) for panel in panels] if len(panels) == 1 else panels
    return alt.hconcat(*panels).resolve_scale(color="independent")


def strongest(table: pd.DataFrame, last: int, unit: str = "") -> str:
    """The last token's last state decides the output anyway, so an earlier token says more."""
    earlier = table[table.position < last]
    rows, where = (earlier, " before the last token") if len(earlier) else (table, "")
    best = rows.loc[rows.value.idxmax()]
    if best.value <= 1e-4 * table.value.abs().max() or not table.value.any():  # that is rounding
        return f"No state{where} has a positive effect."
    return (
        f"The highest effect{where} is {best.value:.2g}{unit}: {best.component} of {best.label}, "
        f"at layer {best.layer}."
    ) + " Each panel has its own scale." * (table.component.nunique() > 1)


def guessed_subject(text: str) -> str:
    """The first name in a text, by its capital letters."""
    for name in NAME.finditer(text):
        if any(map(is_content, words(name[0]))):
            warn(f"taking {name[0]!r} as the subject. For another, give the option `subject`.")
            return name[0]
    raise UserError("Tracing puts noise on a subject. Give its words in the option `subject`.")


def embedding_spread(prompt: Prompt, ids: list[int]) -> float:
    from knowstream.model.jobs import Task

    item: Any = Tokens(("subject", "", ""), ids), []
    ((_, (row,)),) = prompt.engine.runner.map(Task("sigma", embeddings.measure), [item])
    return row["subject"]


def tracing(
    prompt: Prompt,
    *,
    subject: Span | None = None,
    answer: str | None = None,
    components: tuple[str, ...] = ("residual",),
    samples: int = 10,
    noise_std: float | None = None,
) -> Picture:
    """05's own functions, with every position kept apart."""
    script, tokens = prompt.script("causal-tracing"), prompt.encode()
    if subject is None:
        subject = "subject" if "subject" in tokens.spans else guessed_subject(prompt.case.question)
    noisy = tokens.spans["subject"] = prompt.positions(tokens, subject)
    target = tokens.answers["target"] = prompt.answer(answer)
    if noise_std is None:
        noise_std = script.NOISE * embedding_spread(prompt, [tokens.prompt[p] for p in noisy])
    settings = script.USUAL | {"samples": samples, "noise": noise_std, "seed": prompt.engine.seed}
    roles = dict.fromkeys(script.roles_of(noisy, len(tokens.prompt) - 1).values())
    experiments = [
        Experiment("", [], {"sigma": None}, component=component, role=role, **settings)
        for component, role in product(components, roles)
    ]
    planned = [script.variants(prompt.model, tokens, experiment) for experiment in experiments]
    less = "give fewer `samples` or `components`, or a shorter prompt"
    prompt.measure(tokens, [v for variants in planned for v in variants], script.trace, less)
    table = pd.DataFrame(
        {"component": experiment.component, **row}
        for experiment, variants in zip(experiments, planned, strict=True)
        for row in script.rows(tokens, experiment, variants)
    )
    texts = prompt.texts(tokens.prompt)
    table = table.assign(
        token=[texts[p] for p in table.position],
        label=[drawing.axis_label(p, texts[p], "*" * (p in noisy)) for p in table.position],
        value=table.p_restored - table.p_corrupt,
    )
    window, said = script.BELOW + script.ABOVE + 1, labels.quoted(prompt.encoder, target)
    titles = {
        name: (f"{name}, {window} layers at a time", "Centre of those layers")
        for name in COMPONENTS
    }
    titles["residual"] = ("residual, one layer at a time", "Layer")
    caption = [
        f"{prompt.origin} Noise on the tokens with a * (standard deviation {noise_std:.2g}, "
        f"mean of {samples} draw{'s' * (samples > 1)}) takes p({said}) from "
        f"{table.p_clean.iloc[0]:.2g} to "
        f"{table.p_corrupt.iloc[0]:.2g}. Each cell shows how much p comes back when that one "
        "state is restored." + " Earlier tokens have no effect." * (noisy[0] > 0),
        strongest(table, len(tokens.prompt) - 1)
        if table.p_corrupt.iloc[0] < table.p_clean.iloc[0]
        else "The noise does not lower p, so nothing is restored. Try another subject or answer.",
    ]
    chart = grids(table, "Indirect effect on p", titles)
    return Picture(chart, table.drop(columns="label"), "Causal tracing", caption)


def paired_tokens(prompt: Prompt, tokens: Tokens, donor: Tokens) -> dict[int, int]:
    """Each position's partner in the donor, as 12 pairs the tokens of a span."""
    for side in (tokens, donor):
        side.spans["whole"] = [*range(len(side.prompt))]
    tokens.twins = lambda condition: donor
    experiment = Experiment("", [], donor="", span="whole", component="")
    patch, _ = prompt.script("patching").variants(prompt.model, tokens, experiment)
    return dict(sorted(zip(patch.positions, patch.donor_positions, strict=True)))


def patching(
    prompt: Prompt,
    *,
    donor: Prompt,
    answer: str | None = None,
    donor_answer: str | None = None,
    span: Span | None = None,
    components: tuple[str, ...] = ("residual",),
) -> Picture:
    """12's patch, of one token at a time."""
    script = prompt.script("patching")
    donor = replace(donor, case=replace(donor.case, gap=prompt.case.gap, lead=prompt.case.lead))
    tokens, source = prompt.encode(), donor.encode()
    shared = sum(np.cumprod([a == b for a, b in zip(tokens.prompt, source.prompt, strict=False)]))
    if shared == len(tokens.prompt):
        raise UserError("The donor begins with the whole prompt. Give one that differs from it.")
    for side, encoded, text in ((prompt, tokens, answer), (donor, source, donor_answer)):
        is_stated = text is None and encoded.answers.keys() & {"planted", "target"}
        encoded.answers["planted"] = script.answer_of(encoded) if is_stated else side.answer(text)
    ours, theirs = (labels.quoted(prompt.encoder, t.answers["planted"]) for t in (tokens, source))
    if tokens.answers["planted"] == source.answers["planted"]:
        raise UserError(
            f"The prompt and its donor both have the answer {ours}. Give two that differ, in the "
            "options `answer` and `donor_answer`."
        )
    partner = paired_tokens(prompt, tokens, source)
    differing = {p for p, q in partner.items() if tokens.prompt[p] != source.prompt[q]}
    usual = {*range(shared, len(tokens.prompt))} - ({*tokens.positions("context")} - differing)
    wanted = usual if span is None else {*prompt.positions(tokens, span)}
    if not (positions := sorted(wanted & partner.keys())):
        raise UserError("No token of that span has a partner in the donor. Choose another span.")
    windows = [range(layer, layer + 1) for layer in range(prompt.model.layers)]
    patches = {}
    for component, p in product(components, positions):
        patch: dict[str, Any] = {"positions": [p], "donor": source, "donor_positions": [partner[p]]}
        patch |= {"component": component, "windows": windows, "lengths": [1, 1]}
        scored = (side.answers["planted"] for side in (source, tokens))
        patches[component, p] = [Variant(tokens, answer=ids, **patch) for ids in scored]
    less = "give a short `span`, or fewer `components`"
    prompt.measure(tokens, [v for pair in patches.values() for v in pair], script.trace, less)
    texts, donated = prompt.texts(tokens.prompt), prompt.texts(source.prompt)
    table = pd.DataFrame(
        {"component": component, "position": p, "token": texts[p]}
        | {"donor_position": partner[p], "donor_token": donated[partner[p]]}
        | {name: row[name] for name in ("layer", "margin", "margin_donor", "margin_patched")}
        for (component, p), pair in patches.items()
        for row in script.rows(tokens, None, pair)
    )
    swaps = {p: f" \u2190 {labels.spelled(donated[partner[p]])}" for p in differing}
    table = table.assign(
        label=[drawing.axis_label(p, texts[p], swaps.get(p, "")) for p in table.position],
        value=table.margin_patched - table.margin,
    )
    unpaired = len(wanted - partner.keys())
    caption = [
        f"{prompt.origin} The margin, log p({theirs}) - log p({ours}), is "
        f"{table.margin.iloc[0]:.2f} nats here and {table.margin_donor.iloc[0]:.2f} in the donor. "
        "Each cell shows how much it rises when that one state is copied from the donor. An arrow "
        "names the donor's token where the two differ. Orange is a fall."
        + " Tokens that both passages share are left out."
        * bool(span is None and "context" in tokens.spans)
        + f" Tokens without a partner in the donor are left out ({unpaired})." * bool(unpaired),
        strongest(table, len(tokens.prompt) - 1, " nats"),
    ]
    chart = grids(table, "Effect (nats)", {name: (name, "Layer") for name in COMPONENTS})
    return Picture(chart, table.drop(columns="label"), "Patching", caption)
