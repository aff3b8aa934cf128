"""Use an nnsight model that someone else has loaded, and hand it back as it was."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from nnsight.modeling.transformers import TransformersModel

from knowstream.errors import UserError
from knowstream.model.checkpoint import eos_tokens, optional_settings, refuse_8_bits
from knowstream.model.hub import GENERATION, NO_KERNELS
from knowstream.model.identity import model_name
from knowstream.model.load import Loaded, needs_eager, wrap

PRECISIONS = ("float32", "bfloat16", "float16")


@contextmanager
def borrowed(net: Any, hosted: bool) -> Iterator[tuple[Loaded, str]]:
    """The model, frozen, in evaluation mode and with an attention that can be read; and its
    precision."""
    if not isinstance(net, TransformersModel) or net.tokenizer is None:
        raise UserError(
            f"The model is a {type(net).__name__}, not an nnsight model with a tokenizer. Load it "
            'with nnsight.modeling.transformers.TransformersModel(name, task="text-generation").'
        )
    if not hosted and not net.dispatched:
        net.kwargs = NO_KERNELS | net.kwargs
        net.dispatch()  # as its first trace would
    module = net._module
    if getattr(module, "is_loaded_in_8bit", False):
        refuse_8_bits("The model")
    precision = str(module.dtype).removeprefix("torch.")
    if not hosted and precision not in PRECISIONS:
        raise UserError(f"The model is in {precision}. Use one of {', '.join(PRECISIONS)}.")
    name = model_name(module.name_or_path) if module.name_or_path else "unnamed model"
    generation = optional_settings(name, net.revision, GENERATION) if hosted else {}
    modes = {submodule: submodule.training for submodule in module.modules()}
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    attention = net.attn_implementation
    try:
        module.eval().requires_grad_(False)
        module.set_attn_implementation("eager" if needs_eager(module) else "sdpa")
        with torch.inference_mode(False), torch.enable_grad():  # many notebooks switch them off
            yield wrap(net, name, eos_tokens(generation)), precision
    finally:
        module.set_attn_implementation(attention)
        for submodule, training in modes.items():
            submodule.training = training
        for weight in trained:
            weight.requires_grad_(True)
