"""What a model's folder or Hub repository says about it, read without its weights.

The libraries are imported only where they are needed, since a finished step reads a folder too.
"""

from __future__ import annotations

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from knowstream.errors import UserError, gist
from knowstream.model.hub import ADAPTER, folder_of

UNSUPPORTED_ADAPTERS = {  # settings in that file
    "alora_invocation_tokens": "acts only from certain tokens on",
    "num_virtual_tokens": "adds tokens to the prompt",
    "adapter_len": "adds tokens to the prompt",
    "layer_replication": "adds layers",
}


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*_model*.bin")])


def read_config(name: str, revision: str | None) -> Any:
    folder = folder_of(name, revision)
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the model {name} ({gist(error)}). Check --model.") from error


def optional_settings(name: str, revision: str | None, file: str) -> dict[str, Any]:
    """The contents of a JSON file that a checkpoint need not have."""
    path = folder_of(name, revision) / file
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({gist(error)}). Mend it, or fetch it again."
        ) from error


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
    if not find_spec("peft"):
        raise UserError(f"{name} is a PEFT adapter, which needs that library: pip install peft")
    return adapter["base_model_name_or_path"], adapter.get("revision")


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
