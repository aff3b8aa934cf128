"""03. Which of those flows does the answer depend on?

With L the mean cross-entropy of the target's tokens (Wang et al., Eq. 5, without its transpose):

    gradient         S[l,d,s] = sum over heads h of |A[l,h,d,s] * dL/dA[l,h,d,s]|
    gradient_summed  S[l,d,s] = |sum over h of A * dL/dA|, as in "Label Words are Anchors"

summed over the edges of each flow, as in 02. Where there are no gradients, as for an ordinary NDIF
key, the third method measures what saliency estimates:

    ablation         L with one flow's edges in one layer set to zero after the softmax, minus L

Takes gold and fake questions. --per-head leaves out the sum over heads, or ablates each alone.

    python analyses/03_saliency.py --run runs/a
    python analyses/03_saliency.py --run runs/a --per-head

A copy of this file runs in any project, with knowstream installed or with the folder
common/knowstream copied beside it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click
from knowstream.model.backward import Backward
from knowstream.results.flows import report_flows
from knowstream.results.heads import report_heads
from knowstream.tables import Cell

from knowstream import cli
from knowstream.errors import UserError
from knowstream.filling import Wanted
from knowstream.model import flows
from knowstream.model.sweep import BASELINE, Sweep
from knowstream.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.batch import Batch, Past
    from knowstream.model.tokens import Tokens
    from knowstream.model.traced import Model

METHODS = {  # file name, title, axis
    "gradient": ("saliency", "Saliency", "Summed |A \u00b7 dL/dA|"),
    "gradient_summed": (
        "saliency_summed",
        "Saliency, heads summed first",
        "|\u03a3 A \u00b7 dL/dA|",
    ),
    "ablation": ("saliency_ablation", "Ablation of each flow", "Change in loss (nats)"),
}


def losses(model: Model, batch: Batch, cases: list[Tokens]) -> Tensor:
    targets = [case.answers["target"] for case in cases]
    logprobs = model.score(batch, targets)
    return -logprobs / logprobs.new_tensor([len(target) for target in targets])


def measure_saliency(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    """dL/dA[d,s] is the gradient at what head h gathered for d, dotted with the value of s."""
    starts = flows.first_query(cases, cells)  # nothing before the key needs a gradient
    past = model.read([case.prompt[:start] for case, start in zip(cases, starts, strict=True)])
    scored = len(cases[0].answers["target"])
    backward = Backward(model, past, [case.forced() for case in cases], scored)
    summed_first = cells[0]["method"] == "gradient_summed"
    totals = flows.totals(model, cases, cells)

    for batch in backward:  # one, unless a prompt is long
        attentions, gathered = [], []
        with model.trace(batch):
            model.embedding.output.requires_grad_()  # the weights stay frozen
            for layer in model.walk():
                attentions.append(model.attention(layer))
                gathered.append(attentions[-1].output)
            if backward.at_end:
                backward.loss(losses(model, batch, cases).sum())  # rows do not affect each other
            else:
                backward.pass_on()

        sums = flows.Sums(batch, cases, cells)
        gradients = backward.gradients(gathered)  # each (batch, head, query, d_head)
        for layer, gradient in enumerate(gradients):
            for row, queries in sums.blocks:
                terms = attentions[layer].weights(row, queries)  # (head, query, key)
                terms = terms * attentions[layer].sensitivity(gradient[row, :, queries], row)
                saliency = (terms.sum(0, keepdim=True) if summed_first else terms).abs_()
                totals[row, :, layer] += sums.of(saliency, row, queries)
    return flows.head_rows(cases, cells, totals)


def measure_ablation(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    import torch

    past, rows = model.read([case.prompt for case in cases]), []
    for cell in cells:
        ablated = range(model.heads) if "per_head" in cell else [slice(None)]
        changes = torch.stack([ablate(model, cases, cell["flow"], past, h) for h in ablated], -1)
        rows += flows.head_rows(cases, [cell], changes[:, None])
    return rows


def ablate(
    model: Model,
    cases: list[Tokens],
    flow: str,
    past: Past | None = None,
    head: int | slice = slice(None),
) -> Tensor:
    """The change in loss, (case, layer). Only what an ablation can reach is run again."""
    import torch

    past = past or model.read([case.prompt for case in cases])
    starts = flows.first_query(cases, [{"flow": flow}])
    batch = past.shortened(starts).then([case.forced() for case in cases])
    edges, sweep, found = flows.edges(batch, cases, flow), Sweep(model), []

    for window in [BASELINE, *(range(at, at + 1) for at in range(model.layers))]:
        with model.trace(batch):
            for layer in sweep.layers(window):
                if layer not in window:
                    continue
                attention = model.attention(layer)
                gathered = attention.output.to(torch.float32, copy=True)
                for row in range(len(cases)):
                    for queries in batch.chunks(row):
                        weights = attention.weights(row, queries)
                        removed = weights * edges.mask(row, queries).to(weights.device)
                        gathered[row, head, queries] -= attention.gather(removed, row)[head]
                attention.output = gathered.to(attention.value_states.dtype)
            found.append(losses(model, batch, cases))

    return torch.stack(found[1:], dim=1) - found[0][:, None]


def traced_length(case: Tokens, cells: list[Cell]) -> int:
    return len(case.forced()) - flows.first_query([case], cells)[0]


def size(case: Tokens, cells: list[Cell]) -> int:
    """A case's share of --batch-tokens, under gradients. What is only read takes far less."""
    return traced_length(case, cells) + len(case.prompt) // 8


