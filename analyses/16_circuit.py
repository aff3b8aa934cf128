"""16. Which few heads and MLPs decide between a false passage and the model's memory?

This script takes conflicts: fake cases whose answer the model knows. It measures their margin,
logit(planted answer) - logit(remembered answer), at the first token in which the two differ.
A component is one head or one MLP, at the position from which the model predicts that token.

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
    """Inside a trace: each variant's margin."""
    return model.margins(batch, [variant.rival[-1] for variant in batch.variants])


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
    subject = case.positions("subject") + case.positions("context_subject")
    sources[subject] = SOURCES.index("subject")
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


def measure_ranking(step: ks.Step, cases: list[ks.Case], data: dict, method: str) -> None:
    experiments = [
        ks.Experiment("circuit_ranking", cases, data, method=method, circuit=c) for c in DONORS
    ]
    if method == "exact":
        step.measure(experiments, rank_variants, trace_patches, rank_rows)
    else:
        how: dict[str, Any] = {"gradients": True, "instead": "--method exact"}
        step.measure(experiments, rank_variants, trace_gradient, rank_rows, **how)


def find_circuits(table: pd.DataFrame) -> Found:
    """The top components of each circuit that has rows in the ranking's table."""
    found = {}
    for circuit, rows in table.groupby("circuit") if len(table) else ():
        count = rows.id.nunique()
        if count < ks.FEW_QUESTIONS:
            ks.warn(
                f"the {circuit} circuit is ranked on n = {count}. Build more cases, until it has "
                f"{ks.FEW_QUESTIONS} conflicts or more."
            )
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
    """Write the curves and the gaps. Returns both, but only the curves that have a clear gap."""
    gaps = ks.stats.summarise(tests, ["circuit"], "gap")
    step.summary("circuit_gap", gaps, "How far the donor's margin is from the case's, in logits.")
    rows, cell = tests.collect(), ["group", "dataset", *CURVE]
    rows = pd.concat([rows, rows.assign(dataset="average")])
    flips = rows.groupby(cell, observed=True)[["flips", "donor_flips"]].sum()
    curves = ks.ratios(tests, CURVE, "effect", "gap").join(flips, on=cell)
    caption = (
        "The share of the gap that the patches close, on subjects that did not rank them. `flips` "
        "counts the cases whose margin changes its sign, and `donor_flips` those whose donor's "
        "margin has the other sign."
    )
    step.summary("circuit_curve", curves, caption)
    shown = ks.stats.headline(gaps)
    clear = shown[(shown.low > 0) & ~ks.stats.is_below(shown)]
    return curves.merge(clear[["group", "circuit"]]), gaps


# What decides


def with_labels(rows: pd.DataFrame, followed: dict[tuple, str]) -> pd.DataFrame:
    """Direct effects with the `name` of their component, and whom their response `follows`."""
    layer, head = (rows[column].astype("Int64").astype(str) for column in ("layer", "head"))
    name = rows.component.astype(str).mask(rows.component == "mlp", "MLP " + layer)
    name = name.mask(rows.component == "head", "head " + layer + "." + head)
    keys = zip(*(rows[column] for column in ks.KEY_COLUMNS), strict=True)
    return rows.assign(name=name, follows=[followed.get(key, "") for key in keys])


def by_component(rows: pd.DataFrame) -> pd.DataFrame:
    """Each case's direct effects, added up over a head's sources."""
    kept = [name for name in ("group", "dataset", *ks.KEY_COLUMNS) if name in rows]
    return rows.groupby([*kept, "follows", "name"], observed=True, as_index=False).value.sum()


def find_deciders(step: ks.Step, cases: list[ks.Case], followed: dict[tuple, str]) -> dict:
    """The components that differ most between these cases. It exports the dial of the top heads."""
    table = with_labels(step.gathered("direct_effects", cases), followed)
    if not {"passage", "memory"} <= set(table.follows):
        ks.warn("what decides is left out: it needs responses that follow each of the two sources.")
        step.export(f"circuit{step.suffix}.json", None)
        return {}
    means = by_component(table).pivot_table("value", "name", "follows").drop(["embedding", "bias"])
    differences = means.passage - means.memory
    turned = [*largest(differences.filter(like="head"), NAMED)]
    every = names(step.layers, int(table["head"].max()) + 1)
    signs = np.sign(means.loc[turned]).reindex(every, fill_value=0)
    # Towards memory, the responses that follow the passage have to change, and the reverse.
    ends = {"memory": 1 - signs.passage, "passage": 1 + signs.memory}
    gates = {end: np.reshape([*of], (step.layers, -1))[:, :-1].tolist() for end, of in ends.items()}
    dial = {"format": 2, **step.model_fields, "gates": gates, "heads": turned}
    dial["found_on"] = sorted(ks.hashes_of(cases))
    step.export(f"circuit{step.suffix}.json", json.dumps(dial) + "\n")
    return largest(differences, NAMED)


