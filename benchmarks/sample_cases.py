"""Cases of the papers' size from the bundled sample, made without step 01.

A model with random weights gives no usable answers. So each case is written as if the model had
answered it rightly from its passage, and wrongly from memory.
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from itertools import cycle, islice

from knowstream.build.sources import read_sources
from knowstream.cases import prompts
from knowstream.cases.case import Case
from knowstream.cases.documents import SAMPLE
from knowstream.cases.text import contains
from knowstream.model.encode import Encoder

FORMS = prompts.forms(prompts.DEFAULT_TEMPLATE)
WORDS = 100  # in a passage, as in DPR's Wikipedia
WRONG = "Atlantis"


def written(case: Case) -> Case:
    answer = case.answers[0]
    case.target = case.external_answer = case.response = answer
    case.internal_answer = WRONG
    prompts.write_prompt(case, FORMS, chat=False)
    if case.passage:
        case.spans["key"] = prompts.find(case, "context", answer)[:1]
    return case


def questions(count: int, condition: str, words: int = WORDS) -> Iterator[Case]:
    """Gold or closed-book questions. The sample has few, so they come round again: with other
    passages around the answer's, or without a passage under another number."""
    lines = (SAMPLE / "passages.jsonl").read_text(encoding="utf-8").splitlines()
    texts, draws = [json.loads(line)["text"] for line in lines], random.Random(0)
    pool = sorted(read_sources(["sample"])[0].questions, key=lambda question: question.id)
    holding = [(q, [text for text in texts if contains(text, q.answers[:1])]) for q in pool]
    for number, (question, gold) in enumerate(islice(cycle(p for p in holding if p[1]), count)):
        case = Case(str(number), "sample", condition, question.question, question.answers)
        if condition == "gold":
            room = max(words - len(gold[0].split()), 1)
            others = " ".join(draws.sample(texts, 8)).split()[:room]
            place = draws.randrange(len(others))
            case.passage = " ".join([*others[:place], gold[0], *others[place:]])
        else:
            case.question = f"{number}. {case.question}"
        yield written(case)


def facts(count: int, encoder: Encoder, context_tokens: int) -> Iterator[Case]:
    """Facts after a context of about so many tokens, which states the fact and then others."""
    pool = sorted(read_sources(["sample"])[1].facts, key=lambda fact: fact.id)
    statements = [f"{fact.prompt} {fact.attribute}." for fact in pool]
    for number, fact in enumerate(pool[:count]):
        words = " ".join(statements[number:] + statements[:number]).split()[:context_tokens]
        while encoder.count(" ".join(words)) > context_tokens:
            words.pop()
        case = Case(fact.id, "sample-facts", "gold", fact.prompt, [fact.attribute], "fact")
        case.subject, case.passage = fact.subject, " ".join(words)
        yield written(case)
