"""15. Which way of turning a model towards its passage, or towards its memory, works best?

It compares the gates of 14_gates.py with their peers. Each has a strength s, which is negative
towards memory:

    gates, heads  each head's output times 1 + |s| (gate - 1), with the gates of that direction
    random ...    the same, with the gates moved to other heads at random
    neurons       the `ek` neurons of a neuron file times 1 + s, and its `ik` neurons times 1 - s
    instruction   a line before the passage that says whom to trust
    CAD           (1 + s) log p(token | passage) - s log p(token | no passage)    (Shi et al., 2024)
    AdaCAD        the same; |s| is the Jensen-Shannon divergence of the two      (Wang et al., 2025)
    confidence    the closed-book answer, for the share |s| / 2 of questions where it is surest

The subjects that found no gates or neurons fall into two parts. One measures every strength, and
chooses each peer's best within the cost. The other measures only what was chosen, and reports it.

    python analyses/15_peers.py --run runs/a
    python analyses/15_peers.py --run runs/other-data --chosen-in runs/a

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it. docs/api.md explains each name that it takes from there.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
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
COSTS = ["gold_f1", "unknown_gold_f1", "closed_book_f1"]
PASSES = {"CAD": "2", "AdaCAD": "2", "confidence": "1+"}  # per token; the others take 1
AIM = 0.3  # The wanted source's share should rise by this much.
TEXTS, TEXT_TOKENS = 32, 128  # for the perplexity: so many passages, each up to so many tokens
ROUNDING = 1e-9
TITLE = "Ways to turn a model towards its passage or its memory"
USUAL = ("gates{}.json", "heads{}.json", "kape{}.parquet", "effect{}.parquet")
NAMED = ["peer", "strength", "hash"]  # the columns that name a setting

# A peer at one strength. Its `how` holds what `variants` and `trace` need.
Setting = dict[str, Any]


def setting(peer: str, strength: float, **how: Any) -> Setting:
    named = {"peer": peer, "strength": float(strength)}
    return named | {"hash": ks.digest(named, how)[:8], "how": how}


NORMAL = setting("normal", 0)


def towards(strength: float) -> str:
    return "passage" if strength > 0 else "memory"


def of_gates(name: str, ends: dict[str, Any], strengths: list[float]) -> Iterator[Setting]:
    for s in strengths:
        yield setting(name, s, gates=(1 + abs(s) * (np.array(ends[towards(s)]) - 1)).tolist())


def at_random(ends: dict[str, Any], seed: int) -> dict[str, Any]:
    """The same gates on other heads."""
    layers, heads = np.shape(ends["memory"])
    order = np.random.RandomState(seed).permutation(layers * heads)
    return {end: np.ravel(gates)[order].reshape(layers, heads) for end, gates in ends.items()}


def of_neurons(file: ks.Neurons, strengths: list[float]) -> Iterator[Setting]:
    for s in strengths:
        scaled = [(file.of_kind("ek"), 1 + s), (file.of_kind("ik"), 1 - s)]
        yield setting(f"{file.label} neurons", s, neurons=scaled)


def without_files(strengths: list[float], confidence: pd.Series) -> Iterator[Setting]:
    yield from (setting("instruction", s, text=INSTRUCTIONS[to]) for to, s in DIRECTIONS.items())
    yield from (setting("CAD", s, alpha=s, adaptive=False) for s in strengths)
    yield from (setting("AdaCAD", s, alpha=s, adaptive=True) for s in DIRECTIONS.values())
    for s in (s for s in strengths if s < 0):
        yield setting("confidence", s, threshold=round(confidence.quantile(max(1 + s / 2, 0)), 4))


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
    """By id. It is 0 where the model wrote nothing."""
    closed = [case for case in cases if case.condition == "closed_book"]
    experiment = ks.Experiment("peers_confidence", closed, of="first token")
    step.measure([experiment], closed_book_variants, trace_scores, confidence_rows, whole=True)
    table = step.gathered("peers_confidence", closed).reindex(columns=["id", "confidence"])
    return table.groupby("id").confidence.mean().reindex([c.id for c in closed]).fillna(0)


def respond(
    step: ks.Step, part: str, cases: list[ks.Case], settings: list[Setting], confidence: pd.Series
) -> pd.DataFrame:
    """Measure these settings, and return a row for each case, setting and measure."""
    named = pd.DataFrame([NORMAL, *settings]).drop_duplicates("hash").assign(part=part)
    experiments = []
    for one in named.to_dict("records"):
        data = {"how": one.pop("how"), "confidence": confidence}
        experiments.append(ks.Experiment("peers", cases, data, **one))
    step.measure(experiments, variants, trace, rows, generates=True, whole=True)
    table = step.gathered("peers", cases, part=part)
    table = table.reindex(columns=[*ks.KEY_COLUMNS, "hash", "f1", "follows"]).astype({"hash": str})
    table = table[table["hash"].isin(named["hash"])]
    condition, is_known = table.condition, table.id.isin(ks.conflicts.known(step.run.cases))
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
    closed = sorted((c for c in cases if c.condition == "closed_book"), key=lambda c: c.key)
    closed, numbered = closed[: len(texts)], [*enumerate(texts)]
    by_id = {case.id: numbered[first :: len(closed)] for first, case in enumerate(closed)}
    # The other peers act only where there is a passage, so they change nothing here.
    changing = [one for one in settings if one["how"].keys() & {"gates", "neurons"}]
    name = ks.digest(by_id)[:8]
    for one in [NORMAL, *changing]:
        data = {"how": one["how"], "texts": by_id}
        experiment = ks.Experiment("peers_text", closed, data, hash=one["hash"], text=name)
        step.measure([experiment], text_variants, trace_scores, text_rows, whole=True)
    step.settle()
    table = step.gathered("peers_text", closed, text=name)
    table = table.assign(id=table.passage.astype(str), group="texts", dataset="texts")
    normal = table.loss[table["hash"] == NORMAL["hash"]]
    changes = ks.stats.differences(table, [], "hash", NORMAL["hash"], "loss").set_index("hash")
    changes = changes.reindex([*{one["hash"] for one in [NORMAL, *settings]}])
    changes.loc[changes.index.difference([one["hash"] for one in changing]), "mean"] = 0
    losses = normal.mean() + changes[["mean", "low", "high"]].astype(float)
    named = np.exp(losses).set_axis(["perplexity", "perplexity_low", "perplexity_high"], axis=1)
    return named.assign(perplexity_n=len(normal))


def unseen_cases(step: ks.Step, seen: set[str]) -> list[ks.Case]:
    """The cases to measure, of the subjects that have no question or name among these hashes."""
    cases, known = step.cases(CONDITIONS, CONDITIONS), ks.conflicts.known(step.run.cases)
    seen = seen | ks.hashes_of([c for c in step.run.cases if ks.hashes_of([c]) & seen])
    used = {case.key: case for case in cases if ks.hashes_of([case]) & seen}
    step.leave_out(used.values(), "its subject helped to find or to choose a dial")
    cases = [case for case in cases if case.key not in used and case.answers]
    conflicts = ks.conflicts.conflicts(cases, step.run.cases)
    usable = {case.key for case in conflicts}
    fakes = [case for case in cases if case.condition == "fake" and case.key not in usable]
    step.leave_out(fakes, ks.conflicts.NO_CONFLICT)
    irrelevant = [case for case in cases if case.condition == "random" and case.id in known]
    return [c for c in cases if c.condition in ("closed_book", "gold")] + irrelevant + conflicts


def require(cases: list[ks.Case], part: str, *conditions: str) -> None:
    for condition in sorted({*conditions} - {case.condition for case in cases}):
        what = "conflict" if condition == "fake" else f"{condition} case"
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
    changes = means - means.loc[NORMAL["hash"]]
    changes = changes[~(changes.reindex(columns=COSTS) < -budget - ROUNDING).any(axis=1)]
    chosen = []
    for to, peer in product(DIRECTIONS, dict.fromkeys(one["peer"] for one in settings)):
        of_peer = [one for one in settings if one["peer"] == peer]
        if tried := {one["hash"]: one for one in of_peer if towards(one["strength"]) == to}:
            gains = changes[f"follows_{to}"].reindex([*tried])
            best = tried[gains.idxmax()] if gains.max() > ROUNDING else NORMAL
            chosen.append(best | {"peer": peer, "towards": to})
    return chosen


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
    tables, cell, by_hash = [], ["group", "dataset", "measure"], dict([*values.groupby("hash")])
    normal = by_hash[NORMAL["hash"]]
    before = ks.stats.summarise(normal, ["measure"]).set_index(cell)["mean"].rename("before")
    for one in (one for one in chosen if one["hash"] in by_hash):
        first = next(other for other in chosen if other["towards"] == one["towards"])
        after, wanted = by_hash[one["hash"]], f"measure == 'follows_{one['towards']}'"
        changes = minus(after, normal).join(before, on=cell)
        if not one["strength"]:  # Nothing was chosen, so there is no change to report.
            changes[["mean", "low", "high"]] = np.nan
        parts = [changes.query(wanted).assign(measure="gain"), changes]
        if one is not first:
            behind = minus(by_hash[first["hash"]].query(wanted), after.query(wanted))
            parts.append(behind.assign(measure="behind_first"))
        about = {name: one[name] for name in ("towards", *NAMED)}
        tables.append(pd.concat(parts).assign(**about, passes=PASSES.get(one["peer"], "1")))
    return pd.concat(tables, ignore_index=True)


def aims(table: pd.DataFrame, budget: float) -> pd.Series:
    """For each row, whether its choice has met the aim."""
    choice = [table[name] for name in ("group", "dataset", "towards", "peer")]

    def of(measure: str, column: str = "mean") -> pd.Series:
        return table[column].where(table.measure == measure).groupby(choice).transform("max")

    costs = -pd.concat(map(of, COSTS), axis=1)
    is_met = (of("gain") >= AIM - ROUNDING) & ~(costs > budget + ROUNDING).any(axis=1)
    aim = is_met.map({True: "met", False: "missed"})
    aim = aim.mask(is_met & costs.isna().any(axis=1), "cost not measured")
    return aim.mask(1 - of("gain", "before") < AIM - ROUNDING, "no room")


def for_reading(table: pd.DataFrame) -> pd.DataFrame:
    """The table with no label that differs between data sets, so that their average is shown."""
    choice, table = ["group", "towards", "peer"], table.drop(columns="before")
    shown = ks.stats.headline(table.drop(columns="aim")).index
    return table.drop(columns="aim").merge(
        table.loc[shown, [*choice, "aim"]].drop_duplicates(choice)
    )


def in_points(table: pd.DataFrame) -> pd.DataFrame:
    shares = [name for name in ("mean", "low", "high", "gain_where_chosen") if name in table]
    return table.assign(**(100 * table[shares].astype(float)).round(1))


def plot(shown: pd.DataFrame) -> Any:
    """Bars for the part that reports, and below them every strength on the part that chose."""
    panels, shown = {}, in_points(shown)
    shade = ks.charts.colour(shown, "peer")
    for (to,), part in ks.charts.panels(shown[shown.measure == "gain"], towards=[*DIRECTIONS]):
        x_title = f"Rise in the share that follows the {to}, in points"
        panels[f"Reported: towards the {to}"] = ks.charts.intervals(
            part, "peer", x_title, shade, "none chosen"
        )
    curves = shown[shown.towards.isna()].set_index(["peer", "strength", "measure"])
    if "follows_passage" in curves.index.get_level_values("measure"):
        wide = curves["mean"].unstack().reset_index()
        wide["lean"] = wide.follows_passage - wide.follows_memory
        x = alt.X("lean:Q", title="Follows a false passage minus follows the memory, in points")
        wide["size"] = wide.strength.abs()
        wide["towards"] = wide.strength.map(towards).where(wide.strength != 0, "neither")
        shapes = {"memory": "triangle-left", "neither": "circle", "passage": "triangle-right"}
        shape = alt.Shape("towards:N", title="Towards").scale(
            domain=[*shapes], range=[*shapes.values()]
        )
        size = alt.Size("size:O", title="Strength").scale(range=[15, 110])
        for measure in (name for name in F1S if name in wide):
            columns = ["peer", "strength", "size", "towards", "lean", measure]
            lines = alt.Chart(wide[columns], width=270, height=170)
            y = alt.Y(f"{measure}:Q", title="F1, in points").scale(zero=False)
            line = lines.mark_line(strokeWidth=1.2).encode(x, y, shade, order="strength:Q")
            dots = lines.mark_point(filled=True, opacity=1).encode(x, y, shade, shape, size)
            panels[f"Choosing, at every strength: {F1S[measure]}"] = line + dots
    return ks.charts.grid(panels, 2)


def curves_of(values: pd.DataFrame, settings: list[Setting]) -> pd.DataFrame:
    """Every setting's means. Each peer has the unchanged model at strength 0."""
    named = pd.DataFrame(settings)[NAMED]
    middles = named.assign(strength=0.0, hash=NORMAL["hash"]).drop_duplicates()
    summary = ks.stats.summarise(values, ["hash", "measure"]).drop(columns=["questions", "shown"])
    return pd.concat([named, middles]).merge(summary).sort_values(NAMED[:2], kind="stable")


