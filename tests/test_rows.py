# ruff: noqa: F401, F811
"""Every field of a row is used, counted or refused."""

import itertools
import json
import math
import random
import re
from dataclasses import replace
from functools import partial

import pytest
from helpers import ROOT, assistant, make_config, make_tokenizer, user, write_rows
from reading import EVERYTHING, build, texts

from lib.data import ChatFormat, load_prompts, read_chats
from lib.data.chats import render_chat, render_pair, render_prompt
from lib.data.fields import Dropped, Fields
from lib.errors import UserError

ASKED = "<|im_start|>user\nMud?<|im_end|>\n<|im_start|>assistant\n"
ROW = {"prompt": "Mud?", "completion": "Yes."}
SILT = {"type": "function", "function": {"name": "silt", "arguments": {"at": 3}}}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


@pytest.mark.parametrize(
    "row",
    [
        {" Prompt ": "Mud?", "COMPLETION": "Yes."},
        ROW | {"input": math.nan, "system": math.nan, "history": math.nan, "tools": math.nan},
        ROW | {"": "", "images": [], "label": None, "chat_template_kwargs": {}},
        {"prompt": json.dumps([user("Mud?")]), "completion": json.dumps([assistant("Yes.")])},
        {"prompt": str([user("Mud?")]), "completion": str({"from": "gpt", "value": "Yes."})},
        chat({"Role": "User", "Content": "Mud?", "id": 7}, assistant("Yes.", train=True)),
        chat(user([{"type": "text", "value": "Mud?"}]), assistant("Yes.", refusal=None)),
    ],
)
def test_spellings_of_one_row(build, row):
    data = build("sft", [row])
    assert texts(data) == [[ASKED + "⟦Yes.<|im_end|>⟧"]]
    assert data.counts["data"]["changed"] == {}


@pytest.mark.parametrize(
    "reply", ['[{"from": "Oslo", "value": 3}]', '{"role": "user", "name": "Ann"}', "nan", "[1 2]"]
)
def test_text_that_looks_like_data_stays_text(build, reply):
    assert texts(build("sft", [ROW | {"completion": reply}])) == [[f"{ASKED}⟦{reply}<|im_end|>⟧"]]


@pytest.mark.parametrize(
    "row, names",
    [
        (ROW | {"Passages": ["Mud?"], "n": 0, "note": "Yes."}, ["Passages", "n", "note"]),
        (ROW | {"instruction": "Reply."}, ["prompt"]),
        (ROW | {"Prompt": "Sand?", "response": "No."}, ["Prompt", "response"]),
        (
            chat({"role": "system", "content": "A"}, user("B"), assistant("C"), system="D"),
            ["system"],
        ),
        (chat(user("B"), assistant("C"), history=[["D", "E"]]), ["history"]),
        ({"prompt": "Mud?", "chosen": "Yes.", "rejected": "No."}, ["rejected"]),
    ],
)
def test_what_is_left_over_is_named(build, row, names):
    changed = build("sft", [row]).counts["data"]["changed"]
    assert changed == {f"with the field {name} unused": 1 for name in names}


@pytest.mark.parametrize(
    "row, cause",
    [
        (chat({"role": "user", "contnet": "Mud?"}, assistant("Yes.")), "the key contnet"),
        (chat(user("Mud?"), assistant("Yes.", masked=True)), "the key masked"),
        (chat(user("Mud?"), assistant("Yes.", weight=0.5)), "weight.*not 0.5"),
        (chat(user("Mud?"), assistant([{"type": "tool_use"}])), "not tool_use"),
        (
            chat(user("Mud?"), assistant("", tool_calls=[{"name": "f", "args": {"a": 1}}])),
            "key args",
        ),
        (chat(user("Mud?"), assistant("", tool_calls=[{"name": "f", "arguments": "3"}])), "object"),
        (ROW | {"label": "good"}, "--columns label=.*not 'good'"),
        (ROW | {"completion": True}, "completion must be text"),
        (ROW | {"history": ["ab"]}, "history must be"),
        (ROW | {"prompt": "[{'role': 'user', 'content': 'It's mud'}]"}, "prompt is not valid"),
        (ROW | {"chat_template_kwargs": {"enable_thinking": "false"}}, "must be an object"),
    ],
)
def test_nothing_is_guessed(build, row, cause):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{cause}"):
        build("sft", [row], template=EVERYTHING)


