"""Replace the right answer in a passage, also where it appears as a surname or nickname."""

from __future__ import annotations

import regex

from knowstream.build.answer_types import MONTH
from knowstream.cases.records import Question
from knowstream.cases.text import Range, contains, mentions

# Words that many names share, and that therefore identify nobody.
TITLES = (
    "The Sir Dame Lord Lady King Queen Prince Princess Pope Saint St Dr Mr Mrs Ms Jr Sr President "
    "General Captain Emperor Duke Earl Great"
)
BODIES = (
    "University College School Party Club Company Inc Ltd Corporation Group Band Association "
    "Council Bank Court Army Navy Union League Committee Agency Congress Senate Parliament House "
    "Department City United State States Records Network Church Institute Airlines Airways "
    "Pictures Studios Brothers Representatives Government"
)
COMMON = {*TITLES.split(), *BODIES.split()}
LEAD = regex.compile(rf"the (?=\w)|(?i:in|on|by|since|around) (?=\d|{MONTH})")
MIDDLE = (
    r"""(?: (?:\p{Lu}[\p{L}'-]+|\p{Lu}\.|["(\u201c][^"()\u201d]{1,20}[")\u201d]|van|von|de|da))"""
)


def core(text: str, mention: Range) -> Range:
    """A mention without its leading article or preposition: "the Nile" becomes "Nile"."""
    lead = LEAD.match(text, *mention)
    return (lead.end(), mention[1]) if lead else mention


def parts(name: str, kind: str) -> list[str]:
    """A name's short forms: a person's first and last name, or an organisation's last word."""
    words = regex.findall(r"\p{Lu}[\p{L}'-]*\p{Ll}", name)
    telling = [word for word in words if word not in COMMON]
    if kind == "person":
        return list(dict.fromkeys(telling[:1] + telling[-1:]))
    return telling[-1:] if kind == "organisation" and telling[-1:] == words[-1:] else []


def share_a_part(one: str, other: str, kind: str) -> bool:
    return bool(set(parts(one, kind)) & set(parts(other, kind)))


def is_single(answer: str, kind: str) -> bool:
    """Whether an answer is one thing, and not a list or a sentence."""
    listing = kind != "work" and regex.search(r"\D,|;| (and|or|&) |[()]", answer)
    return len(answer.split()) <= 5 and not listing


def substitute(text: str, question: Question, name: str, wrong: str, kind: str) -> str:
    """`name` is the right answer in full. All is replaced in one pass, the longest first."""
    changes = {core(text, mention): wrong for mention in mentions(text, question.answers)}
    for mention, replacement in leftovers(text, question, name, wrong, kind).items():
        changes.setdefault(mention, replacement)
    pieces, done = [], 0
    for start, end in sorted(changes, key=lambda mention: (mention[0], -mention[1])):
        if start >= done:
            pieces += [text[done:start], changes[start, end]]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def leftovers(text: str, question: Question, name: str, wrong: str, kind: str) -> dict[Range, str]:
    """Replacements for other forms of the name: a surname, first name or nickname alone, and
    the name with its middle names."""
    old, new = parts(name, kind), parts(wrong, kind) or [wrong]
    patterns = {regex.escape(name): wrong} if kind == "person" else {}
    if len(old) == 2:
        patterns[f"{old[0]}{MIDDLE}{{0,3}} {old[1]}"] = wrong
    # A word that the question has too names someone else: "Who is Bill Clinton's wife?"
    if len(old) == 2 and not contains(question.question, old[:1]):
        patterns[rf"(?<!\p{{Lu}}\w* ){old[0]}(?! \p{{Lu}})"] = new[0]
    if old and not contains(question.question, old[-1:]):
        patterns[old[-1]] = new[-1]
    return {
        match.span(): replacement
        for pattern, replacement in reversed(patterns.items())
        for match in regex.finditer(rf"(?<!\w){pattern}(?!\w)", text)
    }
