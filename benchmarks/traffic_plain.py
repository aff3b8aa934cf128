"""The plain nnsight way to measure: one case and one trace per cell, as in nnsight's tutorials.

A cell is one intervention, such as one edge cut in one window of layers. What is only read takes
one trace for all layers. Each trace runs with `use_cache=False`. `generate` keeps its usual cache,
which stays on the host. `net` is a Llama, with eager attention wherever its weights are read.
"""

from __future__ import annotations

from typing import Any

import nnsight
import torch
from torch import Tensor

Edges = tuple[list[int], list[int]]  # the sources, and the destinations that attend to them


def inputs(tokens: list[int], copies: int = 1) -> dict[str, Any]:
    return {"input_ids": torch.tensor([tokens] * copies), "use_cache": False}


def logprob(net: Any, answer: list[int]) -> Tensor:
    """Inside a trace: each row's log-probability of the answer, which ends its tokens."""
    logprobs = net.lm_head.output[:, -len(answer) :].float().log_softmax(-1)
    return logprobs[:, range(len(answer)), answer].sum(-1)


def on_edges(matrix: Tensor, edges: Edges) -> Tensor:
    return matrix[0][:, edges[1]][:, :, edges[0]]


def output_of(net: Any, component: str, layer: int) -> Tensor:
    block = net.model.layers[layer]
    if component == "attention":
        return block.self_attn.output[0]
    return block.mlp.output if component == "mlp" else block.output


def greedy(prompt: list[int], steps: int) -> dict[str, Any]:
    """The arguments of `generate` for a response of exactly this many steps."""
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    return {"input_ids": torch.tensor([prompt]), "do_sample": False, "pad_token_id": 0, **lengths}


def respond(net: Any, prompt: list[int], steps: int) -> Tensor:
    with net.generate(**greedy(prompt, steps)) as tracer:
        tokens = nnsight.save(tracer.result)
    return tokens


def respond_from(net: Any, prompt: list[int], allowed: list[list[int]]) -> Tensor:
    """At each step, only that step's `allowed` tokens can be written."""
    with net.generate(**greedy(prompt, len(allowed))) as tracer:
        for step in tracer.iter[: len(allowed)]:
            logits = net.lm_head.output
            logits[..., allowed[step]] += 1e4
        tokens = nnsight.save(tracer.result)
    return tokens


def scale_neurons(net: Any, neurons: list[list[int]], factor: float) -> None:
    for block, chosen in zip(net.model.layers, neurons, strict=False):
        if chosen:
            activations = block.mlp.act_fn.output
            activations[..., chosen] *= factor


def respond_scaled(
    net: Any, prompt: list[int], steps: int, neurons: list[list[int]], factor: float
) -> Tensor:
    with net.generate(**greedy(prompt, steps)) as tracer:
        for _ in tracer.iter[:steps]:
            scale_neurons(net, neurons, factor)
        tokens = nnsight.save(tracer.result)
    return tokens


def score(net: Any, prompt: list[int], answer: list[int], silenced: list[list[int]]) -> Tensor:
    with net.trace(**inputs(prompt + answer[:-1])):
        scale_neurons(net, silenced, 0)
        logp = nnsight.save(logprob(net, answer))
    return logp


