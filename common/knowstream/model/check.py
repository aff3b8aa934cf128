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
from knowstream.model.mistakes import OTHER_GPUS, WHOLE_ATTENTION
from knowstream.model.past import NoPast
from knowstream.model.tokens import Tokens
from knowstream.model.traced import Model
from knowstream.model.tree import Tree

PROBE = [11, 23, 5, 17, 29, 7]  # any tokens will do
CHECKED_TOKENS = 4
BEYOND_WINDOW = 64  # the tokens by which the long probe outgrows the window
Pair = tuple[str, Tensor, Tensor]  # what is wrong unless the two tensors agree


def self_check(model: Model) -> str | None:
    """Why knowstream would misread this model, or None. It runs the code that measures, and first
    notes in `model` how the model is run."""
    pairs: list[Pair] = []
    try:
        survey(model, pairs)
        states = check_layers(model, pairs)
        check_fast_way(model, pairs, states)
        fault = disagreement(pairs, model.precision)
    except Exception as error:  # an unforeseen architecture can fail in any way
        model.precision = ""
        if is_out_of_memory(error):
            raise
        return f"tracing it failed with {type(error).__name__}: {error}"
    if fault:
        model.precision = ""
    return fault


def survey(model: Model, pairs: list[Pair]) -> None:
    """Find the model's precision and devices, and what a trace can reach in it."""
    model.lacks, model.first_gpu.layers = set(), set()
    states: list[Tensor] = []
    with model.trace(NoPast(1).then([PROBE])):
        states.append(model.embedding.output)
        for layer in range(model.layers):
            attention = model.attention(layer)
            if attention.heads != model.heads:
                model.lacks.add(WHOLE_ATTENTION)
                break
            pairs.append(rebuilt(model, attention))
            states.append(attention.value_states)
            if pairs[-1][2].device != attention.value_states.device:
                model.first_gpu.layers.add(layer)
        states.append(model.norm.output)
        if model.first_gpu.layers:
            model.first_gpu.look_for_terms()
    if model.first_gpu.layers and not model.first_gpu.has_terms:
        model.lacks.add(OTHER_GPUS)
    devices = {state.device for state in states}
    model.home = devices.pop() if len(devices) == 1 else torch.device("cpu")
    model.precision = str(states[0].dtype).removeprefix("torch.")
    key_heads = getattr(model.config, "num_key_value_heads", None) or model.heads
    is_grouped = key_heads < model.heads and model.sees_all_heads
    model.shares_keys = is_grouped and not model.eager and states[0].device.type == "cpu"


def rebuilt(model: Model, attention: Attention) -> Pair:
    """Inside a trace: the weights that we rebuild must give what the first row's heads gather."""
    heads = attention.gather(attention.weights(0, slice(None)), 0)
    return "rebuilt attention is not the layer's", heads, attention.output[0]


def check_layers(model: Model, pairs: list[Pair]) -> list[Tensor]:
    """Attention and MLP must add up to each block, and the lens must give the logits. Returns each
    block's output, and then the final norm's."""
    states: list[Tensor] = []
    with model.net.trace(**NoPast(1).then([PROBE]).inputs()):
        for layer in range(model.layers):
            model.first_gpu.begin()
            is_reached = OTHER_GPUS not in model.lacks or layer not in model.first_gpu.layers
            added = added_by(model, layer) if is_reached else None
            model.first_gpu.prepare(layer, "residual")
            output = model.components["residual"][layer].output
            model.blocks_return_tuples = isinstance(output, tuple)
            output = output[0] if model.blocks_return_tuples else output
            if states and added is not None:
                total = added + states[-1].to(added)
                pairs.append(("attention and MLP do not add up to the block", total, output))
            states.append(output)
        states.append(model.norm(states[-1]))
        lens = model.unembed(states[-1])
        pairs.append(("the lens does not give its logits", lens, model.net.output.logits))
    return states


def added_by(model: Model, layer: int) -> Tensor:
    """Inside a trace: what attention and MLP add in a layer."""
    added = model.output("attention", layer).float()
    if model.neurons and model.activations[layer].output.shape[:-1] != (1, len(PROBE)):
        raise ValueError("its MLP does not have one activation per token and neuron")
    mlp = model.output("mlp", layer)
    if mlp.shape != added.shape or added.shape[:-1] != (1, len(PROBE)):
        raise ValueError("its attention and MLP do not give one state per row and token")
    return (added + mlp.to(added)) * model.output_scale


