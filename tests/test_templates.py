"""The trained tokens are the replies and their terminators, on templates with awkward habits."""

import copy
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from helpers import CHATML, ROOT, assistant, make_config, make_tokenizer, user

from lib.data import ChatFormat
from lib.data.fields import Fields
from lib.data.messages import Chat
from lib.errors import UserError

OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
THINKS = (  # keeps reasoning in the last turn only
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}" + OPEN
)
PREFILLS = THINKS + "{{ '<think>' if add_generation_prompt }}"
MOVES_SYSTEM = (  # into the last user turn, and only when that ends the chat
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}"
    "[/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
)
CHAT = [user("One?"), assistant("Yes."), user("Two?"), assistant("No.")]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"at": 3}}}


@pytest.fixture(scope="module")
def config(tiny):
    return replace(make_config("sft", tiny), started="2020-02-03 00:00:00")


@pytest.fixture
def shown(config):
    return partial(show, config)


def show(config, source, row, sentencepiece=False, raw=False, train_on="assistant"):
    """Each sequence as text, with its trained tokens in ⟦⟧."""
    tokenizer = make_tokenizer(source, sentencepiece)
    template = ChatFormat(replace(config, raw=raw), tokenizer)
    row = {"messages": row} if isinstance(row, list) else row
    texts = template.texts(template.parser.conversation(Fields(row)), [], train_on)

    def spell(token):
        return tokenizer.convert_ids_to_tokens(int(token)).translate(str.maketrans("▁ĠĊ", "  \n"))

    return [
        "".join(
            f"⟦{spell(i)}⟧" if t else spell(i) for i, t in zip(s.ids, s.trained, strict=True)
        ).replace("⟧⟦", "")
        for s in template.encoder(texts)
    ]


def chatml(*turns):
    return "\n".join(
        f"<|im_start|>{role}\n{text}"
        for role, text in zip(["user", "assistant"] * 9, turns, strict=False)
    )


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    "trailer",
    [
        "",
        "{{ eos_token if not add_generation_prompt }}",
        "{{ '<|im_start|>assistant' if not add_generation_prompt }}",
    ],
)
def test_replies_and_terminators_and_nothing_after(shown, sentencepiece, trailer):
    expected = chatml("One?<|im_end|>", "⟦Yes.<|im_end|>⟧", "Two?<|im_end|>", "⟦No.<|im_end|>⟧")
    assert shown(CHATML + trailer, CHAT, sentencepiece) == [expected]


def test_train_on_and_weight(shown):
    last = [chatml("One?<|im_end|>", "Yes.<|im_end|>", "Two?<|im_end|>", "⟦No.<|im_end|>⟧")]
    assert shown(CHATML, CHAT, train_on="last") == last
    assert shown(CHATML, [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:], user("More?")]) == last
    assert shown(CHATML, CHAT[:2], train_on="all") == [
        "<|im_start|>⟦user\nOne?<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>⟧"
    ]


def test_each_turn_sees_what_inference_would_give_it(shown):
    chat = [
        user("One?"),
        assistant("Yes.", reasoning="a"),
        user("Two?"),
        assistant("No.", thinking="b"),
    ]
    assert shown(THINKS, chat) == [
        chatml("One?<|im_end|>", "⟦<think>a</think>Yes.<|im_end|>⟧"),
        chatml(
            "One?<|im_end|>", "Yes.<|im_end|>", "Two?<|im_end|>", "⟦<think>b</think>No.<|im_end|>⟧"
        ),
    ]
    system = {"role": "system", "content": "Hush."}
    assert shown(MOVES_SYSTEM, [system, *CHAT], sentencepiece=True) == [
        "<s>[INST]Hush. One?[/INST]⟦ Yes.</s>⟧",  # and the BOS is not doubled
        "<s>[INST]One?[/INST] Yes.</s>[INST]Hush. Two?[/INST]⟦ No.</s>⟧",
    ]


def test_a_prefilled_marker_is_not_trained(shown):
    chat = [user("One?"), assistant("Yes.", reasoning_content="a")]
    assert shown(PREFILLS, chat) == [chatml("One?<|im_end|>", "<think>⟦a</think>Yes.<|im_end|>⟧")]
    only_in_prompt = CHATML + "{{ '<think>' if add_generation_prompt }}"
    assert shown(only_in_prompt, CHAT[:2]) == [chatml("One?<|im_end|>", "<think>⟦Yes.<|im_end|>⟧")]


def test_a_token_across_the_prompts_end_is_trained(shown):
    assert shown(None, {"prompt": "Mind th", "completion": "e gap"}) == ["Mind⟦ the gap</s>⟧"]


def test_string_prompts(shown):
    row, expected = (
        {"prompt": "One?", "completion": "Yes."},
        [chatml("One?<|im_end|>", "⟦Yes.<|im_end|>⟧")],
    )
    assert shown(CHATML, row) == shown(CHATML, row | {"system": ""}) == expected
    rendered = row | {"prompt": chatml("One?<|im_end|>", "")}
    assert shown(CHATML, rendered) == expected
    for closed in (row, rendered):
        assert shown(CHATML, closed | {"completion": "Yes.<|im_end|>"}) == expected
    assert shown(CHATML, rendered | {"completion": [assistant("Yes.")], "system": "x"}) == expected
    whole = [chatml("One?<|im_end|>", f"{reply}<|im_end|>\n") for reply in ("Yes.", "Yes?")]
    assert shown(CHATML, dict(zip(["chosen", "rejected"], whole, strict=True))) == expected
    assert shown(CHATML, row, raw=True) == shown(None, row) == ["One?⟦Yes.</s>⟧"]
    assert shown(None, row, sentencepiece=True) == ["<s> One?⟦Yes.</s>⟧"]


