"""Contexts for facts, written by a model as Ghosh et al. had GPT-4 write theirs.

The writer is asked for one sentence at a time, which even a small model can deliver. A context is
accepted if it has the right number of segments, of about equal length, and one mention of the
attribute. Nothing checks that the other sentences are true.
"""

from __future__ import annotations

import re
from dataclasses import replace

from knowstream.cases import prompts
from knowstream.cases.case import Case, Unbuildable
from knowstream.cases.recipe import Recipe
from knowstream.data.records import Fact
from knowstream.data.text import contains, mentions
from knowstream.run.answering import Answering
from knowstream.run.engine import Engine

LONGEST = 48  # tokens of one sentence
FEWEST_WORDS = 5
SPREAD = 2  # the longest segment has at most this many times the words of the shortest
RESTATING = (
    "Rewrite this sentence in other words: {fact}",
    "{fact} Write one sentence for an encyclopedia that says this about {subject}.",
    "Write one short sentence that uses the words {subject} and {attribute}.",
)
DESCRIBING = "Write one short sentence about the {aspect} of {subject}."
ASPECTS = "history fame importance influence character beginnings future appeal style legacy"
SENTENCE = re.compile(r"""[^:]*?(?<!\b[A-Z])(?<!\b(?:Mr|Dr|St|Jr))[.!](?=["\u201d]?( |$))""")


class Writer:
    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        """The writer runs where the model under study does: here, or with --remote on NDIF."""
        own = {"revision": None, "template": None, "chat": False, "max_new_tokens": LONGEST}
        options = replace(engine.options, model=recipe.writer, **own)  # type: ignore[arg-type]
        self.engine, self.recipe = Engine(options, engine.run, anew=True), recipe

    def contexts(self, facts: list[Fact]) -> dict[str, str | Unbuildable]:
        requests = {fact.id: self.requests(fact) for fact in facts}
        cases = [case for own in requests.values() for case in own]
        replies = Answering(self.engine).decode("writing contexts", cases, constrained=False)
        self.engine.close()
        found: dict[str, str | Unbuildable] = {}
        for fact in facts:
            own = [first_sentence(replies.get(case.key, "")) for case in requests[fact.id]]
            stating, others = own[: len(RESTATING)], own[len(RESTATING) :]
            try:
                found[fact.id] = compose(
                    fact, stating, others, self.recipe.segments, self.recipe.place
                )
            except Unbuildable as reason:
                found[fact.id] = reason
        return found

    def requests(self, fact: Fact) -> list[Case]:
        about = {"subject": fact.subject, "attribute": fact.attribute}
        asked = [
            form.format(fact=f"{fact.prompt} {fact.attribute}.", **about) for form in RESTATING
        ]
        asked += [DESCRIBING.format(aspect=aspect, **about) for aspect in ASPECTS.split()]
        tokenizer = self.engine.loaded.encoder.tokenizer
        chat = bool(tokenizer.chat_template)
        form = prompts.as_chat("{question}", tokenizer) if chat else "{question}\nSentence:"
        return [
            Case(
                fact.id,
                "",
                "",
                text,
                variant=str(n),
                prompt=form.replace("{question}", text),
                chat=chat,
            )
            for n, text in enumerate(asked)
        ]


def first_sentence(reply: str) -> str:
    """Empty if the reply does not begin with a whole one."""
    found = SENTENCE.match(reply.lstrip('"\u201c'))
    return found[0] if found and len(found[0].split()) >= FEWEST_WORDS else ""


def compose(fact: Fact, stating: list[str], others: list[str], segments: int, place: int) -> str:
    """The first choice of the writer's sentences that passes the checks."""
    subject = fact.subject.removeprefix("The ")
    stating = [
        text
        for text in stating
        if contains(text, [subject]) and len(mentions(text, [fact.attribute])) == 1
    ]
    if not stating:
        raise Unbuildable("the writer did not name the subject with the attribute once")
    stating.sort(key=lambda text: contains(text, [fact.prompt]))  # other words are better
    others = [t for t in dict.fromkeys(others) if t and not contains(t, [fact.attribute])]
    if len(others) < segments - 1:
        raise Unbuildable("the writer gave too few sentences without the attribute")
    for own in stating:
        chosen = sorted(others, key=lambda t: abs(len(t.split()) - len(own.split())))[
            : segments - 1
        ]
        chosen.insert(place, own)
        lengths = [len(text.split()) for text in chosen]
        if max(lengths) <= SPREAD * min(lengths):
            return " ".join(chosen)
    raise Unbuildable("the writer's sentences differ too much in length")
