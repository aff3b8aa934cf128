"""A question's subject, where the title of a passage that answers it stands in the question."""

from __future__ import annotations

import regex

from knowstream.cases.passages import Passage
from knowstream.cases.records import Question, topic
from knowstream.cases.text import contains, stated

# A title of these words alone, such as "It" or "The Who", is in a question by chance.
CHANCE = regex.compile(
    r"((the|an?|it|is|was|of|in|on|to|i|you|we|me|who|what|when|where|which|why|how|name|one|first)"
    r"\b\W*)+|\W*\w{0,2}",
    regex.IGNORECASE,
)


def find_subject(question: Question, ranking: list[Passage]) -> str | None:
    """The longest such title. None if there is none, or if two name different things."""
    if contains(question.question, question.answers):  # it offers a choice, and has no one subject
        return None
    titles = set()
    for passage in ranking:
        named = stated(question.question, [topic(passage.title)])
        if not named or CHANCE.fullmatch(named):
            continue
        if question.supporting:
            answering = question.is_supported_by(passage)
        else:
            answering = question.is_answered_by(passage)
        if answering:
            titles.add(named)
    longest = max(titles, key=len, default="")
    return longest if titles and all(contains(longest, [name]) for name in titles) else None