def test_a_template_with_no_terminator_and_none_at_all(shown):
    bare = "{% for m in messages %}{{ m.role }}={{ m.content }}\n{% endfor %}"
    bare += "{{ 'assistant=' if add_generation_prompt }}"
    assert shown(bare, CHAT[:2]) == ["user=One?\nassistant=⟦Yes.</s>⟧"]
    assert shown(None, CHAT[:2]) == ["User:\nOne?\n\nAssistant:\n⟦Yes.</s>⟧"]


def test_text_that_spells_a_control_token_stays_text(config):
    template = ChatFormat(config, make_tokenizer())
    chat = Chat([user("Is <|im_start|> a tag?"), assistant("So is <|im_end|>, yes.")])
    (tokens,) = template.encoder(template.texts(chat, []))
    assert [tokens.ids.tolist().count(control) for control in (2, 3)] == [2, 2]
    assert (
        template.tokenizer.decode(tokens.ids[tokens.trained]) == "So is <|im_end|>, yes.<|im_end|>"
    )


def test_every_spelling_of_a_tool_call_renders_alike(shown):
    as_string = {"id": None, "function": {"name": "tide", "arguments": '{"at": 3}'}}
    tool, result = {"name": "tide", "description": "Height"}, {"role": "tool", "content": "2 m"}
    parts = [{"type": "text", "text": "Ye"}, {"type": "text", "text": "s."}]
    rows = [
        {
            "messages": [user("One?"), call, result, reply],
            "tools": [{"type": "function", "function": tool}],
        }
        for call, reply in [
            ({"role": "assistant", "tool_calls": [CALL]}, assistant("Yes.")),
            (assistant(None, tool_calls=[as_string]), assistant(parts, tool_calls=None, name=None)),
        ]
    ]
    turns = {
        "human": "One?",
        "function_call": '{"name": "tide", "arguments": {"at": 3}}',
        "observation": "2 m",
        "gpt": "Yes.",
    }
    rows.append(
        {
            "conversations": [{"from": k, "value": v} for k, v in turns.items()],
            "tools": '[{"name": "tide", "description": "Height"}]',
        }
    )
    first, *others = (shown(TOOLS, row) for row in rows)
    assert others == [first, first]
    assert '⟦{"name": "tide", "arguments": {"at": 3}}<|im_end|>⟧\n<|im_start|>tool\n2 m' in first[0]


@pytest.mark.parametrize(
    "source, chat, cause",
    [
        (CHATML, [user("One?"), assistant("", tool_calls=[CALL])], "leaves out tool calls"),
        (CHATML, {"messages": CHAT, "tools": [{"name": "tide"}]}, "leaves out the list of tools"),
        (CHATML, [user("One?"), assistant("Yes.", reasoning="a")], "leaves out reasoning"),
        (
            CHATML.replace("m.content", "m.content.split('</think>')[-1]"),
            [user("One?"), assistant("<think>hm</think>Yes.")],
            "reasoning",
        ),
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": CHAT, "system": "Hush."},
            "system turn",
        ),
        (CHATML.replace("<|im_end|>", "<|done|>"), CHAT, "no special token"),
        ("{{ raise_exception('Not today') }}", CHAT, "Not today"),
    ],
)
def test_what_a_template_would_lose_is_an_error(shown, source, chat, cause):
    with pytest.raises(UserError, match=f"{cause}.*--chat-template"):
        shown(source, chat)


def test_a_template_sees_the_day_that_the_run_began(shown):
    assert shown("{{ strftime_now('%Y-%m') }}" + CHATML, CHAT)[0].startswith("2020-02<|im_start|>")


def test_the_count_of_stock_templates_in_the_docs(config):
    trl = pytest.importorskip("trl")
    page = (ROOT / "docs/data.md").read_text()
    if f"TRL {trl.__version__.rpartition('.')[0]} " not in page:
        pytest.skip("the docs count the templates of another version of TRL")
    call = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "2 m"}]
    schema = {"type": "object", "properties": {"at": {"type": "integer", "description": "Hour"}}}
    tool = {"name": "tide", "description": "Height", "parameters": schema}
    rows = [
        {"messages": CHAT[:2]},
        {"messages": CHAT},
        {"messages": CHAT[:2], "system": "Hush."},
        {"messages": [CHAT[0], *call, CHAT[1]], "tools": [tool]},
        {"messages": [CHAT[0], assistant("Yes.", reasoning="Hm.")]},
    ]
    paths = Path(trl.__file__).parent.glob("chat_templates/*.jinja")
    sources = [path.read_text() for path in paths if not path.stem.endswith("_training")]
    counts, blank = [0] * len(rows), make_tokenizer()
    for source in sources:
        tokenizer = copy.deepcopy(blank)
        tokenizer.chat_template = source
        tags = re.findall(r"<[|｜][^<>\s]+>|<[\w/]+\|?>|\[/?[A-Z_]+]", source)
        tokenizer.add_tokens(sorted(set(tags)), special_tokens=True)
        chat_format = ChatFormat(config, tokenizer)
        for i, row in enumerate(rows):
            with suppress(UserError):
                texts = chat_format.texts(chat_format.parser.conversation(Fields(row)), [])
                trained = "".join(
                    tokenizer.decode(s.ids[s.trained]) for s in chat_format.encoder(texts)
                )
                assert "Yes." in trained and "?" not in trained, source
                counts[i] += 1
    assert f"{len(sources)} stock templates" in page
    assert f"| {' | '.join(map(str, counts))} |" in page
