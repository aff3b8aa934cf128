"""Wrong answers of the right type, from the same data set.

The type comes from patterns in the answer and from the question's wording.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from knowstream.data.sources import Question
from knowstream.data.text import contains, stated
from knowstream.hashing import shuffled

MONTH = "January|February|March|April|May|June|July|August|September|October|November|December"
NUMBER_WORD = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(thir|four|fif|six|seven"
    "|eigh|nine)teen|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|billion"
)
YEAR = re.compile(r"((in|by|since|around) )?(1\d|20)\d\d", re.IGNORECASE)
DATE = re.compile(rf"\b({MONTH})\b(?! [A-Z])|\b\d{{4}}s?\b|\b(BC|AD|BCE|century)\b")
BARE_NUMBER = re.compile(rf"[\d.,]+|(({NUMBER_WORD})[ -]?)+", re.IGNORECASE)
NUMBER = re.compile(rf"^((about|over|around|approximately) )?\W?(\d|({NUMBER_WORD})\b)")
# "Who did they play?" asks for a team or a country as often as for a person.
ASKS_WHO = re.compile(r"((to|by|with|for) )?who(m|se)?\b(?! d\w+ .*\b(play|beat|fight|lose)\b)")
COUNTING = re.compile(r"\bhow (many|much|long|old|far|high|tall|big)\b")
ORGANISATION_NAME = re.compile(
    r"\b(Inc|Ltd|Company|Corporation|University|College|Party|Club|FC|Association|Council|Bank|"
    r"Department|Congress|Senate|Parliament|Court|Army|Navy|Union|League|Committee|Agency)\b"
)
NOUNS = {
    "person": "actor actress singer author writer president player king queen composer artist "
    "director poet painter minister person scientist character man woman",
    "place": "country nation city capital town state county province river island continent "
    "ocean sea lake mountain region",
    "organisation": "company organisation organization team club band group university party "
    "network agency airline manufacturer",
}
TYPE_OF_NOUN = {noun: kind for kind, nouns in NOUNS.items() for noun in nouns.split()}
ASKED_NOUN = re.compile(
    rf"\b(?:which|what)(?: is| was)?(?: the)?(?: name of the)?(?: [\w-]+){{0,2}}? "
    rf"({'|'.join(TYPE_OF_NOUN)})\b(?!['\u2019]s)"
)


def answer_type(question: str, answer: str) -> tuple[str, str]:
    """The type, and a finer sort ("river", "bare") that a replacement shares where one can.

    The types are year, date, number, person, place and organisation; what is none of them is a
    name if it has a capital letter, and otherwise a phrase.
    """
    asked = question.lower()
    if not COUNTING.search(asked):
        if YEAR.fullmatch(answer):
            return "year", "bare" if answer.isdigit() else ""
        if DATE.search(answer) and not asked.startswith("who"):
            return "date", "full" if re.search(rf"({MONTH}).*\d{{4}}", answer) else ""
    if BARE_NUMBER.fullmatch(answer):
        return "number", "digits" if answer[0].isdigit() else "words"
    if NUMBER.search(answer):
        return "number", re.sub(r".*[\d ]", "", answer)  # its unit: "%", "episodes"
    if not answer.removeprefix("the ")[:1].isupper():
        return "phrase", ""
    if noun := ASKED_NOUN.search(asked):
        return TYPE_OF_NOUN[noun[1]], noun[1]
    if ORGANISATION_NAME.search(answer):
        return "organisation", ""
    if ASKS_WHO.match(asked) and not re.match("[Tt]he ", answer):
        return "person", "full" if 2 <= len(answer.split()) <= 3 else ""
    return ("place" if re.match(r"(from )?where\b", asked) else "name"), ""


class WrongAnswers:
    """One answer of every question in the whole data set, so that --limit changes no fake."""

    def __init__(self, questions: list[Question]) -> None:
        self.pool: dict[str, dict[str, str]] = defaultdict(dict)  # type -> answer -> sort
        for question in questions:
            if question.answers and not question.yes_or_no:
                # Lists of aliases are noisy; the one that a passage uses is a natural one.
                used = (stated(passage.text, question.answers) for passage in question.passages)
                answer = next(filter(None, used), question.answers[0]).rstrip(",;")
                kind, sort = answer_type(question.question, answer)
                self.pool[kind][answer] = max(sort, self.pool[kind].get(answer, ""))

    def candidates(self, question: Question, right: str, seed: int) -> Iterator[str]:
        """Answers of the type of `right`, in a seeded order, those of its sort first."""
        kind, sort = answer_type(question.question, right)
        pool = self.pool[kind]
        yield from sorted(shuffled(pool, seed, question.id), key=lambda a: pool[a] != sort)


def clashes(candidate: str, taken: list[str]) -> bool:
    """Whether a wrong answer holds one of these answers, or one of them holds it."""
    return contains(candidate, taken) or any(contains(text, [candidate]) for text in taken)
