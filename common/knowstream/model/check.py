"""The self-check that a model passes before it is measured. Travels to the server."""

from __future__ import annotations

from itertools import cycle

import torch
from torch import Tensor

from knowstream.model.attention import Attention
from knowstream.model.fork import Fork, branch
from knowstream.model.generate import respond
from knowstream.model.generate_whole import generate_whole
from knowstream.model.memory import is_out_of_memory
from knowstream.model.past import NoPast
from knowstream.model.tokens import Tokens
from knowstream.model.traced import Model
from knowstream.model.tree import Tree

PROBE = [11, 23, 5, 17, 29, 7]  # any tokens will do
CHECKED_TOKENS = 4
BEYOND_WINDOW = 64  # the tokens by which the long probe outgrows the window
SPLIT_HEADS = "tensor parallelism"
Pair = tuple[str, Tensor, Tensor]  # what is wrong unless the two tensors agree


def parts_of(model: Model, layer: int, attention: Attention, pairs: list[Pair]) -> Tensor:
    """Inside a trace: what attention and MLP add in a layer. Its attention joins `pairs`."""
    heads = attention.gather(attention.weights(0, slice(None)), 0)
    projected = model.projections[layer].output
    rebuilt = model.projections[layer](heads.transpose(0, 1).flatten(1).to(projected))
    pairs.append(("rebuilt attention is not the layer's", rebuilt, projected[0]))
    added = model.output("attention", layer).float()
    if model.neurons and model.neurons[layer].output.shape[:-1] != (1, len(PROBE)):
        raise ValueError("its MLP does not have one activation per token and neuron")
    mlp = model.output("mlp", layer)
    if mlp.shape != added.shape or added.shape[:-1] != (1, len(PROBE)):
        raise ValueError("its attention and MLP do not give one state per row and token")
    added = added + mlp.to(added)
    return added * getattr(model.config, "residual_multiplier", 1)  # Granite


def self_check(model: Model) -> str | None:
    """Why knowstream would misread this model, or None. Also notes the precision that it runs in.

    In every layer, rebuilt attention must give the attention's output, and attention and MLP must
    add up to the block's. The lens must give the logits, and packing branches into one row
    may change nothing. Where the job uses a cache, nor may a cached prefix or skipping layers.
    """
    pairs: list[Pair] = []
    seen: list[Tensor] = []
    lower: list[Tensor] = []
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
                below, residual = residual, output
                devices.add(attention.value_states.device)
            seen.append(model.norm(residual))
            lower.extend([] if below is None else [below])
            lens = model.unembed(seen[1])
            pairs.append(("the lens does not give its logits", lens, model.net.output.logits))
        devices |= {state.device for state in seen}
        model.home = devices.pop() if len(devices) == 1 else torch.device("cpu")
        key_heads = getattr(model.config, "num_key_value_heads", None) or model.heads
        grouped = key_heads < model.heads
        model.shares_keys = grouped and not model.eager and seen[0].device.type == "cpu"
        apart = torch.cat([seen[1][:, 3:], seen[1][:, 1:]], 1)
        packed: Fork | Tree = Tree(model, [(PROBE, 3), (PROBE, 1)])
        if model.caches:
            past = model.read([PROBE[:3]])
            with model.trace(past.then([PROBE])):
                pairs.append(("a cached prefix changes it", model.norm.output, seen[1][:, 3:]))
            for below in lower:  # the last layer's input
                with model.trace(NoPast(1).then([PROBE])):
                    model.resume(model.layers - 2, below)
                    pairs.append(
                        ("skipping its lower layers changes it", model.norm.output, seen[1])
                    )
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
    if fault := disagreement(pairs, precision):
        return fault
    model.precision = precision
    return None


def tolerance(precision: str) -> float:
    return 1e-3 if precision == "float32" else 0.15


def disagreement(pairs: list[Pair], precision: str) -> str | None:
    for fault, ours, theirs in pairs:
        if not theirs.isfinite().all():
            return f"its activations are not finite in {precision}; try --dtype float32"
        theirs = theirs.float()
        gap = float((ours.to(theirs) - theirs).norm() / theirs.norm().clamp(min=1e-12))
        if not gap <= tolerance(precision):
            return f"{fault} (relative error {gap:.2g})"
    return None


