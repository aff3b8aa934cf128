"""Contexts for facts, written by a model as Ghosh et al. had GPT-4 write theirs.

The writer is asked for one sentence at a time, which even a small model can deliver. A context is
accepted if it has the right number of segments, of about equal length, and one mention of the
attribute. Nothing checks that the other sentences are true.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from knowstream.build.recipe import Recipe
from knowstream.cases import prompts
from knowstream.cases.case import Case, Unbuildable
from knowstream.cases.records import Fact
from knowstream.cases.text import contains, mentions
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
        plain: dict[str, Any] = {"revision": None, "template": None, "chat": False}
        options = replace(engine.options, model=recipe.writer, max_new_tokens=LONGEST, **plain)
        self.engine, self.recipe = Engine(options, engine.run, anew=True), recipe

    def contexts(self, facts: list[Fact]) -> dict[str, str | Unbuildable]:
        requests = {fact.id: self.requests(fact) for fact in facts}
        cases = [case for of_fact in requests.values() for case in of_fact]
        replies = Answering(self.engine).decode("writing contexts", cases, constrained=False)
        self.engine.close()
        contexts: dict[str, str | Unbuildable] = {}
        shape = self.recipe.segments, self.recipe.place
        for fact in facts:
            written = [first_sentence(replies.get(case.key, "")) for case in requests[fact.id]]
            stating, others = written[: len(RESTATING)], written[len(RESTATING) :]
            try:
                contexts[fact.id] = compose(fact, stating, others, *shape)
            except Unbuildable as reason:
                contexts[fact.id] = reason
        return contexts

    def requests(self, fact: Fact) -> list[Case]:
        about = {"subject": fact.subject, "attribute": fact.attribute}
        asked = [
            form.format(fact=f"{fact.prompt} {fact.attribute}.", **about) for form in RESTATING
        ]
        asked += [DESCRIBING.format(aspect=aspect, **about) for aspect in ASPECTS.split()]
        tokenizer = self.engine.loaded.encoder.tokenizer
        chat = bool(tokenizer.chat_template)
        form = prompts.as_chat("{question}", tokenizer) if chat else "{question}\nSentence:"
        cases = [Case(fact.id, "", "", text, variant=str(n)) for n, text in enumerate(asked)]
        for case in cases:
            prompts.write_prompt(case, [form, form], chat)
        return cases


def first_sentence(reply: str) -> str:
    """Empty if the reply does not begin with a whole one."""
    match = SENTENCE.match(reply.lstrip('"\u201c'))
    return match[0] if match and len(match[0].split()) >= FEWEST_WORDS else ""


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
    for statement in stating:
        nearest = sorted(others, key=lambda text: abs(len(text.split()) - len(statement.split())))
        chosen = nearest[: segments - 1]
        chosen.insert(place, statement)
        lengths = [len(text.split()) for text in chosen]
        if max(lengths) <= SPREAD * min(lengths):
            return " ".join(chosen)
    raise Unbuildable("the writer's sentences differ too much in length")
