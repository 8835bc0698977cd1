"""Every accepted format of row, reduced to a Chat, or to Plain text that takes no template."""

from dataclasses import dataclass
from os.path import commonprefix

from ..errors import UserError
from . import messages as msg
from .fields import Dropped, Fields, as_text, decode, is_trained
from .messages import PREFILL_END, Chat, Message, turn
from .template import Template, read_settings

CHAT_FIELDS = ("messages", "conversations")
PROMPTS = "messages; conversations; instruction; prompt"
CHATS = "messages; conversations; instruction + output; prompt + completion; chosen + rejected"
PAIRS = (
    "chosen + rejected, alone or with prompt, question, instruction, messages or conversations; "
    "input + preferred_output + non_preferred_output"
)


@dataclass
class Plain:
    prompt: str
    reply: str = ""


def take_turns(row: Fields, name: str) -> str | list[Message]:
    """A prompt or a reply: text, or messages."""
    value = msg.decode_messages(row.take(name), name)
    if name not in CHAT_FIELDS and not isinstance(value, list | dict):
        return as_text(value, name)
    return msg.read_messages(value, name)


def take_history(row: Fields) -> list[Message]:
    history = decode(row.take("history"), "history") or []
    if msg.is_messages(history):
        return msg.read_messages(history, "history")
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise UserError("history must be a list of messages, or of [instruction, reply] pairs")
    messages = []
    for asked, reply in history:
        messages.append(turn("user", as_text(asked, "history")))
        messages.append(turn("assistant", as_text(reply, "history")))
    return messages


def take_chat(template: Template, row: Fields, messages: list[Message]) -> Chat:
    """These messages, with the row's system prompt, tools and template settings."""
    name = row.first("system", "system_prompt") or "system"
    system, _ = msg.read_content(row.values.get(name), name)
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages = [turn("system", system), *messages]
    if not system.strip() or messages[0]["content"] == system:
        row.take("system", "system_prompt")
    tools = [msg.read_tool(tool) for tool in msg.objects(row.take("tools", "functions"), "tools")]
    settings = read_settings(row.take("chat_template_kwargs"))
    row.notes += [f"with the template setting {key} unused" for key in template.unread(settings)]
    return Chat(messages, tools, settings)


def join_turns(prompt: Chat, reply: list[Message], row: Fields) -> Chat:
    """The reply may repeat the end of the prompt, be a whole chat, or continue a prefill."""
    before = prompt.messages
    overlaps = range(min(len(before), len(reply)), 0, -1)
    repeated = next((n for n in overlaps if before[-n:] == reply[:n]), 0)
    if repeated or not reply:
        reply = reply[repeated:]
    elif reply[0]["role"] in ("system", "user"):
        keeps_system = reply[0]["role"] == "user"
        before = [m for m in before if m["role"] == "system" and keeps_system]
        texts = [message["content"].strip() for message in before + reply]
        if any(message["content"].strip() not in texts for message in prompt.messages):
            row.notes.append("with the prompt unused, as the reply is a chat with another")
    elif prompt.has_prefill and reply[0]["role"] == "assistant" and reply[0]["content"].strip():
        *before, prefill = before
        content = prefill["content"] + PREFILL_END + reply[0]["content"]
        reply = [prefill | {"weight": 1} | reply[0] | {"content": content}, *reply[1:]]
    return Chat(before + reply, prompt.tools, prompt.settings, start=len(before))