def test_columns_can_remove_a_key_but_not_an_argument(build):
    row = chat(user("Mud?") | {"at": "noon"}, assistant("", tool_calls=[SILT]), label="good")
    data = build("sft", [row], "--columns at= label=", template=EVERYTHING)
    assert texts(data) == [[ASKED + '⟦{"name": "silt", "arguments": {"at": 3}}<|im_end|>⟧']]


def test_rows_marked_bad_or_with_media_are_dropped(build):
    rows = [ROW | {"label": label} for label in (False, 0, 0.0, "False", "0", True, 1, "TRUE")]
    rows += [ROW | {"kto_tag": False}, ROW | {"images": ["a.jpg"]}]
    rows.append(chat(user([{"type": "image_url", "image_url": "a"}]), assistant("Yes.")))
    counts = build("sft", rows).counts["data"]
    assert counts["kept"] == 3
    assert counts["dropped"] == {"its label is false": 6, "it has an image, audio or video": 2}


@pytest.mark.parametrize("mark", [{"train": False}, {"loss": "false"}, {"loss_weight": 0.0}])
def test_a_reply_marked_untrained_is_only_context(build, mark):
    ((text,),) = texts(
        build("sft", [chat(user("A"), assistant("B", **mark), user("C"), assistant("D"))])
    )
    assert "\nB<|im_end|>" in text and text.partition("⟦")[2] == "D<|im_end|>⟧"


def test_a_scripts_own_field_is_left_to_it(build):
    data = build("sft", [ROW | {"Label": False}, ROW | {"label": 1}], own_fields=["label"])
    assert [example.row["label"] for example in data.train] == [False, 1]
    assert data.counts["data"]["changed"] == {}
    with pytest.raises(UserError, match="line 2: .*needs the field label"):
        build("sft", [ROW | {"label": 0}, ROW], own_fields=["label"])


@pytest.mark.parametrize(
    "history", [[["Hi", "Ho"]], [user("Hi"), assistant("Ho")], '[["Hi", "Ho"]]']
)
def test_history_is_rendered_even_without_a_template(build, history):
    data = build("sft", [ROW | {"history": history}], template="")
    assert texts(data) == [
        ["User:\nHi\n\nAssistant:\nHo</s>\n\nUser:\nMud?\n\nAssistant:\n⟦Yes.</s>⟧"]
    ]


@pytest.mark.parametrize("flags, cause", [("", "leaves out the list of tools"), ("--raw", "--raw")])
def test_tools_need_a_template(build, flags, cause):
    with pytest.raises(UserError, match=cause):
        build("sft", [ROW | {"tools": [{"name": "silt"}]}], flags, template="")


def test_reasoning_parts_and_twice_encoded_arguments(build):
    parts = [{"type": "reasoning_text", "text": "Hm."}, {"type": "output_text", "text": "Yes."}]
    call = {"name": "silt", "arguments": json.dumps(json.dumps({"at": 3}))}
    rows = [chat(user("Mud?"), assistant(parts, tool_calls=[call]))]
    reply = '<think>Hm.</think>Yes.{"name": "silt", "arguments": {"at": 3}}'
    assert texts(build("sft", rows, template=EVERYTHING)) == [[f"{ASKED}⟦{reply}<|im_end|>⟧"]]


def test_a_prefill_is_continued_and_not_trained(build):
    row = {"prompt": [user("Mud?"), assistant("It is")], "chosen": " wet.", "rejected": " dry."}
    sides = [f"{ASKED}It is⟦ {word}.<|im_end|>⟧" for word in ("wet", "dry")]
    assert texts(build("dpo", [row])) == [sides]
    assert texts(build("sft", [row])) == [sides[:1]]
    assert texts(build("distill", [row])) == [[ASKED + "It is"]]


