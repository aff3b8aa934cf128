"""The self-check that a model passes before it is measured. Travels to the server."""

from __future__ import annotations

import torch
from torch import Tensor

from knowstream.model.attention import Attention
from knowstream.model.fork import Fork, branch
from knowstream.model.memory import is_out_of_memory
from knowstream.model.past import NoPast
from knowstream.model.traced import Model
from knowstream.model.tree import Tree

PROBE = [11, 23, 5, 17, 29, 7]  # any tokens will do
SPLIT_HEADS = "tensor parallelism"
Pair = tuple[str, Tensor, Tensor]  # what is wrong unless the two tensors agree


def parts_of(model: Model, layer: int, attention: Attention, pairs: list[Pair]) -> Tensor:
    """Inside a trace: what attention and MLP add in a layer. Its attention joins `pairs`."""
    heads = attention.gather(attention.weights(0, slice(None)), 0)
    projected = model.projections[layer].output
    rebuilt = model.projections[layer](heads.transpose(0, 1).flatten(1).to(projected))
    pairs.append(("rebuilt attention is not the layer's", rebuilt, projected[0]))
    added = model.output("attention", layer).float()
    if model.activations[layer].output.shape[:-1] != (1, len(PROBE)):
        raise ValueError("its MLP does not have one activation per token and neuron")
    return added + model.output("mlp", layer).to(added)


def self_check(model: Model) -> str | None:
    """Why knowstream would misread this model, or None. Also notes the precision that it runs in.

    In every layer, rebuilt attention must give the attention's output, and attention and MLP must
    add up to the block's. The lens must give the logits, and packing branches into one row
    may change nothing. Nor may a cached prefix, where the job uses a cache.
    """
    pairs: list[Pair] = []
    seen: list[Tensor] = []
    devices: set[torch.device] = set()
    try:
        with model.net.trace(**NoPast(1).then([PROBE]).inputs()):
            seen.append(model.embedding.output)
            residual = None
            for layer in range(model.layers):
                attention = model.attention(layer)
                if attention.heads != model.heads:
                    part = f"{attention.heads} of a layer's {model.heads} heads"
                    raise ValueError(f"a trace sees {part}, as under {SPLIT_HEADS}")
                # ndif 0.1.2 moves whatever a trace reads to the first GPU, and a layer on another
                # one survives that only for some values. So a remote job reads only those there.
                whole = model.caches or attention.value_states.device == seen[0].device
                added = parts_of(model, layer, attention, pairs) if whole else None
                output = model.components["residual"][layer].output
                model.blocks_return_tuples = isinstance(output, tuple)
                output = output[0] if model.blocks_return_tuples else output
                if residual is not None and added is not None:
                    total = added + residual.to(added)
                    pairs.append(("attention and MLP do not add up to the block", total, output))
                residual = output
                devices.add(attention.value_states.device)
            seen.append(model.norm(residual))
            lens = model.unembed(seen[1])
            pairs.append(("the lens does not give its logits", lens, model.net.output.logits))
        devices |= {state.device for state in seen}
        model.home = devices.pop() if len(devices) == 1 else torch.device("cpu")
        key_heads = getattr(model.net.config, "num_key_value_heads", None) or model.heads
        grouped = key_heads < model.heads
        model.shares_keys = grouped and not model.eager and seen[0].device.type == "cpu"
        apart = torch.cat([seen[1][:, 3:], seen[1][:, 1:]], 1)
        packed: Fork | Tree = Tree(model, [(PROBE, 3), (PROBE, 1)])
        if model.caches:
            past = model.read([PROBE[:3]])
            with model.trace(past.then([PROBE])):
                pairs.append(("a cached prefix changes it", model.norm.output, seen[1][:, 3:]))
            packed = Fork(model, past, [[branch(past, 0, PROBE, at) for at in (3, 1)]])
        with model.trace(packed):
            for layer in model.walk():
                if layer == 0:
                    model.cut(layer, torch.zeros_like(packed.mask, dtype=torch.bool))
            branches = model.norm.output[:, -apart.shape[1] :]
            pairs.append(("packing branches changes it", branches, apart))
    except Exception as error:  # an unforeseen architecture can fail in any way
        if is_out_of_memory(error):
            raise
        return f"tracing it failed with {type(error).__name__}: {error}"
    precision = str(seen[0].dtype).removeprefix("torch.")
    for fault, ours, theirs in pairs:
        if not theirs.isfinite().all():
            return f"its activations are not finite in {precision}; try --dtype float32"
        theirs = theirs.float()
        gap = float((ours.to(theirs) - theirs).norm() / theirs.norm().clamp(min=1e-12))
        if not gap <= (1e-3 if precision == "float32" else 0.15):
            return f"{fault} (relative error {gap:.2g})"
    model.precision = precision
    return None


def has_gradients(model: Model) -> bool:
    """Whether `with loss.backward():` works. In the sandbox of ndif 0.1.2 it raises an error."""
    grads = []
    with model.trace(NoPast(1).then([PROBE])):
        model.embedding.output.requires_grad_()
        state = model.output("residual", 0)
        loss = model.norm.output[..., 0].sum()
        try:
            with loss.backward():
                grads.append(state.grad)
        except Exception as error:  # each server fails in its own way
            if is_out_of_memory(error):
                raise
    return bool(grads) and grads[0] is not None and bool(grads[0].any())
