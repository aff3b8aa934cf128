"""Load a model: with its weights, or for --remote with its configuration and tokenizer only."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from nnsight.modeling import huggingface
from nnsight.modeling.transformers import TransformersModel

from knowstream.errors import UserError, gist, warn
from knowstream.model import checkpoint, hub
from knowstream.model.check import suits_float16
from knowstream.model.checkpoint import eos_tokens, longest_prompt, read_config
from knowstream.model.encode import Encoder
from knowstream.model.families import find_parts, layout_of
from knowstream.model.hardware import release_memory
from knowstream.model.hub import GENERATION
from knowstream.model.identity import Identity, version_of
from knowstream.model.traced import Model

TASK = "text-generation"
NVIDIA_DEVICES = Path("/dev")  # where Linux has a file for each GPU
VERSIONS: dict[tuple[str, str | None], str] = {}  # of the models that were loaded


@dataclass
class Loaded:
    model: Model
    encoder: Encoder
    name: str = ""
    identity: Identity | None = None  # of a model that the caller has loaded, as it is in memory
    is_announced: bool = False  # whether the user has been told where it runs


def default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def usable_device(asked: str | None) -> str:
    """The device that was asked for, or the default. Only `--device cpu` passes a GPU over."""
    if asked != "cpu" and has_gpu() and not torch.cuda.is_available():
        cause = f"torch {torch.__version__} was built without CUDA"
        if torch.version.cuda:
            cause = f"the NVIDIA driver does not work with torch's CUDA {torch.version.cuda}"
        raise UserError(
            f"This machine has a GPU, but {cause}. Install a build of torch for the CUDA version "
            "that `nvidia-smi` shows (pytorch.org/get-started), or give --device cpu."
        )
    device = asked or default_device()
    try:
        if device != "auto":
            torch.zeros(1, device=device)
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"--device {device} cannot be used here ({gist(error)}). Try --device cpu or --remote."
        ) from error
    return device


def has_gpu() -> bool:
    """Whether there is an NVIDIA GPU that neither the user nor a cluster's scheduler has hidden."""
    is_visible = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    files = NVIDIA_DEVICES.glob("nvidia[0-9]*")
    return bool(is_visible) and any(os.access(file, os.R_OK) for file in files)


def device_of_rank(rank: int, asked: str | None) -> str | None:
    """Under a launcher, each process on a machine takes a GPU of its own."""
    gpus = torch.cuda.device_count()
    return f"cuda:{rank % gpus}" if gpus else asked


def usual_precision(device: str | None) -> str:
    """float16 rounds eight times as finely as bfloat16 does."""
    device = default_device() if device is None or device == "auto" else device
    return "float32" if device.partition(":")[0] in ("cpu", "mps") else "float16"


def default_precision(name: str, revision: str | None, device: str | None) -> str:
    """The usual one, unless this model's numbers are too large for float16. Then it is bfloat16."""
    precision = usual_precision(device)
    if precision != "float16" or suits_float16(load(name, revision, device, precision).model):
        return precision
    warn(f"{name} may overflow in float16, so it is loaded again in bfloat16.")
    load.cache_clear()
    release_memory()
    return "bfloat16"


@functools.lru_cache(maxsize=1)  # `knowstream all` loads the model once
def load(
    name: str,
    revision: str | None,
    device: str | None,
    precision: str | None,
    seed: int | None = None,
) -> Loaded:
    """Without a `precision`, no weights are fetched or loaded. With a `seed`, they are random."""
    # Even its errors are noise: it logs one for each model of images and text that it then runs.
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if precision is not None:
        device = usable_device(device)
    base_name, base_revision = checkpoint.base_of(name, revision) or (name, revision)
    is_adapter = base_name != name
    config = read_config(base_name, base_revision)
    shape = skeleton(base_name, config)
    layout_of(shape)  # refuses before any weights are fetched
    options = {"attn_implementation": "eager"} if needs_eager(shape) else {}
    generation = checkpoint.optional_settings(name, revision, GENERATION)
    generation = generation or checkpoint.optional_settings(base_name, base_revision, GENERATION)
    words = hub.folder_of(name, revision)
    if not any(words.glob("tokenizer*")):
        words = hub.folder_of(base_name, base_revision)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(words)
        if precision is None:
            adapter = (name, revision) if is_adapter else None
            net = without_weights(base_name, base_revision, adapter, tokenizer, options)
    except (ImportError, OSError, ValueError) as error:
        raise no_language_model(base_name, error) from error
    if device and precision:
        net = with_weights(base_name, base_revision, device, precision, tokenizer, options, seed)
        if is_adapter and seed is None:
            add_adapter(net, str(hub.folder_of(name, revision, weights=True)))
    return wrap(net, "", eos_tokens(generation))


def without_weights(
    name: str,
    revision: str | None,
    adapter: tuple[str, str | None] | None,
    tokenizer: Any,
    options: dict[str, str],
) -> Any:
    """It is built from the cache, and then given the names by which a server finds the weights."""
    task = TASK if is_causal(read_config(name, revision)) else "image-text-to-text"
    folder = str(hub.folder_of(name, revision))
    net = TransformersModel(folder, task=task, tokenizer=tokenizer, **options)
    if adapter:
        net.load_adapter(str(hub.folder_of(*adapter)))
        net.peft = adapter[0]
    net.repo_id, net.revision = name, revision
    # A server knows `gpt2` as `openai-community/gpt2`. nnsight would fail without the Hub's answer.
    huggingface._ID_CACHE[name] = name
    if folder != name:
        with suppress(UserError):
            huggingface._ID_CACHE[name] = hub.record(name, revision).id
    return net


