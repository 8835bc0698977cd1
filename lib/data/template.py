"""Run a chat template, and find out how it behaves by rendering made-up chats."""

import json
import re
from collections.abc import Callable
from copy import deepcopy
from datetime import datetime
from functools import cache, lru_cache
from os.path import commonprefix
from typing import Any

from ..errors import UserError
from .fields import Record, decode
from .messages import REASONING, Chat, Message, turn

BUILT_IN = (  # for a model that has no template
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
THINKING_SWITCHES = ("enable_thinking", "thinking")
MARK = "Mark0X"  # stands for a message's text
TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
Shape = tuple[tuple[str, bool, bool, int], ...]  # per turn: role, text?, reasoning?, tool calls
Adapter = Callable[[list[Message]], list[Message]]


def template_error(cause: str) -> UserError:
    return UserError(f"the chat template {cause}; change the data, or pass --chat-template")


def read_settings(value: Any, name: str = "chat_template_kwargs") -> Record:
    settings = decode(value, name) or {}
    if not isinstance(settings, dict) or type(settings.get("enable_thinking") or False) is not bool:
        raise UserError(f'{name} must be an object such as {{"enable_thinking": false}}: {value}')
    return {key: setting for key, setting in settings.items() if setting is not None}


def shared_start(a: str, b: str) -> str:
    """The common prefix, never ending inside a tag."""
    return "".join(commonprefix([TAG_OR_CHARACTER.findall(a), TAG_OR_CHARACTER.findall(b)]))


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral wants each call, and its result, to carry an id of nine letters and digits."""
    result, waiting = [], {}
    for i, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            renamed = [call | {"id": f"c{i:05}{j:03}"} for j, call in enumerate(calls)]
            waiting = {old.get("id", j): renamed[j]["id"] for j, old in enumerate(calls)}
            message = message | {"tool_calls": renamed}
        elif message["role"] == "tool" and waiting:
            key = message.get("tool_call_id")
            new_id = waiting.pop(key if key in waiting else next(iter(waiting)))
            message = message | {"tool_call_id": new_id}
        result.append(message)
    return result


def with_string_arguments(messages: list[Message]) -> list[Message]:
    result = deepcopy(messages)
    for message in result:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return result


def with_text_parts(messages: list[Message]) -> list[Message]:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def sample_chat(shape: Shape, has_tools: bool) -> tuple[Chat, dict[str, str]]:
    """A chat with a unique word in every slot, and the slot of each word that must be rendered."""
    chat = Chat([])
    slots: dict[str, str] = {}

    def word(slot: str, is_needed: bool = True) -> str:
        if not is_needed:
            return "Spare"
        spelling = f"Word{len(slots)}X"
        slots[spelling] = slot
        return spelling

    for n, (role, has_text, has_reasoning, calls) in enumerate(shape, 1):
        is_last = n == len(shape)  # earlier turns may lose their reasoning, as at inference
        slot = "the text beside a tool call" if calls else f"the {role} turn"
        message = turn(role, word(slot, is_last or not calls) if has_text else "")
        if has_reasoning:
            message |= dict.fromkeys(REASONING, word("reasoning", is_last))
        for _ in range(calls):
            called = {"name": word("tool calls"), "arguments": {"x": word("tool calls")}}
            message.setdefault("tool_calls", []).append({"type": "function", "function": called})
        chat.messages.append(message)
    if has_tools:
        fields = {"x": {"type": "string", "description": "Spare"}}
        schema = {"type": "object", "properties": fields, "required": ["x"]}
        tool = {"name": word("the list of tools"), "description": "Spare", "parameters": schema}
        chat.tools.append({"type": "function", "function": tool})
    return chat, slots


class Template:
    def __init__(self, tokenizer: Any, adds_bos: bool, date: datetime, settings: Record) -> None:
        self.tokenizer, self.adds_bos, self.date = tokenizer, adds_bos, date
        self.is_built_in = not tokenizer.chat_template
        # The probes below describe the default mode, whichever way a row or the run switches it.
        self.settings = {k: v for k, v in settings.items() if k not in THINKING_SWITCHES}
        self.words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        added = tokenizer.added_tokens_decoder.values()
        self.special = tuple(token.content for token in added if token.special)
        # Each is worked out once, and only if the data needs it.
        self.adapter = lru_cache(maxsize=4096)(self.find_adapter)
        self.source, self.opening = cache(self.find_source), cache(self.find_opening)
        self.ending, self.controls = cache(self.find_ending), cache(self.find_controls)

    def find_source(self, has_tools: bool) -> str:
        if self.is_built_in:  # on the tokenizer, it is saved with the model
            self.tokenizer.chat_template = ("{{ bos_token }}" if self.adds_bos else "") + BUILT_IN
        source = self.tokenizer.get_chat_template(tools=[] if has_tools else None)
        # Some templates print today's date. A run keeps its first day's, so that it can resume.
        today = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
        return today.sub(lambda call: repr(self.date.strftime(call[2])), source)

    def unread(self, settings: Record) -> list[str]:
        """The settings that the template never mentions."""
        return [key for key in settings if key not in self.words]

    def render(self, messages: list[Message], tools: Any, settings: Record, prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self.source(bool(tools)),
                add_generation_prompt=prompt,
                tokenize=False,
                **settings,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise template_error(f"refuses this chat ({error})") from error

    def split(self, messages: list[Message], tools: Any, settings: Record) -> tuple[str, str]:
        """The prompt that inference would give for the last message, and what follows it."""
        *before, last = messages
        has_reasoning = REASONING[0] in last or "</think>" in str(last["content"])
        matching = settings | dict.fromkeys(THINKING_SWITCHES, has_reasoning)
        modes = [matching] if has_reasoning else [settings, matching]
        if settings.keys() & THINKING_SWITCHES:
            modes = [settings]
        for mode in modes:
            prompt = self.render(before, tools, mode, prompt=True)
            whole = self.render(messages, tools, mode, prompt=False)
            if whole.startswith(prompt):
                return prompt, whole[len(prompt) :]

        # The prompt pre-fills a marker that the turn lacks, or the reply changes how earlier
        # turns are written. Mark where the context ends, and compare the two from there.
        more = MARK if isinstance(before[-1]["content"], str) else [{"type": "text", "text": MARK}]
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + more}]
        _, in_prompt, header = self.render(marked, tools, mode, True).rpartition(MARK)
        _, in_whole, after = self.render([*marked, last], tools, mode, False).rpartition(MARK)
        if not (in_prompt and in_whole):
            raise template_error(f"leaves out the {before[-1]['role']} turn")
        common = shared_start(header, after)
        prefill, reply = header[len(common) :].strip(), after[len(common) :]
        if prefill and not re.search("think|thought", prefill):
            raise template_error(f"prompts with {header!r}, but opens a reply with {after[:60]!r}")
        return prompt, reply

    def adapt(self, messages: list[Message], tools: Any, settings: Record) -> list[Message]:
        """The messages, spelt so that this template leaves nothing out."""
        shape = tuple(
            (m["role"], bool(m["content"]), REASONING[0] in m, len(m.get("tool_calls", ())))
            for m in messages
        )
        hashable = json.dumps(settings, default=str) if settings else "{}"
        return self.adapter(shape, bool(tools), hashable)(messages)

    def find_adapter(self, shape: Shape, has_tools: bool, settings: str) -> Adapter:
        """Templates silently skip what they do not know, so try each spelling on a sample."""
        chat, slots = sample_chat(shape, has_tools)
        omissions, refusals = [], []
        adapters: list[Adapter] = [list, with_call_ids, with_string_arguments, with_text_parts]
        for adapter in adapters:
            try:
                text = "".join(self.split(adapter(chat.messages), chat.tools, json.loads(settings)))
            except UserError as error:
                refusals.append(error)
                continue
            if "'type': 'text'" not in text:  # that would be a list of parts, printed
                omissions.append(sorted({slot for word, slot in slots.items() if word not in text}))
                if not omissions[-1]:
                    return adapter
        if not omissions:
            raise refusals[0]
        fewest = min(omissions, key=len)
        raise template_error(f"leaves out {' and '.join(fewest)}")

    def probe(self, *roles: str, prompt: bool = False) -> list[str]:
        """What the template writes before, between and after the texts of such turns."""
        one_turn = (("user", True, False, 0), ("assistant", True, False, 0))
        adapter = self.adapter(one_turn, False, json.dumps(self.settings))
        messages = adapter([turn(role, MARK) for role in roles])
        return self.render(messages, None, self.settings, prompt).split(MARK)

    def find_opening(self) -> tuple[str, str]:
        """A prompt's first character, and the header between the user's text and the reply."""
        first, *_, last = self.probe("user", prompt=True)
        return first.removeprefix(self.tokenizer.bos_token or "")[:1], last

    def find_ending(self, next_role: str = "user") -> tuple[str, str]:
        """What the template writes after a last reply, and the part that the model must write."""
        written = self.probe("user", "assistant")[-1]
        between = self.probe("user", "assistant", next_role, prompt=True)[-2]
        pieces = re.split(f"({'|'.join(map(re.escape, self.special))})", written)
        if "".join(pieces[2::2]).strip():  # words after a special token open the next turn
            return written, pieces[0] + pieces[1]
        for ending in (shared_start(written, between).rstrip(), written.rstrip()):
            if ending.endswith(self.special):
                return written, ending
        if ending:
            raise template_error(f"ends a reply with {ending!r}, which is no special token")
        # Nothing closes a turn, so the next speaker's token does, or else end-of-text.
        openers = [token for token in self.special if between.lstrip().startswith(token)]
        return written, max(openers, key=len, default=self.tokenizer.eos_token)

    def find_controls(self) -> re.Pattern[str]:
        """The special tokens that open and close turns."""
        frame = "".join(self.probe("user", "assistant", "user", prompt=True))
        ends = (self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token)
        tokens = [token for token in self.special if token in frame or token in ends]
        return re.compile("|".join(re.escape(t) for t in tokens if "think" not in t) or "$^")

    def rendered_prompt(self, text: str) -> str:
        """If this template wrote the text: all of it before its last reply. Otherwise nothing."""
        if self.is_built_in or not self.opening()[1].strip():
            return ""
        first, header = self.opening()
        before, found, _ = text.rpartition(header if header in text else header.strip())
        starts_alike = text.removeprefix(self.tokenizer.bos_token or "").startswith(first)
        return before + found if starts_alike or text.rstrip().endswith(header.strip()) else ""
