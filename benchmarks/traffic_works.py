"""Each script's measurement, with the plain nnsight traces that give the same numbers.

A trace is listed as a function of traffic_plain.py and its arguments. Which layer or head a trace
changes makes no difference to its messages, so the lists name the first ones, and equal entries
need to be counted only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import traffic_plain as plain
import works

import knowstream as ks
from knowstream.model.jobs import Runner
from knowstream.model.load import Loaded
from knowstream.model.tokens import Tokens
from knowstream.model.variant import Variant
from knowstream.shipped import script

Traces = Iterator[tuple[Any, ...]]
SAMPLES = script("causal-tracing").USUAL["samples"]
MANY, FEW = 8, 4  # cases, where a script only reads and where it sweeps over the layers
NEED_WEIGHTS = (plain.flows, plain.saliency, plain.ablate)  # and so need eager attention


@dataclass
class Comparison:
    work: works.Work
    traces: Callable[[Tokens, list[Variant]], Traces]
    variants: Callable[..., list[Variant]] | None = None  # the script's

    def plain_traces(self, model: ks.Model, case: Tokens) -> Traces:
        made = (self.variants(model, case, e) for e in self.work.asked[case] if self.variants)
        return self.traces(case, [variant for some in made for variant in some])


def edges_of(variant: Variant) -> plain.Edges:
    return variant.sources, variant.destinations


def read_attention(case: Tokens, variants: list[Variant]) -> Traces:
    is_flow = {variant: getattr(variant, "is_flow", True) for variant in variants}
    sources = {source for v in variants if not is_flow[v] for source in v.sources}
    yield plain.flows, case.prompt, [edges_of(v) for v in variants if is_flow[v]], sorted(sources)


def read_gradients(case: Tokens, variants: list[Variant]) -> Traces:
    yield plain.saliency, case.prompt, case.answer(), [*map(edges_of, variants)]


def read_effects(case: Tokens, variants: list[Variant]) -> Traces:
    yield from ((plain.effect, case.prompt, variant.answer) for variant in variants)


def read_neurons(case: Tokens, variants: list[Variant]) -> Traces:
    yield plain.firing, case.prompt


def read_states(case: Tokens, variants: list[Variant]) -> Traces:
    for forced in {tuple(variant.answer[:-1]) for variant in variants}:
        targets = [v.answer[-1] for v in variants if tuple(v.answer[:-1]) == forced]
        yield plain.lens, [*case.prompt, *forced], targets


def ablate(case: Tokens, variants: list[Variant]) -> Traces:
    yield plain.score, case.prompt, case.answer(), []
    for variant in variants:
        for _ in variant.windows:
            yield plain.ablate, case.prompt, variant.answer, edges_of(variant), 0


def cut(case: Tokens, variants: list[Variant]) -> Traces:
    yield plain.score, case.prompt, variants[0].answer, []
    for variant in variants:
        edges, head = edges_of(variant), None if variant.heads is None else 0
        for window in variant.windows:
            yield plain.knockout, case.prompt, variant.answer, edges, range(len(window)), head


def hide(case: Tokens, variants: list[Variant]) -> Traces:
    """The first variant hides nothing."""
    return cut(case, variants[1:])


def restore(case: Tokens, variants: list[Variant]) -> Traces:
    """One trace holds all draws of noise."""
    yield plain.states, case.prompt, case.answer(), ["attention", "mlp", "residual"]
    yield plain.patch, case.prompt, case.answer(), "residual", range(0), SAMPLES
    for variant in {(v.component, v.positions[0]): v for v in variants}.values():
        for layers in (range(len(window)) for window in variant.windows):
            yield plain.patch, case.prompt, case.answer(), variant.component, layers, SAMPLES


def patch(case: Tokens, variants: list[Variant]) -> Traces:
    """The donor's states are read once, and both cases score both answers unpatched."""
    donor, (first, second) = case.twin("fake"), (variant.answer for variant in variants[:2])
    yield plain.states, donor.prompt, first, ["attention", "mlp", "residual"]
    for prompt, answer in ((donor.prompt, second), (case.prompt, first), (case.prompt, second)):
        yield plain.score, prompt, answer, []
    for variant in variants:
        for _ in variant.windows:
            yield plain.patch, case.prompt, variant.answer, variant.component, range(1), 0


def respond(case: Tokens, variants: list[Variant]) -> Traces:
    yield plain.respond, case.prompt, works.LONGEST


def silence(case: Tokens, variants: list[Variant]) -> Traces:
    (variant,) = variants
    yield plain.respond_scaled, case.prompt, works.LONGEST, variant.neurons, 0
    for name in {"internal", "external"} & case.answers.keys():
        yield plain.score, case.prompt, case.answers[name], variant.neurons


def turn(case: Tokens, variants: list[Variant]) -> Traces:
    (variant,) = variants
    ((neurons, scale),) = variant.how["neurons"]
    yield plain.respond_scaled, case.prompt, works.LONGEST, neurons, scale


