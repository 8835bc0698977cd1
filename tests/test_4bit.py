"""LoRA on a base that is held in 4 bits (QLoRA)."""

import math

import plain
import pytest
import torch
import transformers
from helpers import (
    assistant,
    at_step,
    load_model,
    make_model,
    make_tokenizer,
    run,
    user,
    write_rows,
)
from test_export import train_and_save
from test_loading import (
    amend,
    assert_same_logits,
    logits,
    make_adapter,
    refusal,
    trainable,
)

from lib import load

pytest.importorskip("bitsandbytes")

QLORA = "--load-in-4bit --lora --lora-r 4 --lora-alpha 8"
PAIRS = [
    {"prompt": "Mud?", "chosen": "It settles.", "rejected": "No."},
    {"prompt": "And the tide?", "chosen": "It turns.", "rejected": "It stays where it is."},
]


def plain_4bit(folder):
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = load_model(folder, quantization_config=quantization, device_map={"": "cpu"})
    return model.train()  # in eval mode, some CPUs get a kernel that is for inference only


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=128)


@pytest.fixture(scope="module")
def published(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    plain_4bit(base).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "pairs.jsonl", PAIRS)


def test_a_model_is_quantised_as_it_loads_or_is_published_so(base, published):
    expected = plain_4bit(base)
    assert (logits(expected) - logits(load_model(base))).abs().max() > 0.01
    assert_same_logits(load.frozen(str(base), dtype=torch.float32, load_in_4bit=True), expected)
    assert_same_logits(trainable(str(published), lora=load.Lora(r=2)), expected)


def test_an_adapter_may_name_a_4_bit_base(published, tmp_path):
    saved = make_adapter(tmp_path / "adapter", load_model(published), ["q_proj"]).train()
    assert_same_logits(trainable(str(tmp_path / "adapter"), lora=load.Lora()), saved)
    message = refusal(tmp_path / "adapter")
    assert "--lora" in message and str(published) in message


def test_a_config_that_only_claims_4_bits_is_refused(tmp_path):
    claim = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    amend(make_model(tmp_path) / "config.json", quantization_config=claim)
    assert "4 bits" in refusal(tmp_path, lora=load.Lora())


def test_a_missing_bitsandbytes_gets_one_line(base, pairs, tmp_path):
    prelude = """
import sys, transformers
sys.modules["bitsandbytes"] = None
transformers.utils.is_bitsandbytes_available.cache_clear()
"""
    result = run("dpo", base, pairs, tmp_path / "out", QLORA, ok=False, prelude=prelude)
    assert "bitsandbytes" in result.error


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_adapter_is_merged_unasked_onto_the_4_bit_values(family, tmp_path):
    source = make_model(tmp_path / "base", family)
    trained = train_and_save(source, tmp_path / "out", lora=True, load_in_4bit=True)
    assert_same_logits(load_model(tmp_path / "out"), trained)


@pytest.mark.parametrize("merge", [False, True])
def test_saving_from_a_published_4_bit_base(merge, published, tmp_path):
    trained = train_and_save(published, tmp_path, lora=True, merge=merge)
    assert (tmp_path / "config.json").exists() == merge
    assert_same_logits(load_model(tmp_path).train(), trained)


def test_the_inference_only_cpu_kernel_is_never_used(base, monkeypatch):
    expected = plain_4bit(base)
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert_same_logits(trainable(str(base), lora=load.Lora(r=2), load_in_4bit=True), expected)


def test_dpo_starts_at_ln_2_learns_and_is_the_same_on_two_ranks(base, pairs, tmp_path):
    flags = f"{QLORA} --max-steps 6 --lr 0.01 --batch-size 2"
    one = run("dpo", base, pairs, tmp_path / "one", flags)
    two = run("dpo", base, pairs, tmp_path / "two", f"{flags} --gradient-checkpointing", size=2)
    losses = [step["loss"] for step in one.metrics]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[-1] < 0.3
    assert [step["loss"] for step in two.metrics] == pytest.approx(losses, rel=1e-3)


def test_a_killed_run_resumes_exactly(base, pairs, tmp_path):
    flags = f"{QLORA} --max-steps 4 --lr 0.01 --save-every 2 --resume --dtype bfloat16"
    flags += " --teacher ema --ema-decay 0.5"
    whole = run("dpo", base, pairs, tmp_path / "whole", flags)
    kill = at_step(3, "os.kill(os.getpid(), signal.SIGKILL)")
    run("dpo", base, pairs, tmp_path / "out", flags, ok=False, prelude=kill)
    resumed = run("dpo", base, pairs, tmp_path / "out", flags)
    assert "after step 2" in resumed.output
    assert [step["loss"] for step in resumed.metrics] == [step["loss"] for step in whole.metrics]
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


def test_dpo_gradients_equal_plain_peft_and_bitsandbytes(base, pairs, tmp_path):
    model = make_adapter(tmp_path / "adapter", plain_4bit(base), "all-linear").train()
    flags = "--load-in-4bit --lora --max-steps 1 --batch-size 2 --max-grad-norm 0"
    (ours,) = run("dpo", tmp_path / "adapter", pairs, tmp_path / "out", flags).gradients
    tokenizer = make_tokenizer()

    def logp(prompt, reply):
        chat = [user(prompt), assistant(reply)]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids)
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[0, :-1]
        scores = model(input_ids=ids[None]).logits[0, start - 1 : -1]
        return -torch.nn.functional.cross_entropy(scores, ids[start:], reduction="sum")

    for pair in PAIRS:
        gap = logp(pair["prompt"], pair["chosen"]) - logp(pair["prompt"], pair["rejected"])
        loss = -torch.nn.functional.logsigmoid(0.1 * (gap - gap.detach()))
        (loss / len(PAIRS)).backward()
    theirs = [weight.grad for weight in model.parameters() if weight.requires_grad]
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("script", ["ftpo", "ppo"])
def test_ftpo_and_grpo_learn(script, base, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(prompt, reply, row): return len(reply)")
    data, flags = write_rows(tmp_path / "rows.jsonl", plain.rows("ftpo", 4)), ""
    if script == "ppo":
        data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Mud?"}])
        flags = f"--reward {tmp_path}/reward.py:reward --max-new-tokens 6 --group-size 4"
    flags += f" {QLORA} --max-steps 2 --batch-size 2 --lr 0.01"
    result = run(script, base, data, tmp_path / "out", flags)
    assert all(0 < step["grad_norm"] < math.inf for step in result.metrics)
    assert (logits(load_model(result.folder)) - logits(plain_4bit(base))).abs().max() > 0.01
