"""Chat messages and replies, from the forms of OpenAI, Anthropic, Gemini, LangChain and ShareGPT.

Their texts are kept character for character, since the model has to read what was served. Only a
model's reasoning is left out, and the escapes in a tool's JSON are written as their letters.
"""

from __future__ import annotations

import json
import re
from typing import Any

from knowstream.cases.rows import PROSE, Row, descend, literal

# `role`, `content`, the `spans` in that content, and what else a chat template may read
Message = dict[str, Any]
ROLE_FIELDS = ("role", "from", "type")
CONTENT_FIELDS = ("content", "value", "parts")
TOOL_FIELDS = ("name", "tool_calls", "tool_call_id")
ROLES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant ai gpt model bot chatbot function_call",
    "tool": "tool observation function function_response ipython",
}
# The kinds of a message's parts that are not plain text. Reasoning is left out.
REASONING = ("thinking", "redacted_thinking", "reasoning")
OF_A_TOOL = re.compile(r"(tool_use|tool_result|_call|_call_output|_list_tools)$")
RESULT_FIELDS = ("results", "output", "content")
DOCUMENTS = ("document", "search_result")
# Where an object that an API returned has its text, or the next object on the way to it.
INSIDE = "choices.0 candidates.0 body message kwargs content parts output answer result response"
INSIDE += " text refusal source.data source.content"
OPENING_KEYS = "|".join(path.partition(".")[0] for path in INSIDE.split())
WHOLE_REPLY = re.compile(rf"""(?s)\[?\s*\{{.*['"]({OPENING_KEYS})['"]:""")  # in a table's cell
THOUGHT = re.compile(
    r"(?is)\A.*?</think>|<(think|thinking|reasoning)>.*?(?:</\1>|\Z)"
    r"|\A.*<\|channel\|>final<\|message\|>"
)
JSON_STRING = re.compile(r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')


def exact(row: Row, value: Any, field: str) -> str:
    """A text as it was written."""
    if not isinstance(value, str):
        return "" if value is None else row.as_text(value, field)
    value = re.sub("[\ud800-\udfff]", "\ufffd", value)  # half an emoji, which no tokenizer takes
    return value.replace("\r\n", "\n") if row.has_cells else value


def texts_in(row: Row, value: Any, field: str) -> list[str]:
    """The texts of a content, which can be a list of parts, or of a whole reply."""
    if isinstance(value, list):
        tools = [at for at, part in enumerate(value) if OF_A_TOOL.search(kind_of(part))]
        parts = value[tools[-1] + 1 :] if tools else value  # what leads up to a tool is no answer
        return [text for part in parts for text in texts_in(row, part, field)]
    if not isinstance(value, dict):
        return [exact(row, value, field)]
    if kind_of(value) in REASONING or value.get("thought"):
        return []
    if descend(value, ["source", "type"]) != "base64":
        for path in INSIDE.split():
            if (inner := descend(value, path.split("."))) is not None:
                return texts_in(row, inner, field)
    if value.get("tool_calls") or "encrypted_content" in value:
        return []
    raise row.error(f"`{field}` has a part that is not text, such as an image; remove it")


def reply_text(row: Row, value: Any) -> str:
    """What an assistant said. An API cuts that into parts, even inside a sentence."""
    if row.has_cells and isinstance(value, str) and WHOLE_REPLY.match(value):
        value = literal(value) or value
    text = "".join(texts_in(row, value, "response"))
    return THOUGHT.sub("", text).lstrip() if THOUGHT.search(text) else text


def unescaped(text: str) -> str:
    """JSON with letters for its escapes, such as an accented one. Any other text stays as it is."""
    if "\\" not in text or not isinstance(literal(text), dict | list | str):
        return text
    return JSON_STRING.sub(lambda string: f'"{json.loads(string[0], strict=False)}"', text)


def is_message(entry: Any) -> bool:
    return isinstance(entry, dict) and bool(entry.keys() & {*ROLE_FIELDS})


def joined(role: str, parts: list[tuple[str, bool]]) -> Message:
    """A message from its texts, each with whether it is a document."""
    ranges = []
    at = 0
    for text, is_document in parts:
        if is_document and text.strip():
            start = at + len(text) - len(text.lstrip())
            ranges.append((start, start + len(text.strip())))
        at += len(text) + 1
    content = "\n".join(text for text, _ in parts)
    return {"role": role, "content": content, "spans": {"context": ranges} if ranges else {}}


def tool_says(row: Row, content: Any) -> Message:
    """A tool's result is a document."""
    if isinstance(content, dict) and not kind_of(content).endswith("_result"):
        content = json.dumps(content, ensure_ascii=False, default=str)
    texts = [exact(row, unescaped(text), "content") for text in texts_in(row, content, "content")]
    return joined("tool", [(text, True) for text in texts])


def kind_of(part: Any) -> str:
    return str(part.get("type", "")) if isinstance(part, dict) else ""


def tool_results(row: Row, value: Any) -> list[Message]:
    """A message for each result of a tool that stands inside a content or a whole reply."""
    if isinstance(value, list):
        return [message for part in value for message in tool_results(row, part)]
    if not isinstance(value, dict):
        return []
    if not OF_A_TOOL.search(kind_of(value)):
        return tool_results(row, [*value.values()])
    answered = {"tool_call_id": value["tool_use_id"]} if "tool_use_id" in value else {}
    return [tool_says(row, value[name]) | answered for name in RESULT_FIELDS if value.get(name)]


def read_message(row: Row, entry: dict[str, Any]) -> list[Message]:
    """Anthropic puts tools' results into other messages. Each becomes a message of its own."""
    if entry.get("type") == "constructor":  # LangChain names the class
        entry = entry | {"type": entry["id"][-1].removesuffix("Message")}
    for wrapper in ("data", "kwargs"):
        if isinstance(entry.get(wrapper), dict):
            entry = entry[wrapper] | entry
    said = next((str(entry[name]).lower() for name in ROLE_FIELDS if entry.get(name)), None)
    content = next((entry[name] for name in CONTENT_FIELDS if entry.get(name) is not None), None)
    if said in REASONING or (OF_A_TOOL.search(kind_of(entry)) and "role" not in entry):
        return tool_results(row, entry)
    if said is None or not entry.keys() & {*CONTENT_FIELDS, "tool_calls"}:
        raise row.error("each of the `messages` needs a `role` and a `content`")
    role = next((role for role, names in ROLES.items() if said in names.split()), said)
    extras = {name: entry[name] for name in TOOL_FIELDS if entry.get(name)}
    parts: list[Any] = content if isinstance(content, list) else [content]
    if role == "tool":
        return [tool_says(row, content) | extras]
    if role == "assistant":
        for call in (part for part in parts if kind_of(part) == "tool_use"):
            function = {"name": call.get("name"), "arguments": call.get("input")}
            made = {"id": call.get("id"), "type": "function", "function": function}
            extras["tool_calls"] = [*extras.get("tool_calls", []), made]
        texts = [(reply_text(row, content), False)]
    else:
        spoken = [part for part in parts if not OF_A_TOOL.search(kind_of(part))]
        texts = [("\n".join(texts_in(row, p, "content")), kind_of(p) in DOCUMENTS) for p in spoken]
    results = tool_results(row, parts)
    return [*results, joined(role, texts) | extras] if texts else results


def system_messages(row: Row) -> list[Message]:
    """The system prompt, where an API has it beside the messages."""
    system = row.get("system")
    if not system or not PROSE.search(str(system)):
        return []
    return [joined("system", [(text, False) for text in texts_in(row, system, "system")])]


def read_messages(row: Row) -> list[Message]:
    listed = row.structure("messages")
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise row.error('`messages` must be a list like [{"role": "user", "content": "..."}]')
    if row.get("tools"):
        row.warn_once("tools", "`tools` is not put into the prompt; give a whole `prompt` for that")
    messages = [message for entry in listed for message in read_message(row, entry)]
    if not messages:
        raise row.error("the prompt has no question; end `messages` with what the user asked")
    return messages if messages[0]["role"] == "system" else system_messages(row) + messages
