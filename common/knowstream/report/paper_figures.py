"""The counterparts of the papers' figures, from the steps' summaries, for the page to draw."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from knowstream.cases.case import CONDITIONS
from knowstream.data.storage import read_csv, read_parquet
from knowstream.errors import warn
from knowstream.report import chart_data
from knowstream.report.claim_table import remedy
from knowstream.report.columns import COMPONENTS, FLOWS, ROLES, SUBJECT_CORRUPTED, USUAL
from knowstream.report.evidence import Evidence
from knowstream.report.terms import terms_in
from knowstream.results import charts, stats
from knowstream.run.folder import Run

FLOW_NAMES = {name: f"{name}: {a} \u2192 {b}" for name, (a, b) in FLOWS.items()}
MEASURES = ["d", "d_relative", "em", "cem", "f1"]
ORDER = [*FLOWS, "last_subject", "last", *COMPONENTS, *MEASURES, *charts.COLOURS]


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
    usual: dict[str, Any] = field(default_factory=dict)  # other experiments get views of their own
    group: str = "questions"  # the group that is shown first
    name: str = ""  # names it in the page's address
    claims: tuple[str, ...] = ()  # the claims whose tests are made from its measure
    x_title: str = "Layer"


TOTAL = {"measure": ["total"], "condition": ["gold", "fake", "retrieved"]}
BY_RELEVANCE = ["gold", "hard", "hard_minus", "random"]
CUT = {"target": "external", "seed": 1}
TRACED = {**USUAL, **SUBJECT_CORRUPTED, "method": "exact"}
WANG = [
    Exhibit(
        "Attention flow by depth, under gold and fake passages",
        "A flow is the attention that one part of the prompt pays to another. A curve's peak is "
        "where that part reads the key: the model's answer, where it stands in the passage.",
        "attention-flow",
        "attention_flow_summary",
        "curves",
        ["flow"],
        "Summed attention",
        TOTAL,
        name="flow",
        claims=("W1", "W2", "W3", "W11"),
    ),
    Exhibit(
        "Flow per key token, under gold and fake passages",
        "A longer key gets more attention, so conditions are compared per key token. If the gold "
        "and fake curves coincide, attention does not tell a true passage from a false one.",
        "attention-flow",
        "attention_flow_summary",
        "curves",
        ["flow"],
        "Attention per key token",
        {"measure": ["per_key_token"], "flow": [*FLOWS], "condition": ["gold", "fake"]},
        name="flow-per-token",
        claims=("W4",),
    ),
    Exhibit(
        "Saliency by depth",
        "The same flows, weighted by how much the answer depends on them. A flow that is large "
        "above but small here is attention that does not matter.",
        "saliency",
        "saliency_summary",
        "curves",
        ["flow"],
        "Summed |A \u00b7 dL/dA|",
        TOTAL,
        name="flow-saliency",
        claims=("W5", "W11"),
    ),
    Exhibit(
        "Flow by the passage's relevance",
        "The claim is that the curves drop in the order gold, hard, random. Its test leaves out "
        "keys that are only an article, such as \u201cThe\u201d, and these curves keep them.",
        "attention-flow",
        "attention_flow_summary",
        "curves",
        ["flow"],
        "Attention per key token",
        {"measure": ["per_key_token"], "flow": [*FLOWS], "condition": BY_RELEVANCE},
        name="relevance",
        claims=("W6",),
    ),
    Exhibit(
        "Cutting key \u2192 query in each stage",
        "The query is kept from attending to the key, in one stage at a time. A cell is blue if "
        "that lowers the answer's probability, red if it raises it, and grey if not measured.",
        "knockout",
        "knockout_stages",
        "heatmap",
        ["measure", "control"],
        "Fall",
        {"measure": ["d", "d_relative"]},
        "stage",
        usual={"edge": "key>query", "sweep": None, **CUT},
        name="stage-knockout",
        claims=("W7",),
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
        name="neurons",
    ),
    Exhibit(
        "Accuracy with neurons silenced",
        "A set of neurons matters if its bar differs from normal, and from that of as many other "
        "neurons.",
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
        name="silenced-accuracy",
        claims=("W8", "W9"),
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
        name="silenced-perplexity",
    ),
    Exhibit(
        "The logit lens on attention and MLPs",
        "A rise is where a component promotes that answer. Gold and fake passages state different "
        "tokens, so part of a gap between their curves can be a gap between those tokens.",
        "logit-lens",
        "logit_lens_summary",
        "curves",
        ["target", "component"],
        "Logit",
        {"measure": ["logit"]},
        name="lens",
        claims=("W10", "W12"),
    ),
]
GHOSH = [
    Exhibit(
        "Causal tracing",
        "Noise is added to the subject, and then one state is restored: that of one token (a row, "
        "down to the prompt's last) in one layer or a window around it. A cell is blue if that "
        "brings the answer back, red if it pushes it further away, and grey if not measured.",
        "causal-tracing",
        "causal_tracing_summary",
        "heatmap",
        ["condition", "component"],
        "AIE",
        series="role",
        usual=TRACED,
        group="known facts",
        name="tracing",
    ),
    Exhibit(
        "Indirect effect with and without a context",
        "If a context displaces recall, the gold curve lies below closed_book at the last subject "
        "token. The random curve shows what any text in front of the fact does.",
        "causal-tracing",
        "causal_tracing_summary",
        "curves",
        ["role", "component"],
        "AIE",
        {"role": ["last_subject", "last"]},
        usual=TRACED,
        group="known facts",
        name="indirect-effect",
        claims=("G1",),
    ),
    Exhibit(
        "Attention contribution to the last token",
        "What a token of each part of the prompt adds to the last token. The claims are that a "
        "context lowers the subject's curve, and that the key's curve exceeds it.",
        "attention-flow",
        "attention_contribution_summary",
        "curves",
        ["source"],
        "L2 norm per token",
        group="known facts",
        name="contribution",
        claims=("G2", "G3"),
    ),
    Exhibit(
        "Attention knockout in windows of layers",
        "A dip is where the last token needs to attend to that part of the prompt. The claim is "
        "that a context flattens the subject's dip.",
        "knockout",
        "knockout_windows",
        "curves",
        ["edge", "control"],
        "Relative change of p",
        usual={"sweep": "window 9", **CUT},
        group="known facts",
        name="window-knockout",
        claims=("G4",),
        x_title="Centre of the window (layer)",
    ),
]


def neuron_counts(run: Run) -> pd.DataFrame:
    """How many neurons of each kind every selection has in each layer, laid out as a summary."""
    parts = []
    for name in run.info.get("steps", {}).get("kape", {}).get("tables", []):
        if (file := run.path / name).is_file():
            table, about = read_parquet(file, ["layer", "kind"])
            counts = pd.crosstab(table.layer, table.kind).reindex(
                index=range(run.info["layers"]), columns=["ik", "ek"], fill_value=0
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
        views[group, ", ".join(special), ""] = stats.printable(part)
        for dataset, of_dataset in part[~part.dataset.isin([stats.AVERAGE, ""])].groupby("dataset"):
            views[group, ", ".join(special), dataset] = stats.printable(of_dataset)
    return views


def views_by_name(exhibit: Exhibit, runs: list[Run]) -> dict[str, list[pd.DataFrame | None]]:
    """Each view's rows in each run, with None for a run that lacks it. The usual view is first."""
    each = [views_of(exhibit, run) for run in runs]
    names = sorted(
        {name for views in each for name in views},
        key=lambda name: (
            name[0] != exhibit.group,
            -sum((*name[:2], "") in views for views in each),
            name,
        ),
    )
    return {
        ", ".join(filter(None, [*name[:2], name[2] or "all data sets"])): [
            views.get(name) for views in each
        ]
        for name in names
    }


