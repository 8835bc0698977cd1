"""Every spelling of a message or a tool, reduced to the one that chat templates read."""

import re
from typing import Any

from ..errors import UserError, error_context
from .files import parse_json

Message = dict[str, Any]
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant",
    "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool",
}  # fmt: skip
REASONING = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")


def is_true(value: Any) -> bool:
    """Read a label: true or false, 1 or 0, yes or no, as such or as text in any case."""
    spelling = str(value).strip().lower()
    if spelling not in ("true", "1", "1.0", "yes", "false", "0", "0.0", "no"):
        raise UserError(f"expected true or false, or 1 or 0, not {value!r:.60}")
    return spelling in ("true", "1", "1.0", "yes")


def is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and "text" in part and str(part.get("type", "text")).endswith("text")
    )


def text(value: Any, name: str) -> str:
    """A string, a number, nothing, or a list of text parts."""
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, list) and all(map(is_text_part, value)):
        return "".join(text(part.get("text"), name) for part in value)
    raise UserError(f"{name} must be text or a list of text parts, not {str(value)[:60]}")


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """One object or a list of them, as such or as a JSON string."""
    with error_context(name):
        value = parse_json(value) if value and isinstance(value, str) else value or []
    value = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in value):
        raise UserError(f"{name} must be a list of objects, not {str(value)[:60]}")
    return [{key: item for key, item in one.items() if item is not None} for one in value]


def function(item: dict[str, Any]) -> dict[str, Any]:
    inner = objects(item.get("function", item), "a function")
    if len(inner) != 1 or not isinstance(inner[0].get("name"), str):
        raise UserError(f"a tool or tool call needs a name: {str(item)[:60]}")
    return inner[0]


def tools(value: Any) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function(tool)} for tool in objects(value, "tools")]


def tool_call(item: dict[str, Any]) -> dict[str, Any]:
    called = function(item)
    arguments = called.get("arguments") or called.get("parameters") or {}
    with error_context("a tool call's arguments"):
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    call = {"type": "function", "function": {"name": called["name"], "arguments": arguments}}
    return call | ({"id": item["id"]} if "id" in item else {})


def message(item: dict[str, Any]) -> Message:
    speaker = str(item.get("role", item.get("from"))).lower()
    if speaker not in ROLES:
        raise UserError(f"a message's role must be system, user, assistant or tool: {item!s:.60}")
    content, calls = item.get("content", item.get("value")), item.get("tool_calls")
    if content is None and (strays := [key for key in ("text", "parts", "message") if key in item]):
        raise UserError(f"a message's text belongs in content or value, not in {strays[0]}")
    if speaker == "function_call":  # ShareGPT writes the call in place of the text
        content, calls = None, content
    result: Message = {"role": ROLES[speaker], "content": text(content, "a message's content")}
    if calls := objects(calls or item.get("function_call"), "tool_calls"):
        result["tool_calls"] = [tool_call(call) for call in calls]
    if reasoning := next(filter(None, map(item.get, REASONING)), None):
        result |= dict.fromkeys(REASONING, text(reasoning, "reasoning"))
    return result | {key: item[key] for key in ("name", "tool_call_id", "weight") if key in item}


def messages(value: Any, name: str) -> list[Message]:
    turns = map(message, objects(value, name))
    return [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "Assistant:" in value


def transcript(value: str) -> list[Message]:
    """HH-RLHF's "Human: ... Assistant: ...". A speaker who goes twice has made one turn."""
    turns: list[Message] = []
    _, *parts = SPEAKER.split(value.lstrip())
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = ROLES[speaker.lower()]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] = f"{turns[-1]['content']}\n\n{words.strip()}".strip()
        else:
            turns.append({"role": role, "content": words.strip()})
    return turns
