"""03. Which of those flows does the answer depend on?

With L the mean cross-entropy of the target's tokens (Wang et al., Eq. 5, without its transpose):

    gradient         S[l,d,s] = sum over heads h of |A[l,h,d,s] * dL/dA[l,h,d,s]|
    gradient_summed  S[l,d,s] = |sum over h of A * dL/dA|, as in "Label Words are Anchors"

summed over the edges of each flow, as in 02. Where there are no gradients, as for an ordinary NDIF
key, the third method measures what saliency estimates:

    ablation         L with one flow's edges in one layer set to zero after the softmax, minus L

Takes gold and fake questions.

    python analyses/03_saliency.py --run runs/a

A copy of this file runs anywhere that the knowstream package can be imported.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from knowstream import cli
from knowstream.model import flows
from knowstream.results.flows import report_flows
from knowstream.step import Step
from knowstream.tables import Cell

if TYPE_CHECKING:
    from torch import Tensor

    from knowstream.model.batch import Batch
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
    import torch

    past = model.read([case.prompt[: case.spans["context"][0]] for case in cases])
    batch = past.then([case.forced() for case in cases])
    attentions, gathered, loss = [], [], []

    with model.trace(batch):
        model.embedding.output.requires_grad_()  # the weights stay frozen
        for layer in range(model.layers):
            attentions.append(model.attention(layer))
            gathered.append(attentions[-1].output)
        loss.append(losses(model, batch, cases).sum())  # rows do not affect each other

    gradients = torch.autograd.grad(loss, gathered)  # (batch, head, query, d_head) per layer
    edges = [flows.edges(batch, cases, cell["flow"]) for cell in cells]
    totals = torch.zeros(len(cases), len(cells), model.layers, dtype=torch.float64)
    summed_first = cells[0]["method"] == "gradient_summed"
    for layer, (attention, gradient) in enumerate(zip(attentions, gradients, strict=True)):
        for row in range(len(cases)):
            for queries in batch.chunks(row):
                terms = attention.weights(row, queries)  # (head, query, key)
                terms = terms * attention.sensitivity(gradient[row, :, queries], row)
                saliency = terms.sum(0).abs() if summed_first else terms.abs().sum(0)
                for index, flow in enumerate(edges):
                    totals[row, index, layer] += flow.total(saliency, row, queries)
    return flows.as_rows(cases, cells, totals)


def measure_ablation(model: Model, cases: list[Tokens], cells: list[Cell]) -> list[dict[str, Any]]:
    import torch

    changes = [ablate(model, cases, cell["flow"]) for cell in cells]
    return flows.as_rows(cases, cells, torch.stack(changes, dim=1))


def ablate(model: Model, cases: list[Tokens], flow: str) -> Tensor:
    """The change in loss, (case, layer). Only what an ablation can reach is run again."""
    import torch

    source, destination = flows.FLOWS[flow]
    starts = [max(case.spans[source][0], case.spans[destination][0]) for case in cases]
    past = model.read([case.prompt[:start] for case, start in zip(cases, starts, strict=True)])
    batch = past.then([case.forced() for case in cases])
    edges, found = flows.edges(batch, cases, flow), []
    residuals: list[Tensor] = []

    with model.trace(batch):
        residuals.extend(model.output("residual", layer) for layer in range(model.layers))
        found.append(losses(model, batch, cases))

    for layer in range(model.layers):
        with model.trace(batch):
            if layer:
                model.resume(layer - 1, residuals[layer - 1])
            attention = model.attention(layer)
            gathered = attention.output.to(torch.float32, copy=True)
            for row in range(len(cases)):
                for queries in batch.chunks(row):
                    weights = attention.weights(row, queries)
                    removed = weights * edges.mask(row, queries).to(weights.device)
                    gathered[row, :, queries] -= attention.gather(removed, row)
            attention.output = gathered.to(attention.value_states.dtype)
            found.append(losses(model, batch, cases))

    return torch.stack(found[1:], dim=1) - found[0][:, None]


def lacks(case: Tokens, cell: Cell) -> str | None:
    return flows.lacks(case, cell) or case.lacks("target")


@cli.script("saliency", __doc__)
@click.option("--method", type=click.Choice(list(METHODS)), default="gradient", show_default=True)
@cli.stages
def main(step: Step, method: str, stages: str | None) -> None:
    cuts, cases = step.borders(stages), step.cases(questions=("gold", "fake"))
    cells = [{"method": method, "flow": flow} for flow in flows.FLOWS]
    measure = measure_ablation if method == "ablation" else measure_saliency
    step.fill("saliency", cases, cells, measure, lacks, gradients=method != "ablation")

    results = {}
    for used, rows in step.rows("saliency").groupby("method"):
        name, title, axis = METHODS[used]
        by_stage = report_flows(step, name, rows, cuts, title, axis)
        if used == method:
            results[f"{title}, mean over each stage's layers"] = by_stage
    step.finish(results)


if __name__ == "__main__":
    main()
