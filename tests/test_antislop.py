"""Ban lists, loops, profiles and backtracking; then mining, FTPO and the report, end to end."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import ROOT, assistant, load_model, make_config, make_tokenizer, run, user, write_rows

from lib.antislop import Backtracker, Ban, Sample, measure, read_ban_list
from lib.data import read_ftpo_rows
from lib.errors import UserError
from lib.sampling import Reply

TOKENIZER = make_tokenizer()
THREE = ["misty", "old oak", "vale"]


def read(tmp_path, text, name="ban.txt"):
    (tmp_path / name).write_bytes(text.encode())
    return read_ban_list(tmp_path / name)


@pytest.mark.parametrize(
    "text, entries",
    [
        ("\ufeffmisty\r\n\r\n old oak \r\nvale", THREE),
        ("misty, old oak, vale\n", THREE),
        ("misty; old oak; vale\n", THREE),
        ("忽然、仿若、悄然", ["忽然", "仿若", "悄然"]),
        ("slowly, so slowly", ["slowly, so slowly"]),
        ('"cafe\u0301"\t"3.1E+01"', ["café"]),
        ("misty, vale\n", ["misty", "vale"]),
        ("misty,\nold oak,\nvale,\n", THREE),
        ('"misty",\n"old oak",\n"vale"', THREE),
        ("misty\t31.5\t7\nold oak,0.5\nvale;1e-3", THREE),
        ('["misty", "old oak", "vale"]', THREE),
        ('[\n["misty"],\n["old oak", 0.03],\n["vale"]\n]', THREE),
        ('{"misty": 1, "old oak": 0.5, "vale": 2}', THREE),
        ("slowly, so slowly\n#\n*\n,\n", ["slowly, so slowly", "#", "*", ","]),
        ('"no, no, no"', ["no, no, no"]),
        ("no, no, no\nHowever,\n10,000\nvale", ["no, no, no", "However,", "10,000", "vale"]),
        ("misty, old oak\nvale, dale", [*THREE, "dale"]),
        ("- misty\n* old oak\nvale  # or dale", THREE),
        ('"(?i)so \\w{2,9}, so",\n"\\bvales?"', [r"(?i)so \w{2,9}, so", r"\bvales?"]),
        ("[Mm]ist{1,2}\nyes, (no|maybe), so\n", ["[Mm]ist{1,2}", "yes, (no|maybe), so"]),
    ],
)
def test_lists_are_read_as_published(text, entries, tmp_path):
    assert read(tmp_path, text) == entries


def test_a_spreadsheets_empty_cells_ban_nothing(tmp_path):
    assert read(tmp_path, "misty,0.5,\n,\nold oak,\nvale,2\n", "ban.csv") == THREE


@pytest.mark.parametrize(
    "text, cause",
    [
        (" \n", "is empty"),
        ("[]", "is empty"),
        ('["misty",]', "not valid JSON"),
        ('["misty", {"word": "vale"}]', "entry 2 must be"),
        ('[["misty", "vale"]]', "entry 1 must be"),
        ('{"words": ["misty"]}', "entry 1 must be"),
        ("misty\n(?i)so [a-\n", "line 2: fix the regular expression (?i)so [a-"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(text, cause, tmp_path):
    with pytest.raises(UserError, match=f"ban.*{re.escape(cause)}"):
        read(tmp_path, text, "ban.json" if text == "[]" else "ban.txt")


@pytest.mark.parametrize(
    "entries, marked",
    [
        (["Delve"], "<DELVE>, delved, undelve, _<delve>_, <Delve>’s"),
        (["a  testament to"], "<A testament\nto> it; a testament is to; the testament to"),
        (["couldn't"], "I <couldn’t>, I could"),
        (["held long breath"], "She <held a long breath>. He held. A long breath; held one breath"),
        (["long time"], "<long is the time>; long is it until the time; the <long time>"),
        (["[your name]", "<|end|>"], "an end to <[your name]>"),
        (["shivers? down", "hiss(ed)?"], "a <shiver down>, she <hissed>"),
        (["said eyes wide"], "he <said, his eyes wide>"),
        (["could stop think"], "I <couldn't stop to think>"),
        (["old", "old oak", "oak tree"], "an <old oak> tree"),
        (["—", "…", ", at last"], "still<—>too still<…> and<, at last>"),
        (["忽然", "mist"], "他<忽然>笑了<mist>雾"),
        (["ค่อย"], "เขา<ค่อย>เดิน"),
        ([r"(?i)not \w+ but", r"(?:x)?"], "It was <Not rain but> hail"),
        (["why?", "c++", "..."], "<Why?> <C++> is wh<...>"),
    ],
)
def test_what_an_entry_matches(entries, marked):
    text = re.sub("[<>]", "", marked)
    for hit in reversed(Ban(entries)(text)):
        text = f"{text[: hit.start]}<{text[hit.start : hit.end]}>{text[hit.end :]}"
    assert text == marked


def test_loops():
    unit, find = "the cat sat down, ", Ban([], loops=True)
    assert [(hit.start, hit.text) for hit in find("Now: " + unit * 4)] == [(23, unit.strip())]
    assert not find("Now: " + unit * 3) and not find("ha " * 19) and not find("-" * 99)
    assert [hit.start for hit in find("ha " * 20 + "and " + unit * 5)] == [3, 64 + len(unit)]


def test_a_profile_holds_habits_and_not_what_was_asked_for():
    reply = "The shimmering lanterns of the inventors had a deep hush, and bread. 忽然"
    samples = [Sample(f"{i}: an invention, a lantern", reply, []) for i in range(6)]
    samples += [Sample("One prompt", "kelp", [])] * 9
    human = ["Bread, in deep water or in a hush. 然 忽 " * 10]
    habits = measure.overused(samples, human, min_ratio=5)
    assert {habit.phrase for habit in habits} == {"shimmering", "deep hush", "忽然"}
    # 6 times in 6 * 16 + 9 words, against none in 120, with one added to each of the last two.
    assert habits[0] == ("shimmering", pytest.approx((6 / 105) / (1 / 121)), 6)
    assert len(Ban([habit.phrase for habit in habits])(reply)) == 3


def test_common_chosen_tokens_are_thinned(tiny, tmp_path):
    rows = [
        {
            "prompt_ids": [5, i],
            "rejected_token_id": 6,
            "chosen_ids": [7, *range(10 * i, 10 * i + 9)],
        }
        for i in range(1, 37)
    ]
    rows.append({"prompt_ids": [4], "rejected_token_id": 6, "chosen_ids": [7, 8]})
    config = make_config("ftpo", tiny, write_rows(tmp_path / "a.jsonl", rows))
    short, *chosen = (e.extra.ids for e in read_ftpo_rows(config, balance_chosen=0.5).train)
    assert short == [7, 8] and {len(ids) for ids in chosen} == {9}
    assert 1 <= sum(7 in ids for ids in chosen) <= 12  # 36 / sqrt(37) is 6


def token(text):
    (only,) = TOKENIZER.encode(text)
    return only


def backtrack(entries, ranking, length=8):
    """Decode greedily from a "model" that ranks the same tokens at every step."""
    logits = torch.full((400,), -99.0)
    logits[[token(text) for text in ranking]] = -torch.arange(len(ranking)) / 10
    editor = Backtracker(Ban(entries), TOKENIZER, temperature=0)
    reply = Reply(0, np.array([9]), [3], np.zeros(length, np.float32))
    while reply.is_running:
        reply.ids.append(logits.argmax().item())
        editor(reply, logits)
    return reply.text(TOKENIZER), editor.take_rows()


def test_alternatives_are_words_that_lead_to_no_hit():
    ranking = [" mill", ".", " pond", " tide", " the", " and", " water"]
    text, rows = backtrack(["mill", "pond", "tidewater", "thereafter", "andromeda"], ranking, 1)
    assert text == " the"
    assert [row["multi_chosen_decoded"] for row in rows] == [[" the", " and", " water"]]


def test_an_alternative_that_fails_is_no_longer_chosen():
    text, rows = backtrack(["mill mill", "pond mill"], [" mill", " pond", " water"])
    assert text.startswith(" water")
    assert [row["rejected_decoded"] for row in rows[:2]] == [" mill", " pond"]
    assert [row["multi_chosen_decoded"] for row in rows[:2]] == [[" water"], [" water"]]


def test_a_reply_with_no_way_out_ends():
    assert backtrack([r"\S"], [" mill", " pond"])[0] == ""


def test_a_word_is_not_judged_until_it_ends():
    assert backtrack(["s"], ["s", " pond"]) == ("s" * 8, [])


def test_the_comparison():
    before = [Sample(f"P{i}", "a misty vale" + " misty" * (i == 2), [1, 2, 3, i]) for i in range(5)]
    after = [Sample(f"P{i}", "a foggy vale" + " misty" * (i == 0), [1] * 8) for i in range(5)]
    report = " ".join(measure.comparison(before, after, Ban(["misty"]), [2.0, 2.01]).split())
    assert report.startswith("prompt: P2 before: a misty vale misty 6 hits in 20 tokens")
    assert "300.000 -> 25.000 -91.7%" in report and "2.000 -> 2.010 +0.5%" in report
    assert "bigrams 0.467 -> 0.067" in report  # 7 and 1, among 15 from each
    assert report.endswith("newly overused: foggy (5 times, 5x)")


@pytest.fixture(scope="module")
def sloppy(tiny, tmp_path_factory):
    """A model that overuses "misty" and sometimes loops, its prompts, and people's text."""
    folder = tmp_path_factory.mktemp("sloppy")
    replies = [f"It is {word} and {word}." for word in ("misty", "misty", "the pond", "water")]
    replies.append("So " + "on and " * 12)
    chats = [{"messages": [user(f"Say {i}"), assistant(replies[i % 5])]} for i in range(40)]
    data = write_rows(folder / "chats.jsonl", chats)
    model = run("sft", tiny, data, folder / "sft", "--max-steps 120 --lr 0.01").folder
    return model, data, ROOT / "examples/seq.txt"


