"""From what the user gives as a prompt to the cases of one question."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from knowstream.cases import prompts
from knowstream.cases.case import Case
from knowstream.cases.text import has_word
from knowstream.errors import UserError, warn
from knowstream.run.answering import Answering
from knowstream.run.engine import Engine
from knowstream.run.folder import Run

TEXT = "text"  # the condition of a prompt that was given as a string
LISTED = 5


def is_stored(row: Any) -> bool:
    """Whether it is a line of a run's cases.jsonl, which has its prompt and its answers."""
    return isinstance(row, Mapping) and bool(row.get("origin")) and "prompt" in row


def stored_run(given: Any) -> Run | None:
    """The run that a path names, by its folder or by its cases.jsonl."""
    if isinstance(given, Path):
        folder = given.parent if given.name == "cases.jsonl" else given
        if (folder / "run.json").is_file():
            return Run(folder)
    return None


def unread_cases(given: Any, read: Callable[[Any], list[Case]]) -> list[Case]:
    """All cases in `given`. `read` reads rows as --cases takes them, or a file of them."""
    if run := stored_run(given):
        return run.cases
    if isinstance(given, pd.Series):
        given = given.to_frame().T
    rows = given.to_dict("records") if isinstance(given, pd.DataFrame) else given
    rows = [rows] if isinstance(rows, Mapping | Case) else rows
    if not isinstance(rows, Path | list | tuple) or not rows:
        raise UserError(
            'Give the prompt as a string, or as a case such as {"question": ..., "passage": ...}.'
        )
    if not isinstance(rows, Path):
        rows = [vars(row) if isinstance(row, Case) else row for row in rows]
        if not all(isinstance(row, Mapping) for row in rows):
            raise UserError("A picture shows one prompt. Give one string, and not a list of them.")
        if all("role" in row for row in rows):
            return read([{"messages": rows}])
        if all(map(is_stored, rows)):  # pandas writes None as NaN, which is not equal to itself
            return [Case.from_row({n: v for n, v in row.items() if v == v}) for row in rows]
    return read(given)


def one_question(cases: list[Case], name: str | None) -> list[Case]:
    ids = [*dict.fromkeys(case.id for case in cases)]
    chosen = [case for case in cases if name is None or str(name) in (case.id, case.name)]
    if len({case.id for case in chosen}) != 1:
        cause = f"There are {len(ids)} questions" if chosen else f"No question has the id {name}"
        some = ", ".join(ids[:LISTED]) + ", ..." * (len(ids) > LISTED)
        raise UserError(f"{cause}. Choose one with the option `id`: {some}")
    return chosen


def one_case(cases: list[Case], condition: str | None) -> Case:
    """By default the first with a passage. A condition can name its variant, as in `gold 2`."""
    names = [f"{case.condition} {case.variant}".strip() for case in cases]
    if condition is None:
        return next((case for case in cases if case.passage is not None), cases[0])
    for name, case in zip(names, cases, strict=True):
        if condition.lower() in (name.lower(), case.condition):
            return case
    raise UserError(f"This question has no {condition} case. Choose one of {', '.join(names)}.")


def answered(engine: Engine, cases: list[Case]) -> list[Case]:
    """The cases as step 01 leaves them: with a prompt, a response and a key."""
    if cases[0].prompt:
        return cases
    answering = Answering(engine)
    finished = answering.with_passages(answering.closed_book(cases[:1]), cases[1:])
    for (_, condition, _), reason in answering.skipped.items():
        raise UserError(f"The {condition} case cannot be shown: {reason}.")
    if any(case.words_cut for case in finished):
        warn("a passage was too long for the model, and was cut around its key.")
    return finished


def text_case(engine: Engine, text: str) -> Case:
    """A string is the whole prompt, with no template. With --chat it is the user's message."""
    if not has_word(text):
        raise UserError("The prompt has no word. Give a text such as 'The Eiffel Tower is in'.")
    if os.path.exists(text) or (text.startswith('{"') and text.endswith("}")):  # noqa: PTH110
        warn("a string is the prompt itself. Give a file or run as a Path, and a case as a dict.")
    case = Case(TEXT, TEXT, TEXT, text, prompt=text, spans={"body": [(0, len(text))]})
    if engine.setup["chat"]:
        form = prompts.as_chat("{question}", engine.loaded.encoder.tokenizer)
        prompts.write_prompt(case, [form, form], chat=True)
    elif text.endswith(" "):
        warn("the prompt ends in a space, which models expect as part of the next word.")
    return case
