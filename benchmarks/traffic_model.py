"""A random model that stands in for LLaMA-3-70B when traffic is counted.

It has the real numbers of layers and heads, but its vectors are short. `real_bytes` gives the size
that one of its tensors has in the real model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers
from torch import Tensor, nn
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama

from knowstream.cases.documents import SAMPLE
from knowstream.cases.prompts import DEFAULT_TEMPLATE

LAYERS, HEADS, KEY_HEADS = 80, 64, 8
REAL = {"hidden_size": 8192, "head_dim": 128, "intermediate_size": 28672, "vocab_size": 128256}
NARROW = {"hidden_size": 64, "head_dim": 2, "intermediate_size": 100, "vocab_size": 2500}
# A tensor's last axis tells what it holds, since no two of these lengths are the same.
REAL_LENGTH = {NARROW[name]: REAL[name] for name in REAL}
REAL_LENGTH |= {n * NARROW["head_dim"]: n * REAL["head_dim"] for n in (HEADS, KEY_HEADS)}


def real_bytes(tensor: Tensor) -> float:
    size = tensor.untyped_storage().nbytes()
    if not tensor.is_floating_point() or tensor.numel() <= 1:  # token ids, a mask or a number
        return size
    if tensor.ndim == 4 and tensor.shape[-1] != NARROW["head_dim"]:  # (row, head, query, key)
        return size
    return size * REAL_LENGTH[tensor.shape[-1]] / tensor.shape[-1]


def sample_tokenizer() -> Any:
    """Trained on the bundled sample, so that as in LLaMA's most of its words are one token."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=NARROW["vocab_size"],
        special_tokens=["</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [file.read_text(encoding="utf-8") for file in sorted(SAMPLE.glob("*.json*"))]
    inner.train_from_iterator([*texts, DEFAULT_TEMPLATE * 20], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


def save_model(folder: Path, layers: int = LAYERS) -> None:
    config = transformers.LlamaConfig(
        **NARROW,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    sample_tokenizer().save_pretrained(folder)


def no_rotation(queries: Tensor, keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return queries, keys


def no_kernel(queries: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return queries.clone()


def no_repeating(states: Tensor, times: int) -> Tensor:
    return states.new_zeros(len(states), times * states.shape[1], *states.shape[2:])


def no_norm(module: Any, states: Tensor) -> Tensor:
    return states.clone()


def no_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Zeros, unless the product gives logits or a gradient has to pass through it."""
    if inputs.requires_grad or len(weight) == NARROW["vocab_size"]:
        return inputs @ weight.T
    return inputs.new_zeros(*inputs.shape[:-1], len(weight))


def no_eager_attention(module: Any, queries: Tensor, keys: Tensor, *_: Any, **__: Any) -> Any:
    """Its weights are zeros, which pass through the same dropout call as transformers' own."""
    weights = queries.new_zeros(*queries.shape[:3], keys.shape[2])
    weights = nn.functional.dropout(weights.requires_grad_(queries.requires_grad), 0.0)
    return (queries + weights[..., :1]).transpose(1, 2).contiguous(), weights


@contextmanager
def without_arithmetic() -> Iterator[None]:
    """Leave out what only changes values. No tensor changes its size. A model has to be loaded
    inside this `with` block, because nnsight keeps the functions that it first meets."""
    with (
        mock.patch.object(modeling_llama, "apply_rotary_pos_emb", no_rotation),
        mock.patch.object(modeling_llama, "eager_attention_forward", no_eager_attention),
        mock.patch.object(nn.functional, "scaled_dot_product_attention", no_kernel),
        mock.patch.object(sdpa_attention, "repeat_kv", no_repeating),
        mock.patch.object(modeling_llama.LlamaRMSNorm, "forward", no_norm),
        mock.patch.object(nn.functional, "linear", no_product),
    ):
        yield