def summarise_deciders(step: ks.Step, direct: ks.Chunks, top: list[str]) -> list[pd.DataFrame]:
    """Write all components' differences. Returns the `top` ones', whole and by source."""
    sides = "follows", "passage", "memory"
    differences = ks.contrast(direct.map(by_component), ["name"], *sides)
    caption = (
        "The direct effect where the response follows the passage, minus where it follows memory, "
        "in logits. It is on subjects that did not rank the components."
    )
    step.summary("circuit_deciders", differences, caption)
    by_source = ks.contrast(direct.query(f"name in {top}"), ["name", "source"], *sides)
    differences = differences[differences.name.isin(top)]
    differences = differences.sort_values("name", key=lambda column: column.map(top.index))
    return [table.assign(circuit="deciders") for table in (differences, by_source)]


# The figure and the sentences


def plot(shown: pd.DataFrame) -> Any:
    """A row for each circuit, and one for what decides."""
    rows_of_panels = []
    for (circuit,), rows in ks.charts.panels(shown, circuit=[*DONORS, "deciders"]):
        parts = dict(list(rows.sort_values("rank", kind="stable").groupby("panel")))
        is_circuit = circuit in DONORS
        difference = "Follows the passage minus follows memory (logits)"
        charts = {}
        if "effects" in parts:
            title = f"The {circuit} circuit, where it was ranked" if is_circuit else "What decides"
            x_title = "Effect towards the donor (logits)" if is_circuit else difference
            grey: Any = alt.ColorValue("#BBBBBB")
            charts[title] = ks.charts.intervals(parts["effects"], "name", x_title, grey)
        if "sources" in parts:
            title = f"What the {circuit} circuit reads" if is_circuit else "The same, by source"
            x_title = "Direct effect on the margin (logits)" if is_circuit else difference
            charts[title] = stacked(parts["sources"], x_title)
        if "curves" in parts:
            charts["Its test, on other subjects"] = curve_chart(parts["curves"])
        rows_of_panels.append(ks.charts.grid(charts, 3).resolve_scale(color="independent"))
    return alt.vconcat(*rows_of_panels, spacing=22).resolve_scale(color="independent")


def stacked(rows: pd.DataFrame, x_title: str) -> Any:
    labels = {"passage": "rest of the passage", "question": "rest of the question", "": "(an MLP)"}
    rows = rows[["name", "source", "mean"]].replace({"source": labels}).astype({"mean": float})
    y = alt.Y("name:N", title=None, sort=ks.charts.in_order(rows.name))
    shade = ks.charts.colour(pd.DataFrame({"source": [*SOURCES, ""]}).replace(labels), "source")
    bars = alt.Chart(rows, width=270, height=170).mark_bar()
    return bars.encode(alt.X("mean:Q", title=x_title), y, shade)


def curve_chart(rows: pd.DataFrame) -> Any:
    which = rows.test.map({"sufficiency": "only", "necessity": "all but"})
    whose = rows.control.map({False: " the top ones", True: " as many others"})
    rows = rows.assign(copied=which + whose).sort_values(["control", "test"])
    y_title = "Share of the gap closed"
    return ks.charts.points(rows, "size", "Components", y_title, "copied", log_x=True)


def draw(step: ks.Step, found: Found, **panels: list[pd.DataFrame]) -> None:
    """Each kind of panel gets the rows of some summaries, as far as they are of top components."""
    top = [(c, name, n) for c, some in found.items() for n, name in enumerate([*some][:NAMED])]
    named = pd.DataFrame(top, columns=["circuit", "name", "rank"])
    parts = [
        (rows.merge(named) if "name" in rows else rows).assign(panel=panel)
        for panel, summaries in panels.items()
        for rows in filter(len, summaries)
    ]
    shown = pd.concat(parts, ignore_index=True)
    shown = shown.drop(columns=["questions", "shown", "flips", "donor_flips"], errors="ignore")
    step.figures("circuit", "The components that decide between passage and memory", shown, plot)


