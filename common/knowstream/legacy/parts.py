"""The table of layouts from before a model's parts were found by their order."""

from collections import ChainMap
from dataclasses import replace

from knowstream.model import families
from knowstream.model.families import IN_BLOCK, IN_ROOT, Layout, find_parts

__all__ = ["IN_BLOCK", "IN_ROOT", "LAYOUTS", "LLAMA", "Layout", "find_parts"]

LLAMA = Layout()
OLD_LAYOUTS = {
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
# An entry that a program adds takes effect. The old ones can only be read, since their paths also
# exist in families that are built otherwise, such as GLM-4.
LAYOUTS = ChainMap(families.LAYOUTS, OLD_LAYOUTS)
