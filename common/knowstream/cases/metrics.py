"""EM and F1 as SQuAD defines them (Rajpurkar et al., 2016), and cover exact match."""

from __future__ import annotations

import re
import string
from collections import Counter

import regex

from knowstream.cases.text import contains

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\u30fc]")
# The marks that a cover must keep: those inside a number, its sign, and the end of C++ or C#.
TELLING_MARK = r"(?<=\d)(?!,\d{3}(?!\d))[^\w\s](?=\d)|(?<!\w)(?:-\.?|\.)(?=\d)|(?<=[a-z])[+#]+"
MARK = re.compile(f"({TELLING_MARK})|[{re.escape(string.punctuation)}]")


def normalise(text: str) -> list[str]:
    """Lower case, no punctuation, no articles. In Chinese, Japanese and Thai, which put no spaces
    between words, each character counts as a word.

    An answer that would vanish ("A", "+") stays, or an empty response would match it.
    """
    bare = text.lower().translate(NO_PUNCTUATION)
    if UNSPACED.search(bare):
        bare = UNSPACED.sub(r" \g<0> ", regex.sub(r"\p{P}", "", bare))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split() or bare.split() or text.split()


def loosen(text: str) -> str:
    """Without the articles and marks that do not change an answer: "the U.S." becomes "us"."""
    bare = MARK.sub(lambda mark: mark[1] or "", text.lower())
    return re.sub(r"\b(a|an|the)\s+(?=\S)", "", bare)


def f1(response: list[str], answer: list[str]) -> float:
    shared = (Counter(response) & Counter(answer)).total()
    return 2 * shared / (len(response) + len(answer)) if shared else 0.0


def covers(response: str, aliases: list[str], parts: list[list[str]] | None = None) -> bool:
    """Whether an alias occurs in the response as whole words and whole numbers. An answer with
    several `parts`, each a list of aliases, needs one alias of each."""
    return all(
        contains(response, part) or contains(loosen(response), map(loosen, part))
        for part in parts or [aliases]
    )


def scores(
    response: str, aliases: list[str], parts: list[list[str]] | None = None
) -> dict[str, float | None]:
    """The best EM, CEM and F1 over the aliases, from 0 to 1. Null if there are none.

    With several `parts`, EM and F1 compare the response with the closest alias of each part, taken
    together in any order and without the word "and".
    """
    if not aliases:
        return {"em": None, "cem": None, "f1": None}
    said, answers = normalise(response), [normalise(alias) for alias in aliases]
    if parts:
        closest = (max(map(normalise, part), key=lambda alias: f1(said, alias)) for part in parts)
        answers = [sorted(word for alias in closest for word in alias if word != "and")]
        said = sorted(word for word in said if word != "and")
    return {
        "em": float(said in answers),
        "cem": float(covers(response, aliases, parts)),
        "f1": max(f1(said, answer) for answer in answers),
    }
