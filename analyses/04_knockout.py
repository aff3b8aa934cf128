"""04. What happens to the answer when one span may not attend to another?

Puts minus infinity on the edges source>destination before the softmax, in every head of a run of
layers. By default it runs both papers' experiments:

    stages   key>query in each stage, for questions under gold, hard, hard_minus and random:
             d = p(target) - p(target, cut)                              (Wang et al., Eq. 6)
    windows  subject>last and key>last in the 9 layers around each layer, for facts and questions
             with a subject under closed_book, gold and random:
             p(target, cut) / p(target) - 1                              (Ghosh et al.)

Wherever the key is cut, a control cuts as many other context tokens in its place. Two more:

    passages    where a case has several, each is cut from all that follows the last one, in every
                layer. The one whose cut costs the response most is where the answer came from.
    --per-head  key>last in one head at a time, for gold questions. The top heads of one half of
                the questions are then cut together on the other half, beside random heads.

    python analyses/04_knockout.py --run runs/a
    python analyses/04_knockout.py --run runs/a --edge 'context>last' --window 5
    python analyses/04_knockout.py --run runs/a --per-head

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click
import numpy as np
import pandas as pd
from knowstream.neurons import half_of
from knowstream.tables import Cell

from knowstream import cli
from knowstream.errors import UserError
from knowstream.filling import Wanted
from knowstream.model.fork import Fork, branch, in_rows
from knowstream.model.sweep import BASELINE, Sweep, longest_first, whole_passes
from knowstream.model.tokens import Tokens, count_edges
from knowstream.results import charts, heads, passages, stats
from knowstream.results import stages as depth
from knowstream.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.batch import Past
    from knowstream.model.traced import Model

SPANS = ("context", "key", "query", "answer_prompt", "subject", "last")
BY_RELEVANCE = ("gold", "hard", "hard_minus", "random")
WITH_AND_WITHOUT = ("closed_book", "gold", "random")
WINDOW = 9  # Geva et al., 2023
DRAWS = 5  # sets of random heads per case
SCORED = {"external": "target", "internal": "internal"}
EXPERIMENT = ["edge", "sweep", "target", "seed"]

Runs = list[dict[str, Any]]


def other_context(case: Tokens) -> list[int]:
    """What a control may cut. Not the prompt's first token: heads park their attention there."""
    return sorted(set(case.positions("context")) - set(case.positions("key")) - {0})


def ends(case: Tokens, cell: Cell) -> list[list[int]]:
    """The positions of an edge's source and of its destination."""
    spans = cell["edge"].split(">")
    found = {span: case.positions(span, SCORED[cell["target"]]) for span in spans}
    if cell["control"]:
        draws = np.random.RandomState([cell["seed"], case.salt])
        found["key"] = sorted(draws.permutation(other_context(case))[: len(found["key"])].tolist())
    return [found[span] for span in spans]


def lacks(case: Tokens, cell: Cell) -> str | None:
    if missing := case.lacks(*cell["edge"].split(">"), SCORED[cell["target"]]):
        return missing
    if cell["control"] and len(other_context(case)) < len(case.spans["key"]):
        return "too few other context tokens for a control"
    return None if count_edges(*ends(case, cell)) else f"{cell['edge']} has no causal edge"


def layers_of(run: dict[str, Any]) -> range:
    return range(run["first_layer"], run["last_layer"] + 1)


def measure(
    model: Model, cases: list[Tokens], cells: list[Cell], runs: Runs | dict[str, Runs]
) -> list[dict[str, Any]]:
    """`runs` are the runs of layers to cut: one list, or one for each `sweep` among the cells."""
    # A cut changes nothing before its first destination, so that part is read once for all cells.
    past = model.read([c.prompt[: max(ends(c, cell)[1][0] for cell in cells)] for c in cases])
    if isinstance(runs, list):
        return knock_out(model, past, cases, cells, runs)
    sweeps = {name: [cell for cell in cells if cell["sweep"] == name] for name in runs}
    found = (knock_out(model, past, cases, own, runs[name]) for name, own in sweeps.items() if own)
    return [row for rows in found for row in rows]