def forget_if_changed(name: str, revision: str | None) -> None:
    """In a long Python process, `load` must not give a model whose files have changed since."""
    now = version_of(name, revision)
    if VERSIONS.setdefault((name, revision), now) != now:
        VERSIONS[name, revision] = now
        load.cache_clear()


def wrap(net: Any, name: str, eos: list[int] | None = None) -> Loaded:
    """An nnsight model that the caller has loaded. `eos` has the ends of text from its
    generation_config.json, which a model without weights has not read."""
    parts, module = find_parts(net), net._module
    settings = net.config, net.config.get_text_config(), module.generation_config
    eos = [*(eos or []), *(token for config in settings for token in eos_tokens(config))]
    encoder = Encoder(net.tokenizer, longest_prompt(net.config), eos)
    return Loaded(Model(net, parts, encoder.line_ends(), encoder.blanks()), encoder, name)


def is_causal(config: Any) -> bool:
    """Otherwise it may be a model of images and text, whose text side can be used alone."""
    return type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )


def auto_class(config: Any) -> Any:
    if is_causal(config):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def skeleton(name: str, config: Any) -> Any:
    """The model's modules, without weights."""
    try:
        auto = auto_class(config)  # Its imports fail on the meta device, in torch 2.8.
        with torch.device("meta"):
            return auto.from_config(config)
    except (ImportError, ValueError) as error:
        raise no_language_model(name, error) from error


def no_language_model(name: str, error: Exception) -> UserError:
    if isinstance(error, ImportError):
        return UserError(f"{name} needs a library that is missing: {gist(error)}.")
    return UserError(
        f"{name} does not load as a causal language model with a tokenizer ({gist(error)}). "
        "Give --model one that does, such as HuggingFaceTB/SmolLM2-135M."
    )


def needs_eager(module: Any) -> bool:
    """sdpa can apply neither a soft cap nor gpt-oss's sinks, and GPT-J has no code for it."""
    capped = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
    return bool(capped) or not module._supports_sdpa or any(map(has_odd_scale, module.modules()))


@contextmanager
def eager_attention(model: Model) -> Iterator[None]:
    """Inside this, every attention module returns its weights. nnsight tells a server so too."""
    usual = model.net.attn_implementation
    model.net._module.set_attn_implementation("eager")
    model.eager = True
    try:
        yield
    finally:
        model.net._module.set_attn_implementation(usual)
        model.eager = usual == "eager"
        model.precision = ""  # so that the self-check runs again, on the usual attention


def has_odd_scale(part: Any) -> bool:
    """In transformers 5.2, only eager attention follows a GPT-2's settings for its scale."""
    if hasattr(part, "scaling") or not hasattr(part, "scale_attn_by_inverse_layer_idx"):
        return False
    return bool(part.scale_attn_by_inverse_layer_idx or not part.scale_attn_weights)


def add_adapter(net: Any, folder: str) -> None:
    try:
        net.load_adapter(folder)
    except Exception as error:  # each kind of adapter has errors of its own
        raise UserError(
            f"Cannot add the adapter {folder} to its base model ({gist(error)}). Merge the two "
            "with peft's merge_and_unload, save the result, and give --model that folder."
        ) from error
    net._module.eval().requires_grad_(False)  # an adapter comes with its dropout on


def untrained(config: Any, precision: str, seed: int) -> Any:
    """In place of `from_pretrained`: it gives the weights with which training would begin."""
    vars(config).pop("quantization_config", None)
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(seed)
        module = auto_class(config).from_config(config, dtype=getattr(torch, precision))
    return functools.partial(type(module).from_pretrained, None, state_dict=module.state_dict())


def with_weights(
    name: str,
    revision: str | None,
    device: str,
    precision: str,
    tokenizer: Any,
    options: dict[str, str],
    seed: int | None = None,
) -> Any:
    if device.startswith("mps"):
        warn("knowstream is untested on Apple's MPS. Compare a few cases with --device cpu.")
    config = read_config(name, revision)
    if seed is None:
        checkpoint.prepare_quantised(name, config, precision)
    folder = str(hub.folder_of(name, revision, weights=seed is None))
    transformers.logging.disable_progress_bar()
    try:
        if seed is None:
            read = functools.partial(auto_class(config).from_pretrained, folder)
        else:
            read = untrained(config, precision, seed)
        dtype = getattr(torch, precision)
        module, report = read(
            config=config,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            **hub.NO_KERNELS,
            **options,
        )
    except ImportError as error:
        raise no_language_model(name, error) from error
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
    for layer in module.modules():
        # On some CPUs, bitsandbytes would take a kernel that has only bfloat16 and no gradients.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    placed = {} if hasattr(module, "hf_device_map") else {"device": module.device}
    return TransformersModel(module, task=TASK, tokenizer=tokenizer, **placed)
