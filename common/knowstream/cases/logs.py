"""Which column of a log holds what. Every name that a framework writes is in the tables below.

If the documents or the responses stand under no known name, `check_log` stops and asks.
"""

from __future__ import annotations

import re
from itertools import product
from typing import Any, NamedTuple

from knowstream.cases.case import Case
from knowstream.cases.keys import is_content
from knowstream.cases.messages import exact, is_message, reply_text
from knowstream.cases.passages import MARKED_LISTS, passage_rows, read_passage
from knowstream.cases.rows import FIELDS, PROSE, Row, descend, filled
from knowstream.cases.text import folded, words

# The names that are tried where --columns, a layout of layouts.py and our own names give none.
NAMES = {
    "messages": "messages conversations conversation contents input user_input",
    "system": "system system_prompt instructions",
    "question": "question query input user_input query_str user_query user_question",
    "passages": "source_documents source_nodes retrieval_context retrievalcontext documents docs "
    "retrieved_contexts retrieved_documents retrieved_docs retrieved_chunks chunks context "
    "contexts input_documents document article source_info",
    "response": "response result output outputs actual_output actualoutput completion output_text "
    "choices reply generation generated_answer summary",
}
LIKE_A_RESPONSE = ("answer", *NAMES["response"].split())
# The objects in which a log can keep those columns.
WRAPPERS = "request params body request.body inputs input outputs output response result"
# Where a document says which file and page it is from.
ORIGIN = {"file": "source file_name filename url", "page": "page_label page page_number"}
METADATA = ("metadata.", "node.metadata.", "kwargs.metadata.", "meta.", "")
# Columns that hold prose, and are known to be no question, document or response.
OTHER_TEXTS = ("tools", "answer_aliases", "aliases", "supporting_facts", "dataset", "variant")
NUMBERED_PASSAGE = re.compile(r"(?m)^passage \d+:")  # RAGTruth's passages are one text


class Document(NamedTuple):
    title: str
    text: str
    origin: dict[str, str]  # its `file` and `page`, as far as the log has them


def value_at(row: Row, path: str) -> Any:
    column, *steps = path.split(".")
    value = row.fields.get(column)
    if row.has_cells and isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = row.parsed_cell(column) or value
    return descend(value, steps) if isinstance(value, dict) or not steps else None


def can_be(row: Row, field: str, value: Any) -> bool:
    if field == "messages":
        return isinstance(value, list) and any(map(is_message, value))
    if field == "passages":
        # Beside our own names, a single text such as an `article` may be a mere title.
        is_ours = row.fields.keys() & {"question", "subject", *FIELDS["passages"]}
        return isinstance(value, list if is_ours else list | str) and bool(PROSE.search(str(value)))
    if field == "question":
        return isinstance(value, str) and filled(value)
    return filled(value)


def find_column(row: Row, field: str) -> bool:
    """Take a field from the one column that has one of its `NAMES`. False if there is none."""
    if field in row.mapped or field in row.columns.names or field in row.columns.absent:
        return False
    ours = [name for name in row.names(field) if filled(row.fields[name])]
    if ours and field != "passages":
        return False
    wrappers = [f"{name}." for name in WRAPPERS.split() if name.split(".")[0] in row.fields]
    if field == "response":
        wrappers = []  # `reply_text` looks inside
    paths = map("".join, product(["", *wrappers], NAMES[field].split()))
    values = {p: value_at(row, p) for p in paths if p not in [*ours, *row.mapped.values()]}
    theirs = [path for path, value in values.items() if can_be(row, field, value)]
    if not theirs:
        return False
    if field == "response":
        values = {path: reply_text(row, values[path]) for path in theirs}
        ours = ["answer"] if "answer" in unread(row) else []
    if ours or any(values[path] != values[theirs[0]] for path in theirs):
        raise row.rivals(field, ours + theirs)
    return row.map(field, theirs[0])


def name_columns(row: Row) -> None:
    """A question with passages under our own names is an ordinary case, which may keep any further
    column. So only a row that is a log anyway has its response looked for under other names."""
    if isinstance(row.fields.get(row.mapped.get("question", "")), list):  # a conversation, in RAGAS
        del row.mapped["question"]
    if find_column(row, "messages") or row.get("messages"):
        is_log = True
    elif row.get("prompt"):
        is_log = not row.get("subject")  # or else it is a cloze fact
    else:
        is_log = find_column(row, "question")
    if not any(map(row.get, ["text", *MARKED_LISTS])):
        is_log |= find_column(row, "passages")
    is_langchain = any("page_content" in entry.fields for entry in passage_rows(row))
    if is_langchain and "answer" in unread(row) and not row.names("response"):
        row.map("response", "answer")
    elif is_log:
        find_column(row, "system")
        find_column(row, "response")


