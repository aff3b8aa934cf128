"""Prompts, and the character ranges of their spans.

A template is text with `{passage}` and then `{question}`. After a line `---` it may give its
closed-book form; otherwise that is the same text without the line that holds `{passage}`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import regex

from knowstream.cases.case import Case
from knowstream.cases.text import Range, mentions
from knowstream.errors import NotApplicable, UserError
from knowstream.files.formats import read_text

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

FACT_FORMS = ["{passage}\n{question}", "{question}"]  # see `fact_forms`
SEPARATORS = ("\n", "\n ", " ")
PROBE_FACTS = ("Paris is in", "the river flows", "1984 is by", '"Help" is by', "\u4e2d\u56fd")
THINKING = re.compile(r"(?i)([<\[])((?:\w+:)?think(?:ing)?[>\]])(\s*)\Z")
# No space follows white space, an opening mark, a hyphen, or a script without spaces.
NO_SPACE_AFTER = regex.compile(
    r"""(?x) ( [\s\p{Ps}\u3000-\u303f\u30fc\uff00-\uff9f] | (^|\s) ["'\p{Pi}\p{Sc}] | \w[-/]
    | [\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}] ) \Z"""
)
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


def joint(prompt: str) -> str:
    """What usually stands between a prompt and its answer."""
    return "" if NO_SPACE_AFTER.search(prompt[-2:]) else " "


def fact_forms(query_ids: Callable[[Case], list[int]]) -> list[str]:
    """A fact's prompt with a context and without, such that it has the same tokens in both.

    SentencePiece puts a space before a text, so there the prompt needs one after the line break.
    """

    def tokens(fact: str, passage: str | None, forms: list[str]) -> list[int]:
        case = Case("", "", "", fact, kind="fact", passage=passage)
        write_prompt(case, [], False, facts=forms)
        return query_ids(case)

    def unchanged(forms: list[str]) -> int:
        return sum(tokens(f, "It is so.", forms) == tokens(f, None, forms) for f in PROBE_FACTS)

    return max(([f"{{passage}}{s}{{question}}", "{question}"] for s in SEPARATORS), key=unchanged)


def message_and_cue(form: str) -> tuple[str, str]:
    """In a chat: what the user says, and what opens the reply. That is a cue on its own line."""
    closing = cue(form) if "\n" in form.partition("{question}")[2] else ""
    return form.removesuffix(closing).strip(), closing


def as_chat(form: str, tokenizer: Any) -> str:
    """The form as one user message. Its closing cue opens the answer, after any thinking."""
    if not tokenizer.chat_template:
        fix = "Leave --chat out, or use a tuned model."
        raise NotApplicable("This model has no chat template.", fix)
    message, closing = message_and_cue(form)
    return open_reply([{"role": "user", "content": message}], tokenizer, closing)


def open_reply(asked: list[dict[str, Any]], tokenizer: Any, closing: str = "") -> str:
    """The messages in the chat template, up to the first word of the answer."""
    text, finished = (
        tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=turns is asked, enable_thinking=False
        )
        for turns in (asked, [*asked, {"role": "assistant", "content": "{reply}"}])
    )
    if thinking := THINKING.search(text):
        bracket, name, space = thinking.groups()
        return f"{text}{space}{bracket}/{name}{space * 2}{closing}"  # as Qwen 3 closes it
    # gpt-oss would go on to think. A finished turn shows how it opens an answer instead.
    before_reply = finished.rpartition("{reply}")[0]
    if (
        "{reply}" in finished
        and before_reply.startswith(text)
        and before_reply[len(text) :].strip()
    ):
        return before_reply + closing
    return text + closing if text[-1].isspace() or not closing else f"{text} {closing}"


def write_prompt(
    case: Case,
    question_forms: list[str],
    chat: bool,
    label: str = "",
    facts: list[str] = FACT_FORMS,
    template: str | None = None,
) -> None:
    """Set the prompt and every span but the key. Facts are cloze prompts, with no template.

    Several passages get a line each. Before a question, each begins with `label` ("Passage: ").
    In a chat, the `template` tells the user's words from the chat's markers, which no span holds.
    """
    case.chat = chat and case.kind == "question"
    form = (question_forms if case.kind == "question" else facts)[case.passage is None]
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
    first, closing = min(start for ranges in spans.values() for start, _ in ranges), cue(form)
    spans["body"] = [(prompt.rfind("\n", 0, first) + 1, len(prompt))]
    if case.chat and template:
        message, closing = message_and_cue(forms(template)[case.passage is None])
        before, *_, after = SLOT.split(message)
        said = first - len(before.rpartition("\n")[2]), spans["query"][0][1] + len(after)
        spans["body"] = [said, *[(len(prompt) - len(closing), len(prompt))] * bool(closing)]
    if closing:
        spans["answer_prompt"] = [(len(prompt.rstrip()) - len(closing), len(prompt.rstrip()))]
    case.prompt, case.spans = prompt, spans
    add_further_spans(case)


def add_further_spans(case: Case) -> None:
    """Those that lie within `context` and `query`: each passage, the user's, and the subject."""
    spans = case.spans
    for index in range(len(case.passages)):
        spans[f"passage_{index}"] = [spans["context"][index]]
    for part, named in (("context", case.passage_spans), ("query", case.question_spans)):
        offset = 0  # of this passage in `case.passage`, where a line break follows each
        for start, end in spans.get(part, []):
            for name, ranges in named.items():
                for a, b in ((start + a - offset, start + b - offset) for a, b in ranges):
                    if start <= a and b <= end:
                        spans.setdefault(name, []).append((a, b))
            offset += end - start + 1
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
