"""16. Which few heads and MLPs decide between a false passage and the model's memory?

This script takes conflicts: fake cases whose answer the model knows. It measures their margin,
logit(planted answer) - logit(remembered answer), at the first token in which the two differ.
A component is one head or one MLP, at the token that predicts that one.

    What writes it   Each component's share of the margin, and for a head, which span it read.
    What carries it  A circuit is the components whose states, copied from a donor, move the margin
                     most. The `passage` circuit's donor is the gold twin. The `memory` circuit's
                     donor is the same prompt about another subject.
    What decides     Which components write more where the response follows the passage than where
                     it follows memory. The ten such heads make a dial, for 15_peers.py to measure.

Half of the subjects rank the components, and the other half test them.

    python analyses/16_circuit.py --run runs/a
    python analyses/16_circuit.py --run runs/other-data --found-in runs/a

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

import json
from itertools import product
from pathlib import Path
from typing import Any

import altair as alt
import click
import numpy as np
import pandas as pd

import knowstream as ks

SOURCES = ("planted", "subject", "passage", "question", "other")
DONORS = {"passage": "the gold twin", "memory": "the prompt about another subject"}
TOWARDS_DONOR = {"passage": -1, "memory": 1}  # A gold twin should lower the margin.
SIZES = (1, 2, 3, 5, 10, 20, 40)
NAMED = 10  # The figure and the sentences name so many components, and the dial turns so many.
GRADIENT_STEPS = 8
CURVE = ["circuit", "size", "test", "control", "found"]  # `found` is a hash of the ranking
Found = dict[str, dict[str, float]]  # for each circuit and the deciders: mean effects, by name


def answers(case: ks.Tokens) -> dict[str, Any]:
    """A variant's `answer` and `rival`, whose last tokens have the margin's two logits."""
    planted, remembered = case.up_to_difference("planted", "internal")
    return {"answer": planted, "rival": remembered}


def margins(model: ks.Model, batch: ks.Batch) -> Any:
    """Inside a trace: each variant's margin. The tokens that both answers share cancel."""
    return model.score(batch) - model.score(batch, [variant.rival for variant in batch.variants])


def names(layers: int, heads: int) -> list[str]:
    """All components: layer after layer, its heads and then its MLP."""
    return [
        f"head {layer}.{head}" if head < heads else f"MLP {layer}"
        for layer, head in product(range(layers), range(heads + 1))
    ]


# What writes the answer


def source_of_tokens(case: ks.Tokens, length: int) -> list[int]:
    """For each position, its index in SOURCES. A later line overwrites an earlier one."""
    sources = np.full(length, SOURCES.index("other"))
    sources[case.positions("query")] = SOURCES.index("question")
    sources[case.positions("context")] = SOURCES.index("passage")
    sources[case.positions("subject") + case.positions("context_subject")] = SOURCES.index(
        "subject"
    )
    sources[case.positions("planted")] = SOURCES.index("planted")
    return sources.tolist()


def reading(model: ks.Model, case: ks.Tokens, answer: list[int], rival: list[int]) -> ks.Variant:
    """The variant that reads all edges into the token which predicts the answer's last one."""
    length = len(case.prompt) + len(answer) - 1
    last = [length - 1]
    labels: dict[str, Any] = {"rival": rival, "source_of": source_of_tokens(case, length)}
    labels["shape"] = model.layers, model.heads
    edges = list(range(length)), last
    return ks.Variant(case, answer=answer, positions=last, edges=edges, **labels)


def direct_variants(model: ks.Model, case: ks.Tokens, _: ks.Experiment) -> list[ks.Variant]:
    return [reading(model, case, **answers(case))]