def read_response(row: Row) -> str | None:
    """None if the row has no such column. An empty one is a response that said nothing."""
    for name in row.names("response"):
        value = row.fields[name]
        if filled(value) or (value == "" and not row.has_cells):
            return reply_text(row, value)
    return None


def origin_of(entry: Row) -> dict[str, str]:
    origin: dict[str, str] = {}
    for part, names in ORIGIN.items():
        for path in map("".join, product(METADATA, names.split())):
            value = descend(entry.fields, path.split("."))
            if isinstance(value, str | int | float) and filled(value):
                origin.setdefault(part, entry.as_text(value, part))
    return origin


def documents(row: Row) -> list[Document]:
    """The passages that the row gives apart from its prompt."""
    named = []
    for entry in passage_rows(row):
        if passage := read_passage(entry):
            text = exact(row, entry.get("text") or passage.text, "text").strip()
            parts = NUMBERED_PASSAGE.split(text) if NUMBERED_PASSAGE.match(text) else [text]
            origin = {} if entry is row else origin_of(entry)
            named += [Document(passage.title, p.strip(), origin) for p in parts if p.strip()]
    return named


def unread(row: Row) -> dict[str, Any]:
    """The row's columns that hold prose or have a response's name, and are no field of ours."""
    read = {name for field in (*FIELDS, *MARKED_LISTS) for name in row.names(field)}
    if "answers" not in row.mapped:
        read.discard("answer")  # a data set's is the right one, and a log's is the served one
    left = {}
    for path in row.paths():
        is_read = any(f"{path}.".startswith(f"{name}.") for name in read)
        value = value_at(row, path)
        is_text = filled(value) and (path in LIKE_A_RESPONSE or PROSE.search(str(value)))
        if is_text and not is_read and not {*path.split(".")} & {*OTHER_TEXTS}:
            left[path] = value
    return left


def has_only_instructions(cases: list[Case]) -> bool:
    """Whether all that could be documents is one system prompt, which most responses take no word
    from. That is a chat whose documents were not logged."""
    messages = [message for case in cases for message in case.served.get("messages", [])]
    roles = {message["role"] for message in messages if "context" in message["spans"]}
    if roles != {"system"} or len({case.passage for case in cases}) > 1:
        return False
    held = {word.text for word in words(cases[0].passage or "") if is_content(word)}
    served = [case for case in cases if case.served.get("response")]
    taking = [case for case in served if held & {*folded(case.served["response"])}]
    return 2 * len(taking) < len(served)


def check_log(rows: list[Row], cases: list[Case]) -> None:
    """Stop, if explaining these rows would pass over their documents or their responses."""
    served = [case.served for case in cases]
    absent = rows[0].columns.absent
    left = {path: value for row in rows for path, value in unread(row).items()}
    lists = [path for path, value in left.items() if isinstance(value, list)]
    lists = [path for path in lists if path not in NAMES["response"].split()]
    has = ", ".join(dict.fromkeys(path for row in rows for path in row.paths()))

    def stop(cause: str, fix: str) -> Exception:
        return rows[0].refusal(f"{cause}. The file has the columns {has}. {fix}")

    is_unnamed = not any(one.get("named", True) for one in served)
    if is_unnamed and lists and "passages" not in absent:
        raise stop(
            f"`{lists[0]}` could be the documents",
            f"Add --columns passages={lists[0]}, or passages=none to look for them in the prompt",
        )
    is_chat = "passages" not in absent and has_only_instructions(cases)
    if is_chat or not any(case.passage for case in cases):
        raise stop(
            "no documents were found, here or in any other row",
            "Name theirs with --columns passages=NAME. If a prompt holds them, name that with "
            "prompt=NAME, or for a system prompt add passages=none",
        )
    if left and "response" not in absent and all(one.get("response") is None for one in served):
        likeliest = min(left, key=lambda path: path not in LIKE_A_RESPONSE)
        raise stop(
            "no served response was found, here or in any other row",
            f"Name its column, as in --columns response={likeliest}. To have the model's own "
            "answers explained, add --columns response=none",
        )