def test_from_prompts_to_a_model_without_its_slop(sloppy, tmp_path):
    model, data, human = sloppy
    common = f"--human {human} --loops --max-new-tokens 40 --samples 2"

    def mine(name, size):
        flags = f"{common} --min-ratio 30 --min-chosen 2 --output {tmp_path / name}.jsonl"
        run("mine_ftpo", model, data, tmp_path, flags, size)
        return [json.loads(line) for line in (tmp_path / f"{name}.jsonl").open()]

    rows, profile = mine("rows", 1), tmp_path / "rows.report/ban.txt"
    assert rows == mine("two_ranks", 2)
    assert read_ban_list(profile) == ["misty"]
    assert 20 < sum(row["hit"] == "misty" for row in rows) < len(rows)
    for row in rows:
        context = row["context_with_chat_template"]
        assert TOKENIZER.decode(row["prompt_ids"]) == context
        assert not Ban(["misty"], loops=True)(context)
        assert row["rejected_token_id"] not in row["chosen_ids"] and len(row["chosen_ids"]) >= 2

    flags = "--lora --lora-targets all-linear --max-steps 200 --lr 0.002"
    trained = run("ftpo", model, tmp_path / "rows.jsonl", tmp_path / "ftpo", flags)
    ratios, tuned = [line["rejected_ratio"] for line in trained.metrics], trained.folder
    assert ratios[0] == pytest.approx(1) and "rejected_ratio reached" in trained.output
    assert np.mean(ratios[-5:]) <= 0.004 < np.mean(ratios[-10:-5])
    flags = f"{common} --ban {profile} --base {model} --seed 1 --report {tmp_path}/measured"
    output = run("mine_ftpo", tuned, data, tmp_path, flags).output
    assert (tmp_path / "measured/report.txt").read_text() in output
    hits, _, loss = np.array(re.findall(r"([\d.]+) -> *([\d.]+)", output), float)
    assert hits[1] < hits[0] / 10
    saved = [json.loads(line) for line in (tmp_path / "measured/base.jsonl").open()]
    assert len(saved) == 80 and saved[2]["prompt"] == "Say 1"

    windows = measure.text_windows([human.read_text()], TOKENIZER, 256)
    ids = torch.tensor(np.array([w.sequences[0].ids for w in windows]), dtype=torch.long)
    assert loss[0] == pytest.approx(load_model(model)(ids, labels=ids).loss.item(), abs=1e-3)


