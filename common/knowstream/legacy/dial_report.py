"""07's dial: its curves, the setting that one half of the questions chooses, and its export."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

import pandas as pd

from knowstream.cases.case import KEY_COLUMNS
from knowstream.data.storage import write_file
from knowstream.errors import warn
from knowstream.model.hooks import FORMAT
from knowstream.results import charts, stats
from knowstream.results.outputs import slug
from knowstream.run.neurons import FEW_QUESTIONS, KINDS, half_of

if TYPE_CHECKING:
    from knowstream.legacy.step import Step

Sets = dict[str, list[list[int]]]  # for each setting, the neurons of each layer
NORMAL = {"neurons": "", "setting": "normal", "scale": 1.0}
MEASURES = {
    "follows_passage": "Share that follows the passage",
    "follows_memory": "Share that follows the memory",
    "gold_f1": "F1 with the gold passage",
    "closed_book_f1": "F1 closed book",
}
DIRECTIONS = {"passage": 1, "memory": -1}  # the sign of the wanted change in follows_passage
COSTS = ["gold_f1", "closed_book_f1"]
AIM = 0.2
WITHIN = "within the cost"
SET = ["neurons", "setting", "scaled"]
ROUNDING = 1e-9


def values_of(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    """A row per case, set, scale and measure. A set's scale 1 is its own cases' `normal`."""
    fake = rows.condition == "fake"
    rows = rows.assign(
        follows_passage=(rows.follows == "passage").where(fake),
        follows_memory=(rows.follows == "memory").where(fake),
        gold_f1=rows.f1.where(rows.condition == "gold"),
        closed_book_f1=rows.f1.where(rows.condition == "closed_book"),
        half=rows.id.map({case.id: half_of(case.question) for case in step.run.cases}),
    )
    normal = rows.setting == "normal"
    own = rows.loc[~normal, [*KEY_COLUMNS, *SET]].drop_duplicates()
    rows = pd.concat([rows[~normal], rows[normal].drop(columns=SET).merge(own)])
    return stats.long(rows, [*MEASURES]).dropna(subset="value")


def report(
    step: Step, rows: pd.DataFrame, turned: dict[str, Sets], budget: float
) -> dict[str, pd.DataFrame]:
    """Write the summaries of every selection, and export those that this command has `turned`."""
    values, by = values_of(step, rows), [*SET, "measure", "scale"]
    summary = stats.summarise(values, by)
    step.outputs.summary("dial_summary", summary, "Conflicts and F1 with neurons scaled.")
    paired = stats.differences(values, by, "scale", 1.0)
    step.outputs.summary("dial_differences", paired, "The same, minus scale 1.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {
            name.replace("_", " ").replace("f1", "F1"): charts.points(
                own, "scale", "Scale", y_title, "setting"
            )
            for name, y_title in MEASURES.items()
            if len(own := shown[shown.measure == name])
        }
        return charts.grid(panels, 2)

    # Known facts have a closed-book F1 of 1 by definition, so the cost is taken on all of them.
    drawn = summary[~summary.group.str.startswith("known")]
    title = "The dial: whom the model follows in a conflict, and at what cost"
    step.outputs.figures("dial", title, drawn, plot, {"neurons": None})

    chosen = choices(values[~values.group.str.startswith("known")], budget)
    caption = (
        f"The setting that moves most within {100 * budget:g} points of F1 on one half of the "
        "questions, and the change that it makes on the other half."
    )
    step.outputs.summary("dial_choice", chosen, caption)
    if not turned:
        return {}
    own = chosen[chosen.neurons.isin(list(turned))] if len(chosen) else chosen
    if own.empty:
        warn("choosing a setting needs conflicts, gold and closed-book cases in both halves.")
        return {}
    moved = own[own.measure == "follows_passage"]
    if moved.n.min() < FEW_QUESTIONS:
        warn(f"only {moved.n.min()} conflicts report a setting; use {FEW_QUESTIONS} or more.")
    for _, own_rows in own[~own.control & (own.chosen == WITHIN)].groupby(
        ["group", "neurons", "towards"]
    ):
        export(step, own_rows.set_index("measure"), turned[own_rows.neurons.iloc[0]])
    own = own.assign(**{column: 100 * own[column] for column in ("mean", "low", "high")})
    own = own.assign(text=own.apply(stats.interval, axis=1).where(own["mean"].notna(), ""))
    index = [
        "group",
        "neurons",
        "towards",
        "control",
        "chosen",
        "setting",
        "scaled",
        "scale",
        "aim",
    ]
    table = own.pivot(index=index, columns="measure", values="text")
    table = table[[*MEASURES]].rename_axis(columns=None).reset_index()
    return {"Change in points, on questions that neither found nor chose the setting": table}


def changes(values: pd.DataFrame) -> pd.DataFrame:
    return stats.headline(stats.differences(values, [*SET, "measure", "scale"], "scale", 1.0))


def candidates(means: pd.DataFrame, sign: int, budget: float) -> Iterator[tuple[str, pd.DataFrame]]:
    """The setting that moves most within the budget, or no row. If that falls short of the aim,
    also the cheapest that reaches it."""
    moves, cost = sign * means.follows_passage, -means[COSTS].min(axis=1)
    cheap = moves[(cost <= budget + ROUNDING) & (moves > ROUNDING)].nlargest(1)
    yield WITHIN, means.loc[cheap.index, [*SET, "scale"]]
    reaching = cost[moves >= AIM - ROUNDING].nsmallest(1)
    if len(reaching) and not (cheap >= AIM - ROUNDING).any():
        yield "over the cost", means.loc[reaching.index, [*SET, "scale"]]


def choices(values: pd.DataFrame, budget: float) -> pd.DataFrame:
    """For each selection and direction, among its sets and again among the random ones."""
    found = []
    for (group, neurons), own in values.groupby(["group", "neurons"]):
        if own.groupby(["half", "measure"]).ngroups < 2 * len(MEASURES):
            continue
        choosing, reporting = (changes(own[own.half == half]) for half in (0, 1))
        means = choosing.pivot(
            index=[*SET, "scale"], columns="measure", values="mean"
        ).reset_index()
        unturned = own[(own.half == 1) & (own.scale == 1) & (own.measure == "follows_passage")]
        before = stats.headline(stats.summarise(unturned, []))["mean"].iloc[0]
        for control, (towards, sign) in product((False, True), DIRECTIONS.items()):
            for rule, setting in candidates(
                means[means.setting.isin(KINDS) != control], sign, budget
            ):
                best = reporting.merge(setting)
                if setting.empty:  # nothing is measured of a dial that is left alone
                    blank = dict.fromkeys(["mean", "low", "high"], math.nan)
                    best = reporting.drop_duplicates("measure")
                    best = best.assign(setting="none", scaled=0, scale=1.0, **blank)
                change = best.set_index("measure")["mean"].reindex([*MEASURES])
                met = sign * change.follows_passage >= AIM - ROUNDING
                met &= (change[COSTS] >= -budget - ROUNDING).all()
                room = (1 - before if sign > 0 else before) >= AIM - ROUNDING
                aim = "met" if met else "missed" if room else "no room"
                about = {"towards": towards, "control": control, "chosen": rule, "before": before}
                found.append(best.assign(group=group, neurons=neurons, **about, aim=aim))
    return pd.concat(found).drop(columns="minus") if found else pd.DataFrame()


def export(step: Step, measures: pd.DataFrame, sets: Sets) -> None:
    """What `knowstream.dial.applied` reads. A file of an earlier choice goes, if there is none."""
    choice = measures.loc["follows_passage"]
    parts = [choice.neurons, choice.group, step.outputs.limited, "towards", choice.towards]
    file = step.run.path / f"dial_{slug(' '.join(parts))}.json"
    if choice.setting == "none":
        return file.unlink(missing_ok=True)
    dial = {"format": FORMAT, **{name: step.run.info[name] for name in ("model", "commit")}}
    changed = json.loads(
        measures[["mean", "low", "high", "n"]].to_json(orient="index", double_precision=4)
    )
    dial |= {"aim": choice.aim, "change": changed, "scale": float(choice.scale)}
    text = json.dumps(dial | {"neurons": sets[choice.setting]}) + "\n"
    if not (DIRECTIONS[choice.towards] * choice[["low", "high"]] > 0).all():
        warn(f"{file.name} has no clear effect on the questions that did not choose it.")
    with step.run.locked():
        if not file.exists() or file.read_text(encoding="utf-8", errors="replace") != text:
            step.record_table(file.name)
            write_file(file, text)
    step.written = [*dict.fromkeys([*step.written, file.name])]
