"""The memory plan fits its card, and says so early when nothing would."""

import re

import pytest
from fake_memory import MODELS, make_plan, on_cards, rehearse, write_config
from helpers import ROOT, make_config, make_model, run, write_rows

from lib.batching import micro_batches
from lib.data import read_ftpo_rows
from lib.errors import UserError
from lib.run import build_model, memory, plan_memory

QLORA = "--lora --load-in-4bit"
RUNS = [  # the script, the model, the card, the flags, and the number of GPUs
    ("sft", "Qwen3-0.6B", 24, "", 1),
    ("dpo", "Qwen3-0.6B", 24, "", 2),
    ("ftpo", "Qwen3-0.6B", 24, "", 1),
    ("distill", "Qwen3-0.6B", 24, "--divergence js", 1),
    ("dpo", "Qwen3-8B", 24, "--lora", 1),
    ("dpo", "Qwen3-8B", 80, "--shard", 8),
    ("dpo", "Qwen3-8B", 16, QLORA, 1),
    ("dpo", "Qwen3-14B", 24, QLORA, 1),
    ("dpo", "Qwen3-1.7B", 16, "--lora --dtype float32", 1),
    ("dpo", "Qwen3-1.7B", 80, "--attention padded --teacher ema", 2),
    ("sft", "Llama-3.2-1B", 24, "--lora --attention tiles", 1),
    ("dpo", "Gemma-3-1B", 80, "", 1),
    ("sft", "Gemma-3-4B", 80, "--lora", 1),
    ("distill", "Gemma-2-2B", 24, "--lora --attention padded", 1),  # it caps its logits
    ("sft", "OLMoE-1B-7B", 24, "--lora --lora-r 8", 1),
]


def assert_fills_its_card(plan, peak):
    print(f"{plan}: {peak:.1%} of the card")
    assert peak < 0.88
    assert peak > 0.5 or plan.micro_tokens == memory.TOKENS[-1]


@pytest.mark.slow
@pytest.mark.parametrize("script, model, card, flags, gpus", RUNS)
def test_a_plan_fills_its_card(script, model, card, flags, gpus, tmp_path):
    assert_fills_its_card(*rehearse(script, write_config(tmp_path, model), card, flags, gpus))


@pytest.mark.slow
def test_a_plan_counts_a_new_stop_token(tmp_path):
    """To train its embedding, peft copies the whole matrix."""
    folder = write_config(tmp_path, "Qwen3-4B")
    assert_fills_its_card(*rehearse("sft", folder, 80, "--lora", stops=[77]))


@pytest.mark.slow
def test_a_plan_counts_another_teacher(tmp_path):
    student, teacher = write_config(tmp_path, "Qwen3-0.6B"), write_config(tmp_path, "Qwen3-4B")
    assert_fills_its_card(*rehearse("distill", student, 24, f"--lora --teacher-model {teacher}"))


@pytest.mark.slow
def test_a_run_that_only_just_fits_does_fit(tmp_path, capsys):
    folder = write_config(tmp_path, "Qwen3-0.6B")
    assert verdict(folder, 16, "--dtype float32", capsys) == "only just"
    assert 0.88 < rehearse("dpo", folder, 16, "--dtype float32")[1] < 0.92


def verdict(folder, card, flags, capsys):
    try:
        with on_cards(card):
            make_plan("dpo", folder, flags)
    except UserError as error:
        assert "does not fit" in str(error)
        return "refused"
    return "only just" if "only just fits" in capsys.readouterr().out else "fits"