def circuit_finding(circuit: str, top: dict, curves: pd.DataFrame, gaps: pd.DataFrame) -> list[str]:
    wording = f"{DONORS[circuit]} has a margin that is {{changes}} {{by}} (the gap)"
    verbs = ("higher", "lower") if TOWARDS_DONOR[circuit] > 0 else ("lower", "higher")
    said = ks.findings.change(gaps[gaps.circuit == circuit], wording, "logits", verbs)
    curve = curves[(curves.circuit == circuit) & (curves["size"] <= NAMED)]
    if curve.empty:
        lack = f"These cases do not show that the donor's margin is {verbs[0]}"
        return [*said, f"{lack}, so the {circuit} circuit gets no share of the gap."]
    curve = curve[curve["size"] == curve["size"].max()]
    members = [*top][: curve["size"].max()]
    said.append(f"The {circuit} circuit's top components are {', '.join(members)}.")
    if against := [name for name in members if top[name] < 0]:
        said[-1] += f" Of those, these work against the rest: {', '.join(against)}."
    for test, which in (("sufficiency", "only those"), ("necessity", "all components but those")):
        wording = f"copying {which} from the donor {{changes}} the gap {{by}}"
        rows = curve[curve.test == test].drop(columns=["flips", "donor_flips"])
        said += ks.findings.change(rows, wording, "%", ("closes", "widens"))
    alone = curve.query("test == 'sufficiency' and not control and dataset != 'average'")
    flips = alone[["flips", "donor_flips"]].sum()
    said.append(
        f"Copying only those turns the margin's sign in {flips.flips} cases. The donor has the "
        f"other sign in {flips.donor_flips}."
    )
    return said


def finding(
    found: Found, curves: pd.DataFrame, gaps: pd.DataFrame, deciders: pd.DataFrame
) -> list[str]:
    said = []
    for circuit in (circuit for circuit in DONORS if circuit in set(gaps.circuit)):
        said += circuit_finding(circuit, found[circuit], curves, gaps)
    for group, rows in ks.stats.printable(deciders).groupby("group"):
        signs = np.sign(rows.name.map(found["deciders"]))
        holds = (signs * rows.low > 0) & (signs * rows.high > 0) & ~ks.stats.is_below(rows)
        again = f"{holds.sum()} of them differ in the same way, with an interval that excludes zero"
        if rows.low.isna().any():
            again = "there are too few responses to test that"
        said.append(
            "Between the responses that follow the passage and those that follow memory, these "
            f"components differ most: {', '.join(found['deciders'])}. Among other {group} (n = "
            f"{rows.n.max()}), {again}."
        )
    return said


def summarise(step: ks.Step, found: Found, tested: set[str], method: str | None) -> None:
    """`tested` has the ids that did not rank. Without a `method`, another run has ranked."""

    def side(table: ks.Chunks, is_tested: bool) -> ks.Chunks:
        return table.map(lambda rows: rows[rows.id.isin(tested) == is_tested])

    followed = ks.conflicts.followed(step.run.cases)
    direct = step.chunks("direct_effects").map(lambda rows: with_labels(rows, followed))
    sources = ks.stats.summarise(direct, ["name", "source"])
    step.summary("direct_effects_summary", sources, "What each component writes, in logits.")
    deciders, by_source = summarise_deciders(step, side(direct, True), [*found["deciders"]])
    ranking = pd.DataFrame()
    if method:
        rows = side(step.chunks("circuit_ranking"), False).query(f"method == '{method}'")
        ranking = ks.stats.summarise(rows, ["method", "circuit", "name"])
        caption = "How far each component moves the margin towards the donor's, in logits."
        step.summary("circuit_ranking_summary", ranking, caption)
    current = f"found in {[*map(hash_of, found.values())]} and seed == {step.seed}"
    tests = side(step.chunks("circuit_tests"), True).query(current).map(with_gaps)
    curves, gaps = summarise_tests(step, tests)

    read = [sources.assign(circuit=circuit) for circuit in DONORS]
    draw(step, found, effects=[ranking, deciders], sources=[*read, by_source], curves=[curves])
    step.conclude(finding, found, curves, gaps, deciders)
    curves = curves.drop(columns=["flips", "donor_flips"])
    curves = curves.assign(**(100 * curves.filter(["mean", "low", "high", "rounding"])))
    curves["copied"] = curves.test + curves.control.map({False: "", True: ", control"})
    of_curves = (
        "Percent of the gap that is closed. Sufficiency copies only the top components, and should "
        "be high.\nNecessity copies all but those, and should be low. A control takes as many "
        "other components"
    )
    of_deciders = "Direct effect where the response follows the passage minus memory, in logits"
    deciders = deciders.assign(effect="difference")
    results = {of_curves: ks.stats.brief(curves, ["circuit", "size"], "copied")}
    step.finish(results | {of_deciders: ks.stats.brief(deciders, ["name"], "effect")})


