"""Every spelling of a message or a tool, reduced to the one that chat templates read."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from .fields import Dropped, Fields, Record, as_text, decode, is_empty, is_trained

Message = dict[str, Any]
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant",
    "function_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool",
}  # fmt: skip
REASONING = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
MEDIA = re.compile(r"(input_)?(image|audio|video)(s|_url|_path)?")
HARMLESS = {"id", "index", "timestamp", "annotations", "cache_control", "signature", "logprobs"}
SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")
ROLE_KEY = re.compile(rf"""["'](role|from)["']:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
PREFILL_END = "\ufdd1"  # a Unicode non-character, put where the model takes over a started reply


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Record] = field(default_factory=list)
    settings: Record = field(default_factory=dict)  # the row's chat_template_kwargs
    start: int = 0  # the turns before this one are only context
    has_prefill: bool = False  # the last message is the start of the reply

    def last_user_turn(self) -> Message:
        return [message for message in self.messages if message["role"] == "user"][-1]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def drop_media(names: list[str]) -> None:
    if any(map(MEDIA.fullmatch, names)):
        raise Dropped("it has an image, audio or video")


def check_all_used(fields: Fields, what: str) -> None:
    """An unknown key inside a message may hold its text, or say not to train it."""
    unknown = [name for name in fields.unused() if name not in HARMLESS]
    drop_media(unknown)
    if unknown:
        advice = f"rename it in the file, or ignore it with --columns {unknown[0]}="
        raise UserError(f"{what} has the key {unknown[0]}, which is not read; {advice}")


def objects(value: Any, name: str) -> list[Record]:
    """One object or a list of them, as such or in a string."""
    if is_empty(value):
        return []
    value = decode(value, name) or []
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f"{name} must be a list of objects, not {value!s:.60}")
    return items


def read_tool(item: Record) -> Record:
    function = decode(item.get("function") or item, "a tool")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"a tool needs a name: {item!s:.60}")
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def read_tool_call(item: Record) -> Record:
    call = Fields(item)
    call.take("type")
    for function in objects(call.take("function"), "a tool call"):
        call.values |= function
    name = call.take("name")
    arguments = decode(call.take("arguments", "parameters") or {}, "a tool call's arguments")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise UserError(f"a tool call needs a name, and an object of arguments: {item!s:.60}")
    check_all_used(call, "a tool call")
    result = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return result if call.take("id") is None else result | {"id": call.take("id")}


def read_content(value: Any, name: str) -> tuple[str, str]:
    """The text and the reasoning, from a string or a list of parts."""
    if not isinstance(value, list):
        return as_text(value, name), ""
    text = reasoning = ""
    for part in map(Fields, objects(value, name)):
        kind = str(part.take("type") or "text")
        drop_media([kind])
        if kind in ("text", "input_text", "output_text"):
            text += as_text(part.take("text", "value"), "a part's text")
        elif kind in ("reasoning_text", *REASONING):
            reasoning += as_text(part.take("text", "value", kind), "a part's text")
        else:
            raise UserError(f"a message may have text parts and reasoning parts, not {kind:.60}")
        check_all_used(part, "a part of a message")
    return text, reasoning


def read_message(item: Record) -> Message:
    fields = Fields(item)
    speaker = str(fields.take("role", "from")).strip().lower()
    if speaker not in ROLES:
        raise UserError(f"a message's role must be system, user, assistant or tool: {item!s:.60}")
    content = fields.take("content", "value")
    if speaker == "function_call":  # ShareGPT writes the call in place of the text
        content, calls = None, content
    else:
        calls = fields.take("tool_calls", "function_call")
    text, reasoning = read_content(content, "a message's content")
    message = turn(ROLES[speaker], text)
    if calls := objects(calls, "tool_calls"):
        message["tool_calls"] = [read_tool_call(call) for call in calls]
    if reasoning := reasoning or as_text(fields.take(*REASONING), "reasoning"):
        if message["role"] != "assistant":
            raise UserError(f"only the assistant can have reasoning: {item!s:.60}")
        message |= dict.fromkeys(REASONING, reasoning)
    if len(fields.used) == len(fields.values):  # as in most messages
        return message
    for key in ("name", "tool_call_id"):
        if fields.take(key) is not None:
            message[key] = fields.take(key)
    if not is_trained(fields, "weight", "loss_weight", "train", "loss", "loss_mask"):
        message["weight"] = 0
    check_all_used(fields, "a message")
    return message


def read_messages(value: Any, name: str) -> list[Message]:
    messages = map(read_message, objects(value, name))
    return [m for m in messages if m["role"] != "system" or m["content"].strip()]


def is_messages(value: Any) -> bool:
    """Is this a message or a list of them, and not some other object?"""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    fields = Fields(first)
    has_role = str(fields.take("role", "from")).lower() in ROLES
    return has_role and fields.first("content", "value", "tool_calls") is not None


def decode_messages(value: Any, name: str) -> Any:
    """A string that is nothing but messages becomes those messages. Other text stays text."""
    is_bracketed = isinstance(value, str) and re.fullmatch(r"(?s)\s*\[?\s*{.*}\s*]?\s*", value)
    if not (is_bracketed and ROLE_KEY.search(value)):
        return value
    decoded = decode(value, name)
    return decoded if is_messages(decoded) else value


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "Assistant:" in value


def read_transcript(text: str) -> list[Message]:
    """HH-RLHF's "Human: ... Assistant: ...". Two turns in a row by one speaker are joined."""
    messages: list[Message] = []
    _, *parts = SPEAKER.split(text.lstrip())
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] = f"{messages[-1]['content']}\n\n{words.strip()}".strip()
        else:
            messages.append(turn(role, words.strip()))
    return messages
