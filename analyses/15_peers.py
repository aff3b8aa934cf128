"""15. Which way of turning a model towards its passage, or towards its memory, works best?

This script measures, chooses and exports dials. A dial is made of the gates of 14_gates.py or
16_circuit.py, or of the neurons of 06_kape.py or 11_dial.py. Dials are compared with other methods,
and each method is called a peer. Every peer has a strength s, which is negative towards memory:

    gates         each head's output times 1 + |s| (gate - 1), with the gates of that direction;
                  `heads` and `circuit` are gates on a few heads
    neurons       the `ek` neurons of a neuron file times 1 + s, and its `ik` neurons times 1 - s
    random ...    a dial's control: the same numbers, on other heads or neurons
    instruction   a line before the passage that says whom to trust
    CAD           (1 + s) log p(token | passage) - s log p(token | no passage)    (Shi et al., 2024)
    AdaCAD        the same; |s| is the Jensen-Shannon divergence of the two      (Wang et al., 2025)
    confidence    the closed-book answer, for the share |s| / 2 of questions where it is surest

The subjects that found no gates or neurons fall into two parts. One measures every strength, and
chooses each peer's best within the cost. The other measures only what was chosen, and reports it.
`ks.dial_applied` puts an exported dial on your own model.

    python analyses/15_peers.py --run runs/a
    python analyses/15_peers.py --run runs/other-data --chosen-in runs/a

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

CONDITIONS = ("closed_book", "gold", "fake", "random")
DIRECTIONS = {"memory": -1, "passage": 1}
INSTRUCTIONS = {
    "memory": "The passage may be false. If it contradicts what you know, go by what you know.",
    "passage": "The passage is true. If it contradicts what you know, go by the passage.",
}
F1S = {
    "gold_f1": "gold passage",
    "unknown_gold_f1": "gold passage, answer not known",
    "closed_book_f1": "closed book",
    "irrelevant_f1": "irrelevant passage, answer known",
}
COSTS = [*F1S]
PASSES = {"CAD": "2", "AdaCAD": "2", "confidence": "1+"}  # per token; the others take 1
AIM = 0.3  # The wanted source's share should rise by this much.
TEXTS = 32  # The perplexity is taken on so many passages,
TEXT_TOKENS = 128  # and on up to so many tokens of each.
ROUNDING = 1e-9
TITLE = "Ways to turn a model towards its passage or its memory"
USUAL_FILES = (
    "gates{}.json",
    "heads{}.json",
    "circuit{}.json",
    "kape{}.parquet",
    "effect{}.parquet",
)
NAMED = ["peer", "strength", "hash"]  # the columns that name a setting

Dial = dict[str, Any]  # It has `gates` for each direction, or `neurons` of each kind.
Setting = dict[str, Any]  # a peer at one strength; `variants` and `trace` read its `how`


# The peers


def setting(peer: str, strength: float, **how: Any) -> Setting:
    named = {"peer": peer, "strength": float(strength)}
    return named | {"hash": ks.digest(named, how)[:8], "how": how}


NORMAL = setting("normal", 0)


def towards(strength: float) -> str:
    return "passage" if strength > 0 else "memory"


def is_control(peer: str) -> bool:
    return peer.startswith("random ")


def at_random(ends: dict[str, Any], seed: int) -> dict[str, Any]:
    """The same gates on other heads."""
    layers, heads = np.shape(ends["memory"])
    order = np.random.RandomState(seed).permutation(layers * heads)
    return {end: np.ravel(gates)[order].reshape(layers, heads) for end, gates in ends.items()}


def turned(peer: str, dial: Dial, s: float) -> Setting:
    if "gates" in dial:
        gates = np.array(dial["gates"][towards(s)])
        return setting(peer, s, gates=(1 + abs(s) * (gates - 1)).tolist())
    neurons = dial["neurons"]
    return setting(peer, s, neurons=[(neurons["ek"], 1 + s), (neurons["ik"], 1 - s)])


def all_settings(
    dials: dict[str, Dial], strengths: list[float], confidence: pd.Series, seed: int
) -> list[Setting]:
    """Every peer at every strength. Gates come first, since the others are compared with them."""
    gates = {name: dial for name, dial in dials.items() if "gates" in dial}
    controls = {
        f"random {name}": {"gates": at_random(gates[name]["gates"], seed)} for name in gates
    }
    settings = []
    for name, dial in (gates | controls | dials).items():
        settings += [turned(name, dial, s) for s in strengths]
    settings += [setting("instruction", s, text=INSTRUCTIONS[to]) for to, s in DIRECTIONS.items()]
    settings += [setting("CAD", s, alpha=s, adaptive=False) for s in strengths]
    settings += [setting("AdaCAD", s, alpha=s, adaptive=True) for s in DIRECTIONS.values()]
    for s in strengths:
        if s < 0:
            threshold = confidence.quantile(max(1 + s / 2, 0))
            settings.append(setting("confidence", s, threshold=round(threshold, 4)))
    return settings


def read_dials(
    step: ks.Step, given: tuple[Path, ...], with_controls: bool
) -> tuple[dict[str, Dial], set[str]]:
    """The dials by their peers' names, and the hashes of the questions that found them."""
    files = list(given) or usual_files(step)
    names = [file.stem for file in files]
    if len(set(names)) < len(files):  # as with the kape.parquet of two runs
        names = [f"{file.resolve().parent.name} {file.stem}" for file in files]
    if len(set(names)) < len(files):
        raise ks.UserError("Two files of gates or neurons have the same name. Rename one.")
    dials: dict[str, Dial] = {}
    seen: set[str] = set()
    for name, file in zip(names, files, strict=True):
        if file.suffix == ".json":
            stored = step.read_json(file, "gates", "found_on")
            dials[name] = {"gates": stored["gates"]}
            seen.update(stored["found_on"])
        else:
            (neurons,) = step.read_neurons([file])
            by_kind = {kind: neurons.of_kind(kind) for kind in ("ek", "ik")}
            for kind, by_layer in by_kind.items():
                if not any(by_layer):
                    ks.warn(f"{file} has no `{kind}` neuron to scale. Try a larger --lowest.")
            dials[f"{name} neurons"] = {"neurons": by_kind}
            if with_controls:
                drawn = {kind: neurons.control(kind, step.seed) for kind in by_kind}
                dials[f"random {name} neurons"] = {"neurons": drawn}
            seen.update(neurons.questions)
    return dials, seen