def export(step: ks.Step, table: pd.DataFrame, dials: dict[str, dict[str, Any]]) -> None:
    """Write the files that `ks.dial_applied` reads. If no setting is chosen, an older file goes."""
    chosen = ks.stats.headline(table[table.peer.isin([*dials])])
    for (group, peer, to), part in chosen.groupby(["group", "peer", "towards"]):
        dial, choice = dials[peer], part.iloc[0]
        stem = step.stem(f"dial {peer} {ks.digest(dial['gates'])[:6]}", group)
        change = part.set_index("measure")[["mean", "low", "high", "n"]]
        about = {name: dial[name] for name in ("format", "model", "commit")}
        about |= {"aim": choice.aim, "change": json.loads(change.to_json(orient="index"))}
        text = json.dumps(about | {"strength": choice.strength, "gates": dial["gates"]}) + "\n"
        step.export(f"{stem}_towards_{to}.json", text if choice.strength else None)


def finding(table: pd.DataFrame, dials: list[str]) -> list[str]:
    """For each direction: the files of gates, and the best of their peers."""
    said = []
    for to, part in table[table.measure == "gain"].groupby("towards"):
        wording = f"{{peer}} {{changes}} the share of conflicts that follows the {to} {{by}}"
        none = f"was found that moves towards the {to} within the cost."
        for name in dials:
            sentence = ks.findings.change(
                part[part.peer == name], f"turning by {wording}", "points"
            )
            said += sentence or [f"No strength of {name} {none}"]
        others = part[~part.peer.isin(dials)].dropna(subset="mean")
        if others.empty:
            said.append(f"No other peer {none}")
            continue
        best = ks.stats.headline(others).groupby("peer")["mean"].mean().idxmax()
        wording = f"of the other peers, {wording}, and none has a larger mean"
        said += ks.findings.change(others[others.peer == best], wording, "points")
    return said