def test_measuring_needs_no_human_text_and_picks_its_own_number_of_samples(sloppy, tmp_path):
    model, data, _ = sloppy
    flags = f"--loops --base {model} --max-new-tokens 8 --report {tmp_path}/new"
    output = run("mine_ftpo", model, data, tmp_path, flags).output
    assert "+0.0%" in output and "loss on" not in output and "newly overused: nothing" in output
    assert len((tmp_path / "new/samples.jsonl").read_text().splitlines()) == 7 * 40


def test_mining_goes_on_in_rounds_until_it_has_enough_rows(sloppy, tmp_path):
    model, data, _ = sloppy
    (tmp_path / "ban.txt").write_text("misty")
    flags = f"--ban {tmp_path}/ban.txt --max-new-tokens 12 --min-chosen 1"
    run("mine_ftpo", model, data, tmp_path, f"{flags} --output {tmp_path}/rows.jsonl")
    rows = (tmp_path / "rows.jsonl").read_text().splitlines()
    replies = (tmp_path / "rows.report/backtracked.jsonl").read_text().splitlines()
    rounds, rest = divmod(len(replies), 7 * 40)
    assert rounds > 1 and not rest and replies[:280] != replies[280:560]
    assert len(rows) >= 700 or rounds == 4


def test_the_share_of_unseen_hits_is_estimated():
    random = np.random.default_rng(0)
    seen, further = (random.zipf(1.3, size).astype(str).tolist() for size in (3000, 30000))
    unseen = np.mean(~np.isin(further, seen))
    assert unseen > 0.1 and measure.unseen_share(seen) == pytest.approx(unseen, abs=0.02)