def cost(case: Tokens, cells: list[Cell], layers: int, heads: int = 1) -> tuple[int, float]:
    """For --dry-run: a batch's passes, and the tokens that one case sends through the model."""
    if cells[0]["method"] != "ablation":
        return 2, case.own_length() + 1.5 * traced_length(case, cells)
    sweeps = [cell for cell in cells for _ in range(heads if "per_head" in cell else 1)]
    reached = sum(traced_length(case, [cell]) for cell in sweeps)
    return 1 + len(sweeps) * (1 + layers), case.own_length() + reached * (layers + 3) / 2


def lacks(case: Tokens, cell: Cell) -> str | None:
    return flows.lacks(case, cell) or case.lacks("target")


@cli.script("saliency", __doc__)
@click.option("--method", type=click.Choice(list(METHODS)), default="gradient", show_default=True)
@cli.stages
@cli.per_head(help="Also give each head's saliency.")
def main(step: Step, method: str, stages: str | None, per_head: bool = False) -> None:
    if per_head and method == "gradient_summed":
        raise UserError("gradient_summed adds the heads up first. Use --per-head without it.")
    cuts, cases = step.borders(stages), step.cases(questions=("gold", "fake"))
    cells: list[Cell] = [{"method": method, "flow": flow} for flow in flows.FLOWS]
    wanted = [
        Wanted("saliency", cases, cells, lacks),
        Wanted("saliency_heads", cases * per_head, [{**c, "per_head": True} for c in cells], lacks),
    ]
    measure = measure_ablation if method == "ablation" else measure_saliency
    task: dict[str, Any] = {} if method == "ablation" else {"gradients": True, "size": size}
    step.fill_together(
        wanted, measure, cost=lambda case, own: cost(case, own, step.layers, step.heads), **task
    )

    results = {}
    for used, rows in step.rows("saliency", compact=True).groupby("method"):
        name, title, axis = METHODS[used]
        by_stage = report_flows(step, name, rows, cuts, title, axis)
        if used == method:
            results[f"{title}, mean over each stage's layers"] = by_stage
    by_head = step.rows("saliency_heads", compact=True)
    for used, rows in by_head.groupby("method") if len(by_head) else ():
        name, title, _ = METHODS[used]
        top = report_heads(step, name, rows, title)
        if used == method:
            results[f"{title}: the top heads from the key to the answer prompt"] = top
    step.finish(results)


if __name__ == "__main__":
    main()
