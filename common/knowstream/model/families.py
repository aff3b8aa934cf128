"""Find a model's parts by what they are, and by the order in which its code calls them.

check.py then tests on the running model that each part does what it is taken to do.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from knowstream.errors import UserError


@dataclass(frozen=True)
class Layout:
    """Module paths: the first four from the model's root, the others from a block. The defaults
    are Llama's."""

    blocks: str = "model.layers"
    embedding: str = "model.embed_tokens"
    norm: str = "model.norm"
    head: str = "lm_head"
    attention: str = "self_attn"
    projection: str = "self_attn.o_proj"
    activation: str = "mlp.act_fn"  # its output is act(gate). Empty if there is no such module
    attention_output: str = "self_attn"  # its output is added to the residual stream
    mlp_output: str = "mlp"  # and so is this one's


# For a model whose parts are misjudged below. The first layout whose paths all exist is taken.
LAYOUTS: dict[str, Layout] = {}
IN_ROOT = ("embedding", "norm", "head")
IN_BLOCK = ("attention", "projection", "activation", "attention_output", "mlp_output")


@functools.cache
def call_order(kind: Any) -> list[str]:
    """The names in `self.name(...)` in a module's `forward`. Inner calls come before outer ones,
    and a name that stands in several branches counts where it stands last."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind.forward)))
    calls = sorted(
        (node.end_lineno, node.end_col_offset, node.func.attr)
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and ast.unparse(node.func.value) == "self"
    )
    return [*dict.fromkeys(name for *_, name in reversed(calls))][::-1]


def role(module: Any) -> str:
    name = type(module).__name__
    if "Norm" in name:
        return "norm"
    if any(True for _ in module.parameters()):
        return "attention" if "Attention" in name else "weights"
    return "idle" if "Dropout" in name or "Identity" in name else "function"


def called(module: Any, wanted: str, after: str | None = None) -> list[str]:
    """The children with this role that a module calls, in order; or only those `after` one."""
    kind: Any = type(module)
    children, order = dict(module.named_children()), call_order(kind)
    later = order[order.index(after) + 1 :] if after else order
    return [name for name in later if name in children and role(children[name]) == wanted]


def pick(names: list[str], index: int, lack: str) -> str:
    if not names:
        raise LookupError(lack)
    return names[index]


def block_layout(block: Any) -> Layout:
    attention = pick(called(block, "attention"), 0, "a layer has no softmax attention")
    mlp = pick(called(block, "weights", attention), -1, "a layer has no MLP")
    projection = pick(called(getattr(block, attention), "weights"), -1, "its attention has no W_O")
    # Experts have an activation each, further down.
    functions = called(getattr(block, mlp), "function")
    outputs = attention, mlp
    if after_mlp := called(block, "norm", mlp):  # as in Gemma 2, which normalises what is added
        outputs = called(block, "norm", attention)[0], after_mlp[0]
    return Layout(
        attention=attention,
        projection=f"{attention}.{projection}",
        activation=f"{mlp}.{functions[0]}" if len(functions) == 1 else "",
        attention_output=outputs[0],
        mlp_output=outputs[1],
    )


def inferred_layout(model: Any) -> Layout:
    decoder, paths = model.get_decoder(), {module: path for path, module in model.named_modules()}
    lists = [paths[m] for m in decoder.children() if type(m).__name__ == "ModuleList"]
    blocks = pick(lists, 0, "its decoder layers were not found")
    layouts = {block_layout(block) for block in model.get_submodule(blocks)}
    if not all(layout.activation for layout in layouts):
        layouts = {replace(layout, activation="") for layout in layouts}
    if len(layouts) > 1:
        raise LookupError("its layers are not built alike")
    norm = pick(called(decoder, "norm"), -1, "it has no final norm")
    return replace(
        layouts.pop(),
        blocks=blocks,
        embedding=paths[model.get_input_embeddings()],
        norm=f"{paths[decoder]}.{norm}",
        head=paths[model.get_output_embeddings()],
    )


def layout_of(model: Any) -> Layout:
    """Of a transformers model, which needs no weights for this."""
    for layout in LAYOUTS.values():
        with suppress(AttributeError):
            paths = [getattr(layout, name) for name in IN_ROOT]
            paths += [f"{layout.blocks}.0.{p}" for n in IN_BLOCK if (p := getattr(layout, n))]
            for path in paths:
                model.get_submodule(path)
            return layout
    try:
        return inferred_layout(model)
    except (AttributeError, LookupError, OSError) as lack:
        raise UserError(
            f"knowstream cannot read a {type(model).__name__}: {lack}. docs/models.md lists the "
            "families that work, and says how to name another's parts."
        ) from lack


def find_parts(net: Any) -> dict[str, Any]:
    """The nnsight envoy of each part; for the parts of a block, a list with one per layer."""
    layout = layout_of(net._module)
    blocks, paths = list(net.get(layout.blocks)), vars(layout)
    return {
        "blocks": blocks,
        **{name: net.get(paths[name]) for name in IN_ROOT},
        "mlp": [b.get(layout.activation.rpartition(".")[0]) for b in blocks if layout.activation],
        **{name: [b.get(paths[name]) for b in blocks if paths[name]] for name in IN_BLOCK},
    }