def printed(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    named, first = ["towards", "peer", "strength"], table.peer.iloc[0]
    gains = in_points(table[table.measure.isin(["gain", "behind_first"])]).round(1)
    gains = gains.assign(strength=table.strength).replace({"behind_first": f"behind {first}"})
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


def read_dials(
    step: ks.Step, given: tuple[Path, ...]
) -> tuple[dict[str, dict[str, Any]], list[ks.Neurons]]:
    """The files of gates by their names, and the neuron files."""
    files = [*given]
    for name in () if given else USUAL:  # With --as, a file of that version goes first.
        if not (held := step.existing([name.format(step.suffix), name.format("")])):
            ks.warn(f"the run has no {name.format('')}, so that peer is left out.")
        files += held[:1]
    if len({file.stem for file in files}) < len(files):
        raise ks.UserError("Two --dial files have the same name. Rename one.")
    of_gates = [file for file in files if file.suffix == ".json"]
    gates = {file.stem: step.read_json(file, "gates", "found_on") for file in of_gates}
    return gates, [step.read_neurons([file])[0] for file in files if file not in of_gates]


def warn_if_read_before(step: ks.Step, cases: list[ks.Case], chosen: list[Setting]) -> None:
    table = step.gathered("peers", cases, part="report")
    others = table[~table["hash"].isin([one["hash"] for one in [NORMAL, *chosen]])]
    if count := others["hash"].nunique():
        ks.warn(
            f"the reporting part was also measured with other settings ({count}). If you changed "
            "anything after seeing their results, report on new cases with --chosen-in."
        )


def remember(step: ks.Step, chosen: list[Setting], table: pd.DataFrame, seen: set[str]) -> None:
    """Write the file that --chosen-in reads."""
    gains = ks.stats.headline(table[table.measure == "gain"])
    gains = gains.assign(total=gains["mean"] * gains.n).groupby(["towards", "peer"])[["total", "n"]]
    means = (sums := gains.sum(min_count=1)).total / sums.n
    known = means.dropna().to_dict()
    kept = {name: step.run.info[name] for name in ("model", "commit")} | {"found_on": sorted(seen)}
    kept["chosen"] = [one | {"gain": known.get((one["towards"], one["peer"]))} for one in chosen]
    step.export(f"peers_chosen{step.suffix}.json", json.dumps(kept) + "\n")


def compare(
    step: ks.Step, dial: tuple[Path, ...], strength: tuple[float, ...], **reading: Any
) -> pd.DataFrame:
    """Choose on one part of the subjects, and report on the other."""
    dials, neurons = read_dials(step, dial)
    seen = set().union(*(d["found_on"] for d in dials.values()), *(n.questions for n in neurons))
    cases = unseen_cases(step, seen)
    choosing, reporting = (
        [case for case in cases if ks.half_of(case.subject or case.question) == half]
        for half in (0, 1)
    )
    require(choosing, "choose a setting", "closed_book", "gold", "fake")
    require(reporting, "report a setting", "closed_book", "gold", "fake")
    confidence = confidences(step, cases)

    strengths = sorted({sign * s for s in strength for sign in DIRECTIONS.values()})
    gates = {name: stored["gates"] for name, stored in dials.items()}
    gates |= {f"random {name}": at_random(ends, step.seed) for name, ends in gates.items()}
    settings = [one for name in gates for one in of_gates(name, gates[name], strengths)]
    settings += [one for file in neurons for one in of_neurons(file, strengths)]
    settings += without_files(strengths, confidence[sorted({case.id for case in choosing})])
    tried = respond(step, "choose", choosing, settings, confidence)
    if step.options.dry_run and tried["hash"].nunique() <= len(settings):
        # Nothing can be chosen yet, so the estimate is for about as many settings.
        chosen = [one for one in settings if abs(one["strength"]) == max(strengths)]
    else:
        chosen = choose(tried, settings, reading["budget"])

    table = report(step, "report", reporting, chosen, confidence, **reading)
    warn_if_read_before(step, reporting, chosen)
    step.explain_n(choosing, "that chose the setting")
    curves = curves_of(grouped(step, tried), settings)
    step.summary("peers_curves", curves, "Every peer at every strength, on the choosing part.")
    step.figures("peers", TITLE, pd.concat([table, curves], ignore_index=True), plot)
    export(step, table, dials)
    remember(step, chosen, table, seen | ks.hashes_of(choosing))
    return table


def transfer(step: ks.Step, other: Path, **reading: Any) -> pd.DataFrame:
    """Report another run's choices on all of this run's new subjects."""
    files = [other / f"peers_chosen{suffix}.json" for suffix in (step.suffix, "")]
    if not (files := [file for file in files if file.is_file()]):
        raise ks.UserError(
            f"{other} has no peers_chosen.json. Run 15_peers.py in that folder first."
        )
    stored = step.read_json(files[0], "chosen", "found_on")
    cases = unseen_cases(step, {*stored["found_on"]})
    require(cases, "are new to those choices", "closed_book", "fake")
    table = report(step, "transfer", cases, stored["chosen"], confidences(step, cases), **reading)
    step.figures("peers_transfer", TITLE, table, plot)
    return table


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
    settings = [{name: one[name] for name in NORMAL} for one in chosen if one["strength"]]
    values = respond(step, part, cases, settings, confidence)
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


@ks.script("peers", __doc__)
@click.option(
    "--dial",
    type=ks.flags.PATH,
    multiple=True,
    help="Compare this file of 14_gates.py, or this neuron file. Can be repeated. [default: the "
    "run's gates.json, heads.json, kape.parquet and effect.parquet]",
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
    help="A chosen setting may cost so many points of F1: closed book, with the gold passage, and "
    "with the gold passage where the model does not know the answer.",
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
    step: ks.Step, max_f1_drop: float, text: str | None, chosen_in: Path | None, **choosing: Any
) -> None:
    source = click.get_current_context().get_parameter_source
    for name in choosing if chosen_in else ():
        if source(name) is not click.core.ParameterSource.DEFAULT:
            raise ks.UserError(f"--chosen-in brings its settings with it. Leave --{name} out.")
    if step.options.key_source:
        raise ks.UserError("Responses are compared here, and no keys. Leave --key-source out.")
    reading: dict[str, Any] = {"budget": max_f1_drop / 100, "texts": step.passages(text, TEXTS)}
    if chosen_in:
        table = transfer(step, chosen_in, **reading)
    else:
        table = compare(step, **choosing, **reading)
    dials = [name for name in table.peer.unique() if f"random {name}" in {*table.peer}]
    step.conclude(finding, table, dials)
    step.finish(printed(table))


if __name__ == "__main__":
    main()
