"""From a chat to text, with the characters that the model must write marked for the loss."""

from copy import deepcopy
from datetime import datetime
from typing import Any

import numpy as np

from ..config import TemplateConfig
from ..errors import UserError
from .fields import Record
from .formats import Plain, RowParser
from .messages import PREFILL_END, REASONING, Chat, Message, turn
from .template import THINKING_SWITCHES, Template, read_settings, template_error
from .tokens import BREAK, Encoder, Text, load_tokenizer


def without_terminator(text: str, terminator: str) -> str:
    """Some files end their replies with the terminator themselves."""
    return text.rstrip().removesuffix(terminator) if text.rstrip().endswith(terminator) else text


def is_reply(message: Message) -> bool:
    has_body = message["content"].strip() or "tool_calls" in message or REASONING[0] in message
    return message["role"] == "assistant" and bool(has_body) and message.get("weight") != 0


def inline_reasoning(message: Message) -> str:
    return message["content"].rpartition("</think>")[0].split("<think>")[-1].strip()


def note_omissions(messages: list[Message], texts: list[Text], notes: list[str]) -> None:
    """A template may drop the reasoning of earlier turns, and their text beside a tool call."""
    optional = [m.get("reasoning") or inline_reasoning(m) for m in messages]
    optional += [m["content"].split("</think>")[-1] for m in messages if "tool_calls" in m]
    if any(all(words.strip() not in text.text for text in texts) for words in optional if words):
        notes.append("with parts of earlier turns left off by the template")


