"""`ks.measure`: a script's variants and trace on plain prompts, with no run folder."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from knowstream.cases.text import has_word
from knowstream.errors import UserError
from knowstream.model.tokens import Skip, Tokens
from knowstream.model.variant import Variant
from knowstream.run.by_variants import Measurement
from knowstream.tools.show.choosing import text_case
from knowstream.tools.show.command import engine_for, parsed

OPTIONS = ("revision", "remote", "host", "device", "dtype", "chat", "batch_tokens")


def measure(
    model: Any,
    prompts: Iterable[str],
    variants: Callable[[Any, Tokens, int], Iterable[Variant]],
    trace: Callable,
    **options: Any,
) -> list[list[Variant]]:
    """For each prompt, its `variants(model, case, index)` with their results. The list is empty
    if that raises `Skip`. `model` is a name or an nnsight model. Nothing is stored."""
    if unknown := options.keys() - {*OPTIONS}:
        raise UserError(f"ks.measure has no option `{min(unknown)}`. It has {', '.join(OPTIONS)}.")
    if isinstance(prompts, str):
        raise UserError("ks.measure takes a list of prompts. Put this one in brackets.")
    with (
        TemporaryDirectory() as folder,
        engine_for(model, parsed(options, Path(folder)), None) as engine,
    ):
        encoder, cases = engine.loaded.encoder, {}
        for index, text in enumerate(prompts):
            if not isinstance(text, str) or not has_word(text):
                raise UserError(f"Prompt {index} is {text!r:.60}. Give a text with a word in it.")
            case = encoder.encode(replace(text_case(engine, text), id=str(index)))
            if reason := encoder.too_long(case):
                raise UserError(f"Prompt {index} is {reason}. Shorten it.")
            with suppress(Skip):
                case.variants = [*variants(engine.loaded.model, case, index)]
            if any(w.stop > engine.loaded.model.layers for v in case.variants for w in v.windows):
                raise UserError(
                    f"The model has {engine.loaded.model.layers} layers. Keep windows in them."
                )
            cases[case.key] = case
        measured = [case for case in cases.values() if case.variants]
        Measurement(engine, list, trace).give_results("prompts", measured)
    return [case.variants for case in cases.values()]