def knock_out(
    model: Model, past: Past, cases: list[Tokens], cells: list[Cell], runs: Runs
) -> list[dict[str, Any]]:
    """Each cell of each case is a branch of its own, and one pass cuts a run in all of them."""
    asked = [(row, case, cell) for row, case in enumerate(cases) for cell in cells]
    sources, destinations = map(list, zip(*(ends(c, cell) for _, c, cell in asked), strict=True))
    targets = [case.answers[SCORED[cell["target"]]] for _, case, cell in asked]
    branches = [
        branch(past, row, case.forced(SCORED[cell["target"]]), own[0])
        for (row, case, cell), own in zip(asked, destinations, strict=True)
    ]
    fork = Fork(model, past, in_rows(branches))
    edges, sweep, logprobs = fork.edges(sources, destinations), Sweep(model), {}

    # The baseline cuts no layer and is otherwise the same, so rounding cannot differ.
    for window in longest_first(map(layers_of, runs)):
        with model.trace(fork):
            for layer in sweep.layers(window):
                if layer in window:
                    model.cut(layer, edges)
            logprobs[window] = model.score(fork, targets).tolist()

    rows = []
    for index, (_, case, cell) in sorted(enumerate(asked), key=lambda own: own[0] % len(cells)):
        count = count_edges(sources[index], destinations[index])
        clean = {"case": case.key, **cell, "edges": count, "logp_clean": logprobs[BASELINE][index]}
        rows += [{**clean, **run, "logp_cut": logprobs[layers_of(run)][index]} for run in runs]
    return rows


def cost(case: Tokens, cells: list[Cell], runs: dict[str, Runs], layers: int) -> tuple[int, float]:
    """For --dry-run: a batch's passes, and the tokens that one case sends through the model."""
    windows = {cell["sweep"]: {*map(layers_of, runs[cell["sweep"]])} for cell in cells}
    tokens = sum(
        (len(case.forced(SCORED[cell["target"]])) - ends(case, cell)[1][0])
        * whole_passes(windows[cell["sweep"]], layers)
        for cell in cells
    )
    return 1 + sum(1 + len(own) for own in windows.values()), case.own_length() + tokens