@pytest.mark.parametrize("rows, steps", [(2, 5), (100, 100), (500, 250)])
def test_few_rows_are_repeated_by_default(rows, steps, tiny, tmp_path):
    row = {"rejected_token_id": 6, "chosen_ids": [7]}
    data = write_rows(tmp_path / "a.jsonl", [row | {"prompt_ids": [5]}] * rows)
    assert read_ftpo_rows(make_config("ftpo", tiny, data, flags="--batch-size 2")).steps == steps


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("", "say what to look for"),
        ("--loops --output {data}", "exists already; pass another --output"),
        ("--loops --report {model}", "exists already; pass another --report"),
        ("--human {human} --base {model}", "give it the --ban or --loops"),
    ],
)
def test_bad_flags_are_refused_before_sampling(flags, cause, sloppy, tmp_path):
    model, data, human = sloppy
    flags = flags.format(model=model, data=data, human=human)
    assert cause in run("mine_ftpo", model, data, tmp_path, flags, ok=False).error


@pytest.mark.parametrize("flags, size", [("", 1), ("--shard", 2)])
def test_of_the_head_only_tokens_that_are_never_chosen_train(flags, size, tiny, tmp_path):
    rows = [
        {"prompt_ids": [5, 6], "rejected_token_id": 7, "chosen_ids": [8, 9]},
        {"prompt_ids": [6, 5], "rejected_token_id": 8, "chosen_ids": [10]},
    ]
    flags += " --max-steps 1 --lr 1e-4"
    trained = run("ftpo", tiny, write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a", flags, size)
    before, after = (load_model(path).lm_head.weight for path in (tiny, trained.folder))
    change = (after - before).abs().amax(1)
    assert change.nonzero().tolist() == [[7]]
    assert change[7].item() == pytest.approx(25 * 1e-4, rel=0.01)  # Adam's first step is its rate
