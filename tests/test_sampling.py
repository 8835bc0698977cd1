"""Sampling, and the two trainers built on it."""

import gc
import json
import weakref

import numpy as np
import plain
import pytest
import torch
from helpers import ROOT, assistant, load_model, make_config, make_model, run, user, write_rows
from test_models import TREE

from lib.config import Plan
from lib.model import prepack_
from lib.run import build_frozen, build_model
from lib.sampling import Sampler, filters

REWARDS = f"--reward {ROOT}/tests/rewards.py"
QUESTIONS = ROOT / "examples/questions.jsonl"


def make_sampler(folder, flags="", stops=(3,), editor=None):
    config = make_config("chat", folder, flags=f"--max-new-tokens 6 --temperature 1 {flags}")
    model = build_frozen(str(folder), config, Plan())
    return Sampler(model, config, list(stops), filters(config), editor)


def sampler(folder, flags=""):
    return lambda prompts, stops=(3,): [r.ids for r in make_sampler(folder, flags, stops)(prompts)]


@pytest.mark.parametrize("family", [*TREE, "adapter", "hybrid"])
def test_logits_equal_the_stock_models_as_replies_finish_and_rewind(family, request, tmp_path):
    folder = (
        make_model(tmp_path, family, **TREE[family])
        if family in TREE
        else request.getfixturevalue(family)
    )
    stock, seen, rewinds = load_model(folder, attn_implementation="eager"), [], {1: 0, 3: 2, 4: 30}

    def editor(reply, logits):
        seen.append(([*reply.prompt, *reply.ids[:-1]], logits))
        if reply.number in rewinds and len(reply.ids) == rewinds[reply.number] + 4:
            reply.rewind(rewinds.pop(reply.number))
        elif len(reply.ids) == [1, 9, 3, 12, 99, 7][reply.number]:
            reply.ids[-1] = 3
        elif reply.ids[-1] in (1, 3):
            reply.ids[-1] = 7

    prompts = [np.arange(5, 45)] * 3 + [np.array([9]), np.r_[5:20, 3:6], np.arange(5, 45)]
    replies = make_sampler(folder, "--max-new-tokens 36", editor=editor)(prompts)
    assert [len(reply.ids) for reply in replies] == [1, 9, 3, 12, 36, 7] and not rewinds
    assert [reply.truncated for reply in replies] == [False] * 4 + [True, False]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in seen], batch_first=True)
    expected = stock(input_ids=ids).logits[range(len(seen)), [len(ids) - 1 for ids, _ in seen]]
    ours = torch.stack([logits for _, logits in seen]).cpu()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("flags", ["--top-k 3", "--top-p 0.05", "--min-p 0.6"])
def test_each_filter_keeps_just_its_tokens(flags, tiny):
    prompt = np.arange(5, 12)
    p, order = (
        load_model(tiny)(torch.tensor(prompt[None])).logits[0, -1].softmax(-1).sort(descending=True)
    )
    kept = {
        "--top-k": 3,
        "--top-p": (p.cumsum(0) < 0.05).sum() + 1,
        "--min-p": (p >= 0.6 * p[0]).sum(),
    }
    drawn = sampler(tiny, f"{flags} --max-new-tokens 1")([prompt] * 500)
    assert {ids[0] for ids in drawn} == set(order[: kept[flags.split()[0]]].tolist())


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_greedy_replies_equal_unbatched_ones_and_keep_their_stop(model, request):
    folder, prompts = request.getfixturevalue(model), [np.arange(5, n) for n in (7, 30, 12)]
    stock, expected = load_model(folder), []
    for prompt in prompts:
        ids = prompt.tolist()
        for _ in range(6):
            ids.append(stock(torch.tensor([ids])).logits[0, -1].argmax().item())
        expected.append(ids[len(prompt) :])
    greedy = sampler(folder, "--temperature 0")
    assert greedy(prompts) == expected
    assert greedy(prompts, [expected[1][0]])[1] == expected[1][:1]


def test_samples_follow_the_model_whatever_the_batch_or_its_own_settings(tmp_path):
    folder, prompt = make_model(tmp_path), np.arange(5, 12)
    (folder / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 1, "repetition_penalty": 5.0}'
    )
    drawn = sampler(folder, "--max-new-tokens 1 --temperature 0.3 --sample-batch 4000")(
        [prompt] * 4000
    )
    wanted = (load_model(folder)(torch.tensor(prompt[None])).logits[0, -1] / 0.3).softmax(-1)
    assert (torch.tensor(drawn)[:, 0].bincount(minlength=400) / 4000 - wanted).abs().max() < 0.02
    assert (
        sampler(folder, "--sample-batch 2")([prompt] * 5)
        == sampler(folder)([prompt] * 5)
        != sampler(folder, "--seed 1")([prompt] * 5)
    )


