"""The key: the answer that a response takes from its passage. docs/methods.md gives the rules."""

from __future__ import annotations

from itertools import groupby

import regex

from knowstream.cases.case import Case
from knowstream.data.text import Word, contains, folded, has_word, mentions, stated, words

ARTICLE = regex.compile(r"(?i)(the|an?)\s+")
# Punctuation around an answer. A percent sign, a minus and a closed bracket are part of it.
AROUND = regex.compile(r"""(?V1)^[\s"'*`\p{Pi}\p{Ps}]+|[\s`[\p{P}--[%#\p{Pe}]]]+$""")
FUNCTION_WORDS = frozenset(
    """a an the of in on at to for from by with as into about and or but not no is are was were be
    been being am has have had do does did will would can could it its this that these those he she
    they we you i his her their our your my him them there here who whom whose what which when where
    why how than then so if also s answer""".split()  # noqa: SIM905
)


def is_content(word: Word) -> bool:
    return has_word(word.text) and word.text not in FUNCTION_WORDS


def has_content(text: str) -> bool:
    return any(map(is_content, words(text)))


def bare(text: str) -> str:
    """Without the punctuation around it, and without an article unless too little would be left,
    as in "The Who"."""
    text = AROUND.sub("", text) or text
    if not regex.search(r"\p{Ps}", text):
        text = regex.sub(r"\p{Pe}+$", "", text) or text
    article = ARTICLE.match(text)
    return bare(rest) if article and has_content(rest := text[article.end() :]) else text


def known_answers(case: Case) -> list[str]:
    return [bare(answer) for answer in [*case.answers, case.planted] if answer]


def new_part(response: str, question: str, passage: str | None = None) -> str | None:
    """The response's longest run of words that does not repeat the question, and is in the passage
    if one is given. It begins and ends with a content word."""
    asked = {word.text for word in words(question) if is_content(word)}
    parts = []
    for repeats, group in groupby(words(response), lambda word: word.text in asked):
        content = [] if repeats else [*filter(is_content, group)]
        for index, first in enumerate(content):
            for count, last in enumerate(content[index:]):
                part = response[first.start : last.end]
                if passage is not None and not contains(passage, [part]):
                    break
                parts.append((count, part))
    return max(parts, key=lambda part: part[0], default=(0, None))[1]


def key_in_response(case: Case) -> tuple[str, str] | None:
    """The key and its source, by the first rule that gives one."""
    response, passage, answers = case.response or "", case.passage or "", known_answers(case)
    whole = bare(response)
    if (has_content(whole) or folded(whole) in map(folded, answers)) and contains(passage, [whole]):
        return whole, "response"
    said = (
        response[start:end] for answer in answers for start, end in mentions(response, [answer])
    )
    if answer := max((a for a in said if contains(passage, [a])), key=len, default=None):
        return answer, "answer"
    part = new_part(response, case.question, passage)
    return (part, "overlap") if part else None


def constrained_key(written: str) -> str | None:
    """The key in what constrained decoding wrote: from its first content word to its last."""
    return new_part(written, "")


def internal_key(case: Case) -> str | None:
    """The answer within a closed-book response. One that restates the question loses that part."""
    response = case.response or ""
    repeated = {word.text for word in words(response) if is_content(word)} & {
        *folded(case.question)
    }
    if len(repeated) < 2:
        return bare(response) or None
    answers = [a for a in known_answers(case) if not contains(case.question, [a])]
    return stated(response, answers) or new_part(response, case.question) or bare(response)


def lead_of(written: str, key: str) -> str:
    """What a response says before its key, or nothing if it does not hold it."""
    return written[: next((start for start, _ in mentions(written, [key])), 0)]