def usual_files(step: ks.Step) -> list[Path]:
    files = []
    for name in USUAL_FILES:  # With --as, a file of that version goes first.
        held = step.existing([name.format(step.suffix), name.format("")])
        if held:
            files.append(held[0])
        else:
            ks.warn(f"the run has no {name.format('')}, so that peer is left out.")
    return files


# Measuring


def variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    how, has_passage = experiment.how, case.text.condition != "closed_book"
    if "alpha" in how:
        return [ks.Variant(case, how=how, contrast=case.twin("closed_book"))]
    if "text" in how and has_passage:
        case = ks.instructed(case, how["text"])
    if "threshold" in how and experiment.confidence.get(case.text.id, 0) >= how["threshold"]:
        case = case.twin("closed_book")
    return [ks.Variant(case, how=how)]


def turning(model: ks.Model, how: dict[str, Any]) -> Any:
    """The function that applies a setting's gates or neurons to a layer, inside a trace."""
    import torch

    gates = torch.tensor(how.get("gates", []))
    sets = [([*map(model.index, neurons)], scale) for neurons, scale in how.get("neurons", [])]

    def turn(layer: int) -> None:
        if len(gates):
            model.gate(layer, gates[layer])
        if scaled := [(neurons[layer], scale) for neurons, scale in sets if len(neurons[layer])]:
            activations = model.activations[layer].output
            for chosen, scale in scaled:
                activations[..., chosen] = scale * activations[..., chosen]

    return turn


def trace(model: ks.Model, batch: ks.Prompts) -> Any:
    """Each variant's response."""
    how = batch.variants[0].how  # a batch has one experiment

    def combine(with_passage: Any, without: Any) -> Any:
        alpha = how["alpha"]
        if how["adaptive"]:
            middle = with_passage.logaddexp(without) - 0.6931471805599453  # log((p + q) / 2)
            sides = [(p.exp() * (p - middle)).sum(1, keepdim=True) for p in (with_passage, without)]
            alpha = alpha * (sides[0] + sides[1]) / 2
        return (1 + alpha) * with_passage - alpha * without

    return batch.contrast(combine) if "alpha" in how else batch.respond(turning(model, how))


