"""Flags whose work is done by another script, which they start."""

from __future__ import annotations

from typing import Any

import click

from knowstream.cli import flags
from knowstream.errors import UserError
from knowstream.run.options import FURTHER_SCRIPTS

Call = tuple[str, dict[str, Any]]  # a script's name, and its options


def hidden(*names: str, **settings: Any) -> click.Option:
    return click.Option(names, hidden=True, **settings)


PER_HEAD = hidden("--per-head", is_flag=True)
OPTIONS = {
    "attention_flow": [PER_HEAD],
    "saliency": [PER_HEAD],
    "knockout": [PER_HEAD, hidden("--rank-by"), hidden("--top-heads")],
    "sources": [hidden("--method"), hidden("--stages")],
    "kape": [hidden("--select", "by", type=click.Choice(["kape", "effect"]))],
    "deactivate": [
        hidden("--scale"),
        hidden("--compare", type=flags.PATH, multiple=True),
        hidden("--max-f1-drop"),
    ],
    "dial": [
        click.Option(
            ["--method"],
            type=click.Choice(["neurons", "gates", "heads"]),
            default="neurons",
            show_default=True,
            help="What the dial turns. `gates` fits a gate for every attention head, and `heads` "
            "takes a few heads from 10_heads.py, with no gradients. Both run 14_gates.py and then "
            "15_peers.py, which have further options.",
        )
    ],
}


def calls(name: str, old: dict[str, Any], given: dict[str, Any]) -> tuple[bool, list[Call]]:
    """Whether the script itself runs, and which others do after it. `old` holds the values of its
    moved flags, and `given` of its others. 13 runs only on cases with several passages."""
    if name == "attention_flow":
        passages = "many_passages", {"method": "attention", "stages": given.get("stages")}
        return True, [passages, *[("heads", {"measure": "flow"})] * old["per_head"]]
    if name == "saliency" and old["per_head"]:
        if given.get("method") == "gradient_summed":
            raise UserError("gradient_summed adds the heads up first. Use --per-head without it.")
        return True, [
            ("heads", {"measure": "ablation" if given.get("method") == "ablation" else "saliency"})
        ]
    if name == "knockout":
        edges, per_head = given.get("edge", []), old.pop("per_head")
        papers = given.get("window") or given.get("stages") or len(edges) > 1
        if papers if per_head else any(old.values()):
            raise UserError(
                "--per-head takes --rank-by, --top-heads and one --edge, and no --window or "
                "--stages. Run it as a command of its own."
            )
        if per_head:
            return False, [("heads", {**old, "edge": [*edges], "target": given.get("target")})]
        passages = "many_passages", {"method": "knockout", "stages": given.get("stages")}
        return True, [] if edges else [passages]
    if name == "sources":
        return not old["method"], [("many_passages", old)]
    if name == "kape" and old["by"] == "effect":
        if [given[option] for option in ("tokens", "threshold", "order")] != ["body", 0.1, "kape"]:
            raise UserError(
                "--tokens, --threshold and --order are for --select kape. Leave them out."
            )
        kept = {option: given[option] for option in ("find_share", "lowest", "name")}
        return False, [("dial", {"select": "effect", **kept})]
    if name == "deactivate" and (old["scale"] or old["compare"]):
        kept = {option: given[option] for option in ("neurons", "size")}
        return False, [
            ("dial", old | kept | {"scale": old["scale"] or "1", "compare": [*old["compare"]]})
        ]
    if name == "dial" and old["method"] != "neurons":
        source = click.get_current_context().get_parameter_source
        for option in sorted(given.keys() - {"find_share", "max_f1_drop"}):
            if source(option) is not click.core.ParameterSource.DEFAULT:
                raise UserError(
                    f"--{option.replace('_', '-')} is for --method neurons. Leave it out; "
                    "14_gates.py and 15_peers.py have the options for gates."
                )
        fitting = old | {"find_share": given.get("find_share")}
        return False, [("gates", fitting), ("peers", {"max_f1_drop": given.get("max_f1_drop")})]
    return True, []


def refuse_in_copy(others: list[Call]) -> list[Call]:
    """An edited script starts no other, whose results would lack the edit. 13 was not asked for."""
    for name, _ in others:
        if name != "many_passages":
            raise UserError(
                f"That option is the work of {FURTHER_SCRIPTS[name]}, which knows nothing of this "
                "copy. Run that script, or a copy of it."
            )
    return []
