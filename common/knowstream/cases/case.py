"""A case is one prompt: one question or fact under one condition."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, NamedTuple

CONDITIONS = ("closed_book", "gold", "fake", "hard", "hard_minus", "random", "retrieved")
KEY_COLUMNS = ["id", "condition", "variant"]
# The fields whose values recur, all over a run or in the cases of one question.
RECURRING = ["dataset", "condition", "kind", "answer_type", "key_source", "target_source"]
RECURRING += ["id", "question", "subject", "origin", "internal_answer", "target", "planted"]
# The fields that a case gets from a model and a template, and not from the input.
ANSWERED = ["prompt", "chat", "spans", "response", "em", "cem", "f1", "known", "origin", "gap"]
ANSWERED += ["internal_answer", "internal_key", "external_answer", "key_source", "lead"]
ANSWERED += ["target", "target_source", "rival", "control"]
OPTIONAL = ["columns", "passage_spans", "question_spans", "answer_parts"]
OPTIONAL += ["lead", "internal_key", "rival", "control", "served"]


@cache
def shared(number: int) -> int:
    """One object for all equal numbers, as `sys.intern` gives for texts."""
    return number


class Context(NamedTuple):
    passage: str
    planted: str | None = None  # the answer that the passage states
    answer_type: str | None = None  # the type that the right and the wrong answer share


class Unbuildable(Exception):
    """A condition cannot be built for a question or fact. The message is the reason."""


@dataclass
class Case:
    """One line of cases.jsonl. docs/run-folder.md describes the main fields."""

    id: str
    dataset: str
    condition: str
    question: str  # for a fact, its cloze prompt
    answers: list[str] = field(default_factory=list)
    kind: str = "question"  # or "fact"
    variant: str = ""
    subject: str | None = None
    passage: str | None = None
    words_cut: int = 0  # from a passage that was too long for the model
    planted: str | None = None
    answer_type: str | None = None
    prompt: str = ""
    chat: bool = False
    spans: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    response: str | None = None
    internal_answer: str | None = None
    external_answer: str | None = None
    key_source: str | None = None
    target: str | None = None
    target_source: str | None = None  # "external", "internal" or "attribute"
    known: bool | None = None
    em: float | None = None
    cem: float | None = None
    f1: float | None = None
    origin: str = ""  # a hash of the input that the case was built from
    passages: list[str] = field(default_factory=list)  # if several; `passage` joins them
    gold_position: int | None = None  # which of them states the planted answer
    columns: dict[str, Any] = field(default_factory=dict)  # the input's further columns, for --by
    # The spans that --cases names, as ranges of `passage` and of `question`.
    passage_spans: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    question_spans: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    # The white space that the model wrote before its response, if not what `prompts.joint` gives.
    gap: str | None = None
    answer_parts: list[list[str]] = field(default_factory=list)  # if several: the aliases of each
    lead: str = ""  # what the response says before the key. Answers are scored after it
    internal_key: str | None = None  # the answer within `internal_answer`, if that says more
    rival: str | None = None  # the planted answer of a gold case's fake twin, and the reverse
    # In a question's `random` case: the `target`, `lead` and `gap` with which it is gold's control.
    control: dict[str, Any] = field(default_factory=dict)
    served: dict[str, Any] = field(default_factory=dict)  # the user's own prompt: see served.py

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Case:
        """The reverse of `as_row`. To save memory, cases share the values that recur."""
        case = cls(**{name: row[name] for name in cls.__dataclass_fields__ if name in row})
        spans = case.spans.items()
        case.spans = {
            sys.intern(name): [(shared(a), shared(b)) for a, b in ranges] for name, ranges in spans
        }
        for name in RECURRING:
            if isinstance(label := getattr(case, name), str):
                setattr(case, name, sys.intern(label))
        return case

    def is_of(self, kind: str | None) -> bool:
        """Whether --kind takes this case."""
        return bool(self.known) if kind == "known" else kind in (None, self.kind)

    def as_row(self) -> dict[str, Any]:
        """Its fields. Those that a later release added are left out while they are empty, so
        that the hashes of older runs still match."""
        unused = [] if self.passages else ["passages", "gold_position"]
        unused += [name for name in OPTIONAL if not vars(self)[name]] + ["gap"] * (self.gap is None)
        return {name: value for name, value in asdict(self).items() if name not in unused}

    @property
    def key(self) -> tuple[str, str, str]:
        return self.id, self.condition, self.variant

    @property
    def name(self) -> str:
        """The id without its data set. It seeds random choices, so renaming a file keeps them."""
        return self.id.removeprefix(f"{self.dataset}/")

    def scored_answers(self) -> dict[str, str]:
        """The answers that an analysis can score, by name. A closed-book case takes its external
        answer from the same question with a passage."""
        borrowed = self.target if self.target_source == "external" else None
        answers = {
            "target": self.target,
            "internal": self.internal_key or self.internal_answer,
            "external": self.external_answer or borrowed,
            "planted": self.planted,
            "rival": self.rival,
            "response": (self.response or "").removeprefix(self.lead)
            if self.passages or self.served
            else None,
        }
        return {name: answer for name, answer in answers.items() if answer}