def gaps(exhibit: Exhibit, runs: list[Run], views: dict[str, list[Any]]) -> list[str]:
    """The command that measures an exhibit, for each run that has none of its views."""
    return [
        remedy(run, exhibit in GHOSH, exhibit.step)
        for index, run in enumerate(runs)
        if all(parts[index] is None for parts in views.values())
    ]


def note_on(exhibit: Exhibit, rows: pd.DataFrame) -> str:
    """The data sets, n and settings of some rows."""
    named = [f"{c} {rows[c].iloc[0]}" for c, usual in exhibit.usual.items() if usual is None]
    datasets = rows.dataset[rows.dataset != stats.AVERAGE].unique()
    notes = [*datasets, f"n = {stats.count_range(rows.n)}", *stats.caveats(rows), *named]
    return "; ".join(filter(None, notes))


def split_into_panels(exhibit: Exhibit, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each panel's title and rows, with panels and series in the order in which they are shown."""

    def place(column: pd.Series) -> pd.Series:
        if column.name == "condition":
            return stats.reading_order(column)
        order = ROLES if exhibit.series == column.name == "role" else ORDER
        return column.map(lambda value: order.index(value) if value in order else len(order))

    def title(values: tuple) -> str:
        labels = (
            "control" * bool(value) if column == "control" else FLOW_NAMES.get(value, value)
            for column, value in zip(exhibit.panels, values, strict=True)
        )
        return ", ".join(filter(None, labels))

    rows = rows.sort_values([*exhibit.panels, exhibit.series], key=place, kind="stable")
    parts = rows.groupby(exhibit.panels, sort=False) if exhibit.panels else [((), rows)]
    return {title(values): part for values, part in parts}


def charts_of(exhibit: Exhibit, rows: pd.DataFrame, layers: int) -> dict[str, chart_data.Chart]:
    """One run's charts in a view, by their titles."""
    drawn = {}
    for title, part in split_into_panels(exhibit, rows).items():
        if part.duplicated([exhibit.x, exhibit.series]).any():  # as from an edited script
            warn(f"{exhibit.file}.csv has several rows for one point, so `{title}` is not drawn.")
            continue
        if exhibit.mark == "curves":
            chart = chart_data.curves(
                part, exhibit.series, exhibit.y_title, layers, exhibit.x_title
            )
        elif exhibit.mark == "bars":
            chart = chart_data.bars(part, exhibit.x, exhibit.series, exhibit.y_title)
        else:  # heatmaps of one component, or of one measure, share their colour scale
            kind = [column for column in exhibit.panels if column != "control"][-1]
            reach = rows["mean"][rows[kind] == part[kind].iloc[0]].abs().max()
            places = [*range(layers)] if exhibit.x == "layer" else sorted(set(rows[exhibit.x]))
            chart = chart_data.heatmap(
                part, exhibit.x, places, exhibit.series, exhibit.y_title, reach
            )
        drawn[title] = chart | {"title": title or exhibit.y_title, "note": note_on(exhibit, part)}
    return drawn


def figure(exhibit: Exhibit, runs: list[Run]) -> dict[str, Any]:
    """An exhibit for the page. A view has a row per panel, and in it a chart or None per run."""
    by_name = views_by_name(exhibit, runs)
    views: list[dict[str, Any]] = []
    for name, parts in by_name.items():
        each = [
            {} if rows is None else charts_of(exhibit, rows, run.info["layers"])
            for run, rows in zip(runs, parts, strict=True)
        ]
        titles = dict.fromkeys(title for of_run in each for title in of_run)
        views.append({"name": name, "panels": [[c.get(title) for c in each] for title in titles]})
    about = {name: getattr(exhibit, name) for name in ("name", "title", "reading", "claims")}
    drawn = [chart for view in views for row in view["panels"] for chart in row if chart]
    texts = [exhibit.title, exhibit.reading, exhibit.y_title, *by_name]
    terms = terms_in([*texts, *chart_data.texts_of(drawn)])
    return about | {"views": views, "gaps": gaps(exhibit, runs, by_name), "terms": terms}
