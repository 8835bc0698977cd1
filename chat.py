"""Talk to a model, an adapter or a checkpoint. Each line is one turn; an empty one starts afresh.

    python chat.py --model HuggingFaceTB/SmolLM2-135M-Instruct
    echo "What do cows eat?" | python chat.py --model runs/sft

A model with no chat template continues each line as plain text.
"""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lib.config import Amount, FilterConfig, Plan, TemplateConfig, flag
from lib.data import ChatFormat
from lib.errors import UserError
from lib.run import build_frozen, launch, parse
from lib.sampling import Reply, Sampler, filters


@dataclass(frozen=True)
class Config(FilterConfig, TemplateConfig):
    """chat"""

    system: str | None = flag(None, "a system prompt")
    temperature: Amount = flag(0.0, "0 is greedy")


class Printer:
    """Shows a reply as it is written."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.shown = tokenizer, 0

    def __call__(self, reply: Reply, logits: Tensor) -> None:
        text = reply.text(self.tokenizer).rstrip("\ufffd")  # a character can span several tokens
        print(text[self.shown :], end="", flush=True)
        self.shown = len(text)


def lines() -> Iterator[str]:
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def main() -> None:
    with redirect_stdout(sys.stderr):  # a pipe gets the replies alone
        config = parse(Config, __doc__)
        chat_format = ChatFormat(config)
        is_plain = config.raw or not chat_format.tokenizer.chat_template
        model = build_frozen(config.model, config, Plan())
    opening = [{"role": "system", "content": config.system}] if config.system else []
    messages = list(opening)

    for turn, line in enumerate(lines()):
        if not line.strip() or is_plain:
            messages = list(opening)
        if not line.strip():
            continue
        messages.append({"role": "user", "content": line})
        prompt = chat_format.prompt_ids(messages)
        while len(prompt) + config.max_new_tokens > config.max_length:
            if len(messages) == len(opening) + 1:
                raise UserError("that line and --max-new-tokens exceed --max-length")
            del messages[len(opening) : len(opening) + 2]  # forget the oldest exchange
            prompt = chat_format.prompt_ids(messages)
        printer = Printer(chat_format.tokenizer)
        (reply,) = Sampler(model, config, chat_format.stops, filters(config), printer)(
            [prompt], turn
        )
        print(reply.text(chat_format.tokenizer)[printer.shown :])
        messages.append({"role": "assistant", "content": reply.text(chat_format.tokenizer)})


if __name__ == "__main__":
    launch(main)
