"""Apply an exported dial to a plain transformers model. docs/dial.md has an example."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from knowstream.errors import UserError
from knowstream.model.families import layout_of
from knowstream.model.identity import IN_MEMORY, Identity

if TYPE_CHECKING:
    from torch import Tensor

# Format 1 holds neurons and a scale. Format 2 holds gates for each direction and a strength, and
# format 3 holds neurons of each kind and a strength.
FORMAT = 3
ENDS = ("memory", "passage")
Neurons = list[list[int]]  # for each layer


@contextmanager
def dial_applied(
    model: Any,
    file: str | Path,
    scale: float | None = None,
    strength: float | None = None,
    *,
    any_model: bool = False,
) -> Iterator[None]:
    """While this lasts, the file's dial is on the model. It works by forward hooks, and changes no
    weight. `strength` replaces the file's strength, and `scale` the scale of a file of format 1.
    With `any_model`, the model need only have the shape of the one that the dial was made for."""
    import torch

    model = getattr(model, "_orig_mod", model)  # inside the wrapper of `torch.compile`
    dial = read(Path(file))
    given = {"scale": scale, "strength": strength}
    name = setting_of(dial)
    amount = given.pop(name)
    if any(other is not None for other in given.values()):
        raise UserError(f"{file} is turned by its {name}. Give `{name}=`, or no number.")
    if amount is None:
        amount = dial.get(name)
    if amount is None:
        raise UserError(
            f"{file} has no strength. Give `strength=`, from -1 (memory) to 1 (passage)."
        )
    if not math.isfinite(amount):
        raise UserError(f"The {name} is {amount}. Give a finite number.")
    if not fits(model, dial):
        raise UserError(f"{file} is for {dial['model']}, which has another shape. Load that model.")
    if not any_model and not is_made_for(model, dial):
        raise UserError(
            f"{file} is for {dial['model']}, and this model has other weights or "
            "settings. Load that one, or give any_model=True to try the dial on this one."
        )
    add_hooks = gate_heads if "gates" in dial else scale_neurons
    # Code that was compiled earlier would ignore the hooks.
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for hook in add_hooks(model, dial, amount):
            hooks.enter_context(hook)
        yield


def read(file: Path) -> dict[str, Any]:
    try:
        dial = json.loads(file.read_bytes())
        if dial["format"] > FORMAT:
            raise UserError(f"{file} has format {dial['format']}. Upgrade knowstream.")
        if not is_sound(dial):
            raise ValueError("its numbers or its model are wrong")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{file} is not a dial ({error}). Give a dial_*.json of 15_peers.py."
        ) from None
    return dict(dial)


def is_sound(dial: dict[str, Any]) -> bool:
    if not isinstance(dial["model"], str):
        return False
    if "gates" in dial:  # The files of 14_gates.py have no strength.
        gates = np.array([dial["gates"][end] for end in ENDS], float)
        return bool(np.isfinite(gates).all()) and math.isfinite(dial.get("strength", 0))
    amount = dial[setting_of(dial)]
    return math.isfinite(amount) and all(type(n) is int and n >= 0 for n in indices(dial))


def setting_of(dial: dict[str, Any]) -> str:
    """The name of the number by which the dial is turned."""
    return "scale" if dial["format"] == 1 else "strength"


def neuron_sets(dial: dict[str, Any], amount: float = 0) -> list[tuple[Neurons, float]]:
    """Each set of the dial's neurons, with the factor that it gets at this scale or strength."""
    neurons = dial["neurons"]
    if dial["format"] == 1:
        return [(neurons, amount)]
    return [(neurons["ek"], 1 + amount), (neurons["ik"], 1 - amount)]


def indices(dial: dict[str, Any]) -> Iterator[int]:
    for neurons, _ in neuron_sets(dial):
        for of_layer in neurons:
            yield from of_layer


def is_made_for(model: Any, dial: dict[str, Any]) -> bool:
    from knowstream.tools import in_memory

    if not isinstance(dial.get("commit"), str):  # as in a file that was written by hand
        return Path(model.name_or_path).name == Path(dial["model"]).name
    theirs = Identity.stated_in(dial)
    if theirs.commit.startswith(IN_MEMORY):
        return theirs.commit == in_memory.commit_in_memory(in_memory.weight_hashes(model))
    try:
        return in_memory.checkpoint_of(model).is_same_as_stored(theirs)
    except UserError:
        return False


def fits(model: Any, dial: dict[str, Any]) -> bool:
    """Whether the model has the dial's heads or neurons."""
    config = model.config.get_text_config()
    if "gates" in dial:
        shape = len(projections(model)), config.num_attention_heads
        return np.shape(dial["gates"]["memory"]) == shape
    layers = len(activations(model))
    width = getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size
    has_layers = all(len(neurons) == layers for neurons, _ in neuron_sets(dial))
    return has_layers and all(index < width for index in indices(dial))


def gate_heads(model: Any, dial: dict[str, Any], strength: float) -> Iterator[Any]:
    import torch

    end = np.array(dial["gates"]["passage" if strength > 0 else "memory"])
    gates = 1 + abs(strength) * (end - 1)
    for module, of_layer in zip(projections(model), gates.tolist(), strict=True):
        yield module.register_forward_pre_hook(partial(gated, torch.tensor(of_layer)))


def gated(gates: Tensor, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    gathered, *others = inputs
    by_head = gathered.unflatten(-1, (len(gates), -1))  # (..., head, d_head)
    by_head = by_head * gates.to(gathered.device, non_blocking=True)[:, None]
    return by_head.flatten(-2).to(gathered.dtype), *others


def scale_neurons(model: Any, dial: dict[str, Any], amount: float) -> Iterator[Any]:
    for neurons, factor in neuron_sets(dial, amount):
        for module, of_layer in zip(activations(model), neurons, strict=True):
            if of_layer:
                yield module.register_forward_hook(partial(scaled, of_layer, factor))


def scaled(neurons: list[int], factor: float, module: Any, inputs: Any, output: Tensor) -> Tensor:
    output = output.clone()
    output[..., neurons] = factor * output[..., neurons]
    return output


def activations(model: Any) -> list[Any]:
    """Each layer's module whose output is the neurons' activations."""
    layout = layout_of(model)
    if not layout.activation:
        raise UserError(f"A {type(model).__name__} has no neurons to scale. Load the dial's model.")
    return [block.get_submodule(layout.activation) for block in model.get_submodule(layout.blocks)]


def projections(model: Any) -> list[Any]:
    """Each layer's W_O, whose input is what the heads have gathered."""
    layout = layout_of(model)
    return [block.get_submodule(layout.projection) for block in model.get_submodule(layout.blocks)]