@pytest.mark.parametrize("advantage", ["group", "gae"])
def test_ppo_raises_the_reward_on_unseen_prompts(advantage, tiny, tmp_path):
    flags = f"{REWARDS}:vowels --advantage {advantage} --max-new-tokens 4 --max-steps 25"
    flags += " --lr 0.005 --eval-fraction 0.2"
    result = run("ppo", tiny, QUESTIONS, tmp_path / "out", flags)
    before = json.loads((result.folder / "run.json").read_text())["before_training"]
    first, last = result.metrics[0], result.metrics[-1]
    assert last["eval_reward"] > 2 * before["eval_reward"]
    assert first["kl"] == pytest.approx(0, abs=1e-6) and last["kl"] > 0
    assert first["entropy"] > 5 and max(line["clip_fraction"] for line in result.metrics) > 0
    assert load_model(result.folder)


@pytest.mark.parametrize(
    "script, flags",
    [
        ("ppo", f"{REWARDS}:vowels --advantage gae --group-size 2 --entropy-weight 0.1"),
        ("ppo", f"{REWARDS}:vowels --group-size 3 --lora --lora-r 2"),
        ("distill", "--teacher dynamic --divergence js"),
        ("distill", "--teacher-model OTHER --divergence reverse"),
    ],
)
def test_sampling_trainers_do_not_depend_on_ranks(script, flags, tiny, hybrid, tmp_path):
    flags = (
        flags.replace("OTHER", str(hybrid))
        + " --max-new-tokens 5 --max-steps 2 --batch-size 2 --lr 1e-4 "
    )
    one, *others = (
        run(script, tiny, ROOT / "examples/distill.jsonl", tmp_path / str(size), flags + more, size)
        for size, more in [(1, ""), (2, "--micro-tokens 1 --sample-batch 1"), (3, "--shard")]
    )
    for other in others:
        for ours, theirs in zip(one.metrics, other.metrics, strict=True):
            assert ours["grad_norm"] > 0
            assert ours | {"tokens_per_s": 0} == pytest.approx(
                theirs | {"tokens_per_s": 0}, rel=2e-3, abs=1e-5
            )


