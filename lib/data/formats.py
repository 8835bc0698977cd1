"""Every accepted form of row, reduced to one: a Chat, or Plain text that takes no template."""

from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any, NamedTuple

from ..errors import UserError, error_context
from .files import Dropped, Record
from .messages import Message, is_transcript, messages, text, tools, transcript

PROMPTS = "messages; conversations; instruction; prompt"
CHATS = "messages; conversations; instruction + output; prompt + completion; chosen + rejected"
PAIRS = (
    "chosen + rejected, alone or with prompt, question, instruction, messages or conversations; "
    "input + preferred_output + non_preferred_output"
)


class Strings(NamedTuple):
    """How to take a prompt that is a bare string: as a user's turn, or as it stands."""

    raw: bool
    has_template: bool
    rendered: Callable[[str], str]  # if the template wrote this text: it, up to its last reply


@dataclass
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    start: int = 0  # the turns before this one are only context

    def last_asked(self) -> int:
        return max(i for i, message in enumerate(self.messages) if message["role"] == "user")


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


def first(row: Record, *names: str) -> str:
    """The first of these fields that holds something, or else the first that is there."""
    present = [name for name in names if name in row]
    return next((name for name in present if row[name] not in (None, "", [])), [*present, ""][0])


def context(row: Record, strings: Strings) -> Chat | Plain | None:
    """All that a row holds outside its reply fields."""
    if isinstance(row.get("input"), dict):  # OpenAI's preference files nest it
        row = row | row["input"]
    name = first(row, "messages", "conversations", "instruction", "prompt", "question", "input")
    if not name:
        return None
    system = text(row.get(first(row, "system", "system_prompt")), "system")
    opening = [turn("system", system)] if system.strip() else []

    if name in ("messages", "conversations") or isinstance(row[name], list | dict):
        turns = messages(row[name], name)
    else:
        fields = dict.fromkeys([name, "input", "context"])
        prompt = "\n\n".join(filter(None, (text(row.get(key), key) for key in fields)))
        if strings.rendered(prompt):
            return Plain(prompt)
        if strings.raw or (name == "prompt" and not strings.has_template):
            return Plain("\n\n".join(filter(None, [system, prompt])))
        with error_context(
            "history must be a list of [instruction, reply] pairs", TypeError, ValueError
        ):
            for asked, reply in row.get("history") or []:
                opening += [turn("user", asked), turn("assistant", reply)]
        unanswered = prompt.rstrip().removesuffix("Assistant:")
        turns = transcript(unanswered) if is_transcript(prompt) else [turn("user", prompt)]
    if turns and turns[0]["role"] == "system":
        opening = []
    return Chat(opening + turns, tools(row.get("tools") or row.get("functions")))


def answered(prompt: Chat | Plain, reply: Any, name: str, strings: Strings) -> Chat | Plain:
    """The prompt with a reply: a string, messages, or a whole chat that repeats the prompt."""
    if isinstance(reply, list | dict):
        after = messages(reply, name)
    elif isinstance(prompt, Plain):
        return Plain(prompt.prompt, text(reply, name))
    elif is_transcript(reply) and (not prompt.messages or reply.startswith("\n\nHuman:")):
        after = transcript(reply)
    else:
        after = [turn("assistant", reply)]
    if isinstance(prompt, Plain):
        if strings.rendered(prompt.prompt) and len(after) == 1:
            return Plain(prompt.prompt, after[0]["content"])
        prompt = Chat([turn("user", prompt.prompt)])

    before = prompt.messages
    overlaps = range(min(len(before), len(after)), 0, -1)
    repeated = next((n for n in overlaps if before[-n] == after[0] and before[-n:] == after[:n]), 0)
    if not repeated and after and after[0]["role"] in ("system", "user"):  # a chat of its own
        before = [m for m in before if m["role"] == "system" != after[0]["role"]]
    return Chat(before + after[repeated:], prompt.tools, start=len(before))


def split_texts(row: Record, names: tuple[str, str], strings: Strings) -> list[Chat | Plain]:
    """Two whole texts share a prompt up to their last common speaker, or else word."""
    shared = commonprefix([row[name] for name in names])
    before, speaker, _ = shared.rpartition("\n\nAssistant:")
    prompt = strings.rendered(shared) or before + speaker
    if not prompt and any(isinstance(row[key], str) and row[key] for key in row.keys() - names):
        raise unknown(row, PAIRS)  # the prompt may well be in that other field
    prompt = prompt or shared.rpartition(" ")[0]
    return [Plain(prompt, row[name][len(prompt) :]) for name in names]


def pair(row: Record, strings: Strings) -> list[Chat | Plain]:
    """[chosen, rejected], with one prompt."""
    names = ("chosen", "rejected")
    if "preferred_output" in row:
        names = ("preferred_output", "non_preferred_output")
    if not all(name in row for name in names):
        raise unknown(row, PAIRS)
    prompt, replies = context(row, strings), [row[name] for name in names]
    if prompt is None:
        are_texts = all(isinstance(reply, str) for reply in replies)
        if are_texts and (strings.raw or not is_transcript(replies[0])):
            return split_texts(row, names, strings)
        prompt = context(row | {"messages": []}, strings) or Chat([])

    chosen, rejected = (answered(prompt, row[name], name, strings) for name in names)
    if isinstance(chosen, Chat) and isinstance(rejected, Chat):
        sides = chosen.messages, rejected.messages
        start = len(commonprefix([[str(message) for message in side] for side in sides]))
        start -= sides[0] == sides[1]  # SFT can still use the reply
        if any(m["role"] != "assistant" for side in sides for m in side[start : start + 1]):
            raise Dropped("the two sides have different prompts")
        chosen.start = rejected.start = start
    return [chosen, rejected]


def conversation(row: Record, strings: Strings) -> Chat | Plain:
    """A row to imitate. Of a pair, that is the chosen side."""
    if row.get("label") is False:
        raise Dropped("its label is false")
    prompt = context(row, strings)
    chat = prompt.messages if isinstance(prompt, Chat) else []
    is_chat = first(row, "messages", "conversations")
    if prompt and is_chat and chat and chat[-1]["role"] == "assistant":
        return prompt  # whatever else the row holds
    if prompt and (name := first(row, "completion", "output", "response")):
        return answered(prompt, row[name], name, strings)
    if "chosen" in row or "preferred_output" in row:
        return pair(row, strings)[0]
    if prompt and is_chat:
        return prompt
    raise unknown(row, CHATS + ("; for plain text, use train_seq.py" if "text" in row else ""))


def question(row: Record, strings: Strings) -> Chat | Plain:
    """A row for the model to answer. A reply that it already ends with is left off."""
    prompt = context(row, strings)
    if prompt is None and "chosen" in row:
        prompt = pair(row, strings)[0]
    if prompt is None:
        raise unknown(row, PROMPTS)
    if isinstance(prompt, Plain):
        return Plain(prompt.prompt)
    while prompt.messages and prompt.messages[-1]["role"] == "assistant":
        prompt.messages.pop()
    if not any(message["role"] == "user" for message in prompt.messages):
        raise Dropped("no user turn")
    return prompt