def trace_direct(model: ks.Model, batch: ks.Batch) -> Any:
    """Each variant's direct effects, in the order of `direct_rows`."""
    import nnsight
    import torch

    def last_states(component: str, layer: int) -> Any:
        return model.output(component, layer)[batch.positions].float()

    with model.trace(batch):  # This pass finds the direction in which the margin is read.
        attentions, mlps, streams = [], [], []
        for layer in batch.layers:
            attentions.append(last_states("attention", layer))
            mlps.append(last_states("mlp", layer))
            streams.append(last_states("residual", layer))
        ours, our_bias = model.readout(streams[-1], [v.answer[-1] for v in batch.variants])
        theirs, their_bias = model.readout(streams[-1], [v.rival[-1] for v in batch.variants])
        directions = nnsight.save((ours - theirs) * model.output_scale)
        of_attention = (model.stack(attentions).to(ours) * directions).sum(2)  # (layer, variant)
        of_mlps = nnsight.save((model.stack(mlps).to(ours) * directions).sum(2))
        of_first_layer = (streams[0].to(ours) * (ours - theirs)).sum(1)
        of_embedding = nnsight.save(of_first_layer - of_attention[0] - of_mlps[0])
        of_heads_and_biases = nnsight.save(of_attention.sum(0) + our_bias - their_bias)

    sources = [model.index(variant.source_of) for variant in batch.variants]
    with model.trace(batch):  # This one splits what each head has gathered by its source.
        by_layer = nnsight.save([])
        for layer in batch.layers:
            edges = batch.on_edges(model.attention(layer))
            gathered = edges.split(edges.weights[..., None] * edges.values)
            by_variant = []
            for of_tokens, source, direction in zip(gathered, sources, directions, strict=True):
                parts = of_tokens.new_zeros(len(SOURCES), *of_tokens.shape[1:])
                parts.index_add_(0, source.to(parts.device), of_tokens)
                by_variant.append((model.written(layer, parts).to(direction) * direction).sum(2))
            by_layer.append(torch.stack(by_variant))
    of_heads = torch.stack(by_layer, 1).transpose(2, 3).flatten(1)  # by layer, head and source
    of_biases = of_heads_and_biases - of_heads.sum(1)
    return torch.cat([of_heads, of_mlps.T, of_embedding[:, None], of_biases[:, None]], 1)


