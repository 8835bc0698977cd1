"""A Chat or Plain row to text, with the characters that the model must write marked."""

from datetime import datetime
from typing import Any

import numpy as np

from ..config import TemplateConfig
from .formats import Chat, Plain, Strings, turn
from .messages import REASONING, Message
from .template import Template, shape_of, unfit
from .tokens import BREAK, Encoder, Text, load_tokenizer


def unclosed(text: str, ending: str) -> str:
    """Some files end their replies with the terminator themselves."""
    return text.rstrip().removesuffix(ending) if text.rstrip().endswith(ending) else text


def is_reply(message: Message) -> bool:
    says = message["content"].strip() or "tool_calls" in message or REASONING[0] in message
    return message["role"] == "assistant" and bool(says) and message.get("weight") not in (0, "0")


class ChatFormat:
    """How this model's chats are written: its tokenizer, its template and its stop tokens."""

    def __init__(self, config: TemplateConfig, tokenizer: Any = None) -> None:
        self.config = config
        self.tokenizer = load_tokenizer(config) if tokenizer is None else tokenizer
        self.encoder = Encoder(self.tokenizer)
        started = datetime.fromisoformat(config.started)
        self.template = Template(self.tokenizer, bool(self.encoder.bos), started)
        self.strings = Strings(config.raw, not self.template.is_built_in, self.template.rendered)
        self.is_plain = config.raw or self.template.is_built_in
        self.terminators: set[str] = set()  # those of the rows so far, for the saved model

    @property
    def stops(self) -> list[int]:
        """The ids that end a reply: in the rows so far, or else in an ordinary chat."""
        tokens = self.terminators
        if not tokens:
            tokens = {
                self.tokenizer.eos_token
                if self.is_plain
                else self.last_token(self.template.ending()[1])
            }
        return sorted(self.tokenizer.convert_tokens_to_ids(list(tokens)))

    def prompt_ids(self, messages: list[Message]) -> np.ndarray:
        """The tokens from which the model generates its next reply."""
        plain = Plain("\n\n".join(message["content"] for message in messages))
        return self.encoder([self.prompt(plain if self.is_plain else Chat(messages))])[0].ids

    def escaped(self, value: Any) -> Any:
        """Text that spells a control token must not open or close a turn."""
        if isinstance(value, dict):
            return {key: self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.template.controls().sub(lambda tag: tag[0][0] + BREAK + tag[0][1:], value)

    def cleaned(self, row: Chat) -> tuple[list[Message], Any]:
        ending = self.template.ending()[1]
        messages = [m | {"content": unclosed(m["content"], ending)} for m in row.messages]
        return self.escaped(messages), self.escaped(row.tools)

    def terminator(self, row: Plain) -> str:
        is_chat = self.template.rendered(row.prompt)
        return self.template.ending()[1] if is_chat else self.tokenizer.eos_token

    def last_token(self, reply: str) -> str:
        ends = [token for token in self.template.special if reply.endswith(token)]
        if not ends:
            raise unfit(f"ends a reply with {reply[-30:]!r}, so the model could not stop there")
        return max(ends, key=len)

    def stop_at(self, reply: str) -> None:
        self.terminators.add(self.last_token(reply))

    def turn(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The prompt for the last message, and the reply through its end-of-turn token."""
        dialect = self.template.dialect(shape_of(messages), bool(tools))
        prompt, reply = self.template.split(dialect(messages), tools)
        thought, closed, _ = messages[-1]["content"].rpartition("</think>")
        if closed and thought.split("<think>")[-1].strip() not in reply:
            raise unfit("leaves out reasoning")
        written, ending = self.template.ending()
        if "tool_calls" in messages[-1] and not written.strip():
            ending = self.template.ending("tool")[1]
        # A tool call may have an ending of its own.
        reply = reply.removesuffix(written) + ending if reply.endswith(written) else reply.rstrip()
        self.stop_at(reply)
        return prompt, reply

    def texts(self, row: Chat | Plain, train_on: str = "assistant") -> list[Text]:
        """One text, or several if the template rewrites earlier turns. Empty if no reply."""
        if isinstance(row, Plain):
            ending = self.terminator(row)
            reply = unclosed(row.reply, ending)
            self.stop_at(ending)
            text, start = row.prompt + reply + ending, 0 if train_on == "all" else len(row.prompt)
            return [Text(text, [(start, len(text))], add_bos=True)] if reply.strip() else []

        messages, tools = self.cleaned(row)
        asked = next((i for i, m in enumerate(messages) if m["role"] == "user"), len(messages))
        replies = [i for i in range(max(row.start, asked), len(messages)) if is_reply(messages[i])]
        texts: list[Text] = []
        for n, i in enumerate(replies if train_on == "assistant" else replies[-1:], 1):
            prompt, reply = self.turn(messages[: i + 1], tools)
            spans = texts.pop().spans if texts and prompt.startswith(texts[-1].text) else []
            span = (0 if train_on == "all" else len(prompt), len(prompt) + len(reply))
            texts.append(Text(prompt + reply, [*spans, span]))
            # Each turn renders the whole chat again, so stop once it has outgrown the limit.
            if n % 8 == 0 and len(self.encoder.ids(prompt)) > self.config.max_length:
                break
        return texts

    def prompt(self, row: Chat | Plain) -> Text:
        """The text from which the model generates a reply."""
        if isinstance(row, Plain):
            self.stop_at(self.terminator(row))
            return Text(row.prompt, add_bos=True)
        messages, tools = self.cleaned(row)
        shape = shape_of([*messages, turn("assistant", "reply")])
        self.stop_at(self.template.ending()[1])
        dialect = self.template.dialect(shape, bool(tools))
        return Text(self.template.render(dialect(messages), tools, prompt=True))

    def hinted(self, row: Chat | Plain, hint: str) -> Chat | Plain:
        """The prompt with the hint after the user's last words; or before a bare text."""
        if isinstance(row, Chat):
            messages, i = list(row.messages), row.last_asked()
            messages[i] = messages[i] | {"content": f"{messages[i]['content']}\n\n{hint}"}
            return Chat(messages, row.tools)
        if not self.template.rendered(row.prompt):
            return Plain(f"{hint}\n\n{row.prompt}")
        before, header, after = row.prompt.rpartition(self.template.opening()[1].strip())
        return Plain(f"{before}\n\n{hint}{header}{after}")