class ChatFormat:
    """How this model's chats are written: its tokenizer, its template and its stop tokens."""

    def __init__(self, config: TemplateConfig, tokenizer: Any = None) -> None:
        self.max_length = config.max_length
        self.tokenizer = load_tokenizer(config) if tokenizer is None else tokenizer
        self.encoder = Encoder(self.tokenizer)
        self.settings = read_settings(config.chat_template_kwargs, "--chat-template-kwargs")
        started = datetime.fromisoformat(config.started)
        self.template = Template(self.tokenizer, bool(self.encoder.bos), started, self.settings)
        if unread := self.template.unread(self.settings):
            raise UserError(f"--chat-template-kwargs: the template has no setting {unread[0]}")
        self.parser = RowParser(self.template, config.raw)
        self.stop_tokens: set[str] = set()  # those that ended a reply, for the saved model

    @property
    def stops(self) -> list[int]:
        """The ids that end a reply: in the rows so far, or else in an ordinary chat."""
        if not self.stop_tokens:
            self.prompt_ids([turn("user", "Hello")])
        return sorted(self.tokenizer.convert_tokens_to_ids(list(self.stop_tokens)))

    def prompt_ids(self, messages: list[Message]) -> np.ndarray:
        """The tokens from which the model generates its next reply."""
        row: Chat | Plain = Chat(messages)
        if self.parser.raw or self.template.is_built_in:
            row = Plain("\n\n".join(message["content"] for message in messages))
        return self.encoder([self.prompt(row)])[0].ids

    def escaped(self, value: Any) -> Any:
        """Text that spells a control token must not open or close a turn."""
        if isinstance(value, str):
            return self.template.controls().sub(lambda tag: tag[0][0] + BREAK + tag[0][1:], value)
        if isinstance(value, dict):
            return {key: self.escaped(item) for key, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list) else value

    def template_inputs(self, chat: Chat) -> list[Any]:
        """The messages, the tools and the settings, where a row's own settings win."""
        _, ending = self.template.ending()
        messages = [
            m | {"content": without_terminator(m["content"], ending)} for m in chat.messages
        ]
        return self.escaped([messages, chat.tools, self.settings | chat.settings])

    def terminator(self, row: Plain) -> str:
        is_chat = self.template.rendered_prompt(row.prompt)
        return self.template.ending()[1] if is_chat else self.tokenizer.eos_token

    def record_stop(self, reply: str) -> None:
        ends = [token for token in self.template.special if reply.endswith(token)]
        if not ends:
            raise template_error(f"ends a reply with {reply[-30:]!r}, which is no special token")
        self.stop_tokens.add(max(ends, key=len))

    def last_turn(self, messages: list[Message], tools: Any, settings: Record) -> tuple[str, str]:
        """The prompt for the last message, and the reply through its end-of-turn token."""
        last = messages[-1]
        inline = inline_reasoning(last)
        if (inline or REASONING[0] in last) and False in map(settings.get, THINKING_SWITCHES):
            raise UserError("a reply has reasoning, but chat_template_kwargs turn thinking off")
        adapted = self.template.adapt(messages, tools, settings)
        prompt, reply = self.template.split(adapted, tools, settings)
        if inline not in reply:
            raise template_error("leaves out reasoning")
        written, ending = self.template.ending()
        if "tool_calls" in last and not written.strip():
            _, ending = self.template.ending("tool")
        # A tool call may have an ending of its own.
        reply = reply.removesuffix(written) + ending if reply.endswith(written) else reply.rstrip()
        self.record_stop(reply)
        prefill, _, reply = reply.rpartition(PREFILL_END)
        return prompt.replace(PREFILL_END, "") + prefill, reply

    def texts(self, row: Chat | Plain, notes: list[str], train_on: str = "assistant") -> list[Text]:
        """One text, or several if the template rewrites earlier turns. Empty if no reply."""
        if isinstance(row, Plain):
            ending = self.terminator(row)
            self.record_stop(ending)
            reply = without_terminator(row.reply, ending)
            text = row.prompt + reply + ending
            start = 0 if train_on == "all" else len(row.prompt)
            return [Text(text, [(start, len(text))], add_bos=True)] if reply.strip() else []

        messages, tools, settings = self.template_inputs(row)
        asked = next((i for i, m in enumerate(messages) if m["role"] == "user"), len(messages))
        replies = [i for i in range(max(row.start, asked), len(messages)) if is_reply(messages[i])]
        if len(messages) - 1 not in replies:
            notes.append("with turns after the last trained reply left off")
        texts: list[Text] = []
        for n, i in enumerate(replies if train_on == "assistant" else replies[-1:], 1):
            prompt, reply = self.last_turn(messages[: i + 1], tools, settings)
            extends_last = texts and prompt.startswith(texts[-1].text)
            spans = texts.pop().spans if extends_last else []
            spans.append((0 if train_on == "all" else len(prompt), len(prompt) + len(reply)))
            texts.append(Text(prompt + reply, spans))
            # Each turn renders the whole chat again, so stop once it has outgrown the limit.
            if n % 8 == 0 and len(self.encoder.ids(prompt)) > self.max_length:
                return texts
        note_omissions(messages, texts, notes)
        return texts

    def prompt(self, row: Chat | Plain) -> Text:
        """The text from which the model generates a reply."""
        if isinstance(row, Plain):
            self.record_stop(self.terminator(row))
            return Text(row.prompt, add_bos=True)
        messages, tools, settings = self.template_inputs(row)
        if row.has_prefill:
            messages[-1]["content"] += PREFILL_END
            return Text(self.last_turn(messages, tools, settings)[0])
        self.record_stop(self.template.ending()[1])
        adapted = self.template.adapt([*messages, turn("assistant", "reply")], tools, settings)
        return Text(self.template.render(adapted[:-1], tools, settings, prompt=True))

    def with_hint(self, row: Chat | Plain, hint: str) -> Chat | Plain:
        """The prompt with the hint after the user's last words; or before a bare text."""
        if isinstance(row, Chat):
            row = deepcopy(row)
            row.last_user_turn()["content"] += f"\n\n{hint}"
            return row
        if not self.template.rendered_prompt(row.prompt):
            return Plain(f"{hint}\n\n{row.prompt}")
        before, header, after = row.prompt.rpartition(self.template.opening()[1].strip())
        return Plain(f"{before}\n\n{hint}{header}{after}")
