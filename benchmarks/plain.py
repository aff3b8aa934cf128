"""The usual way to measure: transformers with hooks, one case and one cell per pass.

For models that are laid out like Llama. Attention runs eagerly only where its weights are read,
generation has its cache and stops at the line's end, and the weights are frozen. Each function
gives its numbers by the columns that name them in the script's table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from knowstream.model.tokens import Tokens
from knowstream.tools.report.columns import FLOWS

Numbers = dict[tuple, Any]
RIVALS = 16


def edges(sources: list[int], destinations: list[int], length: int) -> Tensor:
    mask = torch.zeros(length, length, dtype=torch.bool)
    mask[torch.tensor(destinations)[:, None], sources] = True
    return mask.tril(-1)


class Response:
    """Greedy tokens, and at each step the logits of the likeliest few."""

    def __init__(self, tokens: list[int], logits: Tensor) -> None:
        values, rivals = (top.tolist() for top in logits.float().topk(RIVALS))
        self.tokens = tokens
        self.logits = [dict(zip(*step, strict=True)) for step in zip(rivals, values, strict=True)]

    def gap(self, other: list[int]) -> float:
        """How far from a tie it was where another response parts from this one. Rounding can tip
        a near tie, and nothing after it is comparable."""
        for ours, theirs, logits in zip(self.tokens, other, self.logits, strict=False):
            if ours != theirs:
                return (logits[ours] - logits.get(theirs, -torch.inf)) / max(abs(logits[ours]), 1)
        return 0 if len(other) == len(self.tokens) else torch.inf


class Plain:
    def __init__(self, model: Any, line_ends: list[int], blanks: set[int]) -> None:
        self.model, self.line_ends, self.blanks = model, line_ends, blanks
        self.blocks = list(model.model.layers)
        self.embedding, self.norm, self.head = (
            model.model.embed_tokens,
            model.model.norm,
            model.lm_head,
        )
        self.parts = {
            "attention": [block.self_attn for block in self.blocks],
            "mlp": [block.mlp for block in self.blocks],
            "residual": self.blocks,
        }
        self.activations = [block.mlp.act_fn for block in self.blocks]

    @contextmanager
    def hooks(self, changes: dict[Any, Callable[[Tensor], Any]]) -> Iterator[None]:
        """Each function may read its module's output, or change it in place."""
        with ExitStack() as stack:
            for module, change in changes.items():

                def hook(module: Any, inputs: Any, output: Any, change: Any = change) -> None:
                    change(output[0] if isinstance(output, tuple) else output)

                stack.enter_context(module.register_forward_hook(hook))
            yield

    def run(self, ids: list[int], copies: int = 1, **options: Any) -> Any:
        batch = torch.tensor([ids] * copies, device=self.model.device)
        return self.model(batch, **{"use_cache": False, **options})

    def with_attention(self, ids: list[int], **options: Any) -> Any:
        self.model.set_attn_implementation("eager")
        try:
            return self.run(ids, output_attentions=True, **options)
        finally:
            self.model.set_attn_implementation("sdpa")

    def outputs(self, modules: list[Any], ids: list[int]) -> list[Tensor]:
        seen: dict[Any, Tensor] = {}
        with self.hooks({m: lambda x, m=m: seen.update({m: x[0]}) for m in modules}):  # type: ignore[misc]
            self.run(ids)
        return [seen[module] for module in modules]

    def logprob(self, logits: Tensor, target: list[int]) -> Tensor:
        logprobs = logits[:, -len(target) :].float().log_softmax(-1)
        return logprobs[:, range(len(target)), target].sum(-1)

    def respond(self, case: Tokens, longest: int) -> Response:
        """A line break ends the response, but not while that is only white space."""
        ends = {"eos_token_id": self.line_ends, "pad_token_id": self.line_ends[0]}
        tokens: list[int] = []
        logits: list[Tensor] = []
        while len(tokens) < longest and self.blanks.issuperset(tokens):
            ids = torch.tensor([case.prompt + tokens], device=self.model.device)
            written = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=longest - len(tokens),
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
                **ends,
            )
            tokens = written.sequences[0, len(case.prompt) :].tolist()
            logits += written.logits
        return Response(tokens, torch.cat(logits))

    def deactivate(self, case: Tokens, neurons: list[list[int]], longest: int) -> Numbers:
        silenced = {
            module: lambda x, at=chosen: x.index_fill_(-1, torch.tensor(at, device=x.device), 0)
            for module, chosen in zip(self.activations, neurons, strict=True)
            if chosen
        }
        with self.hooks(silenced):  # type: ignore[arg-type]
            numbers: Numbers = {("response",): self.respond(case, longest)}
            for name in {"internal", "external"} & case.answers.keys():
                logprob = self.logprob(self.run(case.forced(name)).logits, case.answers[name])
                numbers[f"nll_{name}",] = -float(logprob) / len(case.answers[name])
        return numbers

    def sums(self, case: Tokens, flows: list[str], matrices: list[Tensor]) -> Numbers:
        numbers: Numbers = {}
        for flow in flows:
            source, destination = (case.spans[span] for span in FLOWS[flow])
            mask = edges(source, destination, len(matrices[0])).to(matrices[0].device)
            numbers |= {(flow, layer): float(m[mask].sum()) for layer, m in enumerate(matrices)}
        return numbers

    def flows(self, case: Tokens, flows: list[str], sources: dict[str, list[int]]) -> Numbers:
        output = self.with_attention(case.prompt, use_cache=bool(sources))
        numbers = self.sums(case, flows, [a[0].float().sum(0) for a in output.attentions])
        for layer, attention in enumerate(self.parts["attention"] if sources else []):
            paid = output.attentions[layer][0, :, -1, :, None]
            values = output.past_key_values.layers[layer].values[0]
            weighted = paid * values.repeat_interleave(len(paid) // len(values), 0)
            norms = (weighted.transpose(0, 1).flatten(1) @ attention.o_proj.weight.T).norm(dim=-1)
            numbers |= {(name, layer): float(norms[at].mean()) for name, at in sources.items()}
        return numbers

    def saliency(self, case: Tokens, flows: list[str]) -> Numbers:
        with self.hooks({self.embedding: Tensor.requires_grad_}):
            output = self.with_attention(case.forced())
        loss = -self.logprob(output.logits, case.answers["target"]) / len(case.answers["target"])
        pairs = zip(output.attentions, torch.autograd.grad(loss, output.attentions), strict=True)
        return self.sums(case, flows, [(a.detach() * g)[0].float().abs().sum(0) for a, g in pairs])

    def knockout(self, case: Tokens, ends: list[list[int]], layers: range) -> float:
        length = len(case.forced())
        allowed = torch.ones(length, length, dtype=torch.bool).tril()
        mask = (allowed & ~edges(ends[0], ends[1], length))[None, None].to(self.model.device)
        with ExitStack() as stack:
            for layer in layers:
                hook = self.parts["attention"][layer].register_forward_pre_hook(
                    lambda _, given, named: (given, {**named, "attention_mask": mask}),
                    with_kwargs=True,
                )
                stack.enter_context(hook)
            return float(self.logprob(self.run(case.forced()).logits, case.answers["target"]))

    def clean_states(self, case: Tokens) -> dict[Any, Tensor]:
        modules = [module for by_layer in self.parts.values() for module in by_layer]
        return dict(zip(modules, self.outputs(modules, case.forced()), strict=True))

    def restored(
        self,
        case: Tokens,
        noise: Tensor,
        clean: dict[Any, Tensor],
        name: str,
        layers: range,
        at: slice,
    ) -> float:
        """The mean p(target) over the noise samples, which are one batch, as in ROME."""
        changes: dict[Any, Any] = {
            self.embedding: lambda x: x[:, -noise.shape[1] :].add_(noise.to(x))
        }
        for module in (self.parts[name][layer] for layer in layers):
            changes[module] = lambda x, module=module: x[:, at].copy_(clean[module][at])
        with self.hooks(changes):
            logits = self.run(case.forced(), len(noise)).logits
        return float(self.logprob(logits, case.answers["target"]).double().exp().mean())

    def firing(self, case: Tokens) -> Tensor:
        activations = self.outputs(self.activations, case.prompt)
        return torch.stack([(a[case.spans["body"]] > 0).sum(0) for a in activations]).cpu()

    def lens(self, ids: list[int], tokens: dict[str, int]) -> Numbers:
        """All layers, components and targets that are read after `ids`, from one pass."""
        names = [(name, layer) for name in self.parts for layer in range(len(self.blocks))]
        states = self.outputs([self.parts[name][layer] for name, layer in names], ids)
        logits = self.head(self.norm(torch.stack([state[-1] for state in states]))).float()
        logprobs = logits.log_softmax(-1)
        numbers: Numbers = {}
        for target, token in tokens.items():
            ranks = 1 + (logits > logits[:, [token]]).sum(-1)
            values = zip(names, logprobs[:, token].tolist(), ranks.tolist(), strict=True)
            numbers |= {(target, *name): logprob for name, logprob, _ in values}
        return numbers