def test_the_table_of_cards_names_the_largest_model_that_fits(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("lib.run.flags.find_spec", lambda name: True)  # plans need no bitsandbytes
    page = (ROOT / "docs/memory.md").read_text()
    rows = re.findall(r"^\| (\d+) GB([^|]*)\|(.*)\|$", page, re.MULTILINE)
    assert len(rows) == 4
    sizes = [name for name in MODELS if name.startswith("Qwen3")]
    for card, note, cells in rows:
        dtype = "float32" if "float32" in note else "bfloat16"
        for cell, flags in zip(cells.split("|"), ["", "--lora", QLORA], strict=True):
            last = -1 if "none" in cell else sizes.index(f"Qwen3-{cell.strip()}")
            for i in range(max(0, last), min(last + 2, len(sizes))):  # it, and the next size up
                folder = write_config(tmp_path, sizes[i])
                found = verdict(folder, int(card), f"{flags} --dtype {dtype}", capsys)
                assert (found == "fits") == (i == last), (card, dtype, flags, sizes[i])


def test_a_large_card_gets_large_chunks_of_logits(tmp_path):
    with on_cards(80):
        *_, plan = make_plan("dpo", write_config(tmp_path, "Qwen3-1.7B"))
    assert plan.head_logits // 151936 > 1000 and not plan.checkpointing


def test_a_run_that_cannot_fit_is_refused_before_any_weights_load(tiny, tmp_path):
    prelude = """
from lib import load
from lib.run import memory
memory.gpu_memory = lambda: 2**20
del load.pretrained
"""
    data = ROOT / "examples/dpo.jsonl"
    result = run("dpo", tiny, data, tmp_path / "out", ok=False, prelude=prelude)
    assert "does not fit" in result.error


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, flags, advice",
    [
        ("Qwen3-1.7B", "", "use --lora, or --shard on"),
        ("Qwen3-4B", "--lora --max-length 16384", "--max-length"),
    ],
)
def test_the_flags_that_a_refusal_names_do_fit(model, flags, advice, tmp_path):
    folder = write_config(tmp_path, model)
    with on_cards(16), pytest.raises(UserError, match=advice) as refusal:
        make_plan("dpo", folder, flags)
    for remedy in str(refusal.value).partition("; use ")[2].split(", or "):
        more, _, gpus = remedy.removesuffix(" GPUs").partition(" on ")
        assert rehearse("dpo", folder, 16, f"{flags} {more}", int(gpus or 1))[1] < 0.88, remedy


def test_a_refusal_suggests_4_bits_if_lora_is_not_enough(tmp_path):
    with on_cards(24), pytest.raises(UserError, match=f"use {QLORA}"):
        make_plan("dpo", write_config(tmp_path, "Qwen3-14B"))


def test_repeated_contexts_stay_within_the_budget_for_logits(tmp_path):
    """They share all their tokens in the tree, but each has logits of its own."""
    folder = make_model(tmp_path / "model", vocab_size=2**15)
    row = {
        "context_with_chat_template": "Mud is",
        "rejected_decoded": " a",
        "multi_chosen_decoded": [" t"],
    }
    data = write_rows(tmp_path / "rows.jsonl", [row] * 3000)
    config = make_config("ftpo", folder, data, flags="--batch-size 3000")
    data = read_ftpo_rows(config, config.balance)
    plan = plan_memory(config, data, teacher="fixed", logits="whole")
    batches = micro_batches(data.batch(0), build_model(config, plan).layout)
    counts = [len(batch.targets) for batch in batches]
    assert sum(counts) == 3000
    assert plan.head_logits / 2 < max(counts) * 2**15 <= plan.head_logits


# After each micro-batch, prints how many storages have held a gradient so far.
WATCH_GRADIENTS = """
from torch.nn.parallel import DistributedDataParallel as DDP
import torch
real_forward, real_backward, storages = DDP.forward, torch.Tensor.backward, set()
def forward(self, *arguments):
    global ddp
    ddp = self
    return real_forward(self, *arguments)
def backward(loss):
    real_backward(loss)
    storages.update(weight.grad.untyped_storage() for weight in ddp.module.trainable().values())
    print(f"storages: {len(storages)} synchronised: {ddp.require_backward_grad_sync}")
DDP.forward, torch.Tensor.backward = forward, backward
"""


def test_ddp_holds_each_gradient_once(tiny, tmp_path):
    """This model's gradients fit in one bucket, so they must all lie in one storage, for good."""
    data, out = ROOT / "examples/dpo.jsonl", tmp_path / "out"
    for steps in (2, 4):
        flags = f"--max-steps {steps} --micro-tokens 64 --batch-size 4 --save-every 2 --resume"
        output = run("dpo", tiny, data, out, flags, size=2, prelude=WATCH_GRADIENTS).output
        seen = set(re.findall(r"storages: (\d+) synchronised: (True|False)", output))
        assert seen == {("1", "False"), ("1", "True")}
    assert "resuming after step 2" in output
