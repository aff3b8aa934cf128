"""Use an nnsight model that someone else has loaded, and hand it back as it was."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from nnsight.modeling.transformers import TransformersModel
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from knowstream.errors import UserError
from knowstream.hashing import digest
from knowstream.model.checkpoint import eos_tokens, optional_settings, refuse_8_bits
from knowstream.model.load import GENERATION, Loaded, needs_eager, wrap
from knowstream.model.weights import fingerprint, model_name

PRECISIONS = ("float32", "bfloat16", "float16")


@contextmanager
def borrowed(net: Any, hosted: bool, identify: bool) -> Iterator[tuple[Loaded, str]]:
    """The model, frozen, in evaluation mode and with an attention that can be read; and its
    precision. To `identify` it, its weights are compared with its checkpoint."""
    if not isinstance(net, TransformersModel) or net.tokenizer is None:
        raise UserError(
            f"The model is a {type(net).__name__}, not an nnsight model with a tokenizer. Load it "
            'with nnsight.modeling.transformers.TransformersModel(name, task="text-generation").'
        )
    if not hosted and not net.dispatched:
        net.dispatch()  # as its first trace would
    module = net._module
    if getattr(module, "is_loaded_in_8bit", False):
        refuse_8_bits("The model")
    precision = str(module.dtype).removeprefix("torch.")
    if not hosted and precision not in PRECISIONS:
        raise UserError(f"The model is in {precision}. Use one of {', '.join(PRECISIONS)}.")
    name = model_name(module.name_or_path) if module.name_or_path else "unnamed model"
    commit = commit_of(name, module, hosted) if identify else ""
    generation = optional_settings(name, net.revision, GENERATION) if hosted else {}
    modes = {submodule: submodule.training for submodule in module.modules()}
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    attention = net.attn_implementation
    try:
        module.eval().requires_grad_(False)
        module.set_attn_implementation("eager" if needs_eager(module) else "sdpa")
        with torch.inference_mode(False), torch.enable_grad():  # many notebooks switch them off
            yield wrap(net, name, commit, eos_tokens(generation)), precision
    finally:
        module.set_attn_implementation(attention)
        for submodule, training in modes.items():
            submodule.training = training
        for weight in trained:
            weight.requires_grad_(True)


def checksum(weight: Tensor) -> str:
    raw = weight.detach().cpu().flatten().view(torch.uint8)
    return hashlib.sha256(raw.numpy().data).hexdigest()


def commit_of(name: str, module: Any, hosted: bool) -> str:
    """What a script would record for this checkpoint, if the weights in memory are still its own.
    A model that was edited or trained since gets a name of its own, and shares no run with it."""
    folder = Path(name)
    if folder.is_dir():
        commit = fingerprint(folder)
    elif module.name_or_path:
        revision = getattr(module.config, "_commit_hash", None)
        folder = Path(cached_file(name, "config.json", revision=revision)).parent
        commit = folder.name
    else:
        commit = ""
    if hosted:
        return commit
    prefix, stored = f"{module.base_model_prefix}.", {}
    held = {n.removeprefix(prefix): checksum(weight) for n, weight in module.named_parameters()}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for n in file.keys():  # noqa: SIM118
                stored[n.removeprefix(prefix)] = checksum(file.get_tensor(n).to(module.dtype))
    renamed = {stored[n] for n in stored.keys() - held}  # transformers renames some on loading
    same = all(held[n] == stored[n] if n in stored else held[n] in renamed for n in held)
    return commit if same else f"in-memory-{digest(held)}"
