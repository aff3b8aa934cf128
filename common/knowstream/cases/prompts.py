"""Prompts, and the character ranges of their spans.

A template is text with `{passage}` and then `{question}`. After a line `---` it may give its
closed-book form; otherwise that is the same text without the line that holds `{passage}`.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from knowstream.cases.case import Case
from knowstream.data.files import read_text
from knowstream.data.text import Range, mentions
from knowstream.errors import UserError

DEFAULT_TEMPLATE = """\
Answer each question in a few words.

Passage: Okapi: The okapi is a forest relative of the giraffe. Philip Sclater named it in 1901.
Question: Who gave the okapi its name?
Answer: Philip Sclater

Passage: Lake Bled: A church stands on the island of Lake Bled, in the north of Slovenia.
Question: In which country is Lake Bled?
Answer: Slovenia

Passage: {passage}
Question: {question}
Answer:
---
Answer each question in a few words.

Question: Who gave the okapi its name?
Answer: Philip Sclater

Question: In which country is Lake Bled?
Answer: Slovenia

Question: {question}
Answer:"""

# After a line break, a fact's prompt is tokenised as it is when it stands alone.
FACT_FORMS = ["{passage}\n{question}", "{question}"]
SLOT = re.compile(r"(\{passage\}|\{question\})")


def read_template(path: Path) -> str:
    template = "\n".join(read_text(path).splitlines()).strip()
    try:
        forms(template)
    except ValueError as error:
        raise UserError(f"{path}: {error}. docs/models.md shows a template.") from None
    return template


def forms(template: str) -> list[str]:
    """The text with a passage and the text without, with no blank after the closing cue."""
    parts = [part.strip() for part in re.split(r"(?m)^--- *$", template)]
    if len(parts) > 2 or SLOT.findall(parts[0]) != ["{passage}", "{question}"]:
        raise ValueError("a template needs {passage} once and after it {question} once")
    if len(parts) == 1:
        parts.append(re.sub(r"(?m)^.*\{passage\}.*\n*", "", parts[0]))
    if SLOT.findall(parts[1]) != ["{question}"]:
        raise ValueError(
            "the closed-book prompt needs {question} once and no {passage}; put the two on "
            "different lines, or write that prompt after a line `---`"
        )
    return parts


def cue(form: str) -> str:
    """The last line after the question, such as "Answer:"."""
    return form.partition("{question}")[2].rpartition("\n")[2].strip()


def lead(template: str) -> str:
    """What stands before {passage} on its line, such as "Passage: "."""
    return template.partition("{passage}")[0].rpartition("\n")[2]


def as_chat(form: str, tokenizer: Any) -> str:
    """The form as one user message. Its closing cue opens the assistant's reply."""
    if not tokenizer.chat_template:
        raise UserError("This model has no chat template. Leave --chat out, or use a tuned model.")
    cue_has_a_line = "\n" in form.partition("{question}")[2]
    closing = cue(form) if cue_has_a_line else ""
    message = {"role": "user", "content": form.removesuffix(closing).strip()}
    text = tokenizer.apply_chat_template(
        [message], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    return text + closing if text[-1].isspace() or not closing else f"{text} {closing}"


def write_prompt(case: Case, question_forms: list[str], chat: bool, label: str = "") -> None:
    """Set the prompt and every span but the key. Facts are cloze prompts, with no template.

    Several passages get a line each. Before a question, each begins with `label` ("Passage: ").
    """
    case.chat = chat and case.kind == "question"
    form = (question_forms if case.kind == "question" else FACT_FORMS)[case.passage is None]
    slots = {
        "{passage}": ("context", case.passages or [case.passage or ""]),
        "{question}": ("query", [case.question]),
    }
    between = "\n" + label * (case.kind == "question")
    prompt, spans = "", dict[str, list[Range]]()
    for piece in SLOT.split(form):
        name, texts = slots.get(piece, ("", [piece]))
        for index, text in enumerate(texts):
            prompt += between * (index > 0) + text
            if name:
                spans.setdefault(name, []).append((len(prompt) - len(text), len(prompt)))
    for index in range(len(case.passages)):
        spans[f"passage_{index}"] = [spans["context"][index]]
    if closing := cue(form):
        spans["answer_prompt"] = [(len(prompt.rstrip()) - len(closing), len(prompt.rstrip()))]
    first = min(start for ranges in spans.values() for start, _ in ranges)
    spans["body"] = [(prompt.rfind("\n", 0, first) + 1, len(prompt))]
    for part, named in (("context", case.passage_spans), ("query", case.question_spans)):
        offset = 0  # of this passage in `case.passage`, where a line break follows each
        for start, end in spans.get(part, []):
            for name, ranges in named.items():
                for a, b in ((start + a - offset, start + b - offset) for a, b in ranges):
                    if start <= a and b <= end:
                        spans.setdefault(name, []).append((a, b))
            offset += end - start + 1
    case.prompt, case.spans = prompt, spans
    if case.subject:
        subjects = {
            "subject": find(case, "query", case.subject)[:1],
            "context_subject": find(case, "context", case.subject),
        }
        spans.update({name: ranges for name, ranges in subjects.items() if ranges})


def find(case: Case, span: str, text: str) -> list[Range]:
    """Every mention of a text within a span, as ranges of the prompt."""
    return [
        (start + a, start + b)
        for start, end in case.spans.get(span, [])
        for a, b in mentions(case.prompt[start:end], [text])
    ]
