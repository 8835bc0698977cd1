"""Find a way of writing a chat that a template renders in full, or say what it leaves out.

Templates skip what they do not know, in silence. So each shape of chat is first rendered
with a unique word in every slot, and every word must come out.
"""

import json
from collections.abc import Callable
from typing import Any

from .errors import UserError
from .messages import REASONING, Message

Shape = tuple[tuple[str, bool, bool, int], ...]  # per turn: role, text?, reasoning?, calls
Dialect = Callable[[list[Message]], list[Message]]
Render = Callable[[list[Message], list[dict[str, Any]]], tuple[str, str]]  # -> prompt, reply


def numbered_calls(messages: list[Message]) -> list[Message]:
    """Mistral wants each call, and its result, to carry an id of nine letters and digits."""
    result, waiting = [], {}
    for i, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            renamed = [call | {"id": f"c{i:05}{j:03}"} for j, call in enumerate(calls)]
            waiting = {old.get("id", j): renamed[j]["id"] for j, old in enumerate(calls)}
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool" and waiting:
            key = message.get("tool_call_id")
            answers = waiting.pop(key if key in waiting else next(iter(waiting)))
            message = message | {"tool_call_id": answers}
        result.append(message)
    return result


def string_arguments(messages: list[Message]) -> list[Message]:
    def dumped(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        m | {"tool_calls": [dumped(call) for call in m["tool_calls"]]} if "tool_calls" in m else m
        for m in messages
    ]


def text_parts(messages: list[Message]) -> list[Message]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


DIALECTS: tuple[Dialect, ...] = (list, numbered_calls, string_arguments, text_parts)


def shape_of(messages: list[Message]) -> Shape:
    return tuple(
        (m["role"], bool(m["content"]), REASONING[0] in m, len(m.get("tool_calls", ())))
        for m in messages
    )


def skeleton(shape: Shape, has_tools: bool) -> tuple[list[Message], list[Any], dict[str, str]]:
    """A chat of this shape, its tools, and the words that must be rendered, with what they are."""
    words: dict[str, str] = {}

    def word(what: str, needed: bool = True) -> str:
        spelling = f"Word{len(words)}X" if needed else "Spare"
        words.update({spelling: what} if needed else {})
        return spelling

    chat = []
    for i, (role, has_text, has_reasoning, calls) in enumerate(shape, 1):
        last = i == len(shape)  # earlier turns may lose their reasoning, as they do at inference
        what = "the text beside a tool call" if calls else f"the {role} turn"
        content = word(what, last or not calls) if has_text else ""
        message: Message = {"role": role, "content": content}
        if has_reasoning:
            message |= dict.fromkeys(REASONING, word("reasoning", last))
        for _ in range(calls):
            called = {"name": word("tool calls"), "arguments": {"x": word("tool calls")}}
            message.setdefault("tool_calls", []).append({"type": "function", "function": called})
        chat.append(message)
    tools = []
    if has_tools:
        fields = {"x": {"type": "string", "description": "Spare"}}
        schema = {"type": "object", "properties": fields, "required": ["x"]}
        tool = {"name": word("the list of tools"), "description": "Spare", "parameters": schema}
        tools.append({"type": "function", "function": tool})
    return chat, tools, words


def choose(render: Render, shape: Shape, has_tools: bool) -> Dialect:
    chat, tools, words = skeleton(shape, has_tools)
    omissions: list[list[str]] = []
    refusals = []
    for dialect in DIALECTS:
        try:
            rendered = "".join(render(dialect(chat), tools))
        except UserError as error:
            refusals.append(error)
            continue
        if "'type': 'text'" not in rendered:  # that would be a list of parts, printed
            omissions.append(sorted({what for word, what in words.items() if word not in rendered}))
            if not omissions[-1]:
                return dialect
    if not omissions:
        raise refusals[0]
    fewest = min(omissions, key=len)
    raise unfit(f"leaves out {' and '.join(fewest)}")


def unfit(cause: str) -> UserError:
    return UserError(f"the chat template {cause}; change the data, or pass --chat-template")