def flows(net: Any, prompt: list[int], edges: list[Edges], sources: list[int]) -> list[Tensor]:
    """The attention on each set of edges, and what the `sources` contribute to the last token."""
    with net.trace(**inputs(prompt)):
        sums = nnsight.save([])
        for block in net.model.layers:
            values = block.self_attn.v_proj.output[0, sources] if sources else None
            weights = block.self_attn.output[1]
            sums.extend(on_edges(weights, pair).sum() for pair in edges)
            if values is not None:
                paid = weights[0, :, -1, sources].T[..., None]  # (source, head, 1)
                values = values.unflatten(1, (net.config.num_key_value_heads, -1))
                values = values.repeat_interleave(paid.shape[1] // values.shape[1], 1)
                # The sandbox has no weights, so the module itself multiplies by W_O.
                sums.append(block.self_attn.o_proj((paid * values).flatten(1)).norm(dim=-1))
    return sums


def saliency(net: Any, prompt: list[int], answer: list[int], edges: list[Edges]) -> list[Tensor]:
    with net.trace(**inputs(prompt + answer[:-1])):
        net.model.embed_tokens.output.requires_grad_()
        attentions, sums = [], nnsight.save([])
        for block in net.model.layers:
            attentions.append(block.self_attn.output[1])
        with logprob(net, answer).sum().backward():
            for weights in reversed(attentions):
                gradient = weights.grad
                for pair in edges:
                    sums.append((on_edges(weights, pair) * on_edges(gradient, pair)).abs().sum())
    return sums


def effect(net: Any, prompt: list[int], answer: list[int]) -> list[Tensor]:
    """Each neuron's activation times its gradient."""
    with net.trace(**inputs(prompt + answer[:-1])):
        net.model.embed_tokens.output.requires_grad_()
        activations, sums = [], nnsight.save([])
        for block in net.model.layers:
            activations.append(block.mlp.act_fn.output)
        with logprob(net, answer).sum().backward():
            for activation in reversed(activations):
                sums.append((activation * activation.grad).sum(1))
    return sums


def ablate(net: Any, prompt: list[int], answer: list[int], edges: Edges, layer: int) -> Tensor:
    with net.trace(**inputs(prompt + answer[:-1])):
        attention = net.model.layers[layer].self_attn.source.attention_interface_1
        weights = attention.source.nn_functional_dropout_0.output
        weights[0, :, torch.tensor(edges[1])[:, None], edges[0]] = 0
        logp = nnsight.save(logprob(net, answer))
    return logp


def knockout(
    net: Any, prompt: list[int], answer: list[int], edges: Edges, layers: range, head: int | None
) -> Tensor:
    """Cut the edges in one head, or if that is None in all."""
    tokens = prompt + answer[:-1]
    heads = 1 if head is None else net.config.num_attention_heads
    mask = torch.ones(1, heads, len(tokens), len(tokens), dtype=torch.bool).tril()
    mask[0, head or 0, torch.tensor(edges[1])[:, None], edges[0]] = False
    with net.trace(**inputs(tokens)):
        for layer in layers:
            net.model.layers[layer].self_attn.inputs[1]["attention_mask"] = mask
        logp = nnsight.save(logprob(net, answer))
    return logp


def states(
    net: Any, prompt: list[int], answer: list[int], components: list[str]
) -> tuple[dict[tuple[str, int], Tensor], Tensor]:
    """The outputs of a clean run, to patch into others. `components` are in a layer's order."""
    with net.trace(**inputs(prompt + answer[:-1])):
        outputs = nnsight.save({})
        for layer in range(len(net.model.layers)):
            for component in components:
                outputs[component, layer] = output_of(net, component, layer)
        logp = nnsight.save(logprob(net, answer))
    return outputs, logp


def patch(
    net: Any, prompt: list[int], answer: list[int], component: str, layers: range, samples: int
) -> Tensor:
    """Overwrite a state in each layer; which state, and with what, changes no message. If there are
    `samples` of noise, they are added to the embeddings in one batch, as in ROME."""
    with net.trace(**inputs(prompt + answer[:-1], max(samples, 1))):
        if samples:
            embeddings = net.model.embed_tokens.output
            embeddings[:, -1] += torch.randn_like(embeddings[:, -1])
        for layer in layers:
            output_of(net, component, layer)[:, -1] = 0
        logp = nnsight.save(logprob(net, answer))
    return logp


def firing(net: Any, prompt: list[int]) -> list[Tensor]:
    with net.trace(**inputs(prompt)):
        counts = nnsight.save([])
        for block in net.model.layers:
            counts.append((block.mlp.act_fn.output > 0).sum(1))
    return counts


def lens(net: Any, tokens: list[int], targets: list[int]) -> list[Tensor]:
    """All layers, components and targets that are read after these tokens."""
    with net.trace(**inputs(tokens)):
        logprobs = nnsight.save([])
        for layer in range(len(net.model.layers)):
            for component in ("attention", "mlp", "residual"):
                logits = net.lm_head(net.model.norm(output_of(net, component, layer)[:, -1]))
                logprobs.append(logits.float().log_softmax(-1)[0, targets])
    return logprobs