@dataclass
class RowParser:
    template: Template
    raw: bool  # a string prompt stands as it is

    def context(self, row: Fields) -> Chat | Plain | None:
        """All that a row holds outside its reply fields."""
        msg.drop_media(row.unused())
        nested = row.values.get("input")
        if isinstance(nested, dict) or (row.first("preferred_output") and str(nested)[:1] == "{"):
            row.values |= {"input": None} | decode(nested, "input")  # as OpenAI writes it
        name = row.first(*CHAT_FIELDS, "instruction", "prompt", "question", "input")
        if name is None:
            return None
        prompt = take_turns(row, name)
        if isinstance(prompt, str):
            more = [as_text(row.take(key), key) for key in ("input", "context") if key != name]
            prompt = "\n\n".join(filter(None, [prompt, *more]))
            if not prompt.strip():
                row.notes.append("with an empty prompt")
            if self.template.rendered_prompt(prompt):
                return Plain(prompt)
            history = take_history(row)
            needs_template = history or msg.objects(row.take("tools", "functions"), "tools")
            if self.raw and needs_template:
                raise UserError("history and tools need a chat template; leave out --raw")
            if self.raw or (name == "prompt" and self.template.is_built_in and not needs_template):
                system, _ = msg.read_content(row.take("system", "system_prompt"), "system")
                return Plain("\n\n".join(filter(None, [system, prompt])))
            if msg.is_transcript(prompt):
                prompt = history + msg.read_transcript(prompt.rstrip().removesuffix("Assistant:"))
            else:
                prompt = [*history, turn("user", prompt)]
        chat = take_chat(self.template, row, prompt)
        if name == "prompt" and prompt and prompt[-1]["role"] == "assistant":
            chat.has_prefill = "tool_calls" not in prompt[-1]
        return chat

    def with_reply(self, prompt: Chat | Plain, row: Fields, name: str) -> Chat | Plain:
        reply = take_turns(row, name)
        if isinstance(prompt, Plain):
            if isinstance(reply, str):
                return Plain(prompt.prompt, reply)
            if self.template.rendered_prompt(prompt.prompt):
                if len(reply) != 1 or reply[0] != turn("assistant", reply[0]["content"]):
                    raise UserError(f"the prompt is already rendered, so {name} must be text")
                return Plain(prompt.prompt, reply[0]["content"])
            prompt = Chat([turn("user", prompt.prompt)])
        if isinstance(reply, list):
            return join_turns(prompt, reply, row)
        if msg.is_transcript(reply) and (not prompt.messages or reply.startswith("\n\nHuman:")):
            return join_turns(prompt, msg.read_transcript(reply), row)
        return join_turns(prompt, [turn("assistant", reply)], row)

    def split_texts(self, row: Fields, texts: list[str]) -> list[Chat | Plain]:
        """Two whole texts share a prompt up to their last common speaker, or else word."""
        shared = commonprefix(texts)
        before, speaker, _ = shared.rpartition("\n\nAssistant:")
        prompt = self.template.rendered_prompt(shared) or before + speaker
        if not prompt and any(isinstance(row.values[name], str) for name in row.unused()):
            raise row.unknown_format(PAIRS)  # the prompt may well be in that other field
        prompt = prompt or shared.rpartition(" ")[0]
        return [Plain(prompt, text[len(prompt) :]) for text in texts]

    def pair(self, row: Fields) -> list[Chat | Plain]:
        """[chosen, rejected], with one prompt."""
        names = ["chosen", "rejected"]
        if "preferred_output" in row.values:
            names = ["preferred_output", "non_preferred_output"]
        if not all(name in row.values for name in names):
            raise row.unknown_format(PAIRS)
        prompt = self.context(row)
        if prompt is None:
            texts = [side for name in names if isinstance(side := take_turns(row, name), str)]
            if len(texts) == 2 and (self.raw or not msg.is_transcript(texts[0])):
                return self.split_texts(row, texts)
            prompt = take_chat(self.template, row, [])

        chosen, rejected = (self.with_reply(prompt, row, name) for name in names)
        if isinstance(chosen, Chat) and isinstance(rejected, Chat):
            sides = chosen.messages, rejected.messages
            start = len(commonprefix([[str(message) for message in side] for side in sides]))
            if chosen.messages == rejected.messages:
                start -= 1  # SFT can still use the reply
            if any(m["role"] != "assistant" for side in sides for m in side[start : start + 1]):
                raise Dropped("the two sides have different prompts")
            chosen.start = rejected.start = start
        return [chosen, rejected]

    def conversation(self, row: Fields) -> Chat | Plain:
        """A row to imitate. Of a pair, that is the chosen side."""
        if not is_trained(row, "label", "kto_tag"):
            raise Dropped("its label is false")
        prompt = self.context(row)
        messages = prompt.messages if isinstance(prompt, Chat) and row.first(*CHAT_FIELDS) else []
        if prompt and messages and messages[-1]["role"] == "assistant":
            return prompt
        if prompt and (name := row.first("completion", "output", "response")):
            return self.with_reply(prompt, row, name)
        if row.first("chosen", "preferred_output"):
            chosen, _ = self.pair(row)
            row.used -= {"rejected", "non_preferred_output"}
            return chosen
        if prompt and row.first(*CHAT_FIELDS):
            return prompt
        hint = "; for plain text, use train_seq.py" if "text" in row.values else ""
        raise row.unknown_format(CHATS + hint)

    def question(self, row: Fields) -> Chat | Plain:
        """A row for the model to answer. A whole reply that it already has is left off."""
        prompt = self.context(row)
        if prompt is None and "chosen" in row.values:
            prompt, _ = self.pair(row)
            row.used -= {"chosen", "rejected"}
        if prompt is None:
            raise row.unknown_format(PROMPTS)
        if isinstance(prompt, Plain):
            return Plain(prompt.prompt)
        if not any(message["role"] == "user" for message in prompt.messages):
            raise Dropped("no user turn")
        while not prompt.has_prefill and prompt.messages[-1]["role"] == "assistant":
            prompt.messages.pop()
            row.notes.append("with the final reply left off")
        return prompt
