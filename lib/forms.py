"""Every accepted form of row, reduced to one: a Chat, or Plain text that takes no template."""

from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from .errors import Dropped, UserError
from .files import Record
from .messages import Message, is_transcript, messages, text, tools, transcript

PROMPTS = "messages; conversations; instruction; prompt"
CHATS = "messages; conversations; instruction + output; prompt + completion; chosen + rejected"
PAIRS = (
    "chosen + rejected, alone or with prompt, question, instruction, messages or conversations; "
    "input + preferred_output + non_preferred_output"
)
IsPlain = Callable[[str], bool]  # whether a string prompt stands as it is, or is a user's turn


@dataclass
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    start: int = 0  # the turns before this one are only context


@dataclass
class Plain:
    prompt: str
    reply: str = ""


def unknown(row: Record, accepted: str) -> UserError:
    return UserError(
        f"found the fields {', '.join(row) or '(none)'}, but need one of: {accepted}. "
        "Rename fields with --columns OLD=NEW"
    )


def turn(role: str, content: Any) -> Message:
    return {"role": role, "content": text(content, f"the {role}'s turn")}


def context(row: Record, is_plain: IsPlain, raw: bool) -> Chat | Plain | None:
    """All that a row holds outside its reply fields."""
    if isinstance(row.get("input"), dict):  # OpenAI's preference files nest it
        row = row | row["input"]
    system = text(row.get("system"), "system")
    opening = [turn("system", system)] if system.strip() else []
    name = next((k for k in ("messages", "conversations", "instruction", "prompt") if k in row), "")
    value = row.get(name or "question")
    if value is None:
        return None
    if name == "instruction":
        parts = text(value, name), text(row.get("input"), "input")
        value = "\n\n".join(part for part in parts if part.strip())
        for past in row.get("history") or []:
            if not isinstance(past, list) or len(past) != 2:
                raise UserError("history must be a list of [instruction, reply] pairs")
            opening += [turn("user", past[0]), turn("assistant", past[1])]

    if name in ("messages", "conversations") or not isinstance(value, str):
        turns = messages(value, name or "question")
    elif raw or (name == "prompt" and is_plain(value)):
        return Plain("\n\n".join([*(past["content"] for past in opening), value]))
    elif is_transcript(value):
        turns = transcript(value.rstrip().removesuffix("Assistant:"))
    else:
        turns = [turn("user", value)]
    if turns and turns[0]["role"] == "system":
        opening = []
    return Chat(opening + turns, tools(row.get("tools") or row.get("functions")))


def answered(prompt: Chat | Plain, reply: Any, name: str) -> Chat | Plain:
    """The prompt with a reply: a string, messages, or a whole chat that repeats the prompt."""
    if isinstance(prompt, Plain):
        if isinstance(reply, str):
            return Plain(prompt.prompt, reply)
        prompt = Chat([turn("user", prompt.prompt)])
    before = prompt.messages
    if not isinstance(reply, str):
        after = messages(reply, name)
    elif is_transcript(reply) and (not before or reply.startswith("\n\nHuman:")):
        after = transcript(reply)
    else:
        after = [turn("assistant", reply)]

    repeated = [n for n in range(1, len(after) + 1) if before[-n:] == after[:n]]
    if repeated:
        after = after[repeated[-1] :]
    elif after and after[0]["role"] in ("system", "user"):  # it opens a chat of its own
        before = [m for m in before if m["role"] == "system" != after[0]["role"]]
    return Chat(before + after, prompt.tools, start=len(before))


def split_texts(chosen: str, rejected: str) -> list[Chat | Plain]:
    """Two whole texts share a prompt up to their last common speaker, or else word."""
    shared = commonprefix([chosen, rejected])
    before, speaker, _ = shared.rpartition("\n\nAssistant:")
    prompt = before + speaker if speaker else shared.rpartition(" ")[0]
    return [Plain(prompt, whole[len(prompt) :]) for whole in (chosen, rejected)]


def pair(row: Record, is_plain: IsPlain, raw: bool) -> list[Chat | Plain]:
    """[chosen, rejected], with one prompt."""
    names = ("chosen", "rejected")
    if "preferred_output" in row:
        names = ("preferred_output", "non_preferred_output")
    if not all(name in row for name in names):
        raise unknown(row, PAIRS)
    replies = [row[name] for name in names]
    if replies[0] == replies[1]:
        raise Dropped("chosen equals rejected")
    prompt = context(row, is_plain, raw)
    if prompt is None:
        if all(isinstance(r, str) for r in replies) and (raw or not is_transcript(replies[0])):
            sides = split_texts(*replies)
            if not commonprefix(replies) and len(row) > 2:  # the prompt is in some other field
                raise unknown(row, PAIRS)
            return sides
        prompt = context(row | {"messages": []}, is_plain, raw) or Chat([])

    sides = [answered(prompt, row[name], name) for name in names]
    chosen, rejected = sides
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        start = len(commonprefix([[str(m) for m in side.messages] for side in (chosen, rejected)]))
        next_roles = {m["role"] for s in (chosen, rejected) for m in s.messages[start : start + 1]}
        if next_roles - {"assistant"}:
            raise Dropped("the two sides have different prompts")
        chosen.start = rejected.start = start
    return sides


def conversation(row: Record, is_plain: IsPlain, raw: bool) -> Chat | Plain:
    """A row to imitate. Of a pair, that is the chosen side."""
    prompt = context(row, is_plain, raw)
    name = next((key for key in ("completion", "output", "response") if key in row), None)
    if prompt and name:
        return answered(prompt, row[name], name)
    if "chosen" in row or "preferred_output" in row:
        return pair(row, is_plain, raw)[0]
    if prompt and ("messages" in row or "conversations" in row):
        return prompt
    raise unknown(row, CHATS + ("; for plain text, use train_seq.py" if "text" in row else ""))


def question(row: Record, is_plain: IsPlain, raw: bool) -> Chat | Plain:
    """A row for the model to answer. A reply that it already ends with is left off."""
    prompt = context(row, is_plain, raw)
    if prompt is None and "chosen" in row:
        prompt = pair(row, is_plain, raw)[0]
    if prompt is None:
        raise unknown(row, PROMPTS)
    if isinstance(prompt, Plain):
        return Plain(prompt.prompt)
    while prompt.messages and prompt.messages[-1]["role"] == "assistant":
        prompt.messages.pop()
    if not any(message["role"] == "user" for message in prompt.messages):
        raise Dropped("no user turn")
    return prompt
