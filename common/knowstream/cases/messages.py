"""A row of a log: the prompt that was sent, as chat messages, and the response that came back.

Their texts are kept character for character, since the model has to read what was served.
"""

from __future__ import annotations

import re
from typing import Any

from knowstream.cases.passages import passage_rows, read_passage
from knowstream.cases.rows import PROSE, Row

Message = dict[str, Any]  # `role`, `content`, and what else a chat template may read
ROLES = {"developer": "system", "human": "user", "ai": "assistant"}
TOOL_FIELDS = ("name", "tool_calls", "tool_call_id")
# RAGTruth (Niu et al., 2024), by its column of source material: as published, and as in RAGLens.
RAGTRUTH = {"source_info": ("prompt", "response"), "context": ("input", "output")}
NUMBERED_PASSAGE = re.compile(r"(?m)^passage \d+:")  # RAGTruth's passages are one text


def exact(row: Row, value: Any, field: str) -> str:
    """A text as it was written. A message's content can be a list of parts."""
    if isinstance(value, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in value]
        if not all(isinstance(part, str) for part in parts):
            raise row.error(f"`{field}` has a part that is not text, such as an image; remove it")
        value = "\n".join(map(str, parts))
    if not isinstance(value, str):
        return "" if value is None else row.as_text(value, field)
    value = re.sub("[\ud800-\udfff]", "\ufffd", value)  # half an emoji, which no tokenizer takes
    return value.replace("\r\n", "\n") if row.has_cells else value


def name_log_columns(row: Row) -> None:
    for source, (prompt, response) in RAGTRUTH.items():
        if row.fields.keys() >= {source, prompt, response} and "messages" not in row.fields:
            paths = {"prompt": prompt, "response": response, "question": f"{source}.question"}
            for field, path in paths.items():
                if field not in row.columns.names:
                    row.map(field, path)
            if "passages" in row.columns.names or row.map("passages", f"{source}.passages"):
                continue
            if isinstance(row.fields[source], str):  # an article that is to be summarised
                row.map("passages", source)
    if isinstance(row.fields.get("user_input"), list):  # a conversation, in RAGAS
        row.mapped.pop("question", None)
        row.mapped.setdefault("messages", "user_input")


def read_messages(row: Row) -> list[Message]:
    listed = row.structure("messages")
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise row.error('`messages` must be a list like [{"role": "user", "content": "..."}]')
    if row.get("tools"):
        row.warn_once("tools", "`tools` is not put into the prompt; give a whole `prompt` for that")
    messages = []
    for entry in listed:
        role = entry.get("role") or entry.get("type")  # RAGAS and LangChain write `type`
        if not isinstance(role, str) or not entry.keys() & {"content", "tool_calls"}:
            raise row.error("each of the `messages` needs a `role` and a `content`")
        message = {"role": ROLES.get(role.lower(), role.lower())}
        message["content"] = exact(row, entry.get("content"), "content")
        messages.append(message | {name: entry[name] for name in TOOL_FIELDS if entry.get(name)})
    system = row.get("system") or row.get("system_prompt")  # where Anthropic's API has it
    if system and messages[0]["role"] != "system" and PROSE.search(str(system)):
        messages.insert(0, {"role": "system", "content": exact(row, system, "system")})
    return messages


def read_response(row: Row) -> str | None:
    """None if the row has no such column. An empty one is a response that said nothing."""
    values = [row.fields[name] for name in row.names("response")]
    if (
        not values
        or values[0] is None
        or values[0] != values[0]
        or (row.has_cells and not values[0])
    ):
        return None
    value = values[0]
    if isinstance(value, dict) and isinstance(value.get("choices"), list) and value["choices"]:
        value = value["choices"][0]  # a whole reply of OpenAI's API
        value = value.get("message", value.get("text")) if isinstance(value, dict) else value
    if isinstance(value, dict) and "content" in value:
        value = value["content"]
    return exact(row, value, "response")


def documents(row: Row) -> list[tuple[str, str]]:
    """The title and text of each passage that the row names."""
    named = []
    for entry in passage_rows(row):
        if passage := read_passage(entry):
            text = exact(row, entry.get("text") or passage.text, "text").strip()
            parts = NUMBERED_PASSAGE.split(text) if NUMBERED_PASSAGE.match(text) else [text]
            named += [(passage.title, part.strip()) for part in parts if part.strip()]
    return named