def check_fast_way(model: Model, pairs: list[Pair], states: list[Tensor]) -> None:
    """Packing branches into one row may change nothing. Where the job uses a cache, nor may a
    cached prefix, skipping layers, or a pass of a single token."""
    final, last = states[-1], len(PROBE) - 1
    packed: Fork | Tree = Tree(model, [(PROBE, 3), (PROBE, 1)])
    if model.caches:
        past = model.read([PROBE[:3]])
        with model.trace(past.then([PROBE])):
            pairs.append(("a cached prefix changes it", model.norm.output, final[:, 3:]))
        if model.layers > 1:
            with model.trace(NoPast(1).then([PROBE])):
                model.resume(model.layers - 2, states[-3])
                pairs.append(("skipping its lower layers changes it", model.norm.output, final))
        past = model.extend(past, [PROBE[:last]])
        packed = Fork(model, past, [[branch(past, 0, PROBE, at) for at in (3, 1)]])
        single = Fork(model, past, [[branch(past, 0, PROBE, last)]])
        with model.trace(single):
            list(model.walk())
            expected = model.logprob(final[:, last], model.index(PROBE[:1]))
            score = model.score(single, [PROBE[:1]])
            pairs.append(("a pass of one token changes its score", score, expected))
        check_cuts(model, pairs, single)
    apart = torch.cat([final[:, 3:], final[:, 1:]], 1)
    with model.trace(packed):
        list(model.walk())
        pairs.append(
            ("packing branches changes it", model.norm.output[:, -apart.shape[1] :], apart)
        )
    check_cuts(model, pairs, packed)


def check_cuts(model: Model, pairs: list[Pair], batch: Fork | Tree) -> None:
    """One head's edge to the first token is cut: in the first layer, and from inside the attention
    function in the last. The heads must then gather what our weights say, with none on it."""
    if not model.sees_all_heads:
        return
    edges = torch.zeros(1, model.heads, *batch.mask.shape[2:], dtype=torch.bool)
    edges[0, -1, -1, 0] = True
    with model.trace(batch):
        for layer in model.walk():
            if layer == model.layers - 1:
                model.enter(layer)
            elif layer:
                continue
            model.cut(layer, edges)
            attention = model.attention(layer)
            pairs.append(rebuilt(model, attention))
            is_cut = attention.weights(0, slice(None))[-1, -1, 0] == 0
            pairs.append(("an edge that was cut still has attention", is_cut, torch.ones(())))


def suits_float16(model: Model) -> bool:
    """Of a model in float16: whether its states stay below half of the largest number. The largest
    states of a model lie on a prompt's first token, and hardly depend on the text."""
    sizes = []
    with model.trace(NoPast(1).then([PROBE])):
        for layer in range(model.layers):
            sizes.append(float(model.output("residual", layer).abs().max()))
    return all(size < torch.finfo(torch.float16).max / 2 for size in sizes)


def tolerance(precision: str) -> float:
    return 1e-3 if precision == "float32" else 0.15


def disagreement(pairs: list[Pair], precision: str) -> str | None:
    for fault, ours, theirs in pairs:
        if not theirs.isfinite().all():
            return f"its activations are not finite in {precision}; try --dtype bfloat16 or float32"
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
    pairs: list[Pair] = []

    def read_attention() -> None:
        """Without a cache of ours, only a step of generation is a pass of a single token."""
        if model.sees_all_heads:
            pairs.append(rebuilt(model, model.attention(0)))

    cases = [Tokens(("", "", str(length)), probe(model, length)) for length in (3, 14)]
    ends, model.line_ends = model.line_ends, model.line_ends[:1]  # go on after a line break
    try:
        lines = [row["tokens"] for row in respond(model, cases, [], CHECKED_TOKENS)]
        if not model.caches:  # there, lines that are steered take another way than free ones
            steered = generate_whole(model, cases, CHECKED_TOKENS, read_attention)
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
    return disagreement(pairs[1:], model.precision)  # The first has queries that are padding.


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
