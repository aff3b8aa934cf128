"""The counterparts of the papers' figures, from the steps' summaries, for the page to draw."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from typing import Any

import altair as alt
import pandas as pd

from knowstream.cases.case import CONDITIONS
from knowstream.errors import warn
from knowstream.files.storage import read_parquet
from knowstream.results import charts, stats
from knowstream.results.rounding import ROUNDING, is_below
from knowstream.run.derived import read_summary
from knowstream.run.folder import Run
from knowstream.tools.report import embedding
from knowstream.tools.report.claim_table import remedy
from knowstream.tools.report.columns import COMPONENTS, FLOWS, ROLES, SUBJECT_CORRUPTED, USUAL
from knowstream.tools.report.embedding import Figure
from knowstream.tools.report.evidence import RUN_AGAIN, Evidence, first_readable
from knowstream.tools.report.terms import terms_in

Views = dict[tuple[str, ...], pd.DataFrame]  # rows by group, experiment and data set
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
# The claims that are tested on one panel of an exhibit: its flow, and the stages.
TESTED = {
    "W1": {"exhibit": "flow", "where": ["kc", "stage 1 against stage 4"]},
    "W2": {"exhibit": "flow", "where": ["kq", "stage 2 against stages 1 and 4"]},
    "W3": {"exhibit": "flow", "where": ["ka", "stage 3 against stages 1 and 4"]},
    "W6": {"exhibit": "relevance", "where": ["kq", "stage 2"]},
}
WANG = [
    Exhibit(
        "Flow per key token, under gold and fake passages",
        "A flow is the attention that a part of the prompt pays to the key, which is the model's "
        "answer in the passage. If the gold and fake curves coincide, attention does not tell a "
        "true passage from a false one.",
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
        "Total attention flow by depth",
        "The claims on stages are tested on these totals, under gold. A longer key has a larger "
        "total, so compare the conditions per key token, above.",
        "attention-flow",
        "attention_flow_summary",
        "curves",
        ["flow"],
        "Total attention",
        TOTAL,
        name="flow",
        claims=("W1", "W2", "W3", "W11"),
    ),
    Exhibit(
        "Saliency by depth",
        "The same flows, weighted by how much the answer depends on them. A flow that is large "
        "above but small here is attention that does not matter.",
        "saliency",
        "saliency_summary",
        "curves",
        ["flow"],
        "|A \u00b7 dL/dA| per key token",
        TOTAL | {"measure": ["per_key_token"]},
        name="flow-saliency",
        claims=("W5", "W11"),
    ),
    Exhibit(
        "Flow by the passage's relevance",
        "W6 claims that in the panel kq, in stage 2, gold lies above hard and hard above random. "
        "Its test leaves out keys that are only an article, such as \u201cThe\u201d, and these "
        "curves keep them.",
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
        "tokens, so part of a gap between their curves can be a gap between those tokens. In the "
        "faded layers, the lens on the residual stream does no better than guessing. A single "
        "component can still stand out there.",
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
        file = run.path / name
        if file.is_file() and not run.outdated(file.stem):
            table, about = read_parquet(file, ["layer", "kind"])
            counts = pd.crosstab(table.layer, table.kind).reindex(
                index=range(run.info["layers"]), columns=["ik", "ek"], fill_value=0
            )
            rows = counts.stack().rename("mean").reset_index()
            parts.append(rows.assign(file=file.stem, n=len(about["questions"])))
    rest = {"group": "questions", "dataset": "", "low": None, "high": None, "datasets": 1}
    return pd.concat(parts, ignore_index=True).assign(**rest) if parts else pd.DataFrame()


def rows_of(exhibit: Exhibit, run: Run) -> pd.DataFrame:
    if exhibit.file == "kape":
        rows = neuron_counts(run)
    else:
        rows = read_summary(run, f"{exhibit.file}.csv")
    if rows.empty:
        return rows
    for column, values in exhibit.where.items():
        invented = column == "condition" and ~rows[column].isin(CONDITIONS)  # these always show
        rows = rows[rows[column].isin(values) | invented]
    facts, known = (rows[rows.group == group] for group in ("facts", "known facts"))
    if facts.n.tolist() == known.n.tolist():  # only known facts were measured: show them once
        rows = rows.drop(facts.index)
    return rows[rows.shown] if "shown" in rows else rows


def views_of(exhibit: Exhibit, run: Run) -> Views:
    """The rows of each view. A column with no usual value has other values in every run, so they
    are numbered, and no. 1 has the most questions."""
    views: Views = {}
    rows = rows_of(exhibit, run)
    if rows.empty:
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
            rank = ranks[column].index(value)
            if exhibit.usual[column] is None and rank > 0:
                special.append(f"{column} no. {rank + 1}")
            elif exhibit.usual[column] not in (None, value):
                special.append(f"{column} {value}")
        views[group, ", ".join(special), ""] = stats.printable(part)
        for dataset, of_dataset in part[~part.dataset.isin([stats.AVERAGE, ""])].groupby("dataset"):
            views[group, ", ".join(special), dataset] = stats.printable(of_dataset)
    return views


def note_on(exhibit: Exhibit, rows: pd.DataFrame) -> str:
    """The data sets, n and settings of some rows."""
    named = [f"{c} {rows[c].iloc[0]}" for c, usual in exhibit.usual.items() if usual is None]
    datasets = rows.dataset[rows.dataset != stats.AVERAGE].unique()
    notes = [*datasets, f"n = {stats.count_range(rows.n)}", *stats.caveats(rows), *named]
    if is_below(rows).any():
        notes.append(charts.CIRCLED)
    return "; ".join(filter(None, notes))


def order_of(exhibit: Exhibit, column: pd.Series) -> pd.Series:
    """A `key` for `sort_values` that puts panels and series in their order on the page."""
    if column.name == "condition":
        return stats.reading_order(column)
    order = ROLES if exhibit.series == column.name == "role" else ORDER
    return column.map(lambda value: order.index(value) if value in order else len(order))


def chart_of(exhibit: Exhibit, rows: pd.DataFrame, layers: int, unread: int) -> Any:
    """The chart that all of a run's panels share. `rows` are those of every run and view, so that
    a series has one colour throughout."""
    rows = rows.drop_duplicates([exhibit.series, exhibit.x])
    if exhibit.mark == "curves":
        shade = charts.colour(rows, exhibit.series).legend(symbolType="square", title=None)
        chart = embedding.over_layers(shade, exhibit.y_title, layers, exhibit.x_title, rows)
        chart.layer += charts.veil(layers, unread)
        return chart
    if exhibit.mark == "bars":
        return charts.bars(rows, exhibit.x, exhibit.series, exhibit.y_title)
    rows = rows.sort_values(exhibit.series, key=partial(order_of, exhibit))
    chart = charts.heatmap(rows, exhibit.x, exhibit.series, exhibit.y_title, 1, False)
    # White is zero, so a cell that was not measured shows a grey background.
    return chart.properties(view=alt.ViewBackground(fill="#BBBBBB"))


def along(exhibit: Exhibit, rows: pd.DataFrame, places: list[Any]) -> list[dict[str, Any]]:
    """Each series with its values at all places on the x axis, and None where it has no row."""
    measures = ["mean", *rows.filter(["low", "high", "n", ROUNDING]).dropna(axis=1, how="all")]
    by_series: dict[str, dict[Any, dict[str, float]]] = {}
    columns = [rows[name].tolist() for name in (exhibit.series, exhibit.x, *measures)]
    for series, place, *values in zip(*columns, strict=True):
        by_series.setdefault(series, {})[place] = dict(zip(measures, values, strict=True))
    lines = []
    for series, cells in by_series.items():
        line = {exhibit.series: series, exhibit.x: places}
        for name in measures:
            line[name] = embedding.rounded(cells.get(place, {}).get(name) for place in places)
        lines.append(line)
    return lines


def figures_of(
    exhibit: Exhibit, rows: pd.DataFrame, chart_for: Callable, layers: int, readable: int | None
) -> dict[str, Figure]:
    """One run's figures in a view, by their titles. The layers below `readable` are faded, and
    all but the last if it is not known."""
    unread = layers - 1 if readable is None else readable
    chart = chart_for(layers, unread)
    places = list(range(layers)) if exhibit.x == "layer" else charts.in_order(rows[exhibit.x])
    rows = rows.sort_values([*exhibit.panels, exhibit.series], key=partial(order_of, exhibit))
    figures = {}
    for values, part in rows.groupby(exhibit.panels or ["group"], sort=False):
        panel = dict(zip(exhibit.panels, values, strict=False))
        is_control = panel.pop("control", False)
        labels = [FLOW_NAMES.get(value, value) for value in panel.values()]
        title = ", ".join([*labels, "control"] if is_control else labels) or exhibit.y_title
        if part.duplicated([exhibit.x, exhibit.series]).any():  # as from an edited script
            warn(f"{exhibit.file}.csv has several rows for one point, so `{title}` is not drawn.")
            continue
        note = note_on(exhibit, part) + (f". {RUN_AGAIN}" if readable is None else "")
        figure = embedding.figure(chart, along(exhibit, part, places), title, note)
        # Heatmaps of one component or measure share a scale, and other panels only across runs.
        # A control has the scale of its effect.
        scale = labels[-1] if exhibit.mark == "heatmap" else ", ".join(labels)
        figures[title] = figure | {"scale": scale, "unread": unread}
    return figures


def drawn_views(exhibit: Exhibit, runs: list[Run], each: list[Views]) -> list[dict[str, Any]]:
    """Given `each` run's views, all of them with the usual one first. A view has a row of `panels`
    for each title, which holds each run's figure or None."""

    def rank(name: tuple[str, ...]) -> tuple:
        group, experiment, _ = name
        runs_with_it = sum((group, experiment, "") in views for views in each)
        return group != exhibit.group, -runs_with_it, name

    rows = pd.concat(rows for views in each for rows in views.values())
    depths = [run.info["layers"] for run in runs]
    is_lens = exhibit.step == "logit-lens"
    readable = [first_readable(run) if is_lens else {} for run in runs]
    chart_for = cache(partial(chart_of, exhibit, rows))
    drawn = []
    names = sorted(set().union(*each), key=rank)
    for name in names:
        group, experiment, dataset = name
        if dataset and sum(other[:2] == name[:2] for other in names) == 2:
            continue  # the only data set's view would repeat that of all data sets
        by_run = [
            figures_of(exhibit, views[name], chart_for, layers, first.get(group) if is_lens else 0)
            if name in views
            else {}
            for views, layers, first in zip(each, depths, readable, strict=True)
        ]
        figures = [figure for of_run in by_run for figure in of_run.values()]
        for scale in {figure["scale"] for figure in figures}:
            alike = [figure for figure in figures if figure["scale"] == scale]
            embedding.share_scale(alike, 0, is_signed=exhibit.mark == "heatmap")
        titles = dict.fromkeys(figure["title"] for figure in figures)
        panels = [[of_run.get(title) for of_run in by_run] for title in titles]
        label = ", ".join(filter(None, [group, experiment, dataset or "all data sets"]))
        drawn.append({"name": label, "panels": panels})
    return drawn


def described(exhibit: Exhibit, runs: list[Run]) -> dict[str, Any]:
    """An exhibit for the page, with the command that measures it for each run that lacks it."""
    each = [views_of(exhibit, run) for run in runs]
    views = drawn_views(exhibit, runs, each) if any(each) else []
    lacking = [run for run, of_run in zip(runs, each, strict=True) if not of_run]
    gaps = [remedy(run, exhibit in GHOSH, exhibit.step) for run in lacking]
    texts = [exhibit.title, exhibit.reading, exhibit.y_title]
    for view in views:
        texts.append(view["name"])
        for figure in filter(None, chain(*view["panels"])):
            texts += [figure["title"], figure["note"]]
            for row in figure["rows"]:
                texts += [row[exhibit.series], *map(str, row[exhibit.x])]
    return vars(exhibit) | {"views": views, "gaps": gaps, "terms": terms_in(texts)}
