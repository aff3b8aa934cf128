"""Where each family of models keeps its parts. A new family is one more entry in LAYOUTS."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from knowstream.errors import UserError


@dataclass(frozen=True)
class Layout:
    """Module paths: the first four from the model's root, the others from a block."""

    blocks: str = "model.layers"
    embedding: str = "model.embed_tokens"
    norm: str = "model.norm"
    head: str = "lm_head"
    attention: str = "self_attn"
    projection: str = "self_attn.o_proj"
    activation: str = "mlp.act_fn"  # its output is act(gate), before the up projection
    attention_output: str = "self_attn"  # its output is added to the residual stream
    mlp_output: str = "mlp"  # and so is this one's


LLAMA = Layout()

# The first layout whose paths all exist is taken, and `check.py` then tests it on the model.
LAYOUTS = {
    "Gemma 2": replace(
        LLAMA, attention_output="post_attention_layernorm", mlp_output="post_feedforward_layernorm"
    ),
    "Llama, Mistral, Qwen": LLAMA,
    "Phi-3": replace(LLAMA, activation="mlp.activation_fn"),
    "Phi-2": replace(
        LLAMA,
        norm="model.final_layernorm",
        projection="self_attn.dense",
        activation="mlp.activation_fn",
    ),
    "GPT-2": Layout(
        blocks="transformer.h",
        embedding="transformer.wte",
        norm="transformer.ln_f",
        attention="attn",
        projection="attn.c_proj",
        activation="mlp.act",
        attention_output="attn",
    ),
    "GPT-NeoX": Layout(
        blocks="gpt_neox.layers",
        embedding="gpt_neox.embed_in",
        norm="gpt_neox.final_layer_norm",
        attention="attention",
        projection="attention.dense",
        activation="mlp.act",
        attention_output="attention",
    ),
}
IN_ROOT = ("embedding", "norm", "head")
IN_BLOCK = ("attention", "projection", "activation", "attention_output", "mlp_output")


def find_parts(net: Any) -> dict[str, Any]:
    """The nnsight envoy of each part; for the parts of a block, a list with one per layer."""
    for layout in LAYOUTS.values():
        try:
            blocks = list(net.get(layout.blocks))
            return {
                "blocks": blocks,
                **{name: net.get(getattr(layout, name)) for name in IN_ROOT},
                **{name: [b.get(getattr(layout, name)) for b in blocks] for name in IN_BLOCK},
            }
        except AttributeError:
            continue
    raise UserError(
        f"A {net.config.model_type} model is not laid out like a family that knowstream knows "
        f"({', '.join(LAYOUTS)}). Choose one of those, or add its layout to "
        "knowstream/model/families.py."
    )
