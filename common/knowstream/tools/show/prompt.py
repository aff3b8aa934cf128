"""The prompt that is shown: its tokens, spans and answers, and measuring on it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from knowstream.cases.case import Case
from knowstream.cases.text import contains, mentions
from knowstream.errors import UserError, warn
from knowstream.model.encode import Encoder, Offsets
from knowstream.model.identity import label_of
from knowstream.model.tokens import Tokens
from knowstream.model.variant import Variant
from knowstream.run.by_variants import Measurement
from knowstream.run.engine import Engine
from knowstream.run.measuring import is_finite
from knowstream.tools.show import labels
from knowstream.tools.show.choosing import TEXT

Span = str | int | list[int] | range  # a span's name, some words of the prompt, or positions
Layers = int | str | range | list[int] | None
UNSAID = {  # why a case scores a target that its response lacks, by the source of its key
    "constrained": "what the model writes when it is forced to copy from the passage",
    **dict.fromkeys(("stated", "given"), "what the passage states"),
    **dict.fromkeys(("response", "answer", "overlap"), "its answer in the passage's words"),
}
MUCH_WORK = 50_000  # tokens through the model: some minutes for a small one on a CPU


@dataclass
class Prompt:
    engine: Engine
    case: Case
    twins: list[Case]  # the question's other cases
    script: Callable[[str], ModuleType]  # a numbered script, by its command's name

    @property
    def encoder(self) -> Encoder:
        return self.engine.loaded.encoder

    @property
    def model(self) -> Any:
        return self.engine.loaded.model

    @property
    def is_text(self) -> bool:
        return self.case.condition == TEXT

    @property
    def origin(self) -> str:
        """The model and the case, for a figure's caption."""
        case = self.case
        said = [f"{label_of(self.engine.model_name)} in {self.engine.runner.precision}."]
        if self.is_text:
            return said[0]
        name = f"{case.condition} {case.variant}".rstrip()
        said.append(f"The {name} case, with the response {labels.in_quotes(case.response or '')}.")
        if case.target and not contains(case.response or "", [case.target]):
            reason = UNSAID.get(case.key_source or "", "the right answer")
            if case.passage is None and case.target_source == "external":
                reason = "the answer with a passage"
            said.append(f"Its target is {labels.in_quotes(case.target)}: {reason}.")
        if case.lead:
            said.append(
                f"The answer's first words, {labels.in_quotes(case.lead.strip())}, end the prompt."
            )
        return " ".join(said)

    def encode(self, **fields: Any) -> Tokens:
        """The tokens of the case, with other values for some of its fields."""
        tokens = self.encoder.encode(replace(self.case, **fields))
        if reason := self.encoder.too_long(tokens):
            raise UserError(f"The prompt is {reason}. Shorten it.")
        return tokens

    def answer(self, text: str | None = None) -> list[int]:
        """This text's tokens after the prompt. By default the case's target, or else the likeliest
        next token."""
        if text is None:
            return self.encode().answers.get("target") or self.likeliest()
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"The answer has to be one text, such as 'Paris', and not {text!r}.")
        if not (ids := self.encode(target=text.strip()).answers.get("target")):
            raise UserError(f"The model has no tokens for the answer {text!r}. Give another.")
        return ids

    def likeliest(self) -> list[int]:
        from knowstream.model import top_tokens

        tokens = self.encode()
        last = [len(tokens.prompt) - 1]
        variant = Variant(tokens, positions=last, component="residual", final=True)
        self.measure(tokens, [variant], top_tokens.trace)
        return [int(variant.result[-1][0][0])]

    def mentioned(self, tokens: Tokens, words: str) -> list[int]:
        """The positions of all mentions after the examples. Case counts if some mention has it."""
        text, start = tokens.text.prompt, tokens.text.spans["body"][0][0]
        places = [(start + a, start + b) for a, b in mentions(text[start:], [words])]
        places = [(a, b) for a, b in places if text[a:b] == words.strip()] or places
        offsets = self.encoder.split_prompt(tokens.text)[1]
        opening = len(self.encode(lead="").prompt) - len(offsets)
        return [opening + index for index in Offsets(offsets).overlapping(*places)]

    def positions(self, tokens: Tokens, span: Span, answer: list[int] | None = None) -> list[int]:
        """`last` is the prompt's last token, and those of the answer that the model reads."""
        length = len(tokens.prompt)
        if isinstance(span, str):
            named = {} if self.is_text else dict(tokens.spans)
            named["last"] = [*range(length - 1, length + len((answer or [])[:-1]))]
            if span in named:
                return named[span]
            # Where a case lacks its key, the word "key" must not stand in for it.
            is_name = not self.is_text and span in ("key", "subject", "context", "planted")
            if not is_name and (positions := self.mentioned(tokens, span)):
                return positions
            raise UserError(
                f"The prompt has no span {span!r}. Give whole words of the prompt, positions, or "
                f"one of {', '.join(sorted(named))}."
            )
        given = [*span] if isinstance(span, list | tuple | range) else [span]
        if not given or not all(position in range(-length, length) for position in given):
            raise UserError(f"{span!r} is no span. Give words, or positions 0 to {length - 1}.")
        return sorted({int(position) % length for position in given})

    def layers(self, given: Layers) -> range:
        """All layers, one, or neighbouring ones such as `20-25`, which includes 25."""
        every = range(self.model.layers)
        if ends := re.fullmatch(r"(\d+)(?:-(\d+))?", str(given)):
            given = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        chosen = [*given] if isinstance(given, range | list | tuple) else []
        if given is None:
            return every
        if chosen and chosen[0] in every and chosen == [*every[chosen[0] :][: len(chosen)]]:
            return range(chosen[0], chosen[-1] + 1)
        raise UserError(f"The layers are 0 to {every[-1]}. Give one, or neighbours such as '0-1'.")

    def texts(self, ids: list[int]) -> list[str]:
        return labels.texts_of(self.encoder, ids)

    def measure(
        self, tokens: Tokens, variants: list[Variant], trace: Callable, less: str = "", **how: Any
    ) -> None:
        """Give the variants their results, as `step.measure` does. `less` says how to do less."""
        method = Measurement(self.engine, list, trace, **how)
        tokens.variants, task = variants, method.task("show")
        if less and (work := task.cost(tokens, [])[1]) > MUCH_WORK:
            warn(f"this sends {work:,.0f} tokens through the model. For fewer, {less}.")
        method.give_results("show", [tokens])
        if not is_finite([[v.result, v.results, v.donor_result] for v in variants]):
            raise UserError("The model's results are not finite. Try the dtype float32.")
        tokens.variants = []
