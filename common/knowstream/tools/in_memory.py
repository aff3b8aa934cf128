"""Which model a user has in memory. It is its checkpoint's only if nothing about it was changed."""

from __future__ import annotations

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from safetensors import safe_open

from knowstream.errors import UserError
from knowstream.hashing import digest
from knowstream.model import checkpoint
from knowstream.model.hub import GENERATION, folder_of
from knowstream.model.identity import IN_MEMORY, Identity, identify, model_name
from knowstream.model.load import auto_class
from knowstream.run.fingerprint import bytes_hash, fingerprint, is_installed, is_library

# Settings that change no result, or that knowstream sets by itself while it measures.
IGNORED = {"training", "gradient_checkpointing", "name_or_path", "architectures", "dtype"}
IGNORED |= {"transformers_version", "use_cache", "pad_token_id", "padding_idx", "return_dict"}
IGNORED |= {"output_attentions", "output_hidden_states", "truncation", "padding"}


def checkpoint_of(module: Any) -> Identity:
    """That from which a transformers model was loaded."""
    if not module.name_or_path:
        raise UserError("The model was loaded from no checkpoint.")
    return identify(model_name(module.name_or_path), getattr(module.config, "_commit_hash", None))


def identity_in_memory(net: Any, name: str, hosted: bool) -> Identity:
    """`net` is an nnsight model. If it is `hosted`, its weights are the server's."""
    module = net._module
    changes = additions(module) + net._edits
    added = fingerprint(changes) if changes else ""
    weights = {} if hosted else weight_hashes(module)
    try:
        stored = checkpoint_of(module)
        if not added and is_as_stored(net, weights):
            return stored
    except (UserError, OSError, ValueError):  # It has no checkpoint, or that is gone.
        stored = Identity(name, "")
    buffers = {name: bytes_hash(b) for name, b in module.named_buffers() if not b.is_meta}
    for place, part in module.named_modules():  # tensors that a hook may read
        held = {n: value for n, value in vars(part).items() if isinstance(value, torch.Tensor)}
        buffers |= {f"{place}.{n}": bytes_hash(value) for n, value in held.items()}
    settings = [settings_of(module), public(module.config.to_dict()), words_of(net.tokenizer)]
    ends = checkpoint.eos_tokens(module.generation_config)
    whole = digest(weights or stored.model_hash, buffers, settings, ends, added)
    return Identity(name, commit_in_memory(weights), whole)


def commit_in_memory(weights: dict[str, str]) -> str:
    return f"{IN_MEMORY}-{digest(weights)}"


def weight_hashes(module: Any) -> dict[str, str]:
    prefix = f"{module.base_model_prefix}."
    return {n.removeprefix(prefix): bytes_hash(weight) for n, weight in module.named_parameters()}


def additions(module: Any) -> list[tuple[str, Any]]:
    """The hooks and the replaced `forward` methods, each with the name of its module."""
    for_all = torch.nn.modules.module
    hooks = [*for_all._global_forward_hooks.values(), *for_all._global_forward_pre_hooks.values()]
    found = [("every module", hook) for hook in hooks]
    for name, part in module.named_modules():
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            for hook in getattr(part, f"_{kind}_hooks").values():
                # transformers adds hooks of its own, which only read.
                if not getattr(hook, "__module__", "").startswith("transformers."):
                    found.append((f"{name} {kind}", hook))
        forward = vars(part).get("forward")
        if type(forward).__module__.startswith("nnsight."):
            forward = part.__nnsight__.body  # nnsight wraps every module's
            if forward.__name__ == "<lambda>":  # around a `forward` that the module had itself
                forward = inspect.getclosurevars(forward).nonlocals.get("forward")
        if forward and is_users(forward) and not hasattr(part, "_hf_hook"):  # or accelerate's
            found.append((name, forward))
    return found + patches(module)