def held_answers(loaded: Loaded, cases: list[Tokens]) -> Comparison:
    """The plain way writes the same responses, and so takes as many steps as each of them needs."""
    cases = [loaded.encoder.encode(case.text) for case in cases]
    for case in cases:
        case.runs = loaded.encoder.runs(case.text, works.LONGEST)
    work, end = works.answers(loaded, cases), loaded.model.line_ends[0]
    written = dict(work.ours(Runner(loaded.model, 0, None)))

    def traces(case: Tokens, variants: list[Variant]) -> Traces:
        tokens = [*written[case.key][()], end][: works.LONGEST]
        yield plain.respond_from, case.prompt, [[token] for token in tokens]

    return Comparison(work, traces)


def comparison(
    loaded: Loaded,
    name: str,
    functions: str,
    cases: list[Tokens],
    experiments: list[ks.Experiment],
    traces: Callable[[Tokens, list[Variant]], Traces],
    **how: Any,
) -> Comparison:
    """For a measurement that works.py lacks. `functions` names the script's own."""
    named = [getattr(script(name), function) for function in functions.split()]
    work = works.work(loaded, cases, experiments, named, lambda _: {}, lambda *_: {}, **how)
    return Comparison(work, traces, named[0])


def comparisons(
    loaded: Loaded, cases: list[Tokens], with_passages: list[Tokens]
) -> dict[str, Callable[[], Comparison]]:
    """By the name of their row. `with_passages` are cases that have several."""

    def chosen(kind: str, condition: str) -> list[Tokens]:
        return [c for c in cases if (c.text.kind, c.text.condition) == (kind, condition)]

    def usual(name: str, make: Callable, traces: Callable, *arguments: Any) -> Callable:
        return lambda: Comparison(make(loaded, *arguments), traces, script(name).variants)

    def other(*arguments: Any, **how: Any) -> Callable[[], Comparison]:
        return partial(comparison, loaded, *arguments, **how)

    def each(table: str, column: str, values: Any, **same: Any) -> list[ks.Experiment]:
        return [ks.Experiment(table, [], **same, **{column: value}) for value in values]

    gold, fakes = chosen("question", "gold")[:MANY], chosen("question", "fake")[:MANY]
    facts, bare_facts = chosen("fact", "gold")[:1], chosen("fact", "closed_book")[:1]
    twins = {fake.key[0]: fake for fake in fakes}
    pairs = [case for case in gold if case.key[0] in twins][:1]
    for case in pairs:
        case.twins = lambda condition, fake=twins[case.key[0]]: fake
    ablations = each("saliency", "flow", script("saliency").FLOWS, method="ablation")
    flows = each("passage_flow", "destination", script("many-passages").DESTINATIONS)
    cuts = each("knockout_passages", "target", ["response"])
    hidden = each("sources", "method", ["hide"])
    heads = each("knockout_heads", "edge", [script("heads").EDGE], target="external")
    scaled = {"how": {"neurons": [([[0]] * loaded.model.layers, 2.0)]}}
    dial = [ks.Experiment("peers", [], scaled, peer="neurons", strength=1.0)]
    grid = product(script("patching").SPANS, script("patching").COMPONENTS)
    patches = [ks.Experiment("patching", [], donor="fake", span=s, component=c) for s, c in grid]
    knockout = partial(usual, "knockout", works.knockout, cut, gold[:FEW])
    tracing = partial(usual, "causal-tracing", works.tracing, restore)

    def dial_work() -> Comparison:
        functions = [*works.functions_of("peers")[:2], lambda *_: [{}]]  # its rows need real text
        how: dict[str, Any] = {"new_tokens": works.LONGEST}
        work = works.work(loaded, gold, dial, functions, lambda _: {}, lambda *_: {}, **how)
        return Comparison(work, turn, functions[0])

    return {
        "01 free": lambda: Comparison(works.answers(loaded, gold), respond),
        "01 held to the passage": partial(held_answers, loaded, gold),
        "02": usual("attention-flow", works.attention_flow, read_attention, gold),
        "03 gradient": usual("saliency", works.saliency, read_gradients, gold),
        "03 ablation": other(
            "saliency", "variants trace_ablation rows", gold[:1], ablations, ablate
        ),
        "04 stages, key>query": knockout("key>query", False),
        "04 windows, key>last": knockout("key>last", True),
        "05 closed book": tracing(bare_facts, 0.1, 1.0),
        "05 with context": tracing(facts, 0.1, 1.0),
        "06": usual("kape", works.kape, read_neurons, gold),
        "07 one setting": usual("deactivate", works.deactivate, silence, gold),
        "08": usual("logit-lens", works.logit_lens, read_states, gold),
        "09 sources": other(
            "sources", "variants trace rows", with_passages[:1], hidden, hide, unchanged=False
        ),
        "13 attention": other(
            "many-passages",
            "flow_variants trace_flow flow_rows",
            with_passages,
            flows,
            read_attention,
            additive=True,
        ),
        "13 knockout": other(
            "many-passages", "cut_variants trace_cut cut_rows", with_passages, cuts, cut
        ),
        "10 knockout": other("heads", "cut_variants trace_cut cut_rows", gold[:1], heads, cut),
        "11 --select effect": other(
            "dial",
            "margin_variants trace_effect",
            fakes,
            each("effect", "tally", ["a"]),
            read_effects,
            additive=True,
            gradients=True,
        ),
        "12": other("patching", "variants trace rows", pairs, patches, patch),
        "15 one setting": dial_work,
    }
