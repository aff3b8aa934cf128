"""Apply a dial of 11_dial.py to a plain transformers model. docs/dial.md has an example."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knowstream.errors import UserError
from knowstream.model.families import layout_of

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1


@contextmanager
def applied(model: Any, file: str | Path, scale: float | None = None) -> Iterator[None]:
    """While this lasts, the file's neurons are multiplied by its scale, or by the one given.

    It works by forward hooks, and changes no weight.
    """
    dial, modules = read(Path(file)), activations(model)
    scale = dial["scale"] if scale is None else scale
    if not math.isfinite(scale):
        raise UserError(f"The scale is {scale}. Give a finite number.")
    config = model.config.get_text_config()
    width = getattr(config, "intermediate_size", None) or config.n_inner or 4 * config.hidden_size
    highest = max((n for neurons in dial["neurons"] for n in neurons), default=0)
    if len(modules) != len(dial["neurons"]) or highest >= width:
        raise UserError(f"{file} is for {dial['model']}, which has another shape. Load that model.")
    if Path(model.name_or_path).name != Path(dial["model"]).name:
        warnings.warn(f"{file} is for {dial['model']}, not {model.name_or_path}.", stacklevel=3)
    with ExitStack() as hooks:
        for module, neurons in zip(modules, dial["neurons"], strict=True):
            if neurons:
                hooks.enter_context(module.register_forward_hook(partial(scaled, neurons, scale)))
        yield


def scaled(neurons: list[int], scale: float, module: Any, inputs: Any, output: Tensor) -> Tensor:
    output = output.clone()
    output[..., neurons] = scale and scale * output[..., neurons]
    return output


def read(file: Path) -> dict[str, Any]:
    try:
        dial = json.loads(file.read_bytes())
        if dial["format"] > FORMAT:
            raise UserError(f"{file} has format {dial['format']}. Upgrade knowstream.")
        indices = all(type(n) is int and n >= 0 for layer in dial["neurons"] for n in layer)
        if not (indices and math.isfinite(dial["scale"]) and isinstance(dial["model"], str)):
            raise ValueError("its neurons, scale or model are wrong")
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
