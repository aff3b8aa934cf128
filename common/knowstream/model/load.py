"""Load a model: with its weights, or for --remote with its configuration and tokenizer only."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from nnsight.modeling.transformers import TransformersModel
from transformers.utils import cached_file

from knowstream.errors import UserError, gist
from knowstream.model.encode import Encoder
from knowstream.model.families import find_parts
from knowstream.model.traced import Model
from knowstream.model.weights import fingerprint

TASK = "text-generation"


@dataclass
class Loaded:
    model: Model
    encoder: Encoder
    commit: str  # the Hub's commit, or a fingerprint of a local folder
    name: str = ""


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def device_of_rank(rank: int, asked: str | None) -> str | None:
    """Under a launcher, each process on a machine takes a GPU of its own."""
    gpus = torch.cuda.device_count()
    return f"cuda:{rank % gpus}" if gpus else asked


def default_precision(device: str | None) -> str:
    on_cpu = (default_device() if device in (None, "auto") else device) == "cpu"
    return "float32" if on_cpu else "bfloat16"


@functools.lru_cache(maxsize=1)  # `knowstream all` loads the model once
def load(name: str, revision: str | None, device: str | None, precision: str | None) -> Loaded:
    """Without a `precision`, no weights are fetched or loaded."""
    transformers.logging.set_verbosity_error()
    config = read_config(name, revision)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        # sdpa cannot apply a soft cap.
        capped = getattr(config, "attn_logit_softcapping", None)
        options = {"attn_implementation": "eager"} if capped else {}
        net = TransformersModel(name, task=TASK, revision=revision, tokenizer=tokenizer, **options)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name} does not load as a causal language model with a tokenizer ({gist(error)}). "
            "Give --model one that does, such as HuggingFaceTB/SmolLM2-135M."
        ) from error
    parts = find_parts(net)  # refuses before any weights are fetched
    encoder = Encoder(tokenizer, longest_prompt(config))
    if precision is not None:
        net = with_weights(name, revision, device, precision, tokenizer, options)
        parts = find_parts(net)
    if Path(name).is_dir():
        commit = fingerprint(Path(name))
    else:  # the Hub's cache names a snapshot's folder after its commit
        commit = Path(cached_file(name, "config.json", revision=revision)).parent.name
    return Loaded(Model(net, parts, encoder.line_ends(eos_tokens(config))), encoder, commit)


def wrap(net: Any, name: str, commit: str) -> Loaded:
    """An nnsight model that the caller has loaded."""
    encoder = Encoder(net.tokenizer, longest_prompt(net.config))
    model = Model(net, find_parts(net), encoder.line_ends(eos_tokens(net.config)))
    return Loaded(model, encoder, commit, name)


def read_config(name: str, revision: str | None) -> Any:
    if (Path(name).is_absolute() or name.startswith(".")) and not Path(name).is_dir():
        raise UserError(f"There is no model folder {name}. Give --model a folder or a Hub id.")
    try:
        return transformers.AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the model {name}{f' at {revision}' if revision else ''} ({gist(error)}). "
            "Check --model and the network; a gated model needs `hf auth login`."
        ) from error


def with_weights(
    name: str,
    revision: str | None,
    device: str | None,
    precision: str,
    tokenizer: Any,
    options: dict[str, str],
) -> Any:
    device = device or default_device()
    try:
        if device != "auto":
            torch.zeros(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"--device {device} cannot be used here ({gist(error)}). Try --device cpu or --remote."
        ) from error
    transformers.logging.disable_progress_bar()
    try:
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            dtype=getattr(torch, precision),
            device_map=device,
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # each weight format has errors of its own
        raise UserError(
            f"Cannot load the weights of {name} ({gist(error)}). If they are too large for this "
            "device, try --device auto or --remote; if they are damaged, fetch them again."
        ) from error
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise UserError(
            f"{name} has no weights for {min(report['missing_keys'])}. "
            "Give --model a complete causal language model."
        )
    if any(parameter.is_meta for parameter in module.parameters()):
        raise UserError(f"{name} does not fit in the GPUs. Use more of them, or --remote.")
    module.eval().requires_grad_(False)
    placed = {} if hasattr(module, "hf_device_map") else {"device": module.device}
    return TransformersModel(module, task=TASK, tokenizer=tokenizer, **placed)


def longest_prompt(config: Any) -> int:
    """Past its original length, LongRoPE changes every position, so no cached prefix is valid."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def eos_tokens(config: Any) -> list[int]:
    eos = getattr(config, "eos_token_id", None)
    return [eos] if isinstance(eos, int) else list(eos or [])