def hash_of(top: dict[str, float]) -> str:
    return ks.digest([*top])[:8]


def read_found(step: ks.Step, run: Path) -> dict[str, Any]:
    """With --as, that run's file of the same version goes first."""
    file = run / f"circuit_found{step.suffix}.json"
    file = file if file.is_file() else run / "circuit_found.json"
    if not file.is_file():
        raise ks.UserError(f"{run} has no circuit_found.json. Run 16_circuit.py there first.")
    click.echo(f"The components are those of {file}.")
    return step.read_json(file, "components", "found_on")


@ks.script("circuit", __doc__)
@click.option(
    "--method",
    type=click.Choice(["gradient", "exact"]),
    help="Rank the components by an integrated gradient, or by patching each alone. That is "
    "slower in a large model, but needs no gradients. [default: gradient]",
)
@click.option(
    "--find-share",
    type=ks.flags.Number(0, 1, min_open=True),
    help="The share of subjects that ranks the components. For a dial, give the same as to 14. "
    "To try a second share in one run, add --as NAME. [default: 0.5]",
)
@click.option(
    "--found-in",
    type=ks.flags.PATH,
    help="Rank nothing, but test that run folder's components on this run's other subjects.",
)
def main(
    step: ks.Step, method: str | None, find_share: float | None, found_in: Path | None
) -> None:
    if found_in and (method or find_share):
        raise ks.UserError("--found-in ranks nothing. Leave --method and --find-share out.")
    conflicts = step.conflicts()
    if found_in:
        stored = read_found(step, found_in)
        found, seen = stored["components"], set(stored["found_on"])
    else:
        seen = ks.hashes_of(ks.share_of(step.run.cases, find_share or 0.5, by_subject=True))
    tested = {case.id for case in step.run.cases if not ks.hashes_of([case]) & seen}
    ranking = [case for case in conflicts if case.id not in tested]
    testing = [case for case in conflicts if case.id in tested]
    ids = ks.conflicts.known(step.run.cases)
    known = [case for case in step.run.cases if case.condition == "closed_book" and case.id in ids]
    subjects = other_subjects(ranking, [case for case in known if case.id not in tested])
    subjects |= other_subjects(testing, [case for case in known if case.id in tested])
    # Like any summary, the ranking takes all stored rows, also after a smaller --limit.
    kinds = {case.kind for case in conflicts}
    ranked_on = [case for case in step.run.cases if case.id not in tested and case.kind in kinds]

    direct = ks.Experiment("direct_effects", conflicts)
    step.measure([direct], direct_variants, trace_direct, direct_rows)
    if not found_in:
        method = method or "gradient"
        measure_ranking(step, ranking, {"subjects": subjects}, method)
        found = find_circuits(step.gathered("circuit_ranking", ranked_on, method=method))
    if step.options.dry_run:  # It may have no ranking yet, and any components cost the same.
        found = found or {circuit: {} for circuit in DONORS}
    elif not testing or not found:
        raise ks.NothingToDo(
            f"Of the {len(conflicts)} conflicts, none is left to {'test' if found else 'rank'} a "
            "circuit. Build more cases with --conditions gold,fake, or change --find-share."
        )
    experiments = []
    for circuit in (circuit for circuit in DONORS if circuit in found):
        data = {"ranked": [*found[circuit]], "subjects": subjects}
        columns = {"circuit": circuit, "found": hash_of(found[circuit]), "seed": step.seed}
        experiments.append(ks.Experiment("circuit_tests", testing, data, **columns))
    step.measure(experiments, set_variants, trace_patches, set_rows, whole=True)
    step.settle()

    followed = ks.conflicts.followed(step.run.cases)
    undecided = [case for case in testing if followed.get(case.key) not in ("passage", "memory")]
    step.explain_n(ranking, "whose subject ranked the components")
    step.explain_n(undecided, "whose response follows neither source")
    if not found_in:
        found["deciders"] = find_deciders(step, ranked_on, followed)
        kept = {**step.model_fields, "components": found, "found_on": sorted(seen)}
        step.export(f"circuit_found{step.suffix}.json", json.dumps(kept) + "\n")
    summarise(step, found, tested, method)


if __name__ == "__main__":
    main()