def patches(module: Any) -> list[tuple[str, Any]]:
    """The user's functions in the classes of the model, and in the files that define those."""
    classes = {base for part in module.modules() for base in type(part).__mro__}
    holders = {*classes, torch.nn.functional, *(sys.modules.get(c.__module__) for c in classes)}
    found = []
    for holder in filter(None, holders):
        if inspect.isclass(holder) or is_library(holder):
            for name, value in vars(holder).items():
                if inspect.isfunction(value) and is_users(value):
                    found.append((f"{holder.__name__}.{name}", value))
    return sorted(found, key=lambda pair: pair[0])


def is_users(function: Any) -> bool:
    """This goes by where the code stands, since `functools.wraps` copies a function's names."""
    inner = getattr(function, "func", getattr(function, "__func__", function))
    if not inspect.isfunction(inner):
        return not type(inner).__module__.startswith(("torch.", "nnsight.", "builtins"))
    file = inner.__code__.co_filename
    is_generated = file.startswith("<") and is_installed(inner.__globals__.get("__file__", "."))
    return not (is_generated or is_installed(file))


def public(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of these settings that can change a result."""
    kept = {}
    for name, value in settings.items():
        if not str(name).startswith("_") and name not in IGNORED:
            kept[str(name)] = public(value) if isinstance(value, dict) else repr(value)
    return kept


def settings_of(module: Any) -> dict[str, str]:
    """Each module's class and the numbers that it holds, such as an attention's scale."""
    settings = {}
    for name, part in module.named_modules():
        settings[name] = type(part).__name__
        for field, value in vars(part).items():
            is_adapters = field in ("scaling", "_disable_adapters", "_active_adapter")
            is_number = isinstance(value, int | float | None) and not field.startswith("_")
            if is_adapters or (is_number and field not in IGNORED):
                settings[f"{name}:{field}"] = repr(value)
    return settings


def words_of(tokenizer: Any) -> str:
    rules = public(json.loads(tokenizer.backend_tokenizer.to_str()) | {"model": None})
    vocabulary = sorted(tokenizer.get_vocab().items())
    return digest(rules, vocabulary, tokenizer.chat_template, tokenizer.eos_token_id)


def is_as_stored(net: Any, weights: dict[str, str]) -> bool:
    """Whether the model equals one that is freshly made from its checkpoint."""
    module = net._module
    name, revision = model_name(module.name_or_path), getattr(module.config, "_commit_hash", None)
    config = checkpoint.read_config(name, revision)
    with accelerate.init_empty_weights():
        fresh = auto_class(config).from_config(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(name, revision))
    ours, theirs = settings_of(module), settings_of(fresh)
    modules = [[part for part in settings if ":" not in part] for settings in (ours, theirs)]
    if modules[0] != modules[1] or not ours.items() >= theirs.items():
        return False
    if public(module.config.to_dict()) != public(fresh.config.to_dict()):
        return False
    if words_of(net.tokenizer) != words_of(tokenizer):
        return False
    if not weights:
        return True
    ends = set(checkpoint.eos_tokens(config))
    stored_ends = checkpoint.eos_tokens(checkpoint.optional_settings(name, revision, GENERATION))
    if ends.union(stored_ends) != ends.union(checkpoint.eos_tokens(module.generation_config)):
        return False
    folder = folder_of(name, revision)
    return has_buffers_of(fresh, module) and has_weights_in(folder, module, weights)


def has_buffers_of(fresh: Any, module: Any) -> bool:
    """The buffers that no checkpoint holds, such as the frequencies of rotary embeddings."""
    saved, held = fresh.state_dict().keys(), dict(module.named_buffers())
    for name, buffer in fresh.named_buffers():
        if name in saved:
            continue
        ours = held[name].cpu()
        if ours.shape != buffer.shape or not ours.float().allclose(buffer.to(ours.dtype).float()):
            return False
    return True


def has_weights_in(folder: Path, module: Any, held: dict[str, str]) -> bool:
    prefix, stored = f"{module.base_model_prefix}.", {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                weight = file.get_tensor(name).to(module.dtype)
                stored[name.removeprefix(prefix)] = bytes_hash(weight)
    renamed = {stored[name] for name in stored.keys() - held}  # transformers renames some
    return all(held[n] == stored[n] if n in stored else held[n] in renamed for n in held)
