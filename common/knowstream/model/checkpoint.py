"""What a model's folder or Hub repository says about it, read without its weights."""

from __future__ import annotations

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import transformers
from transformers.utils import cached_file

from knowstream.errors import UserError, gist
from knowstream.model.weights import fingerprint, weight_files

ADAPTER = "adapter_config.json"
UNSUPPORTED_ADAPTERS = {  # settings in that file
    "alora_invocation_tokens": "acts only from certain tokens on",
    "num_virtual_tokens": "adds tokens to the prompt",
    "adapter_len": "adds tokens to the prompt",
    "layer_replication": "adds layers",
}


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


def optional_settings(name: str, revision: str | None, file: str) -> dict[str, Any]:
    """The contents of a JSON file that a checkpoint need not have."""
    try:
        path = cached_file(name, file, revision=revision)
    except (OSError, ValueError):
        return {}
    try:
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({gist(error)}). Mend it, or fetch it again."
        ) from error


def checkpoint_commit(name: str, revision: str | None) -> str:
    """The Hub's commit, after which its cache names a folder; or a local folder's fingerprint."""
    if Path(name).is_dir():
        return fingerprint(Path(name))
    return Path(cached_file(name, "config.json", revision=revision)).parent.name


def base_of(name: str, revision: str | None) -> tuple[str, str | None] | None:
    """If this is a PEFT adapter: the name and revision of the model that it changes."""
    if any(not file.name.startswith("adapter") for file in weight_files(Path(name))):
        return None
    if not (adapter := optional_settings(name, revision, ADAPTER)):
        return None
    if not adapter.get("base_model_name_or_path"):
        raise UserError(
            f"{name} is a PEFT adapter that names no base model. Set base_model_name_or_path in "
            f"its {ADAPTER}."
        )
    if setting := next((key for key in UNSUPPORTED_ADAPTERS if adapter.get(key)), None):
        raise UserError(
            f"{name} is an adapter that {UNSUPPORTED_ADAPTERS[setting]}, which knowstream cannot "
            "trace. Use one that only changes weights, such as plain LoRA."
        )
    return adapter["base_model_name_or_path"], adapter.get("revision")


def adapter_folder(name: str, revision: str | None) -> tuple[Path, str]:
    """Where an adapter's files are, and its commit."""
    if not find_spec("peft"):
        raise UserError(f"{name} is a PEFT adapter, which needs that library: pip install peft")
    if Path(name).is_dir():
        return Path(name), fingerprint(Path(name))
    files = ["adapter*", "*token*", "vocab*", "merges.txt", "chat_template*", "generation_config*"]
    folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files))
    return folder, folder.name


def refuse_8_bits(name: str) -> NoReturn:
    raise UserError(
        f"{name} is in 8 bits by bitsandbytes. Its results for one prompt depend on the other "
        "prompts in the batch, which would pass for effects. Use it in 4 or 16 bits."
    )


def prepare_quantised(name: str, config: Any, precision: str) -> None:
    """Let a bitsandbytes checkpoint compute in the run's precision, or say why it cannot run."""
    settings = getattr(config, "quantization_config", None) or {}
    if settings.get("load_in_8bit"):
        refuse_8_bits(name)
    if settings.get("load_in_4bit"):
        if not find_spec("bitsandbytes"):
            raise UserError(f"{name} is quantised, and needs a library: pip install bitsandbytes")
        settings["bnb_4bit_compute_dtype"] = precision


def longest_prompt(config: Any) -> int:
    """Past its original length, LongRoPE changes every position, so no cached prefix is valid."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings)


def eos_tokens(config: Any) -> list[int]:
    """The ends of text in a model's configuration, or in its generation settings."""
    eos = (config if isinstance(config, dict) else vars(config)).get("eos_token_id")
    return [eos] if isinstance(eos, int) else list(eos or [])