@pytest.mark.parametrize(
    "name, cause", [("raises", "ZeroDivisionError"), ("infinite", "returned 'inf'")]
)
def test_a_bad_reward_names_its_row(name, cause, tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Salt?"}, {"prompt": "Mud?"}])
    flags = f"{REWARDS}:{name} --max-new-tokens 2"
    output = run("ppo", tiny, data, tmp_path / "out", flags, 2, ok=False).output
    (error,) = [line for line in output.splitlines() if line.startswith("error: ")]
    assert "a.jsonl, line 2" in error and cause in error and "on the reply '" in error
    assert ("rewards.py" in output) == (name == "raises")  # its traceback


def test_distillation_equals_the_plain_divergence(tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Mud?", "hint": "Be brief."}])
    (logged,) = run(
        "distill", tiny, data, tmp_path / "out", "--temperature 0 --max-new-tokens 4"
    ).metrics
    model, divergences = load_model(tiny), []
    chats = [
        plain.TOKENIZER.apply_chat_template([user(t)], add_generation_prompt=True)["input_ids"]
        for t in ("Mud?", "Mud?\n\nBe brief.")
    ]
    for _ in range(4):
        q, p = (model(torch.tensor([ids])).logits[0, -1].softmax(-1) for ids in chats)
        divergences.append((p * (p / q).log()).sum().item())
        chats = [[*ids, q.argmax().item()] for ids in chats]
    assert logged["loss"] == pytest.approx(np.mean(divergences), rel=1e-3)


@pytest.mark.parametrize("teacher", ["fixed", "ema", "snapshot"])
def test_a_distilled_hint_is_followed_unasked(teacher, tiny, tmp_path):
    chats = [
        {"prompt": f"Say {i}" + "\n\nZZZ" * (i % 2), "completion": "yes" if i % 2 else "no"}
        for i in range(32)
    ]
    model = run(
        "sft",
        tiny,
        write_rows(tmp_path / "a.jsonl", chats),
        tmp_path / "sft",
        "--max-steps 60 --lr 0.01",
    ).folder
    data = write_rows(
        tmp_path / "b.jsonl", [{"prompt": f"Say {i}", "hint": "ZZZ"} for i in range(32)]
    )
    flags = f"--teacher {teacher} --snapshot-every 15 --max-steps 25 --lr 0.003 --max-new-tokens 4"
    student = run("distill", model, data, tmp_path / "out", flags).folder
    prompt = plain.TOKENIZER.apply_chat_template(
        [user("Say 40")], add_generation_prompt=True, return_tensors="pt"
    )
    said = [
        plain.TOKENIZER.decode(load_model(m).generate(**prompt, max_new_tokens=5)[0])
        for m in (model, student)
    ]
    assert said[0].endswith("no<|im_end|>") and said[1].endswith("yes<|im_end|>")


def test_a_reward_may_be_async_and_in_parts_and_its_samples_are_saved(tiny, tmp_path):
    flags = f"{REWARDS}:judged --max-new-tokens 90 --max-steps 2 --batch-size 2"
    result = run("ppo", tiny, QUESTIONS, tmp_path / "out", flags)
    samples = [json.loads(line) for line in (result.folder / "samples.jsonl").open()]
    assert [sample["step"] for sample in samples] == [1] * 16 + [2] * 16
    for sample in samples:
        assert sample["reward"] == len(sample["reply"]) - 1.5 * sample["truncated"]
        assert sample["prompt"] in QUESTIONS.read_text() and "<|im_end|>" not in sample["reply"]
    assert any("<|im_start|>" in sample["reply"] for sample in samples)  # the reply as written
    cut = np.mean([sample["truncated"] for sample in samples[:16]])
    first = result.metrics[0]
    assert 0 < cut < 1 and (first["truncated_fraction"], first["reward_cut"]) == (cut, -1.5 * cut)
    assert "sample (reward" in result.output and "no signal" not in result.output


def test_tied_groups_are_reported_and_cost_no_pass_or_teacher(tiny, tmp_path):
    flags = f"{REWARDS}:tied --max-new-tokens 3 --max-steps 2 --kl-weight 0 --save-every 2"
    result = run("ppo", tiny, QUESTIONS, tmp_path / "out", flags)
    assert "no signal" in result.output and not list(result.folder.rglob("teacher*"))
    assert [(m["reward"], m["tied_fraction"], m["tokens"]) for m in result.metrics] == [
        (1, 1, 0)
    ] * 2


def test_a_dry_run_tries_the_reward_and_a_second_reward_is_refused(tiny, tmp_path):
    flags = f"{REWARDS}:vowels --dry-run"
    assert "earns {'reward': 0.0}" in run("ppo", tiny, QUESTIONS, tmp_path, flags).output
    assert (
        "dict" in run("ppo", tiny, QUESTIONS, tmp_path, f"{flags} {REWARDS}:tied", ok=False).error
    )


def test_chat_keeps_the_conversation_until_an_empty_line(adapter, tmp_path):
    typing = "import io, sys; sys.stdin = io.StringIO('Mud?\\nWhy?\\n\\nWhy?\\n')"
    output = run("chat", adapter, None, tmp_path, "--max-new-tokens 5", prelude=typing).output
    stock = load_model(adapter)

    def reply(*messages):
        inputs = plain.TOKENIZER.apply_chat_template(
            list(messages), add_generation_prompt=True, return_tensors="pt"
        )
        ids = stock.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        return plain.TOKENIZER.decode(ids)

    first = reply(user("Mud?"))
    replies = [first, reply(user("Mud?"), assistant(first), user("Why?")), reply(user("Why?"))]
    assert output.endswith("".join(f"{text}\n" for text in replies)) and len(set(replies)) > 1


def test_plot_draws_runs_and_names_what_it_lacks(tiny, tmp_path):
    pytest.importorskip("matplotlib")
    out = run(
        "sft", tiny, ROOT / "examples/sft.jsonl", tmp_path / "out", "--eval-fraction 0.2"
    ).folder
    run("plot", None, None, tmp_path, f"{out} {out}")
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (
        "token_accuracy" in run("plot", None, None, tmp_path, f"{out} --metrics kl", ok=False).error
    )
    assert "cannot read" in run("plot", None, None, tmp_path, str(tmp_path), ok=False).error


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.backends.mkldnn.is_available(), reason="needs oneDNN"
)
def test_prepacked_layers_give_the_plain_product_or_stay_as_they_were(monkeypatch):
    packed, unpacked, x = torch.nn.Linear(24, 40), torch.nn.Linear(24, 40), torch.randn(3, 1, 24)
    with torch.no_grad():
        prepack_(packed)
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
        prepack_(unpacked)
        for layer in (packed, unpacked):
            torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert "forward" in vars(packed) and "forward" not in vars(unpacked)


@pytest.mark.parametrize("flags", ["", "--lora", "--lora --lora-last-layers 1"])
def test_a_sampling_copy_is_freed_without_the_garbage_collector(flags, tmp_path):
    model = build_model(make_config("dpo", make_model(tmp_path), flags=flags), Plan(), ())
    gc.disable()
    try:
        layers = [weakref.ref(layer) for layer in model.sampling_copy().modules()]
        assert not [type(layer()) for layer in layers if layer() is not None]
    finally:
        gc.enable()
