# ruff: noqa: F401, F811
"""Formats of row, truncation, counts, splits, order and the token cache."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
from helpers import ROOT, assistant, make_config, make_model, make_tokenizer, user, write_rows
from reading import build, texts

from lib.data import Encoder, corpus, files, read_corpus
from lib.data.dataset import Source
from lib.errors import UserError

SYSTEM = {"role": "system", "content": "Hush."}
PAST = [user("Hi"), assistant("Hello"), user("Well?")]
SHARE_GPT = [
    {"from": f, "value": m["content"]} for f, m in zip(["human", "gpt", "human"], PAST, strict=True)
]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant:"
GOOD, BAD = "It is high.", "It is low."


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": PAST, "chosen": GOOD, "rejected": BAD},
        {"chosen": [*PAST, assistant(GOOD)], "rejected": [*PAST, assistant(BAD)]},
        {"prompt": "Hi", "chosen": [*PAST, assistant(GOOD)], "rejected": [*PAST, assistant(BAD)]},
        {
            "prompt": "Well?",
            "chosen": [*PAST, assistant(GOOD)],
            "rejected": [*PAST, assistant(BAD)],
        },
        {
            "messages": [*PAST, assistant(GOOD)],
            "chosen": [*PAST, assistant(GOOD)],
            "rejected": [*PAST, assistant(BAD)],
        },
        {"chosen": f"{HH} {GOOD}", "rejected": f"{HH} {BAD}"},
        {"prompt": HH, "chosen": GOOD, "rejected": BAD},
        {
            "conversations": SHARE_GPT,
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": {"from": "gpt", "value": BAD},
        },
        {
            "instruction": "Well?",
            "input": "",
            "history": [["Hi", "Hello"]],
            "chosen": GOOD,
            "rejected": BAD,
        },
        {
            "input": {"messages": PAST},
            "preferred_output": [assistant(GOOD)],
            "non_preferred_output": [assistant(BAD)],
        },
    ],
)
def test_forms_of_pair(build, row):
    found = texts(build("dpo", [row]))
    assert found == texts(
        build("dpo", [{"prompt": PAST, "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}])
    )
    assert [side.partition("⟦")[2] for side in found[0]] == [f"{r}<|im_end|>⟧" for r in (GOOD, BAD)]
    assert found[0][0].count("Well?") == found[0][0].count("Hi") == 1


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [{"from": "human", "value": "A\n\nB"}, {"from": "gpt", "value": GOOD}],
            "system": "Hush.",
        },
        {"system": "Hush.", "instruction": "A", "input": "B", "output": GOOD},
        {"system": "Hush.", "prompt": "A\n\nB", "completion": GOOD},
        {"system_prompt": "Hush.", "instruction": "A", "context": "B", "response": GOOD},
        {"system": "Hush.", "instruction": "", "input": "A\n\nB", "chosen": GOOD, "rejected": GOOD},
        {"messages": [SYSTEM, user("A\n\nB"), assistant(GOOD)], "response": GOOD},
        {"prompt": [SYSTEM, user("A\n\nB")], "completion": [assistant(GOOD)]},
        {"system": "Hush.", "question": "A\n\nB", "chosen": GOOD, "rejected": BAD},
        {"system": "Hush.", "ask": "A\n\nB", "answer": GOOD, "messages": None},
    ],
)
def test_forms_of_chat(build, row):
    expected = texts(build("sft", [{"messages": [SYSTEM, user("A\n\nB"), assistant(GOOD)]}]))
    assert texts(build("sft", [row], "--columns ask=prompt answer=completion")) == expected


def test_ftpo_strings_keep_their_space_under_sentencepiece():
    tokenizer = make_tokenizer(sentencepiece=True)
    found = [Encoder(tokenizer).fragment(text) for text in (" the", "s", "\n")]
    assert [tokenizer.convert_ids_to_tokens(ids) for ids in found] == [["▁the"], ["s"], ["\n"]]


def test_a_hint_follows_the_users_last_words(build):
    frame = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    rows = [{"prompt": "Mud?"}, {"prompt": frame.format("Mud?")}]
    rows.append({"messages": [user("Mud?"), assistant("Left off.")]})
    data = build("distill", [row | {"hint": "Hush."} for row in rows], hints=True)
    assert texts(data) == [[frame.format("Mud?"), frame.format("Mud?\n\nHush.")]] * 3


def test_raw_pairs_split_at_a_speaker_or_a_word(build):
    rows = [
        {"chosen": f"{HH} {GOOD}", "rejected": f"{HH} {BAD}"},
        {"chosen": GOOD, "rejected": BAD},
    ]
    chosen = [pair[0] for pair in texts(build("dpo", rows, "--raw"))]
    assert chosen == [f"{HH}⟦ {GOOD}</s>⟧", "It is⟦ high.</s>⟧"]


SAVED = {
    "bom.jsonl": lambda text: "\ufeff" + text,
    "crlf.jsonl": lambda text: text.replace("\n", "\r\n"),
    "blank.jsonl": lambda text: "\n" + text.replace("\n", "\n \n"),
    "unended.JSONL": lambda text: text.rstrip(),
    "lines.json": lambda text: text,
    "array.jsonl": lambda text: (
        "\ufeff " + json.dumps([json.loads(line) for line in text.splitlines()], indent=1)
    ),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("script", ["sft", "dpo", "ftpo"])
def test_files_as_people_save_them(build, script, name, tmp_path):
    clean = ROOT / f"examples/{script}.jsonl"
    if script == "ftpo":  # the example's strings are single tokens only in a real vocabulary
        row = {
            "context_with_chat_template": "Mind",
            "rejected_decoded": " the",
            "chosen_decoded": " a",
        }
        clean = write_rows(tmp_path / "clean.jsonl", [row, row])
    (tmp_path / name).write_bytes(SAVED[name](clean.read_text()).encode())
    assert build(script, tmp_path / name).digest == build(script, clean).digest


def test_other_scripts_and_csv_cells_stay_as_typed(build, tmp_path):
    rows = [
        {"prompt": "007", "completion": "NA"},
        {"prompt": "潮\u2028は?", "completion": 'Прилив, "да"\n🌊'},
    ]
    expected = texts(build("sft", rows))
    assert 'Прилив, "да"\n🌊' in expected[1][0]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "utf-8"
    )
    (tmp_path / "a.CSV").write_bytes(
        '\ufeffprompt,completion\r\n007,NA\r\n,\r\n潮\u2028は?,"Прилив, ""да""\n🌊"\r\n'.encode()
    )
    assert (
        texts(build("sft", tmp_path / "a.jsonl"))
        == texts(build("sft", tmp_path / "a.CSV"))
        == expected
    )


def test_parquet_nulls_are_not_data(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"messages": [{"arguments": {"a": 1}}]}, {"messages": [{"arguments": {"b": 2}}]}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert [row for _, row in files.records(str(tmp_path / "a.parquet"))] == rows


def test_the_missing_package_is_named(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        build("sft", "owner/name:train")


@pytest.mark.parametrize(
    "content, cause",
    [
        (b'{"prompt": "a", "completion": "b"}\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"q": "a", "a": "b"}', "line 1: found the fields q, a, but need.*--columns"),
        (b'[{"prompt": "a", "completion": "b"}, 7]', "row 2: a row must be an object"),
        (b'{"prompt": "a", "completion": [7]}', "line 1: completion must be"),
        (b'{"messages": [{"role": "bard", "content": "a"}]}', "line 1: a message's role"),
        (b'{"prompt": "a", "completion": "\\ud83d"}', "line 1.*surrogates"),
        ('{"prompt": "a"}'.encode("utf-16"), "not UTF-8"),
        (b'{"prompt": "' + b"a" * files.MAX_ROW + b'"}', "line 1: the row has over"),
        (b'{"ask": "Q", "chosen": "So a", "rejected": "So b"}', "found the fields ask"),
        (b'{"prompt": "a", "completion": "b", "history": 5}', "line 1: history"),
        (b'{"prompt": "a", "completion": "b", "label": false}', "1 dropped: its label"),
        (b'{"prompt": "a", "completion": null}', "1 dropped: no reply"),
        (b"", "no usable row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_located(build, content, cause, tmp_path):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.jsonl.*{cause}"):
        build("sft", tmp_path / "bad.jsonl")


def test_a_cut_reply_has_no_terminator_and_every_row_is_counted(build):
    rows = [
        {"prompt": p, "completion": c} for p, c in [("a", "z" * 99), ("z" * 99, "a"), ("a", " ")]
    ]
    data = build("sft", rows, "--max-length 30")
    (kept,) = data.train[0].sequences
    assert len(kept) == 30 and texts(data)[0][0].endswith("zz⟧")
    dropped = {"no reply within --max-length": 1, "no reply to a user's turn": 1}
    assert data.counts["data"] == dict(
        read=3, kept=1, dropped=dropped, changed={"cut to --max-length": 1}
    )


@pytest.mark.parametrize("seed", range(10))
def test_pairs_are_cut_alike(build, seed):
    prompt, good, bad = np.random.default_rng(seed).integers(1, 80, 3)
    rows = [
        {"prompt": "z" * prompt, "chosen": "x" * good, "rejected": "q" * bad},
        {"prompt": "a", "chosen": "z" * 99 + "x", "rejected": "z" * 99 + "q"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]},
    ]
    data = build("dpo", rows, "--max-length 64")
    chosen, rejected = data.train[0].sequences
    assert chosen.ids[~chosen.trained].tolist() == rejected.ids[~rejected.trained].tolist()
    assert min(chosen.count, rejected.count) > 0 and max(len(chosen), len(rejected)) <= 64
    assert data.counts["data"]["kept"] == 1 and len(data.counts["data"]["dropped"]) == 3


def test_an_epoch_uses_each_row_once(build):
    data = build(
        "sft",
        [{"prompt": str(i), "completion": "a"} for i in range(10)],
        "--batch-size 4 --epochs 2",
    )
    steps = [[id(example) for example in data.batch(step)] for step in range(data.steps)]
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    first, second = sum(steps[:3], []), sum(steps[3:], [])
    assert first != second and len(set(first)) == len(set(second)) == 10


def test_ftpo_strings(build):
    row = {"context_with_chat_template": "Mind the gap, mind", "rejected_decoded": " the"}
    rows = [
        row | {"multi_chosen_decoded": [" a", " a", " the", " zzq", "x"]},
        row | {"chosen_decoded": " the"},
        row | {"chosen_decoded": " a", "rejected_decoded": "zzq"},
    ]
    data, encode = build("ftpo", rows, "--max-length 3"), make_tokenizer().encode
    (example,) = data.train
    assert example.extra.ids == encode(" a") + encode("x")
    assert example.sequences[0].ids.tolist() == encode("Mind the gap, mind the")[-4:]
    assert len(data.counts["data"]["dropped"]) == 2 and len(data.counts["data"]["changed"]) == 4


def nested(generations, each):
    return [
        {"prompt_ids": [g + 4] * (n + 2), "rejected_token_id": 9, "chosen_ids": [10]}
        for n in range(each)
        for g in range(generations)
    ]


def test_ftpo_generations_stay_on_one_side_and_shuffle_in_runs(build):
    data = build("ftpo", nested(10, 8), "--eval-fraction 0.2 --batch-size 4")
    generation = lambda rows: {int(e.sequences[0].ids[0]) for e in rows}  # noqa: E731
    steps = [generation(data.batch(step)) for step in range(data.steps)]
    assert len(data.held_out) == 16 and not generation(data.held_out) & set.union(*steps)
    assert {len(step) for step in steps} == {1} and steps[::2] != steps[1::2]


def test_ftpo_balance_thins_the_rows_that_are_trained(build):
    rejected = [20] * 64 + [21] * 4 + [22] * 4
    rows = [row | {"rejected_token_id": r} for row, r in zip(nested(72, 1), rejected, strict=True)]
    data = build("ftpo", rows, "--batch-size 99", balance=0.5)
    assert Counter(int(e.sequences[0].ids[-1]) for e in data.batch(0)) == {20: 16, 21: 4, 22: 4}
    assert data.counts["data"]["read"] == 72


@pytest.mark.parametrize("seed", range(10))
def test_windows_lose_no_target_and_cut_no_short_document(build, seed):
    random, encode = np.random.default_rng(seed), make_tokenizer().encode
    documents = ["".join(random.choice(list("zqx"), n)) for n in random.integers(1, 30, 12)]
    length = int(random.integers(2, 20))
    data = build("seq", [{"text": text} for text in [*documents, " "]], f"--max-length {length}")
    pieces = [[s.ids.tolist() for s in window.sequences] for window in data.train]
    every = [encode(text) + [1] for text in documents]
    assert sum(pieces, []) == [
        ids[i : i + length + 1] for ids in every for i in range(0, len(ids) - 1, length)
    ]
    assert all(pieces) and data.counts["data"]["dropped"] == {"the text is empty": 1}


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_text_file_read_in_pieces_has_the_tokens_of_the_whole(
    sentencepiece, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("lib.data.corpus.CHUNK", 50)
    tokenizer, text = (
        make_tokenizer(sentencepiece=sentencepiece),
        (ROOT / "examples/seq.txt").read_text(),
    )
    (tmp_path / "a.TXT").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    config = make_config("seq", tiny, tmp_path / "a.TXT")
    source = corpus.read(Source(config.data, []), tokenizer, 64)
    assert source.examples.tokens.tolist() == tokenizer.encode(text) + [1]


def test_the_cache_follows_the_data_and_the_tokenizer(tmp_path, capsys):
    folder, path, tokenizer = make_model(tmp_path / "model"), tmp_path / "a.txt", make_tokenizer()

    def tokens():
        found = read_corpus(make_config("seq", folder, path)).source.examples.tokens.tolist()
        return found, "tokenising" in capsys.readouterr().out

    path.write_text("zq")
    assert [tokens()[1], tokens()[1]] == [True, False]
    path.write_text("qz")
    assert tokens() == (tokenizer.encode("qz") + [1], True)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"]["q"] = 150_000
    spec["model"]["merges"] = [pair for pair in spec["model"]["merges"] if "q" not in pair]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    assert tokens()[0][0] == 150_000


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "summary.json"])
def test_a_damaged_cache_is_rebuilt(build, name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build("seq", [{"text": "zq"}])
    (path,) = tmp_path.glob(f"plaintune/*/{name}")
    path.write_bytes(bytes(path.stat().st_size))
    assert texts(build("seq", [{"text": "zq"}])) == [["z⟦q</s>⟧"]]


@pytest.mark.parametrize(
    "script, row, digest, longest",
    [
        ("sft", {"prompt": "z", "completion": "q"}, "8ee63dd7a0e3b847", 3),
        ("dpo", {"prompt": "z", "chosen": "q", "rejected": "x"}, "f77c55cf803f26a9", 6),
        (
            "ftpo",
            {"prompt_ids": [5, 6], "rejected_token_id": 7, "chosen_ids": [8, 9]},
            "e5fde1f8ef839167",
            3,
        ),
        ("distill", {"prompt": "z", "Answer": [1, "é"]}, "1ea7a0e853bf0499", 10),
        ("seq", {"text": "zq"}, "b810457db34209a4", 3),
    ],
)
def test_the_digests_that_version_0_1_stored(build, script, row, digest, longest):
    data = build(script, [row], "" if script in ("seq", "ftpo") else "--raw")
    assert (data.digest[-16:], data.longest) == (digest, longest)


def test_the_source_digest_follows_the_files_and_not_their_reading(build):
    row = {"prompt": "z", "completion": "q"}
    first, raw, other = build("sft", [row]), build("sft", [row], "--raw"), build("sft", [row] * 2)
    assert first.digest != raw.digest
    assert first.source_digest == raw.source_digest != other.source_digest


def test_a_fraction_of_an_epoch_is_counted_exactly(build):
    rows = [{"prompt": "z", "completion": "q"}] * 100
    assert build("sft", rows, "--batch-size 1 --epochs 1.1").steps == 110


def test_a_cut_ftpo_context_keeps_its_bos(build):
    row = {"prompt_ids": [0, 5, 6, 7, 8], "rejected_token_id": 9, "chosen_ids": [10]}
    (sequence,) = build("ftpo", [row], "--max-length 3").train[0].sequences
    assert (sequence.ids.tolist(), sequence.count) == ([0, 7, 8, 9], 1)
