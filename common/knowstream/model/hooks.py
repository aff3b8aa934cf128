"""Apply an exported dial to a plain transformers model. docs/dial.md has an example."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from knowstream.errors import UserError
from knowstream.model.families import layout_of

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2  # Format 1 holds neurons and a scale, and format 2 holds gates and a strength.
ENDS = ("memory", "passage")


@contextmanager
def applied(
    model: Any, file: str | Path, scale: float | None = None, strength: float | None = None
) -> Iterator[None]:
    """While this lasts, the file's dial is on the model. It works by forward hooks, and changes no
    weight. `scale` replaces that of a dial of neurons, and `strength` that of a dial of gates."""
    dial = read(Path(file))
    name, given, wrong = (
        ("strength", strength, scale) if "gates" in dial else ("scale", scale, strength)
    )
    if wrong is not None:
        raise UserError(f"{file} is turned by its {name}. Give `{name}=`, or no number.")
    if (amount := dial.get(name) if given is None else given) is None:
        raise UserError(
            f"{file} has no strength. Give `strength=`, from -1 (memory) to 1 (passage)."
        )
    if not math.isfinite(amount):
        raise UserError(f"The {name} is {amount}. Give a finite number.")
    if not (has_these_heads if "gates" in dial else has_these_neurons)(model, dial):
        raise UserError(f"{file} is for {dial['model']}, which has another shape. Load that model.")
    if Path(model.name_or_path).name != Path(dial["model"]).name:
        warnings.warn(f"{file} is for {dial['model']}, not {model.name_or_path}.", stacklevel=3)
    with ExitStack() as hooks:
        for hook in (gate_heads if "gates" in dial else scale_neurons)(model, dial, amount):
            hooks.enter_context(hook)
        yield


def has_these_heads(model: Any, dial: dict[str, Any]) -> bool:
    shape = len(projections(model)), model.config.get_text_config().num_attention_heads
    return np.shape(dial["gates"]["memory"]) == shape


def gate_heads(model: Any, dial: dict[str, Any], strength: float) -> Iterator[Any]:
    import torch

    gates = 1 + abs(strength) * (np.array(dial["gates"][ENDS[int(strength > 0)]]) - 1)
    for module, of_layer in zip(projections(model), gates.tolist(), strict=True):
        yield module.register_forward_pre_hook(partial(gated, torch.tensor(of_layer)))


def gated(gates: Tensor, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    gathered, *others = inputs
    by_head = (
        gathered.unflatten(-1, (len(gates), -1))
        * gates.to(gathered.device, non_blocking=True)[:, None]
    )
    return by_head.flatten(-2).to(gathered.dtype), *others


def has_these_neurons(model: Any, dial: dict[str, Any]) -> bool:
    layers, config = len(activations(model)), model.config.get_text_config()
    width = getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size
    highest = max((n for neurons in dial["neurons"] for n in neurons), default=0)
    return layers == len(dial["neurons"]) and highest < width


def scale_neurons(model: Any, dial: dict[str, Any], scale: float) -> Iterator[Any]:
    for module, neurons in zip(activations(model), dial["neurons"], strict=True):
        if neurons:
            yield module.register_forward_hook(partial(scaled, neurons, scale))


def scaled(neurons: list[int], scale: float, module: Any, inputs: Any, output: Tensor) -> Tensor:
    output = output.clone()
    output[..., neurons] = scale and scale * output[..., neurons]
    return output


def read(file: Path) -> dict[str, Any]:
    try:
        dial = json.loads(file.read_bytes())
        if dial["format"] > FORMAT:
            raise UserError(f"{file} has format {dial['format']}. Upgrade knowstream.")
        if "gates" in dial:
            gates = np.array([dial["gates"][end] for end in ENDS], float)
            is_sound = np.isfinite(gates).all() and math.isfinite(dial.get("strength", 0))
        else:
            indices = all(type(n) is int and n >= 0 for layer in dial["neurons"] for n in layer)
            is_sound = indices and math.isfinite(dial["scale"])
        if not (is_sound and isinstance(dial["model"], str)):
            raise ValueError("its numbers or its model are wrong")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{file} is not a dial ({error}). Give a dial_*.json of 11_dial.py."
        ) from None
    return dict(dial)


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