def measure_passages(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    """A branch for each passage, from the end of the last one on."""
    past = model.read([case.prompt[: case.spans["context"][-1] + 1] for case in cases])
    branches = [
        branch(past, row, case.forced("response"), past.lengths[row], (case, index))
        for row, case in enumerate(cases)
        for index in range(len(case.passages()))
    ]
    fork, asked, logprobs = Fork(model, past, in_rows(branches)), [b.about for b in branches], []
    edges = fork.edges(
        [case.passages()[index] for case, index in asked],
        [list(range(own.start, len(own.ids))) for own in branches],
    )
    for cutting in (False, True):
        with model.trace(fork):
            for layer in model.walk():
                if cutting:
                    model.cut(layer, edges)
            logprobs.append(model.score(fork, [c.answers["response"] for c, _ in asked]).tolist())
    return [
        {"case": case.key, **cells[0], "passage": index, "logp_clean": clean, "logp_cut": cut}
        for (case, index), clean, cut in zip(asked, *logprobs, strict=True)
    ]


def cut_heads(
    model: Model, cases: list[Tokens], cell: Cell, sets: Tensor, windows: list[range]
) -> dict[range, list[list[float]]]:
    """log p(target) by case and set, for the baseline and each window. `sets` says in which heads
    the cell's edge is cut, as booleans (case, set, layer, head)."""
    import torch

    found, answer = (
        [ends(case, {**cell, "control": False}) for case in cases],
        SCORED[cell["target"]],
    )
    past = model.read([case.prompt[: own[1][0]] for case, own in zip(cases, found, strict=True)])
    rows = [row for row in range(len(cases)) for _ in range(sets.shape[1])]
    branches = [branch(past, row, cases[row].forced(answer), past.lengths[row]) for row in rows]
    fork, sweep, logprobs = Fork(model, past, in_rows(branches)), Sweep(model), {}
    edges = fork.edges(*([found[row][end] for row in rows] for end in (0, 1)))
    each = zip(sets.flatten(0, 1), branches, strict=True)
    chosen = fork.laid_out([cut.expand(own.length, -1, -1) for cut, own in each])
    chosen = torch.einsum("bqlh->lbhq", chosen)[..., None]

    for window in longest_first(windows):
        with model.trace(fork):
            for layer in sweep.layers(window):
                if layer in window:
                    model.cut(layer, edges[:, None] & chosen[layer])  # (batch, head, query, key)
            scores = model.score(fork, [cases[row].answers[answer] for row in rows])
            logprobs[window] = scores.view(len(cases), -1).tolist()
    return logprobs


def measure_heads(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    """Each head is a branch, and each layer a pass."""
    import torch

    alone = torch.eye(model.heads, dtype=torch.bool)[:, None].expand(
        len(cases), -1, model.layers, -1
    )
    windows, rows = [range(layer, layer + 1) for layer in range(model.layers)], []
    for cell in cells:
        found = cut_heads(model, cases, cell, alone, windows)
        rows += [
            {"case": case.key, **cell, "layer": window[0], "head": head}
            | {"logp_clean": found[BASELINE][row][head], "logp_cut": found[window][row][head]}
            for row, case in enumerate(cases)
            for window in windows
            for head in range(model.heads)
        ]
    return rows


def measure_head_sets(
    model: Model, cases: list[Tokens], cells: list[Cell], top: list[list[int]]
) -> list[dict[str, Any]]:
    """Cut the `top` heads, each a layer and a head; and in each draw as many of the others."""
    import torch

    (cell,), whole = cells, range(model.layers)
    ranked = [layer * model.heads + head for layer, head in top]
    others = sorted(set(range(model.layers * model.heads)) - set(ranked))
    sets = torch.zeros(len(cases), 1 + DRAWS, model.layers * model.heads, dtype=torch.bool)
    for row, case in enumerate(cases):
        draws = np.random.RandomState([cell["seed"], case.salt])
        for draw in range(1 + DRAWS):
            sets[row, draw, draws.permutation(others)[: len(top)].tolist() if draw else ranked] = (
                True
            )
    found = cut_heads(model, cases, cell, sets.unflatten(-1, (model.layers, -1)), [whole])
    return [
        {"case": case.key, **cell, "control": draw > 0, "draw": draw}
        | {"logp_clean": found[BASELINE][row][draw], "logp_cut": found[whole][row][draw]}
        for row, case in enumerate(cases)
        for draw in range(1 + DRAWS)
    ]


def in_branches(count: Callable[[Tokens], int], passes: int, whole: float) -> dict[str, Any]:
    """The `size` and `cost` of a task with `count` branches per case, whose `passes` amount to so
    many `whole` ones."""

    def tokens(case: Tokens, cells: list[Cell]) -> int:
        if "edge" not in cells[0]:
            return count(case) * (len(case.forced("response")) - case.spans["context"][-1])
        start = ends(case, {**cells[0], "control": False})[1][0]
        return count(case) * (len(case.forced(SCORED[cells[0]["target"]])) - start)

    return {
        "size": lambda case, cells: 2 * len(case.prompt) + 2 * tokens(case, cells),
        "cost": lambda case, cells: (1 + passes, case.own_length() + whole * tokens(case, cells)),
    }


def sweep_stages(cuts: list[int], layers: int) -> tuple[str, Runs]:
    runs = [
        {
            "stage": f"{depth.STAGES.index(name) + 1} {name}",
            "layer": a,
            "first_layer": a,
            "last_layer": b,
        }
        for name, (a, b) in depth.runs(cuts, layers).items()
    ]
    return f"stages {','.join(map(str, cuts))}", runs


def sweep_windows(width: int, layers: int) -> tuple[str, Runs]:
    spans = ((at, at - width // 2, at + (width - 1) // 2) for at in range(layers))
    runs = [
        {"stage": "", "layer": at, "first_layer": max(a, 0), "last_layer": min(b, layers - 1)}
        for at, a, b in spans
    ]
    return f"window {width}", runs


def report_stages(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    rows = stats.long(rows, ["d", "d_relative", "p_clean"])
    by = [*EXPERIMENT, "control", "measure", "stage"]
    summary = stats.summarise(rows, by)
    caption = "Knockout by stage: d = p(target) - p(target, cut), and d_relative = d / p(target)."
    step.outputs.summary("knockout_stages", summary, caption)
    # Key sources differ between a question's conditions, so each condition stands alone here.
    alone = [stats.summarise(own, ["key_source", *by]) for _, own in rows.groupby("condition")]
    by_source = pd.concat(alone).assign(questions="all")
    step.outputs.summary("knockout_key_sources", by_source, f"{caption} By key source.")
    paired = stats.differences(rows, by, "condition", "gold")
    step.outputs.summary("knockout_stage_differences", paired, f"{caption} Minus gold.")

    def plot(shown: pd.DataFrame) -> Any:
        panels = {}
        for measure, legend in (("d", "d"), ("d_relative", "d / p(target)")):
            own = shown[shown.measure == measure]
            for control, cut in own.groupby("control"):
                title = f"{legend}, {'control' if control else 'cutting ' + cut.edge.iloc[0]}"
                reach = own["mean"].abs().max()
                panels[title] = charts.heatmap(cut, "stage", "condition", legend, reach, True)
        return charts.grid(panels, shown.control.nunique()).resolve_scale(color="independent")

    quarters, _ = sweep_stages(step.borders(None), step.layers)
    usual = {"edge": "key>query", "sweep": quarters, "target": "external", "seed": 1}
    title = "Fall in the target's probability when a stage is cut"
    step.outputs.figures("knockout_stages", title, summary, plot, usual)
    if not step.options.key_source:
        each = {**usual, "key_source": None}
        step.outputs.figures("knockout_stages", title, by_source, plot, each)
    return summary[summary.measure == "d"]


def report_windows(step: Step, rows: pd.DataFrame) -> pd.DataFrame:
    rows, by = rows.assign(value=-rows.d_relative), [*EXPERIMENT, "control"]
    summary, overall = stats.summarise(rows, [*by, "layer"]), stats.summarise(rows, by)
    caption = "Relative change of p(target) when a window of layers is cut"
    step.outputs.summary("knockout_windows", summary, f"{caption}, by its centre.")
    step.outputs.summary("knockout_windows_overall", overall, f"{caption}: mean over windows.")
    paired = stats.differences(rows, by, "condition", "gold")
    step.outputs.summary("knockout_window_differences", paired, f"{caption}, minus gold.")

    def plot(shown: pd.DataFrame) -> Any:
        y, x = "Relative change of p(target)", "Centre of the window (layer)"
        panels = {
            f"{edge}{', control' if control else ''}": own
            for (edge, control), own in shown.groupby(["edge", "control"])
        }
        return charts.curves(panels, y, step.layers, columns=3, x_title=x, same_y=True)

    usual = {"sweep": f"window {WINDOW}", "target": "external", "seed": 1}
    step.outputs.figures("knockout_windows", caption, summary, plot, usual)
    return overall


def single_heads(step: Step, edge: str, target: str, rank_by: str, count: int | None) -> None:
    """Map the heads on all questions, rank them on one half, and cut the top ones on the other."""
    cases, cell = step.cases(questions=("gold",)), {"edge": edge, "target": target}
    halves = [[case for case in cases if half_of(case.question) == half] for half in (0, 1)]
    if count and count > (most := step.layers * step.heads // 2):
        raise UserError(f"A control needs as many heads again. Give --top-heads {most} at most.")
    if rank_by != "knockout":  # so that a table that is missing stops it before any work
        heads.ranking(step, rank_by, halves[0], cell)

    def cannot(case: Tokens, cell: Cell) -> str | None:
        return lacks(case, {**cell, "control": False})

    costs = in_branches(lambda _: step.heads, 1 + step.layers, (step.layers + 3) / 2)
    step.fill("knockout_heads", cases, [cell], measure_heads, cannot, **costs)
    name, top = heads.choose(step, rank_by, halves[0], cell, count)
    cells = [{"heads": name, **cell, "seed": step.engine.seed}]
    wanted = Wanted("knockout_head_sets", halves[1] if top else [], cells, cannot)
    costs = in_branches(lambda _: 1 + DRAWS, 2, 2)
    step.fill_together([wanted], measure_head_sets, whole=True, settings={"top": top}, **costs)


def papers(
    step: Step, edge: list[str], window: int | None, stages: str | None, target: str
) -> list:
    """Cut by stages and by windows. Returns the experiments."""
    staged, windowed = ["key>query"], ["subject>last", "key>last"]
    of_stages, of_windows = step.cases(BY_RELEVANCE), step.cases(subjects=WITH_AND_WITHOUT)
    if edge:
        windowed = [e for e in edge if window or (e.endswith(">last") and not stages)]
        staged = [e for e in edge if stages or e not in windowed]
        of_stages = of_windows = step.cases(BY_RELEVANCE, WITH_AND_WITHOUT)
    asked = {"target": target, "seed": step.engine.seed}
    sweeps, wanted, runs = [], [], {}
    for edges, cases, (sweep, own_runs) in (
        (staged, of_stages, sweep_stages(step.borders(stages), step.layers)),
        (windowed, of_windows, sweep_windows(window or WINDOW, step.layers)),
    ):
        cells = [
            {"edge": name, "control": control, "sweep": sweep, **asked}
            for name in edges
            for control in ([False, True] if "key" in name.split(">") else [False])
        ]
        sweeps += [(name, sweep, *asked.values()) for name in edges]
        wanted.append(Wanted("knockout", cases, cells, lacks))
        runs[sweep] = own_runs
    costs = partial(cost, runs=runs, layers=step.layers)
    step.fill_together(wanted, measure, settings={"runs": runs}, cost=costs)
    return sweeps


def check_edges(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    edges = [edge.replace(" ", "") for edge in given]
    span = rf"({'|'.join(SPANS)}|passage_\d+)"
    for edge in edges:
        if not re.fullmatch(f"{span}>{span}", edge):
            raise click.BadParameter(
                f"{edge!r} is not 'source>destination' of {', '.join(SPANS)}, passage_N. Put it in "
                "quotes, or the shell takes > for itself."
            )
    return list(dict.fromkeys(edges))


@cli.script("knockout", __doc__)
@click.option(
    "--edge",
    multiple=True,
    callback=check_edges,
    metavar="'SOURCE>DESTINATION'",
    help=f"Cut this, on every case that has both of {', '.join(SPANS)}: by windows if --window is "
    "given or it ends in last, otherwise by stages. Can be repeated.",
)
@click.option("--window", type=cli.COUNT, help=f"Layers cut at a time. [default: {WINDOW}]")
@cli.stages
@click.option(
    "--target",
    type=click.Choice(list(SCORED)),
    default="external",
    show_default=True,
    help="The answer to score. A fact's external answer is its attribute.",
)
@cli.per_head(help="Cut one head at a time, in place of stages and windows. --edge is key>last.")
@click.option(
    "--rank-by",
    type=click.Choice(list(heads.RANKINGS)),
    help="What ranks the heads: their own cut, or `ka` of 02 or 03 --per-head. [default: knockout]",
)
@click.option("--top-heads", type=cli.COUNT, help=f"Cut together. [default: {heads.TOP}]")
def main(
    step: Step,
    edge: list[str],
    window: int | None,
    stages: str | None,
    target: str,
    per_head: bool = False,
    rank_by: str | None = None,
    top_heads: int | None = None,
) -> None:
    if (window or stages or len(edge) > 1) if per_head else (rank_by or top_heads):
        raise UserError(
            "--per-head takes --rank-by, --top-heads and one --edge, and no --window or --stages. "
            "Run it as a command of its own."
        )
    sweeps = [] if per_head else papers(step, edge, window, stages, target)
    if per_head:
        single_heads(
            step, edge[0] if edge else "key>last", target, rank_by or "knockout", top_heads
        )
    elif not edge:
        step.fill(
            "knockout_passages",
            [case for case in step.cases(questions=("gold", "fake")) if case.passages],
            [{"target": "response"}],
            measure_passages,
            lambda case, _: case.lacks("response"),
            **in_branches(lambda case: len(case.passages()), 2, 2),
        )

    def with_effects(name: str) -> pd.DataFrame:
        large = name in ("knockout", "knockout_heads")
        if len(rows := step.rows(name, compact=large)):
            rows["p_clean"] = np.exp(rows.logp_clean)
            rows["d_relative"] = -np.expm1(rows.logp_cut - rows.logp_clean)
            rows["d"], rows["loss"] = (
                rows.p_clean * rows.d_relative,
                rows.logp_clean - rows.logp_cut,
            )
        return rows

    def just_run(summary: pd.DataFrame) -> pd.DataFrame:
        return summary[pd.MultiIndex.from_frame(summary[EXPERIMENT]).isin(sweeps)]

    results, rows = {}, with_effects("knockout")
    if len(rows) and len(own := rows[rows.stage != ""]):
        summary = just_run(report_stages(step, own))
        shown = stats.brief(summary, ["edge", "control", "condition"], "stage")
        results["d = p(target) - p(target, cut)"] = shown
    if len(rows) and len(own := rows[rows.stage == ""]):
        shown = stats.brief(just_run(report_windows(step, own)), ["edge", "control"], "condition")
        results["Relative change of p(target), mean over the windows"] = shown
    if len(rows := with_effects("knockout_passages")):
        results |= passages.report_knockout(step, rows)
    if len(rows := with_effects("knockout_heads")):
        results |= heads.report_knockout(step, rows, with_effects("knockout_head_sets"))
    step.finish(results)


if __name__ == "__main__":
    main()
