"""What the tests of lib/data share."""

from functools import partial

import pytest
from helpers import CHATML, make_config, write_rows

from lib.data import read_chats, read_corpus, read_ftpo_rows, read_pairs, read_prompts
from lib.data.tokens import marked

READERS = {"sft": read_chats, "dpo": read_pairs, "ftpo": read_ftpo_rows, "seq": read_corpus}
READERS["distill"] = partial(read_prompts, max_new_tokens=9)
EVERYTHING = (  # ChatML that also writes tools, calls, reasoning and two settings
    "{{ tools | tojson if tools }}{{ motto }}"
    "{{ '/no_think' if enable_thinking is false }}"
    + CHATML.replace(
        "{{ m.content }}",
        "{{ '<think>' + m.reasoning + '</think>' if m.reasoning }}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
    )
)


@pytest.fixture
def build(tiny, tmp_path):
    """Read a file, or a list of rows, as a script would."""

    def build(script, rows, flags="", template=None, **arguments):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        if template is not None:
            (tmp_path / "chat.jinja").write_text(template)
            flags += f" --chat-template {tmp_path / 'chat.jinja'}"
        return READERS[script](make_config(script, tiny, path, flags=flags), **arguments)

    return build


def texts(data):
    """Each example's sequences, with the trained tokens in ⟦⟧."""
    return [[marked(s, data.tokenizer) for s in example.sequences] for example in data.train]
