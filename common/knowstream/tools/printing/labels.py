"""Plain words in place of the names that the files and options use."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

WORDS = {
    "kc": "key>context",
    "ck": "context>key",
    "kq": "key>query",
    "ka": "key>answer_prompt",
    "context": "passage",
    "query": "question",
    "other_context": "rest of the passage",
    "other_query": "rest of the question",
    "last": "last token",
    "first_subject": "first subject token",
    "middle_subject": "middle subject tokens",
    "last_subject": "last subject token",
    "first_following": "token after the subject",
    "further": "further tokens",
    "hard": "hard negative",
    "hard_minus": "weak negative",
    "residual": "residual stream",
    "mlp": "MLP",
    "ik": "internal-knowledge neurons",
    "ek": "external-knowledge neurons",
    "no_ik": "internal neurons off",
    "no_ek": "external neurons off",
    "random_ik": "control for internal",
    "random_ek": "control for external",
    "em": "exact match",
    "cem": "contains the answer",
    "f1": "F1",
    "d": "fall in probability",
    "d_relative": "relative fall in probability",
    "p_clean": "probability with nothing cut",
    "nll_internal": "loss of the internal answer",
    "nll_external": "loss of the external answer",
    "logprob": "log-probability",
    "log10_rank": "rank (log 10)",
    "per_edge": "per pair of tokens",
    "AIE": "Average indirect effect",
    "True": "yes",
    "False": "no",
}
CODE = re.compile(r"\w+[_>][\w>]+")  # a name inside a sentence, such as key>query or closed_book


@dataclass
class Labels:
    own: dict[str, str]  # the user's words for some labels, which go before ours
    used: set[str] = field(default_factory=set)  # the labels that have occurred

    def preferred(self, text: str) -> str:
        self.used.add(text)
        return self.own.get(text, text)

    def __call__(self, text: str) -> str:
        """A label can list several names, as "kq, key>query, control" does. Repeats are dropped."""
        if text in self.own:
            return self.preferred(text)
        parts = (" at ".join(map(self.name, part.split(" at "))) for part in text.split(", "))
        plain = ", ".join(dict.fromkeys(parts))
        return self.preferred(plain)

    def name(self, text: str) -> str:
        if text in self.own:
            return self.preferred(text)
        text = WORDS.get(text.replace(" ", "_"), text)
        if not CODE.fullmatch(text):
            plain = CODE.sub(lambda name: self.name(name[0]), text)
        elif ">" in text:
            plain = " \u2192 ".join(map(self.name, text.split(">")))
        else:
            plain = text.replace("_", " ")
        return self.preferred(plain)