def probe(model: Model, length: int) -> list[int]:
    """Varied tokens, from the start of the vocabulary but for its control tokens."""
    size = min(model.config.vocab_size, 5000)
    return [
        size // 2 + (index * (7 * index + 11) + length) % (size // 4) for index in range(length)
    ]


def reach(model: Model) -> int | None:
    """The length from which some layer no longer sees every earlier token, if there is one."""
    names = ("sliding_window", "attention_chunk_size", "window_size")
    return min(filter(None, (getattr(model.config, name, None) for name in names)), default=None)


def check_window(model: Model, length: int) -> str | None:
    """At the end of a prompt that is longer than the window, each layer must see as many tokens as
    we take it to. And the last state must be alike under our mask and the model's."""
    ids, states, seen = probe(model, length), [], {}
    # Each layer's input is large, so a remote job reads only enough of them to show a pattern.
    layers = [n for n in range(model.layers) if model.caches or n < 8 or n == model.layers - 1]
    with model.trace(NoPast(1).then([ids])):
        for layer in layers:
            seen[layer] = keys_seen(model.attentions[layer].inputs[1]["attention_mask"], length)
        states.append(model.norm.output[:, -1])
    fault = "a prompt that is longer than its attention window is misread"
    for layer, count in seen.items():
        if count != (expected := min(model.windows[layer] or length, length)):
            return f"{fault}: layer {layer} sees {count} tokens, but {expected} by its config.json"
    packed: Fork | Tree
    if model.caches:
        past = model.read([ids[:-1]])
        packed = Fork(model, past, [[branch(past, 0, ids, length - 1)]])
    else:
        packed = Tree(model, [(ids, 0)])
    with model.trace(packed):
        list(model.walk())
        states.append(model.norm.output[:, -1])
    return disagreement([(fault, states[1], states[0])], model.precision)


def keys_seen(mask: Tensor | None, length: int) -> int:
    """By the last query. Where causality will do, a layer gets no mask."""
    if mask is None:
        return length
    return int((mask[0, 0, -1] == 0 if mask.is_floating_point() else mask[0, 0, -1]).sum())


def check_generation(model: Model) -> str | None:
    """In a padded batch, each token that we generate must be the model's likeliest, as a plain
    pass over that prompt alone gives it. Rounding may tip a near tie."""
    cases = [Tokens(("", "", str(length)), probe(model, length)) for length in (3, 14)]
    ends, model.line_ends = model.line_ends, model.line_ends[:1]  # go on after a line break
    try:
        lines = [row["tokens"] for row in respond(model, cases, [], CHECKED_TOKENS)]
        if not model.caches:  # there, lines that are steered take another way than free ones
            steered = generate_whole(model, cases, CHECKED_TOKENS, lambda: None)
            lines += [line.response for line in steered]
    finally:
        model.line_ends = ends
    written = {(*case.prompt, *line): line for case, line in zip(cycle(cases), lines) if line}
    for ids, line in written.items():
        plain = []
        with model.net.trace(input_ids=torch.tensor([ids[:-1]]), logits_to_keep=len(line)):
            plain.append(model.head.output[0].float().cpu())
        best, chosen = plain[0].amax(1), plain[0][range(len(line)), line]
        if (best - chosen > tolerance(model.precision) * (best - plain[0].mean(1))).any():
            return "in a padded batch it does not generate what it generates alone"
    return None


def further_checks(model: Model, checks: dict[str, int]) -> str | None:
    """The checks that only some jobs need. `checks` has the length of the window's prompt."""
    try:
        fault = check_generation(model) if "generation" in checks else None
        return fault or (check_window(model, checks["window"]) if "window" in checks else None)
    except Exception as error:  # as in `self_check`
        if is_out_of_memory(error):
            raise
        return f"tracing it failed with {type(error).__name__}: {error}"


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
