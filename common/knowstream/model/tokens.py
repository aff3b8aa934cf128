"""A case as the model sees it. Travels to the server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from knowstream.model.mistakes import Mistake

ANSWERS = ("target", "internal", "external", "planted", "rival", "response")


class Skip(Exception):
    """An experiment is not possible on a case. The message is the reason, which is counted."""


class Answered:
    """Stands on a server for a function that stays with the client. It knows some of its results,
    and the reasons for which others are skipped."""

    def __init__(self, function: Callable, calls: list[dict[str, Any]]) -> None:
        self.results: dict[str, Any] = {}
        for arguments in calls:
            try:
                self.results[repr(arguments)] = function(**arguments)
            except Skip as reason:
                self.results[repr(arguments)] = str(reason)

    def __call__(self, **arguments: Any) -> Any:
        result = self.results.get(repr(arguments))
        if isinstance(result, str):
            raise Skip(result)
        return result


class Tokens:
    """The token ids of one case's prompt and answers, and the positions of its spans.

    `answers` holds each answer's tokens as they would follow the prompt, and `blanks` how many of
    those are only white space at the start. A span or an answer that the case lacks is absent.
    """

    def __init__(self, key: tuple[str, str, str], prompt: list[int]) -> None:
        self.key = key  # id, condition, variant
        self.prompt = prompt
        self.spans: dict[str, list[int]] = {}
        self.answers: dict[str, list[int]] = {}
        self.blanks: dict[str, int] = {}
        self.dataset = ""
        self.form = ""  # cases of one form begin alike, so they are batched together
        self.salt = 0  # a hash of the key, to seed the case's random choices
        self.runs: list[tuple[list[int], list[int]]] | None = None  # see generate.py
        self.ends: list[int] = []  # the tokens that end its response, if a line break does not
        self.variants: list[Any] = []  # what is to be measured on it
        self.is_measured_twice = False  # the second time with a jitter, to learn the rounding
        self.is_traced_by_script = False  # in `step.each`, which hands `prompt` to nnsight itself
        # Set by `corrupted`:
        self.corruption: tuple[list[int], Callable | None, dict[str, Any]] | None = None
        self.clean = self
        self.copies: dict[str, Tokens] = {}
        # These stay here when the case is sent to a server:
        self.text: Any = None  # the `Case`
        self.tokenizer: Any = None
        self.encoder: Any = None
        self.twins: Callable[..., Tokens | None] | None = None
        self.changed: Callable[..., Tokens] | None = None  # with other values of the case's fields
        self.stand_ins: dict[str, Any] = {}  # for some of those five, what is sent in their place

    def __getstate__(self) -> dict[str, Any]:
        staying = dict.fromkeys(("text", "tokenizer", "encoder", "twins", "changed"))
        return vars(self) | staying | self.stand_ins

    def word(self, position: int) -> str:
        """The text of one token of the prompt."""
        return self.tokenizer.decode([self.prompt[position]])

    def span(self, name: str, answer: str = "target") -> list[int]:
        """A span's positions. Skips a case that has none."""
        if name == "last":
            self.answer(answer)
        elif name not in self.spans:
            raise Skip(f"no {name} span")
        return self.positions(name, answer)

    def answer(self, name: str = "target") -> list[int]:
        """An answer's tokens. Skips a case that has none."""
        if name not in self.answers and name not in ANSWERS:
            raise Mistake(f"No case has an answer {name!r}. Choose one of {', '.join(ANSWERS)}.")
        if name not in self.answers:
            raise Skip(f"no {name} answer")
        return self.answers[name]

    def up_to_difference(self, first: str, second: str) -> tuple[list[int], list[int]]:
        """Two answers, each up to the first token in which they differ."""
        ours, theirs = self.answer(first), self.answer(second)
        for length in range(1, min(len(ours), len(theirs)) + 1):
            if ours[:length] != theirs[:length]:
                return ours[:length], theirs[:length]
        raise Skip(f"its {first} and {second} answers differ in no token")

    def twin(self, condition: str) -> Tokens:
        """The same question under another condition. Skips a case that has none."""
        twin = self.twins and self.twins(condition=condition)
        if not twin:
            raise Skip(f"no {condition} twin")
        return twin

    def as_control(self) -> Tokens:
        """A question's `random` case with gold's target in place of its own. Any other as it is."""
        return self.changed(**self.text.control) if self.changed and self.text.control else self

    def without_lead(self) -> Tokens:
        """The case whose prompt ends at its cue, and not at the words before its key."""
        return self.changed(lead="") if self.changed and self.text.lead else self

    def control(self, name: str, seed: int) -> list[int]:
        """As many other tokens as a span has, drawn at random from the context, or from the query
        for those that lie there. Never the key, nor the prompt's first token, on which heads park
        their attention."""
        span = set(self.span(name))
        drawn: list[int] = []
        draws = np.random.RandomState([seed, self.salt])
        in_query = len(span & {*self.positions("query")} - {*self.positions("context")})
        for part, count in (("context", len(span) - in_query), ("query", in_query)):
            others = sorted({*self.positions(part)} - span - {0, *self.positions("key")})
            if len(others) < count:
                raise Skip(f"too few other {part} tokens for a control")
            drawn += draws.permutation(others)[:count].tolist() if count else []
        return sorted(drawn)

    def corrupted(self, positions: list[int], change: Callable, **arguments: Any) -> Tokens:
        """A copy whose embeddings at these positions are `change(embeddings, **arguments)`.

        An argument `embedded` is a list of token ids, and reaches `change` as their embeddings.
        The copy's `clean` has the true embeddings but is computed in the same way, so rounding
        cannot differ between the two.
        """
        if self.is_traced_by_script:
            raise Mistake(
                "`case.corrupted` works only in step.measure. In step.each, change the embedding's "
                "output inside your trace."
            )
        if self.corruption:
            raise ValueError("This case is a corrupted copy. Corrupt all positions in one call.")
        # The repr of an array leaves most of its entries out.
        whole = {n: v.tolist() if hasattr(v, "tolist") else v for n, v in arguments.items()}
        name = repr((positions, change, whole))
        if name not in self.copies:  # so that experiments with the same corruption share its pass
            changed, clean = Tokens(self.key, self.prompt), Tokens(self.key, self.prompt)
            for copy, function in ((changed, change), (clean, None)):
                vars(copy).update(vars(self), variants=[], copies={}, clean=clean)
                copy.corruption = positions, function, arguments
            self.copies[name] = changed
        return self.copies[name]

    def forced(self, answer: str = "target") -> list[int]:
        """The prompt and the teacher-forced answer, whose last token is predicted, not read."""
        return self.prompt + self.answers[answer][:-1]

    def positions(self, span: str, answer: str = "target") -> list[int]:
        """A span's positions, or none. `last` is the last prompt token and the forced ones."""
        if span == "last":
            return list(range(len(self.prompt) - 1, len(self.forced(answer))))
        return self.spans.get(span, [])

    def passages(self) -> list[list[int]]:
        """The positions of each passage, if the case has several."""
        count = sum(name.removeprefix("passage_").isdecimal() for name in self.spans if "_" in name)
        return [self.spans[f"passage_{index}"] for index in range(count)]

    def unshared_length(self) -> int:
        """The prompt's tokens after the instruction and the examples, which cases share."""
        return len(self.prompt) - self.spans.get("body", [0])[0]


def count_edges(sources: list[int], destinations: list[int]) -> int:
    """The token pairs through which information can flow: the source comes first."""
    return int(np.searchsorted(sorted(sources), destinations).sum())