def test_template_settings_reach_training_and_sampling(tiny, tmp_path):
    own = {"chat_template_kwargs": {"enable_thinking": True, "tone": "dry"}}
    path = write_rows(tmp_path / "a.jsonl", [ROW, ROW | own])
    (tmp_path / "a.jinja").write_text(EVERYTHING)
    config = make_config("sft", tiny, path, flags=f"--chat-template {tmp_path / 'a.jinja'}")
    config = replace(config, chat_template_kwargs='{"enable_thinking": false, "motto": "Ho"}')
    expected = [f"Ho/no_think{ASKED}", f"Ho{ASKED}"]

    data, (prompts, tokenizer, stops) = read_chats(config), load_prompts(config, 9)
    assert [text.partition("⟦")[0] for (text,) in texts(data)] == expected
    assert data.counts["data"]["changed"] == {"with the template setting tone unused": 1}
    assert [tokenizer.decode(prompt.sequences[0].ids) for prompt in prompts] == expected
    assert tokenizer.decode(ChatFormat(config).prompt_ids([user("Mud?")])) == expected[0]
    assert stops == ChatFormat(config).stops == [3]

    write_rows(path, [chat(user("Mud?"), assistant("Yes.", reasoning="Hm."))])
    with pytest.raises(UserError, match="turn thinking off"):
        read_chats(config)
    with pytest.raises(UserError, match="no setting thinking"):
        read_chats(replace(config, chat_template_kwargs='{"thinking": false}'))


def random_row(rng):
    """Some documented fields and some strays, with a unique word for every string."""
    words = (f"w{n}w" for n in itertools.count())

    def message(role):
        content = rng.choice([next(words), [{"type": "text", "text": next(words)}]])
        call = {"name": next(words), "arguments": {"x": next(words)}}
        extras = {"reasoning": next(words), "tool_calls": [call], "value": next(words)}
        kept = {key: value for key, value in extras.items() if rng.random() < 0.04}
        return {"role": role, "content": content, **kept}

    def turns():
        roles = ["system", "user", "assistant", "user", "assistant"]
        start = rng.randrange(3)
        return [message(role) for role in roles[start : rng.randint(start + 1, 5)]]

    row = {}
    for name in ("prompt", "completion", "chosen", "rejected"):
        if rng.random() < 0.8:
            row[name] = rng.choice([next(words), next(words), turns()])
    rare = {"messages": turns(), "conversations": turns(), "tools": [{"name": next(words)}]}
    rare |= {"history": [[next(words), next(words)]], "notes": {"a": [next(words)]}}
    rare["chat_template_kwargs"] = {rng.choice(["motto", "tone"]): next(words)}
    for name in (
        "instruction",
        "question",
        "input",
        "context",
        "system",
        "system_prompt",
        "output",
    ):
        rare[name] = next(words)
    return row | {name: value for name, value in rare.items() if rng.random() < 0.2}


@pytest.mark.parametrize(
    "render", [partial(render_chat, train_on="assistant"), render_pair, render_prompt]
)
@pytest.mark.parametrize(
    "template, flags",
    [(EVERYTHING, ""), (EVERYTHING, "--raw"), (None, "")],
    ids=["chat", "raw", "base"],
)
def test_every_string_is_rendered_counted_or_refused(tiny, render, template, flags):
    config = make_config("sft", tiny, ROOT / "examples/sft.jsonl", flags=flags)
    chat_format, rng, kept = ChatFormat(config, make_tokenizer(template)), random.Random(0), 0
    for _ in range(500):
        record = random_row(rng)
        row = Fields(record)
        try:
            shown = "".join(text.text for text in render(chat_format, row)[0])
        except (UserError, Dropped):
            continue
        kept += 1
        counts = "; ".join(row.left_out())
        for name, value in record.items():
            lost = [word for word in re.findall(r"w\d+w", str(value)) if word not in shown]
            excuses = [f"field {name} "]
            if name == "chat_template_kwargs":
                excuses.append(f"setting {next(iter(value))} unused")
            elif isinstance(value, list) and name not in ("tools", "history"):
                excuses.append("left off")
            if name not in ("completion", "chosen", "rejected", "output", "tools", "notes"):
                excuses.append("with the prompt unused")
            assert not lost or any(excuse in counts for excuse in excuses), (name, record, counts)
    assert kept > 50