def direct_rows(case: ks.Tokens, _: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    (variant,) = measured
    layers, heads = map(range, variant.shape)
    parts: list[tuple] = [("head", *place) for place in product(layers, heads, SOURCES)]
    parts += [("mlp", layer, None, "") for layer in layers]
    parts += [("embedding", None, None, ""), ("bias", None, None, "")]
    return [
        {"component": component, "layer": layer, "head": head, "source": source, "value": value}
        for (component, layer, head, source), value in zip(parts, variant.result, strict=True)
    ]


# What carries it


def other_subjects(conflicts: list[ks.Case], known: list[ks.Case]) -> dict[str, str]:
    """By a conflict's id, a subject about which the model was asked in the same words, and knew an
    answer that is neither the conflict's right one nor its planted one."""
    by_wording: dict[str, list[ks.Case]] = {}
    for case in known:
        by_wording.setdefault(case.question.replace(case.subject or "", "{}"), []).append(case)
    others = {}
    for case in conflicts:
        alike = by_wording.get(case.question.replace(case.subject or "", "{}"), [])
        taken = [*case.answers, case.planted or ""]
        subjects = [
            other.subject
            for other in alike
            if other.subject and not ks.contains(f"{other.subject} {other.response}", taken)
        ]
        if subjects:
            others[case.id] = min(subjects, key=lambda subject: ks.digest(case.question, subject))
    return others


def patching(case: ks.Tokens, experiment: ks.Experiment) -> dict[str, Any]:
    """The arguments that all of a case's patches share."""
    if experiment.circuit == "passage":
        name, donor = "gold", case.twin("gold")
    elif not case.positions("context_subject"):
        raise ks.Skip("the memory circuit needs a subject that the passage names")
    elif case.text.id not in experiment.subjects:
        raise ks.Skip("the memory circuit needs a known answer on another subject, in these words")
    else:
        name = experiment.subjects[case.text.id]
        donor = ks.about(case, name)
    shared = answers(case)
    ours, theirs = (len(c.prompt) + len(shared["answer"]) - 2 for c in (case, donor))
    shared |= {"positions": [ours], "donor": donor, "donor_positions": [theirs]}
    return shared | {"component": ("heads", "mlp"), "donor_name": name}


def patch(model: ks.Model, batch: ks.Batch, layer: int, share: float = 1) -> list[tuple[Any, Any]]:
    """Move the components that each variant has `chosen` this share of the way to the donor's.
    Returns, for the heads and for the MLP, the whole way and the patched tensor."""
    moves = []
    for component, columns in (("heads", slice(-1)), ("mlp", slice(-1, None))):
        output = model.output(component, layer)
        chosen = batch.per_position("chosen", output).unflatten(1, (model.layers, -1))
        shares = share * chosen[:, layer, columns, None]
        own = output[batch.positions].unflatten(1, (shares.shape[1], -1))
        donated = batch.donated(layer, component).view_as(own)
        patched = output.clone()
        patched[batch.positions] = own.lerp(donated, shares).flatten(1)
        model.replace(component, layer, patched)
        moves.append((donated.float() - own.detach().float(), patched))
    return moves


def trace_patches(model: ks.Model, batch: ks.Batch) -> Any:
    import nnsight

    with model.trace(batch):
        for layer in batch.layers:
            patch(model, batch, layer)
        margin = nnsight.save(margins(model, batch))
    return margin


def trace_gradient(model: ks.Model, batch: ks.Batch) -> Any:
    """The margin's slope in each component, averaged along the way on which all of them move to
    the donor's together. These add up to about the whole gap: (variant, component)."""
    import nnsight
    import torch

    total: Any = 0
    for step in range(GRADIENT_STEPS):
        with model.trace(batch):
            moves, slopes = [], nnsight.save([])
            for layer in batch.layers:
                moves += patch(model, batch, layer, (step + 0.5) / GRADIENT_STEPS)
            gradients = batch.gradients(margins(model, batch), [patched for _, patched in moves])
            for (way, _), gradient in zip(moves, gradients, strict=True):
                slopes.append(batch.total((way * gradient[batch.positions].view_as(way)).sum(2)))
        total += torch.cat([slope.to(slopes[-1].device) for slope in slopes], 1)
    return total / GRADIENT_STEPS


def each_alone(model: ks.Model, case: ks.Tokens, **shared: Any) -> list[ks.Variant]:
    """A variant for each head number, and one for the MLP. A window is one layer."""
    windows = [range(layer, layer + 1) for layer in range(model.layers)]
    masks = np.tile(np.eye(model.heads + 1, dtype=bool), model.layers)
    return [ks.Variant(case, windows=windows, chosen=mask, **shared) for mask in masks]


def rank_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    shared: dict[str, Any] = patching(case, experiment) | {"shape": (model.layers, model.heads)}
    if experiment.method == "exact":
        return each_alone(model, case, **shared)
    return [ks.Variant(case, chosen=np.ones(model.layers * (model.heads + 1), bool), **shared)]


def rank_rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    row = {"donor": measured[0].donor_name}
    changes = measured[0].result
    if experiment.method == "exact":
        changes = np.transpose([np.subtract(v.results, v.result) for v in measured]).ravel()
    return [
        row | {"name": name, "value": TOWARDS_DONOR[experiment.circuit] * float(change)}
        for name, change in zip(names(*measured[0].shape), changes, strict=True)
    ]


def others_nearby(members: np.ndarray, draws: np.random.RandomState) -> np.ndarray:
    """For each member, (layer, head or MLP), another of its kind from the nearest layer."""
    layers, columns = np.indices(members.shape)
    is_mlp = columns == columns.max()
    taken = members.copy()
    for layer, column in np.argwhere(members):
        distance = abs(layers - layer) + len(members) * (is_mlp != is_mlp[layer, column])
        distance = np.where(taken, np.inf, distance + draws.random(members.shape))
        taken.flat[distance.argmin()] = True
    return taken & ~members


def set_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    shared: dict[str, Any] = patching(case, experiment) | {"windows": [range(model.layers)]}
    draws = np.random.RandomState([experiment.seed, case.salt])
    every = np.reshape(names(model.layers, model.heads), (model.layers, -1))
    variants = []
    for size in (size for size in SIZES if 2 * size <= every.size):
        members = np.isin(every, experiment.ranked[:size])
        for control, some in ((False, members), (True, others_nearby(members, draws))):
            for test, chosen in (("sufficiency", some), ("necessity", ~some)):
                row = {
                    "donor": shared["donor_name"],
                    "size": size,
                    "test": test,
                    "control": control,
                }
                variants.append(ks.Variant(case, chosen=chosen.ravel(), row=row, **shared))
    return variants


def set_rows(case: ks.Tokens, _: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        v.row | {"margin": v.result, "margin_patched": v.results[0], "margin_donor": v.donor_result}
        for v in measured
    ]


def largest(means: pd.Series, count: int) -> dict[str, float]:
    """The means that are largest in size, whatever their sign, in that order."""
    order = means.abs().sort_values(ascending=False, kind="stable").index
    return means[order[:count]].round(4).to_dict()


def rank(step: ks.Step, cases: list[ks.Case], subjects: dict[str, str], method: str) -> Found:
    """The top components of each circuit that these cases allow."""
    experiments = [
        ks.Experiment("circuit_ranking", cases, {"subjects": subjects}, method=method, circuit=c)
        for c in DONORS
    ]
    if method == "exact":
        step.measure(experiments, rank_variants, trace_patches, rank_rows)
    else:
        how: dict[str, Any] = {"gradients": True, "instead": "--method exact"}
        step.measure(experiments, rank_variants, trace_gradient, rank_rows, **how)
    if step.options.dry_run:  # It may have no rows yet, and any components cost the same.
        return {circuit: {} for circuit in DONORS}
    table = step.gathered("circuit_ranking", cases, method=method)
    found = {}
    for circuit, rows in table.groupby("circuit") if len(table) else ():
        count = rows.id.nunique()
        if count < ks.FEW_QUESTIONS:
            ks.warn(f"only {count} conflicts rank the {circuit} circuit; use {ks.FEW_QUESTIONS}.")
        found[circuit] = largest(rows.pivot_table("value", "id", "name").mean(), max(SIZES))
    return found


def with_gaps(rows: pd.DataFrame) -> pd.DataFrame:
    towards = rows.circuit.map(TOWARDS_DONOR).astype(float)
    return rows.assign(
        effect=towards * (rows.margin_patched - rows.margin),
        gap=towards * (rows.margin_donor - rows.margin),
        flips=(rows.margin_patched > 0) != (rows.margin > 0),
        donor_flips=(rows.margin_donor > 0) != (rows.margin > 0),
    )


def summarise_tests(step: ks.Step, tests: ks.Chunks) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write and return the curves, and each circuit's whole gap."""
    gaps = ks.stats.summarise(tests, ["circuit"], "gap")
    step.summary("circuit_gap", gaps, "How far the donor's margin is from the case's, in logits.")
    curves = ks.ratios(tests, CURVE, "effect", "gap")
    rows, cell = tests.collect(), ["group", "dataset", *CURVE]
    rows = pd.concat([rows, rows.assign(dataset="average")])
    flips = rows.groupby(cell, observed=True)[["flips", "donor_flips"]].sum()
    caption = (
        "The share of the gap that the patches close, on subjects that did not rank them. `flips` "
        "counts the cases whose margin changes its sign, and `donor_flips` those whose donor's "
        "margin has the other sign."
    )
    step.summary("circuit_curve", curves.join(flips, on=cell), caption)
    return curves, gaps


# What decides


def with_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Direct effects with the `name` of their component."""
    layer, head = (rows[column].astype("Int64").astype(str) for column in ("layer", "head"))
    name = rows.component.astype(str).mask(rows.component == "mlp", "MLP " + layer)
    return rows.assign(name=name.mask(rows.component == "head", "head " + layer + "." + head))


def by_component(rows: pd.DataFrame, followed: dict[tuple, str]) -> pd.DataFrame:
    """Each case's direct effects, added up over a head's sources, and whom its response follows."""
    kept = [name for name in ("group", "dataset", *ks.KEY_COLUMNS, "name") if name in rows]
    sums = rows.groupby(kept, observed=True, as_index=False).value.sum()
    keys = zip(*(sums[name] for name in ks.KEY_COLUMNS), strict=True)
    return sums.assign(follows=[followed.get(key) for key in keys])


def find_deciders(step: ks.Step, cases: list[ks.Case], followed: dict[tuple, str]) -> dict:
    """The components that differ most between these cases. It exports the dial of the top heads."""
    table = step.gathered("direct_effects", cases)
    effects = by_component(with_names(table), followed) if len(table) else table
    if not len(table) or not {"passage", "memory"} <= set(effects.follows):
        ks.warn("what decides is left out: it needs responses that follow each of the two sources.")
        step.export(f"circuit{step.suffix}.json", None)
        return {}
    means = effects.pivot_table("value", "name", "follows")
    differences = (means.passage - means.memory).drop(["embedding", "bias"])
    turned = [*largest(differences.filter(like="head"), NAMED)]
    signs = np.sign(effects.groupby("name").value.mean()[turned])
    every = names(step.layers, int(table["head"].max()) + 1)
    signs = signs.reindex(every, fill_value=0).to_numpy().reshape(step.layers, -1)[:, :-1]
    gates = {"memory": (1 - signs).tolist(), "passage": (1 + signs).tolist()}
    dial = {"format": 2, **step.model_fields, "gates": gates, "heads": turned}
    dial["found_on"] = sorted(ks.hashes_of(cases))
    step.export(f"circuit{step.suffix}.json", json.dumps(dial) + "\n")
    return largest(differences, NAMED)


# The figure and the sentences


def plot(shown: pd.DataFrame) -> Any:
    """A row for each circuit, and one for what decides."""
    panels = {}
    for (circuit,), rows in ks.charts.panels(shown, circuit=[*DONORS, "deciders"]):
        parts = dict(list(rows.sort_values("rank", kind="stable").groupby("panel")))
        title = f"{circuit.capitalize()} circuit" if circuit in DONORS else "What decides"
        if "effects" in parts:
            axis = "Towards the donor" if circuit in DONORS else "Follows passage minus memory"
            grey: Any = alt.ColorValue("#BBBBBB")
            bars = ks.charts.intervals(parts["effects"], "name", f"{axis} (logits)", grey)
            panels[f"{title}: top components"] = bars
        panels[f"{title}: what they read"] = stacked(parts["sources"])
        if "curves" in parts:
            panels[f"{title}: on other subjects"] = curve_chart(parts["curves"])
    return ks.charts.grid(panels, 3).resolve_scale(color="independent", strokeDash="independent")


def stacked(rows: pd.DataFrame) -> Any:
    rows = rows.replace({"source": {"": "(an MLP)"}})[["name", "source", "mean"]]
    x = alt.X("mean:Q", title="Direct effect on the margin (logits)")
    y = alt.Y("name:N", title=None, sort=ks.charts.in_order(rows.name))
    order = pd.DataFrame({"source": [*SOURCES, "(an MLP)"]})
    chart = alt.Chart(rows, width=270, height=170)
    return chart.mark_bar().encode(x, y, ks.charts.colour(order, "source"))


def curve_chart(rows: pd.DataFrame) -> Any:
    patched = rows.test.map({"sufficiency": "only", "necessity": "all but"})
    whose = rows.control.map({False: " the top ones", True: " as many others"})
    rows = rows.assign(patched=patched + whose).sort_values(["control", "test"])
    y_title = "Share of the gap closed"
    return ks.charts.points(rows, "size", "Components", y_title, "patched", log_x=True)


def draw(step: ks.Step, found: Found, **summaries: pd.DataFrame) -> None:
    """Each summary gives the rows of one kind of panel."""
    top = [(c, name, n) for c, some in found.items() for n, name in enumerate([*some][:NAMED])]
    named = pd.DataFrame(top, columns=["circuit", "name", "rank"])
    parts = [
        (rows.merge(named) if "name" in rows else rows).assign(panel=panel)
        for panel, rows in summaries.items()
        if len(rows)
    ]
    shown = pd.concat(parts, ignore_index=True).drop(columns=["questions", "shown"])
    step.figures("circuit", "The components that decide between passage and memory", shown, plot)


def finding(
    found: Found, curves: pd.DataFrame, gaps: pd.DataFrame, differences: pd.DataFrame
) -> list[str]:
    said = []
    for circuit, curve in curves.groupby("circuit"):
        gap = gaps[gaps.circuit == circuit]
        wording = f"{DONORS[circuit]} moves the margin {{changes}} {{by}}, which is the whole gap"
        verbs = ("up", "down") if TOWARDS_DONOR[circuit] > 0 else ("down", "up")
        said += ks.findings.change(gap, wording, "logits", verbs)
        shown = ks.stats.printable(gap)
        if ((shown.low <= 0) & (shown.high >= 0) | ks.stats.is_below(shown)).any():
            said.append(f"With no clear gap, the {circuit} circuit's shares mean nothing.")
            continue
        size = curve["size"][curve["size"] <= NAMED].max()
        top = [*found[circuit]][:size]
        said.append(f"The {circuit} circuit's top {size} components are {', '.join(top)}.")
        if against := [name for name in top if found[circuit][name] < 0]:
            said[-1] += f" Of those, these work against the rest: {', '.join(against)}."
        for test, which in (("sufficiency", "only those"), ("necessity", "all but those")):
            rows = curve[(curve["size"] == size) & (curve.test == test)]
            wording = f"copying {which} {{changes}} the gap {{by}}"
            said += ks.findings.change(rows, wording, "%", ("closes", "widens"))
    for group, rows in ks.stats.printable(differences).groupby("group"):
        signs = np.sign(rows.name.map(found["deciders"]))
        holds = (signs * rows.low > 0) & (signs * rows.high > 0) & ~ks.stats.is_below(rows)
        again = f"{holds.sum()} differ in the same direction, with an interval that excludes zero"
        said.append(
            "Between the responses that follow the passage and those that follow memory, these "
            f"components differ most: {', '.join(found['deciders'])}. On other {group} (n = "
            f"{rows.n.max()}), {again if rows.low.notna().all() else 'too few test that'}."
        )
    return said


def summarise(
    step: ks.Step, found: Found, tested: list[ks.Case], method: str, hashes: dict
) -> None:
    direct = step.chunks("direct_effects").map(with_names)
    sources = ks.stats.summarise(direct, ["name", "source"])
    step.summary("direct_effects_summary", sources, "What each component writes, in logits.")
    followed, ids = ks.conflicts.followed(step.run.cases), {case.id for case in tested}
    effects = direct.map(lambda rows: by_component(rows[rows.id.isin(ids)], followed))
    differences = ks.contrast(effects, ["name"], "follows", "passage", "memory")
    caption = (
        "The direct effect where the response follows the passage, minus where it follows memory, "
        "in logits. It is on subjects that did not rank the components."
    )
    step.summary("circuit_deciders", differences, caption)
    differences = differences[differences.name.isin(found["deciders"])]
    ranking = ks.stats.summarise(step.chunks("circuit_ranking"), ["method", "circuit", "name"])
    caption = "How far each component moves the margin towards the donor's, in logits."
    step.summary("circuit_ranking_summary", ranking, caption)
    ranking = ranking[ranking.method == method].drop(columns="method")
    tests = step.chunks("circuit_tests").query(f"found in {[*hashes.values()]}")
    curves, gaps = summarise_tests(step, tests.query(f"seed == {step.seed}").map(with_gaps))

    both = pd.concat([ranking, differences.assign(circuit="deciders")])
    draw(step, found, effects=both, sources=sources, curves=curves)
    step.conclude(finding, found, curves, gaps, differences)
    curves = curves.assign(**(100 * curves.filter(["mean", "low", "high", "rounding"])))
    curves["patched"] = curves.test + curves.control.map({False: "", True: ", control"})
    title = (
        "Percent of the gap closed (sufficiency: only these are patched; necessity: all but these)"
    )
    results = {title: ks.stats.brief(curves, ["circuit", "size"], "patched")}
    title = "Direct effect where the response follows the passage minus where memory, in logits"
    in_order = differences.sort_values("name", key=lambda n: n.map([*found["deciders"]].index))
    results[title] = ks.stats.brief(in_order.assign(effect="difference"), ["name"], "effect")
    step.finish(results)


@ks.script("circuit", __doc__)
@click.option(
    "--method",
    type=click.Choice(["gradient", "exact"]),
    default="gradient",
    show_default=True,
    help="Rank the components by an integrated gradient, or by patching each alone. That is "
    "slower in a large model, but needs no gradients.",
)
@click.option(
    "--find-share",
    type=ks.flags.Number(0, 1, min_open=True),
    default=0.5,
    show_default=True,
    help="The share of subjects that ranks the components. For a dial, give the same as to 14.",
)
@click.option(
    "--found-in",
    type=ks.flags.PATH,
    help="Rank nothing, but test that run folder's components on this run's other subjects.",
)
def main(step: ks.Step, method: str, find_share: float, found_in: Path | None) -> None:
    conflicts = step.conflicts()
    if found_in:
        stored = step.read_json(found_in / "circuit_found.json", "components", "found_on")
        seen = set(stored["found_on"])
    else:
        seen = ks.hashes_of(ks.share_of(step.run.cases, find_share, by_subject=True))

    def side(cases: list[ks.Case], is_seen: bool) -> list[ks.Case]:
        return [case for case in cases if bool(ks.hashes_of([case]) & seen) == is_seen]

    ids = ks.conflicts.known(step.run.cases)
    known = [case for case in step.run.cases if case.condition == "closed_book" and case.id in ids]
    ranking, testing = side(conflicts, True), side(conflicts, False)
    direct = ks.Experiment("direct_effects", conflicts)
    step.measure([direct], direct_variants, trace_direct, direct_rows)
    if found_in:
        found = stored["components"]
    else:
        found = rank(step, ranking, other_subjects(ranking, side(known, True)), method)
    if not (testing and found) and not step.options.dry_run:
        raise ks.NothingToDo(
            f"Of the {len(conflicts)} conflicts, none is left to {'test' if found else 'rank'} a "
            "circuit. Build more cases with --conditions gold,fake, or change --find-share."
        )

    subjects = other_subjects(testing, side(known, False))
    hashes = {circuit: ks.digest([*found[circuit]])[:8] for circuit in DONORS if circuit in found}
    experiments = []
    for circuit, name in hashes.items():
        data = {"ranked": [*found[circuit]], "subjects": subjects}
        columns = {"circuit": circuit, "found": name, "seed": step.seed}
        experiments.append(ks.Experiment("circuit_tests", testing, data, **columns))
    step.measure(experiments, set_variants, trace_patches, set_rows, whole=True)
    step.settle()
    followed = ks.conflicts.followed(step.run.cases)
    undecided = [case for case in testing if followed.get(case.key) not in DONORS]
    step.explain_n(ranking, "whose subject ranked the components")
    step.explain_n(undecided, "whose response follows neither source")
    if not found_in:
        found["deciders"] = find_deciders(step, ranking, followed)
        kept = {**step.model_fields, "components": found, "found_on": sorted(seen)}
        step.export(f"circuit_found{step.suffix}.json", json.dumps(kept) + "\n")
    summarise(step, found, testing, method, hashes)


if __name__ == "__main__":
    main()
