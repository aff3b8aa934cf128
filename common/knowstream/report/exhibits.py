"""The counterparts of the papers' figures, from the steps' summaries, for the page to draw."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from knowstream.cases.case import CONDITIONS
from knowstream.data.storage import read_csv, read_parquet
from knowstream.report.claim_table import remedy
from knowstream.report.columns import COMPONENTS, FLOWS, ROLES, SUBJECT_CORRUPTED, USUAL
from knowstream.report.evidence import Evidence
from knowstream.results import charts, stats
from knowstream.run.folder import Run

FLOW_NAMES = {name: f"{name}: {a} \u2192 {b}" for name, (a, b) in FLOWS.items()}
ORDER = [*FLOWS, "last_subject", "last", *COMPONENTS, "em", "cem", "f1", *charts.COLOURS]


@dataclass
class Exhibit:
    title: str
    reading: str  # how to read it
    step: str
    file: str
    mark: str  # curves, bars or heatmap
    panels: list[str]  # the columns that tell its panels apart
    y_title: str
    where: dict[str, list[Any]] = field(default_factory=dict)
    x: str = "layer"
    series: str = "condition"  # the column that gets the colours, or a heatmap's rows
    usual: dict[str, Any] = field(default_factory=dict)  # other experiments get views of their part
    group: str = "questions"  # the group that is shown first


TOTAL = {"measure": ["total"], "condition": ["gold", "fake", "retrieved"]}
BY_RELEVANCE = ["gold", "hard", "hard_minus", "random"]
CUT = {"target": "external", "seed": 1}
TRACED = {**USUAL, **SUBJECT_CORRUPTED, "method": "exact"}
WANG = [
    Exhibit(
        "Attention flow by depth, under gold and fake passages",
        "A curve's peak is where that span reads the answer in the passage; if gold and fake "
        "coincide, attention does not tell true from false (W1 to W4).",
        "attention-flow",
        "attention_flow_summary",
        "curves",
        ["flow"],
        "Summed attention",
        TOTAL,
    ),
    Exhibit(
        "Saliency by depth",
        "The same flows, weighted by how much the answer's loss depends on them: a flow that is "
        "large above but small here is attention that does not matter (W5, W11).",
        "saliency",
        "saliency_summary",
        "curves",
        ["flow"],
        "Summed |A \u00b7 dL/dA|",
        TOTAL,
    ),
    Exhibit(
        "Flow by the passage's relevance",
        "Flow per key token, since keys differ in length; the claim is that the curves drop in the "
        "order gold, hard, random (W6, which leaves out keys that are only an article).",
        "attention-flow",
        "attention_flow_summary",
        "curves",
        ["flow"],
        "Attention per key token",
        {"measure": ["per_key_token"], "flow": [*FLOWS], "condition": BY_RELEVANCE},
    ),
    Exhibit(
        "Cutting key \u2192 query in each stage",
        "Blue cells are stages in which the cut lowers the answer's probability, by d or as a "
        "share of it; the control cuts as many other tokens (W7).",
        "knockout",
        "knockout_stages",
        "heatmap",
        ["measure", "control"],
        "Fall",
        {"measure": ["d", "d_relative"]},
        "stage",
        usual={"edge": "key>query", "sweep": None, **CUT},
    ),
    Exhibit(
        "Where the knowledge neurons are",
        "How many neurons of each layer fire mostly without a passage (ik) or with one (ek).",
        "kape",
        "kape",
        "curves",
        [],
        "Neurons",
        series="kind",
        usual={"file": "kape"},
    ),
    Exhibit(
        "Accuracy with neurons silenced",
        "A set matters if its bar differs from normal and from its random control (W8, W9).",
        "deactivate",
        "deactivate_summary",
        "bars",
        ["measure"],
        "Score",
        {
            "measure": ["em", "cem", "f1"],
            "condition": ["closed_book", "gold", "hard_minus", "retrieved"],
        },
        "condition",
        "setting",
        {"neurons": None},
    ),
    Exhibit(
        "Perplexity with neurons silenced",
        "Above 1, silencing a set makes that answer less likely: ik should do so for the "
        "internal answer, and ek for the external one.",
        "deactivate",
        "deactivate_perplexity",
        "bars",
        ["measure"],
        "Perplexity over normal's",
        {},
        "condition",
        "setting",
        {"neurons": None},
    ),
    Exhibit(
        "The logit lens on attention and MLPs",
        "A rise is where a component promotes that answer; gold and fake plant different tokens, "
        "so part of a gap can be theirs (W10, W12).",
        "logit-lens",
        "logit_lens_summary",
        "curves",
        ["target", "component"],
        "Logit",
        {"measure": ["logit"]},
    ),
]
GHOSH = [
    Exhibit(
        "Causal tracing",
        "A blue cell is a state that, restored alone, brings the answer back after the subject was "
        "corrupted.",
        "causal-tracing",
        "causal_tracing_summary",
        "heatmap",
        ["condition", "component"],
        "AIE",
        series="role",
        usual=TRACED,
        group="known facts",
    ),
    Exhibit(
        "Indirect effect with and without a context",
        "If a context displaces recall, the gold curve lies below closed book at the last subject "
        "token; random shows what any prefix does (G1).",
        "causal-tracing",
        "causal_tracing_summary",
        "curves",
        ["role", "component"],
        "AIE",
        {"role": ["last_subject", "last"]},
        usual=TRACED,
        group="known facts",
    ),
    Exhibit(
        "Attention contribution to the last token",
        "What a token of each span adds to the last one: the claim is that a context lowers the "
        "subject's curve, and that the key's exceeds it (G2, G3).",
        "attention-flow",
        "attention_contribution_summary",
        "curves",
        ["source"],
        "L2 norm per token",
        group="known facts",
    ),
    Exhibit(
        "Attention knockout in windows of layers",
        "A dip is where the last token needs that span; the claim is that a context flattens the "
        "subject's (G4).",
        "knockout",
        "knockout_windows",
        "curves",
        ["edge", "control"],
        "Relative change of p",
        usual={"sweep": "window 9", **CUT},
        group="known facts",
    ),
]


def neuron_counts(run: Run) -> pd.DataFrame:
    """How many neurons of each kind every selection has in each layer, laid out as a summary."""
    parts = []
    for name in run.info.get("steps", {}).get("kape", {}).get("tables", []):
        if (file := run.path / name).is_file():
            table, about = read_parquet(file, ["layer", "kind"])
            counts = pd.crosstab(table.layer, table.kind).reindex(
                columns=["ik", "ek"], fill_value=0
            )
            rows = counts.stack().rename("mean").reset_index()
            parts.append(rows.assign(file=file.stem, n=len(about["questions"])))
    rest = {"group": "questions", "dataset": "", "low": None, "high": None, "datasets": 1}
    return pd.concat(parts, ignore_index=True).assign(**rest) if parts else pd.DataFrame()


def rows_of(exhibit: Exhibit, run: Run) -> pd.DataFrame:
    rows = (
        neuron_counts(run) if exhibit.file == "kape" else read_csv(run.path / f"{exhibit.file}.csv")
    )
    if rows.empty:
        return rows
    for column, values in exhibit.where.items():
        invented = column == "condition" and ~rows[column].isin(CONDITIONS)  # these always show
        rows = rows[rows[column].isin(values) | invented]
    facts, known = (rows[rows.group == group] for group in ("facts", "known facts"))
    if facts.n.tolist() == known.n.tolist():  # only known facts were measured: show them once
        rows = rows.drop(facts.index)
    return rows[rows.shown] if "shown" in rows else rows


def views_of(exhibit: Exhibit, run: Run) -> dict[tuple[str, ...], pd.DataFrame]:
    """The rows of each view, by (group, experiment, data set). A column with no usual value has
    other values in every run, so they are numbered, and no. 1 has the most questions."""
    views: dict[tuple[str, ...], pd.DataFrame] = {}
    if (rows := rows_of(exhibit, run)).empty:
        return views
    columns = [column for column in exhibit.usual if column in rows]
    ranks = {
        column: [*rows.groupby(column).n.max().sort_values(ascending=False, kind="stable").index]
        for column in columns
    }
    if "neurons" in ranks:  # show first the neurons that the claims are about
        ranks["neurons"].sort(key=[Evidence(run).neurons()].count, reverse=True)
    for (group, *values), part in rows.groupby(["group", *columns]):
        special = []
        for column, value in zip(columns, values, strict=True):
            if exhibit.usual[column] is None and (rank := ranks[column].index(value)):
                special.append(f"{column} no. {rank + 1}")
            elif exhibit.usual[column] not in (None, value):
                special.append(f"{column} {value}")
        views[group, ", ".join(special), ""] = stats.headline(part)
        for dataset, of_dataset in part[~part.dataset.isin([stats.AVERAGE, ""])].groupby("dataset"):
            views[group, ", ".join(special), dataset] = of_dataset
    return views


def panels_of(exhibit: Exhibit, rows: pd.DataFrame, layers: int) -> dict[str, Any]:
    """One run's panels in a view. Each is a list of points [x, series, mean, low, high]."""
    named = [f"{c} {rows[c].iloc[0]}" for c, usual in exhibit.usual.items() if usual is None]
    datasets = rows.dataset[rows.dataset != stats.AVERAGE].unique()
    notes = [*datasets, f"n = {stats.count_range(rows.n)}", *stats.caveats(rows), *named]

    def place(column: pd.Series) -> pd.Series:
        if column.name == "condition":
            return stats.reading_order(column)
        order = ROLES if exhibit.series == column.name == "role" else ORDER
        return column.map(lambda value: order.index(value) if value in order else len(order))

    rows = rows.sort_values([*exhibit.panels, exhibit.series], key=place, kind="stable")
    panels = {}
    for values, part in (
        rows.groupby(exhibit.panels, sort=False) if exhibit.panels else [((), rows)]
    ):
        labels = [
            ("control" * bool(v) if c == "control" else FLOW_NAMES.get(v, v))
            for c, v in zip(exhibit.panels, values, strict=True)
        ]
        points = part[[exhibit.x, exhibit.series, "mean", "low", "high"]].astype(object)
        panels[", ".join(filter(None, labels))] = (
            points.where(points.notna(), None).to_numpy().tolist()
        )
    return {"layers": layers, "note": "; ".join(filter(None, notes)), "panels": panels}


def for_the_page(exhibit: Exhibit, runs: list[Run]) -> dict[str, Any]:
    """Each view holds a part for each run, or None. `gaps` has the command for a run with none."""
    each = [views_of(exhibit, run) for run in runs]
    names = sorted(
        {name for views in each for name in views},
        key=lambda name: (
            name[0] != exhibit.group,
            -sum((*name[:2], "") in views for views in each),
            name,
        ),
    )
    views = [
        {
            "name": ", ".join(filter(None, [*name[:2], name[2] or "all data sets"])),
            "runs": [
                panels_of(exhibit, of_run[name], run.info["layers"]) if name in of_run else None
                for run, of_run in zip(runs, each, strict=True)
            ],
        }
        for name in names
    ]
    gaps = [
        remedy(run, exhibit in GHOSH, exhibit.step)
        for run, of_run in zip(runs, each, strict=True)
        if not of_run
    ]
    shown = ("title", "reading", "mark", "x", "series", "y_title")
    return {name: getattr(exhibit, name) for name in shown} | {"views": views, "gaps": gaps}
