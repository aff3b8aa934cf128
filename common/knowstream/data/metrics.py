"""EM and F1 as SQuAD defines them (Rajpurkar et al., 2016), and cover exact match."""

from __future__ import annotations

import re
import string
from collections import Counter

from knowstream.data.text import contains

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text: str) -> list[str]:
    """Lower case, no punctuation, no articles.

    An answer that would vanish ("A", "+") stays, or an empty response would match it.
    """
    bare = text.lower().translate(NO_PUNCTUATION)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split() or bare.split() or text.split()


def f1(response: list[str], answer: list[str]) -> float:
    shared = (Counter(response) & Counter(answer)).total()
    return 2 * shared / (len(response) + len(answer)) if shared else 0.0


def covers(response: str, aliases: list[str]) -> bool:
    """Whether an alias occurs in the response as whole words. An exact match always does."""
    said = f" {' '.join(normalise(response))} "
    normalised = (normalise(alias) for alias in aliases)
    covered = any(alias and f" {' '.join(alias)} " in said for alias in normalised)
    return covered or contains(response, aliases)


def scores(response: str, aliases: list[str]) -> dict[str, float | None]:
    """The best EM, CEM and F1 over the aliases, from 0 to 1. Null if there are none."""
    if not aliases:
        return {"em": None, "cem": None, "f1": None}
    said = normalise(response)
    return {
        "em": float(any(said == normalise(alias) for alias in aliases)),
        "cem": float(covers(response, aliases)),
        "f1": max(f1(said, normalise(alias)) for alias in aliases),
    }