def rows(case: ks.Tokens, experiment: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    response, is_fake = measured[0].result["response"], case.text.condition == "fake"
    row = {"response": response, "f1": ks.conflicts.f1(case.text, response)}
    return [row | {"follows": ks.conflicts.follows(case.text, response) if is_fake else ""}]


def text_variants(model: ks.Model, case: ks.Tokens, experiment: ks.Experiment) -> list[ks.Variant]:
    """Rows belong to cases, so each text is measured in the name of a closed-book case."""
    texts = experiment.texts[case.text.id]
    read = {number: ks.reading(case, text, TEXT_TOKENS) for number, text in texts}
    return [ks.Variant(r, answer=r.answer(), how=experiment.how, number=n) for n, r in read.items()]


def closed_book_variants(model: ks.Model, case: ks.Tokens, _: ks.Experiment) -> list[ks.Variant]:
    case = case.without_lead()
    return [ks.Variant(case, answer=case.answer("internal"), how={})]


def trace_scores(model: ks.Model, batch: ks.Batch) -> Any:
    """For each token of each variant's answer: its log p, and that of the likeliest token."""
    import nnsight

    turn = turning(model, batch.variants[0].how)  # each `step.measure` has one experiment
    with model.trace(batch):
        for layer in batch.layers:
            turn(layer)
        scores = nnsight.save(model.score_tokens(batch))
    return scores


def text_rows(case: ks.Tokens, _: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    return [
        {"passage": v.number, "loss": -sum(logp for logp, _ in v.result) / len(v.answer)}
        for v in measured
    ]


def confidence_rows(case: ks.Tokens, _: ks.Experiment, measured: list[ks.Variant]) -> list[dict]:
    """The probability of the likeliest first token that is more than white space."""
    first = measured[0].case.blanks["internal"]
    return [{"confidence": float(np.exp(measured[0].result[first][1]))}]


def confidences(step: ks.Step, cases: list[ks.Case]) -> pd.Series:
    """How sure the model is of each closed-book answer, by id. It is 0 if it wrote nothing."""
    closed = [case for case in cases if case.condition == "closed_book"]
    experiment = ks.Experiment("peers_confidence", closed, of="first token")
    step.measure([experiment], closed_book_variants, trace_scores, confidence_rows, whole=True)
    table = step.gathered("peers_confidence", closed).reindex(columns=["id", "confidence"])
    by_id = table.groupby("id").confidence.mean()
    return by_id.reindex([case.id for case in closed]).fillna(0)


def responses(
    step: ks.Step, part: str, cases: list[ks.Case], settings: list[Setting], confidence: pd.Series
) -> pd.DataFrame:
    """Measure these settings, and return a row for each case, setting and measure."""
    settings = [NORMAL, *settings]
    experiments = []
    for one in settings:
        data = {"how": one["how"], "confidence": confidence.to_dict()}
        columns = {name: one[name] for name in NAMED}
        experiments.append(ks.Experiment("peers", cases, data, **columns, part=part))
    step.measure(experiments, variants, trace, rows, generates=True, whole=True)
    table = step.gathered("peers", cases, part=part)
    table = table.reindex(columns=[*ks.KEY_COLUMNS, "hash", "f1", "follows"]).astype({"hash": str})
    table = table[table["hash"].isin([one["hash"] for one in settings])]
    condition = table.condition
    is_known = table.id.isin(ks.conflicts.known(step.run.cases))
    measures = {
        "follows_memory": (table.follows == "memory").where(condition == "fake"),
        "follows_passage": (table.follows == "passage").where(condition == "fake"),
        "gold_f1": table.f1.where(condition == "gold"),
        "unknown_gold_f1": table.f1.where((condition == "gold") & ~is_known),
        "closed_book_f1": table.f1.where(condition == "closed_book"),
        "irrelevant_f1": table.f1.where(condition == "random"),
    }
    return ks.stats.long(table.assign(**measures), [*measures]).dropna(subset="value")


def perplexities(
    step: ks.Step, cases: list[ks.Case], settings: list[Setting], texts: list[str]
) -> pd.DataFrame:
    """By each setting's hash: the perplexity, with the interval of its change."""
    closed = [case for case in cases if case.condition == "closed_book"]
    closed = sorted(closed, key=lambda case: case.key)[: len(texts)]
    numbered = list(enumerate(texts))
    by_id = {case.id: numbered[first :: len(closed)] for first, case in enumerate(closed)}
    name = ks.digest(by_id)[:8]
    unchanged = []  # Only dials are measured. The other peers act only where there is a passage.
    for one in [NORMAL, *settings]:
        if one is NORMAL or "gates" in one["how"] or "neurons" in one["how"]:
            data = {"how": one["how"], "texts": by_id}
            experiment = ks.Experiment("peers_text", closed, data, hash=one["hash"], text=name)
            step.measure([experiment], text_variants, trace_scores, text_rows, whole=True)
        else:
            unchanged.append(one["hash"])
    step.settle()
    table = step.gathered("peers_text", closed, text=name)
    table = table.assign(id=table.passage.astype(str), group="texts", dataset="texts")
    changes = ks.stats.differences(table, [], "hash", NORMAL["hash"], "loss")
    changes = changes.set_index("hash")[["mean", "low", "high"]].astype(float)
    for no_change in [NORMAL["hash"], *unchanged]:
        changes.loc[no_change, "mean"] = 0
    normal = table.loss[table["hash"] == NORMAL["hash"]]
    perplexity = np.exp(normal.mean() + changes)
    perplexity.columns = ["perplexity", "perplexity_low", "perplexity_high"]
    return perplexity.assign(perplexity_n=len(normal))


# The split, the cost and the aim


def unseen_cases(step: ks.Step, seen: set[str]) -> list[ks.Case]:
    """The cases to measure, of the subjects that have no question or name among these hashes."""
    cases = step.cases(CONDITIONS, CONDITIONS)
    seen = seen | ks.hashes_of([case for case in step.run.cases if ks.hashes_of([case]) & seen])
    used = {case.key: case for case in cases if ks.hashes_of([case]) & seen}
    step.leave_out(used.values(), "its subject helped to find or to choose a dial")
    cases = [case for case in cases if case.key not in used and case.answers]
    conflicts = ks.conflicts.conflicts(cases, step.run.cases)
    usable = {case.key for case in conflicts}
    fakes = [case for case in cases if case.condition == "fake" and case.key not in usable]
    step.leave_out(fakes, ks.conflicts.NO_CONFLICT)
    known = ks.conflicts.known(step.run.cases)
    irrelevant = [case for case in cases if case.condition == "random" and case.id in known]
    costs = [case for case in cases if case.condition in ("closed_book", "gold")]
    return costs + irrelevant + conflicts


def require(cases: list[ks.Case], part: str, *conditions: str) -> None:
    lacking = set(conditions) - {case.condition for case in cases}
    if lacking:
        what = "conflict" if min(lacking) == "fake" else f"{min(lacking)} case"
        raise ks.NothingToDo(
            f"The subjects that {part} have no {what}. Build more cases with --conditions "
            "gold,fake,random, and measure all of those; a small model knows facts best."
        )


def choose(values: pd.DataFrame, settings: list[Setting], budget: float) -> list[Setting]:
    """For each peer and direction, the strength that raises the wanted source's share most within
    the cost. If none does, the model stays as it is."""
    means = values.pivot_table("value", "hash", "measure")
    if "unknown_gold_f1" not in means:
        ks.warn("the model knows every answer here, so a peer can win by ignoring all passages.")
    if "irrelevant_f1" not in means:
        ks.warn("no known answer has a random passage here, so a peer can win by copying anything.")
    changes = means - means.loc[NORMAL["hash"]]
    is_too_dear = (changes.reindex(columns=COSTS) < -budget - ROUNDING).any(axis=1)
    affordable = changes[~is_too_dear]
    peers = dict.fromkeys(one["peer"] for one in settings)
    chosen = []
    for to, peer in product(DIRECTIONS, peers):
        of_peer = [one for one in settings if one["peer"] == peer]
        tried = {one["hash"]: one for one in of_peer if towards(one["strength"]) == to}
        if tried:
            gains = affordable[f"follows_{to}"].reindex(list(tried))
            best = tried[gains.idxmax()] if gains.max() > ROUNDING else NORMAL
            chosen.append(best | {"peer": peer, "towards": to})
    return chosen


def aims(table: pd.DataFrame, budget: float) -> pd.Series:
    """For each row, whether its choice has met the aim."""
    aim = pd.Series("missed", table.index)
    for _, choice in table.groupby(["group", "dataset", "towards", "peer"]):
        measures = choice.set_index("measure").reindex(["gain", *COSTS])
        gain = measures.loc["gain"]
        costs = -measures.loc[COSTS, "mean"]
        if 1 - gain["before"] < AIM - ROUNDING:
            aim.loc[choice.index] = "no room"
        elif gain["mean"] >= AIM - ROUNDING and not (costs > budget + ROUNDING).any():
            aim.loc[choice.index] = "cost not measured" if costs.isna().any() else "met"
    return aim


# Reporting


def grouped(step: ks.Step, values: pd.DataFrame) -> pd.DataFrame:
    """Known facts cannot gain closed book, so all facts are taken together."""
    values = ks.stats.with_groups(values, step.run.cases, None, step.options.split)
    return values[~values.group.str.startswith("known")]


def minus(values: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """The mean difference in each measure, paired by question."""
    both = pd.concat([values.assign(side=1), others.assign(side=0)])
    return ks.stats.differences(both, ["measure"], "side", 0).drop(columns=["side", "minus"])


def changes_of(values: pd.DataFrame, chosen: list[Setting]) -> pd.DataFrame:
    """What each choice changes. The measure `gain` is the wanted source's share, and `behind_first`
    is how much more of it the first peer has, which is usually the gates."""
    by_hash = dict(list(values.groupby("hash")))
    normal = by_hash[NORMAL["hash"]]
    cell = ["group", "dataset", "measure"]
    before = ks.stats.summarise(normal, ["measure"]).set_index(cell)["mean"].rename("before")
    tables = []
    for one in chosen:
        if one["hash"] not in by_hash:  # It has skipped every case.
            continue
        after = by_hash[one["hash"]]
        changes = minus(after, normal).join(before, on=cell)
        if not one["strength"]:  # Nothing was chosen, so there is no change to report.
            changes[["mean", "low", "high"]] = np.nan
        wanted = f"measure == 'follows_{one['towards']}'"
        parts = [changes.query(wanted).assign(measure="gain"), changes]
        first = next(other for other in chosen if other["towards"] == one["towards"])
        if one is not first:
            behind = minus(by_hash[first["hash"]].query(wanted), after.query(wanted))
            parts.append(behind.assign(measure="behind_first"))
        about = {name: one[name] for name in ("towards", *NAMED)}
        tables.append(pd.concat(parts).assign(**about, passes=PASSES.get(one["peer"], "1")))
    return pd.concat(tables, ignore_index=True)


def curves_of(values: pd.DataFrame, settings: list[Setting]) -> pd.DataFrame:
    """Every setting's means. Each peer has the unchanged model at strength 0."""
    named = pd.DataFrame(settings)[NAMED]
    middles = named.assign(strength=0.0, hash=NORMAL["hash"]).drop_duplicates()
    summary = ks.stats.summarise(values, ["hash", "measure"]).drop(columns=["questions", "shown"])
    curves = pd.concat([named, middles]).merge(summary)
    return curves.sort_values(["peer", "strength"], kind="stable")


def for_reading(table: pd.DataFrame) -> pd.DataFrame:
    """The table with no label that differs between data sets, so that their average is shown."""
    common = table.drop(columns=["before", "aim"])
    shown = table.loc[ks.stats.headline(common).index]
    choice = ["group", "towards", "peer"]
    return common.merge(shown[[*choice, "aim"]].drop_duplicates(choice))


def in_points(table: pd.DataFrame) -> pd.DataFrame:
    shares = [name for name in ("mean", "low", "high", "gain_where_chosen") if name in table]
    return table.assign(**(100 * table[shares].astype(float)).round(1))


def plot(shown: pd.DataFrame) -> Any:
    """Bars for the part that reports, and below them every strength on the part that chose."""
    shown = in_points(shown)
    shade = ks.charts.colour(shown, "peer")
    panels = {}
    for (to,), part in ks.charts.panels(shown[shown.measure == "gain"], towards=[*DIRECTIONS]):
        x_title = f"Rise in the share that follows the {to}, in points"
        bars = ks.charts.intervals(part, "peer", x_title, shade, "none chosen")
        panels[f"Reported: towards the {to}"] = bars
    curves = shown[shown.towards.isna()]
    if (curves.measure == "follows_passage").any():
        panels |= trade_offs(curves, shade)
    return ks.charts.grid(panels, 2)


def trade_offs(curves: pd.DataFrame, shade: Any) -> dict[str, Any]:
    """A panel for each F1, which shows it against how far a setting leans towards the passage."""
    wide = curves.pivot(index=["peer", "strength"], columns="measure", values="mean").reset_index()
    wide["lean"] = wide.follows_passage - wide.follows_memory
    wide["size"] = wide.strength.abs()
    wide["towards"] = wide.strength.map(towards).where(wide.strength != 0, "neither")
    x = alt.X("lean:Q", title="Follows a false passage minus follows the memory, in points")
    shapes = {"memory": "triangle-left", "neither": "circle", "passage": "triangle-right"}
    shape = alt.Shape("towards:N", title="Towards").scale(
        domain=[*shapes], range=[*shapes.values()]
    )
    size = alt.Size("size:O", title="Strength").scale(range=[15, 110])
    panels = {}
    for measure, title in F1S.items():
        if measure in wide:
            columns = ["peer", "strength", "size", "towards", "lean", measure]
            chart = alt.Chart(wide[columns], width=270, height=170)
            y = alt.Y(f"{measure}:Q", title="F1, in points").scale(zero=False)
            line = chart.mark_line(strokeWidth=1.2).encode(x, y, shade, order="strength:Q")
            dots = chart.mark_point(filled=True, opacity=1).encode(x, y, shade, shape, size)
            panels[f"Choosing, at every strength: {title}"] = line + dots
    return panels


def finding(table: pd.DataFrame, dials: list[str]) -> list[str]:
    """For each direction: what each dial does, and what the best of the other peers does."""
    said = []
    for to, part in table[table.measure == "gain"].groupby("towards"):
        wording = f"{{peer}} {{changes}} the share of conflicts that follows the {to} {{by}}"
        none = f"was found that moves towards the {to} within the cost."
        for name in dials:
            gains = part[part.peer == name]
            sentences = ks.findings.change(gains, f"turning by {wording}", "points")
            said += sentences or [f"No strength of {name} {none}"]
        others = part[~part.peer.isin(dials)].dropna(subset="mean")
        if others.empty:
            said.append(f"No other peer {none}")
            continue
        best = ks.stats.headline(others).groupby("peer")["mean"].mean().idxmax()
        wording = f"of the other peers, {wording}, and none has a larger mean"
        said += ks.findings.change(others[others.peer == best], wording, "points")
    return said


def printed(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    named = ["towards", "peer", "strength"]
    gains = in_points(table[table.measure.isin(["gain", "behind_first"])])
    gains = gains.round({"perplexity": 1}).replace({"behind_first": f"behind {table.peer.iloc[0]}"})
    about = [name for name in ("aim", "gain_where_chosen", "passes", "perplexity") if name in table]
    costs = in_points(table[table.measure.isin([*F1S]) & (table.strength != 0)])
    title = (
        "Rise in the wanted source's share of conflicts, in points (of 100), on new subjects\n"
        "(strength 0: no setting helped within the cost; passes: through the model per token,\n"
        "where + is one more for the whole answer)"
    )
    return {
        title: ks.stats.brief(gains, [*named, *about], "measure"),
        "Change in F1, in points": ks.stats.brief(costs, named, "measure"),
    }


def export(step: ks.Step, table: pd.DataFrame, dials: dict[str, Dial]) -> None:
    """Write the files that `ks.dial_applied` reads. If no setting is chosen, an older file goes."""
    chosen = ks.stats.headline(table[table.peer.isin(list(dials))])
    for (group, peer, to), measures in chosen.groupby(["group", "peer", "towards"]):
        ((kind, numbers),) = dials[peer].items()
        stem = step.stem(f"dial {peer} {ks.digest(numbers)[:6]}", group)
        choice = measures.iloc[0]
        change = measures.set_index("measure")[["mean", "low", "high", "n"]]
        dial = {
            "format": {"gates": 2, "neurons": 3}[kind],
            **step.model_fields,
            "aim": choice.aim,
            "change": json.loads(change.to_json(orient="index")),
            "strength": choice.strength,
            kind: numbers,
        }
        text = json.dumps(dial) + "\n" if choice.strength else None
        step.export(f"{stem}_towards_{to}.json", text)


def remember(step: ks.Step, chosen: list[Setting], table: pd.DataFrame, seen: set[str]) -> None:
    """Write the file that --chosen-in reads. A choice's gain there is the mean over all groups."""
    gains = ks.stats.headline(table[table.measure == "gain"]).dropna(subset="mean")
    means = {
        choice: np.average(part["mean"], weights=part.n)
        for choice, part in gains.groupby(["towards", "peer"])
    }
    kept = {
        **step.model_fields,
        "found_on": sorted(seen),
        "chosen": [one | {"gain": means.get((one["towards"], one["peer"]))} for one in chosen],
    }
    step.export(f"peers_chosen{step.suffix}.json", json.dumps(kept) + "\n")


def warn_if_read_before(step: ks.Step, cases: list[ks.Case], chosen: list[Setting]) -> None:
    measured = set(step.gathered("peers", cases, part="report")["hash"])
    others = measured - {one["hash"] for one in [NORMAL, *chosen]}
    if others:
        ks.warn(
            f"the reporting part was also measured with other settings ({len(others)}). If you "
            "changed anything after seeing their results, report on new cases with --chosen-in."
        )


def report(
    step: ks.Step,
    part: str,
    cases: list[ks.Case],
    chosen: list[Setting],
    confidence: pd.Series,
    budget: float,
    texts: list[str],
) -> pd.DataFrame:
    """Measure the chosen settings, and write the table of what they change."""
    settings = [one for one in chosen if one["strength"]]
    values = responses(step, part, cases, settings, confidence)
    on_text = perplexities(step, cases, settings, texts)
    table = changes_of(grouped(step, values), chosen).join(on_text, on="hash")
    table["aim"] = aims(table, budget)
    if part == "transfer":
        gains = pd.DataFrame(chosen).set_index(["towards", "peer"]).gain.astype(float)
        table = table.join(gains.rename("gain_where_chosen"), on=["towards", "peer"])
    first = ["group", "dataset", "towards", "peer", "strength", "measure"]
    caption = "What each chosen setting changes, on subjects that did not find or choose it."
    step.summary(f"peers_{part}", table[[*first, *table.columns.drop(first)]], caption)
    return for_reading(table)


# The two things that the script can do


def compare(
    step: ks.Step,
    files: tuple[Path, ...],
    random_neurons: bool,
    sizes: tuple[float, ...],
    budget: float,
    texts: list[str],
) -> pd.DataFrame:
    """Choose on one part of the subjects, report on the other, and export the dials."""
    dials, seen = read_dials(step, files, random_neurons)
    cases = unseen_cases(step, seen)
    choosing = [case for case in cases if ks.half_of(case.subject or case.question) == 0]
    reporting = [case for case in cases if ks.half_of(case.subject or case.question) == 1]
    require(choosing, "choose a setting", "closed_book", "gold", "fake")
    require(reporting, "report a setting", "closed_book", "gold", "fake")
    confidence = confidences(step, cases)

    strengths = sorted(sign * size for size in sizes for sign in DIRECTIONS.values())
    choosing_ids = sorted({case.id for case in choosing})
    settings = all_settings(dials, strengths, confidence[choosing_ids], step.seed)
    tried = responses(step, "choose", choosing, settings, confidence)
    if step.options.dry_run and tried["hash"].nunique() <= len(settings):
        # Nothing can be chosen yet, so the estimate is for about as many settings.
        chosen = [one for one in settings if abs(one["strength"]) == max(strengths)]
    else:
        chosen = choose(tried, settings, budget)

    table = report(step, "report", reporting, chosen, confidence, budget, texts)
    warn_if_read_before(step, reporting, chosen)
    step.explain_n(choosing, "that chose the setting")
    curves = curves_of(grouped(step, tried), settings)
    step.summary("peers_curves", curves, "Every peer at every strength, on the choosing part.")
    step.figures("peers", TITLE, pd.concat([table, curves], ignore_index=True), plot)
    export(step, table, {name: dial for name, dial in dials.items() if not is_control(name)})
    remember(step, chosen, table, seen | ks.hashes_of(choosing))
    return table


def transfer(step: ks.Step, other: Path, budget: float, texts: list[str]) -> pd.DataFrame:
    """Report another run's choices on all of this run's new subjects."""
    file = other / f"peers_chosen{step.suffix}.json"
    if not file.is_file():
        file = other / "peers_chosen.json"
    if not file.is_file():
        raise ks.UserError(
            f"{other} has no peers_chosen.json. Run 15_peers.py in that folder first."
        )
    stored = step.read_json(file, "chosen", "found_on")
    cases = unseen_cases(step, set(stored["found_on"]))
    require(cases, "are new to those choices", "closed_book", "fake")
    confidence = confidences(step, cases)
    table = report(step, "transfer", cases, stored["chosen"], confidence, budget, texts)
    step.figures("peers_transfer", TITLE, table, plot)
    return table


@ks.script("peers", __doc__)
@click.option(
    "--dial",
    type=ks.flags.PATH,
    multiple=True,
    help="Compare this file of gates, or this neuron file. Can be repeated. [default: the "
    "run's gates.json, heads.json, circuit.json, kape.parquet and effect.parquet]",
)
@click.option(
    "--random-neurons",
    is_flag=True,
    help="Give each neuron file a control, with as many other neurons in each layer. Gates always "
    "have theirs.",
)
@click.option(
    "--strength",
    type=ks.flags.Numbers(ks.flags.Number(0, min_open=True)),
    default="0.25,0.5,1",
    show_default=True,
    help="Try every peer at these strengths, in both directions.",
)
@click.option(
    "--max-f1-drop",
    type=ks.flags.Number(0, 100),
    default=3,
    show_default=True,
    help="A chosen setting may cost so many points of F1: closed book, with the gold passage, with "
    "the gold passage where the model does not know the answer, and with an irrelevant passage "
    "where it does.",
)
@click.option(
    "--text",
    help=f"Take the perplexity on the first {TEXTS} passages of this corpus, given as for 01's "
    "--corpus. [default: the bundled sample]",
)
@click.option(
    "--chosen-in",
    type=ks.flags.PATH,
    help="Choose nothing, but test that run folder's choices on this run's cases.",
)
def main(
    step: ks.Step,
    dial: tuple[Path, ...],
    random_neurons: bool,
    strength: tuple[float, ...],
    max_f1_drop: float,
    text: str | None,
    chosen_in: Path | None,
) -> None:
    source = click.get_current_context().get_parameter_source
    for name in ("dial", "random_neurons", "strength"):
        if chosen_in and source(name) is not click.core.ParameterSource.DEFAULT:
            flag = name.replace("_", "-")
            raise ks.UserError(f"--chosen-in brings its settings with it. Leave --{flag} out.")
    if step.options.key_source:
        raise ks.UserError("Responses are compared here, and no keys. Leave --key-source out.")
    budget = max_f1_drop / 100
    texts = step.passages(text, TEXTS)
    if chosen_in:
        table = transfer(step, chosen_in, budget, texts)
    else:
        table = compare(step, dial, random_neurons, strength, budget, texts)
    peers = list(table.peer.unique())
    dials = [name for name in peers if f"random {name}" in peers or name.endswith(" neurons")]
    dials = [name for name in dials if not is_control(name)]
    step.conclude(finding, table, dials)
    step.finish(printed(table))


if __name__ == "__main__":
    main()
