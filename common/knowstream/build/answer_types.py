"""An answer's type, as far as patterns in it and in its question can tell."""

from __future__ import annotations

import re

MONTH = "January|February|March|April|May|June|July|August|September|October|November|December"
NUMBER_WORD = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(thir|four|fif|six|seven"
    "|eigh|nine)teen|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|billion"
)
NUMERAL = rf"(\d[\d,.]*|(({NUMBER_WORD})[ -]?)+\b)"
YEAR = re.compile(r"(1\d|20)\d\d")
DATE_WORD = (
    rf"{MONTH}|(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|\d+(s|st|nd|rd|th)?|BCE?|AD|CE|century|"
    r"early|mid|late|the|of|on|in|to|and|from|between|around|spring|summer|autumn|fall|winter"
)
DATED = re.compile(rf"\b({MONTH})\b|\b\d{{4}}s?\b|\b(BC|AD|BCE|CE|century)\b")
BARE_NUMBER = re.compile(NUMERAL, re.IGNORECASE)
AMOUNT = re.compile(rf"((about|over|around|approximately) )?(\W?){NUMERAL}(.*)")
ORDINAL = re.compile(r"\d+(st|nd|rd|th)|first|second|third|(four|fif|six|seven|eigh|nin|ten)th")
COUNTING = re.compile(r"\bhow (many|much|long|old|far|high|tall|big)\b")
# The noun that a question asks for ("which river") gives the answer's type ("place").
NOUNS = {
    "person": "actor actress singer author writer novelist king queen monarch composer artist "
    "director poet painter president minister person scientist man woman musician politician",
    "place": "country city capital town village state county province river island continent "
    "ocean sea lake mountain desert",
    "organisation": "company organisation organization team club band group university college "
    "party network agency airline manufacturer",
    "work": "film movie song album book novel play musical opera poem series sitcom show magazine "
    "newspaper",
}
NOUNS_AS_TYPES = (  # each of these nouns is a type by itself
    "language nationality colour animal bird fruit vegetable sport game element metal gas planet "
    "instrument currency occupation genre war battle religion organ drink disease award"
)
SYNONYMS = {"movie": "film", "color": "colour", "profession": "occupation", "capital": "city"}
TYPE_OF_NOUN = {noun: kind for kind, nouns in NOUNS.items() for noun in nouns.split()}
TYPE_OF_NOUN |= {noun: noun for noun in NOUNS_AS_TYPES.split()}
NOUN = "|".join([*TYPE_OF_NOUN, *SYNONYMS])
# Up to three words may qualify the noun, but no verb or preposition may come between.
QUALIFIER = r"(?!(?:is|was|are|were|did|does|do|has|had|of|in|on|to|by|the|an?|for)\b)[\w.-]+ "
ASKED = re.compile(
    rf"\b(?:which|what)(?: is| was)?(?: the)?(?: (?:name|title|type|kind) of(?: the| an?)?)? "
    rf"(?:{QUALIFIER}){{0,3}}?((?:(?:{NOUN})(?: and|,)? )*(?:{NOUN}))\b(?!['\u2019]s|-)"
    rf"|^what (?:is|was) .*['\u2019]s ({NOUN})\??$"
)
FEATURE = re.compile(
    r"\b(Airport|Stadium|Field|Park|Street|Road|Studios|Castle|Church|Hall|River|Lake|Sea|Ocean|"
    r"Bay|Harbou?r|Mount|Mountains|Valley|Desert|Islands?|County|University|College|Party)\b"
)
DEMONYM = re.compile(r"(\w+ )?(\w+([eicb]an|ish|ese)|French|Dutch|Swiss|German|Greek|Welsh|Czech)")
ASKS_WHO = re.compile(r"((to|by|with|for) )?who(m|se)?\b(?! (did|does|do|won|wins)\b)")


def answer_type(question: str, answer: str) -> tuple[str | None, str]:
    """The type, or None if patterns cannot tell it, and a finer sort such as "river" or "%"."""
    asked = question.lower()
    kind, noun = asked_for(asked)
    if not COUNTING.search(asked) and kind != "work":
        if YEAR.fullmatch(answer):
            return "year", ""
        words = re.findall(r"\w+", answer)
        if DATED.search(answer) and all(re.fullmatch(DATE_WORD, w, re.IGNORECASE) for w in words):
            parts = (MONTH, r"\b\d\d?(st|nd|rd|th)?\b", r"\d{3}", "century|0s")
            return "date", "".join(str(int(bool(re.search(p, answer)))) for p in parts)
    if BARE_NUMBER.fullmatch(answer) and kind != "work":
        return "number", f"{len(answer)} digits" if answer[0].isdigit() else "words"
    if ORDINAL.fullmatch(answer):
        return "ordinal", ""
    if (amount := AMOUNT.fullmatch(answer)) and not kind and not re.search("[A-Z][a-z]", answer):
        unit = amount[3] + amount[amount.re.groups].strip()
        return ("amount", unit) if re.match(r"[^\w-]|$", amount[amount.re.groups]) else (None, "")
    if kind in NOUNS and not (is_name(answer) or (kind == "work" and answer[:1].isdigit())):
        return None, ""
    if kind == "nationality" or (kind == "place" and noun == "country"):
        if DEMONYM.fullmatch(answer):  # "which country is she from" can be answered "Swiss"
            return "nationality", ""
        kind, noun = "place", "country"
    feature = FEATURE.search(answer)
    return kind, feature[0].lower() if feature and kind in (None, "place") else noun


def asked_for(question: str) -> tuple[str | None, str]:
    """The type that the noun after "which" or "what" names, and that noun."""
    match = ASKED.search(question)
    if not match or re.search(r"\b(who|when|where|how)\b", question[: match.start()]):
        return None, ""
    *before, noun = (match[1] or match[2]).split()
    if before and noun in ("play", "show"):  # a verb: "which club play at ..."
        noun = before[-1] if before[-1] in TYPE_OF_NOUN else noun
    noun = SYNONYMS.get(noun, noun)
    return TYPE_OF_NOUN[noun], noun


def is_name(answer: str) -> bool:
    return answer[:1].isupper()


def asks_for_a_person(question: str) -> bool:
    return bool(ASKS_WHO.match(question.lower())) or asked_for(question.lower())[0] == "person"


def guess(question: str, answer: str) -> str | None:
    """Without a named-entity model, "who" is taken to ask for a person, and "where" for a place."""
    if asks_for_a_person(question) and is_name(answer):
        return "person"
    return "place" if question.lower().startswith("where") and is_name(answer) else None
