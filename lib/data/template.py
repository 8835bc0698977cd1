"""Questions put to a chat template, which is a program that we can only run and watch.

For a reply, it is asked for the prompt that inference would give, and for the chat with the reply
added. What the second has beyond the first is what the model must write.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cache, partial
from os.path import commonprefix
from typing import Any

from ..errors import UserError
from .formats import turn
from .messages import REASONING, Message

BUILT_IN = (  # for a model that has no template
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
MARK = "Mark0X"
MARKUP = re.compile(r"<[^<>\s]*>|.", re.DOTALL)  # a whole tag, or else a character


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


def shared(a: str, b: str) -> str:
    """The common prefix, never ending inside a tag."""
    return "".join(commonprefix([MARKUP.findall(a), MARKUP.findall(b)]))


class Template:
    def __init__(self, tokenizer: Any, adds_bos: bool, date: datetime) -> None:
        self.tokenizer, self.date = tokenizer, date
        self.is_built_in = not tokenizer.chat_template
        self.built_in = "{{ bos_token }}" * adds_bos + BUILT_IN
        added = tokenizer.added_tokens_decoder.values()
        self.special = tuple(token.content for token in added if token.special)
        # Each is worked out once, and only if the data needs it.
        self.dialect = cache(partial(choose, self.split))
        self.source, self.opening = cache(self.find_source), cache(self.find_opening)
        self.ending, self.controls = cache(self.find_ending), cache(self.find_controls)

    def find_source(self, has_tools: bool) -> str:
        if self.is_built_in:
            self.tokenizer.chat_template = self.built_in  # which is thus saved with the model
        source = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
        # Some templates print today's date. A run keeps its first day's, so that it can resume.
        today = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
        return today.sub(lambda call: repr(self.date.strftime(call[2])), source)

    def render(self, messages: list[Message], tools: Any, prompt: bool, **mode: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self.source(bool(tools)),
                add_generation_prompt=prompt,
                tokenize=False,
                **mode,
            )
        except Exception as error:  # a template is a program, and fails in any way
            raise unfit(f"refuses this chat ({error})") from error

    def split(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The prompt for the last message, and all that the template writes after that."""
        *before, last = messages
        thinks = REASONING[0] in last or "</think>" in str(last["content"])
        matching = dict.fromkeys(("enable_thinking", "thinking"), thinks)
        modes = [matching] if thinks else [{}, matching]
        for mode in modes:
            prompt = self.render(before, tools, True, **mode)
            whole = self.render(messages, tools, False, **mode)
            if whole.startswith(prompt):
                return prompt, whole[len(prompt) :]

        # The prompt pre-fills a marker that the turn lacks, or the reply changes how earlier
        # turns are written. Mark where the context ends, and compare the two from there.
        more = MARK if isinstance(before[-1]["content"], str) else [{"type": "text", "text": MARK}]
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + more}]
        _, found, header = self.render(marked, tools, True, **mode).rpartition(MARK)
        _, also, after = self.render([*marked, last], tools, False, **mode).rpartition(MARK)
        if not (found and also):
            raise unfit(f"leaves out the {before[-1]['role']} turn")
        common = shared(header, after)
        prefill, reply = header[len(common) :].strip(), after[len(common) :]
        if prefill and not re.search("think|thought", prefill):
            raise unfit(f"prompts with {header!r}, but opens a reply with {after[:60]!r}")
        return prompt, reply

    def probe(self, *roles: str, prompt: bool = False) -> list[str]:
        """What the template writes before, between and after the texts of such turns."""
        dialect = self.dialect((("user", True, False, 0), ("assistant", True, False, 0)), False)
        return self.render(dialect([turn(role, MARK) for role in roles]), None, prompt).split(MARK)

    def find_opening(self) -> tuple[str, str]:
        """A prompt's first character, and what follows the user's text."""
        first, *_, last = self.probe("user", prompt=True)
        return first.removeprefix(self.tokenizer.bos_token or "")[:1], last

    def find_ending(self, next_role: str = "user") -> tuple[str, str]:
        """What the template writes after a last reply, and the part that the model must write."""
        written = self.probe("user", "assistant")[-1]
        between = self.probe("user", "assistant", next_role, prompt=True)[-2]
        pieces = re.split(f"({'|'.join(map(re.escape, self.special))})", written)
        if "".join(pieces[2::2]).strip():  # words after a token: it opens the next turn unasked
            return written, pieces[0] + pieces[1]
        for ending in (shared(written, between).rstrip(), written.rstrip()):
            if ending.endswith(self.special):
                return written, ending
        if ending:
            raise unfit(f"ends a reply with {ending!r}, which is no special token of this model")
        # Nothing closes a turn, so the next speaker's token does, or else end-of-text.
        opener = [token for token in self.special if between.lstrip().startswith(token)]
        return written, max(opener, key=len, default=self.tokenizer.eos_token)

    def find_controls(self) -> re.Pattern[str]:
        """The special tokens that open and close turns."""
        frame = "".join(self.probe("user", "assistant", "user", prompt=True))
        ends = (self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token)
        tokens = [token for token in self.special if token in frame or token in ends]
        return re.compile("|".join(re.escape(t) for t in tokens if "think" not in t) or "$^")

    def rendered(self, text: str) -> str:
        """If this template wrote the text: all of it before its last reply. Otherwise nothing."""
        if self.is_built_in:
            return ""
        first, header = self.opening()
        before, found, _ = text.rpartition(header if header in text else header.strip() or MARK)
        opens = text.removeprefix(self.tokenizer.bos_token or "").startswith(first)
        is_ours = header.strip() and (opens or text.rstrip().endswith(header.strip()))
        return before + found if is_ours else ""
