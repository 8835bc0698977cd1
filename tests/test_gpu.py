"""What only a real GPU can show: the compiled bfloat16 kernels, waits, and memory in use."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import ROOT, load_model, make_model
from test_models import PADDED, TREE, build, our_logp, own_logp

from lib.batching import micro_batches
from lib.data import Example, continued
from lib.model import DDP_OPTIONS, Policy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDE = dict(hidden_size=128, head_dim=32, initializer_range=0.05)  # FlexAttention's least is 16


def assert_near_float32_eager(model, folder):
    stock = load_model(folder, attn_implementation="eager").cuda()
    ours, theirs = our_logp(model), own_logp(stock)
    assert (ours - theirs).abs().mean() < 0.02
    (ours.mean() + theirs.mean()).backward()
    a, b = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (model.model, stock))
    assert (a - b).norm() < 0.05 * b.norm()


@pytest.mark.parametrize(
    "family, checkpointing", [("qwen3", False), ("gemma3_text", True), ("lfm2", False)]
)
def test_compiled_bfloat16_agrees_with_float32_eager(family, checkpointing, tmp_path):
    folder = make_model(tmp_path, family, **(TREE | PADDED)[family] | WIDE)
    model = build(folder, "--dtype bfloat16", compile=True, checkpointing=checkpointing)
    assert family in PADDED or model.layout.tree.flex_options is not None
    assert_near_float32_eager(model, folder)


@pytest.mark.parametrize(
    "head_size", [8, 512]
)  # too small for FlexAttention; too large as it comes
def test_an_awkward_head_size_falls_back(head_size, tmp_path):
    folder = make_model(tmp_path, "qwen3", **WIDE | {"head_dim": head_size})
    model = build(folder, "--dtype bfloat16")
    assert model.layout.tree.fallback or head_size == 512
    assert_near_float32_eager(model, folder)


def test_varied_lengths_stop_recompiling_and_never_wait_for_the_gpu(tmp_path):
    model = build(make_model(tmp_path, "qwen3", **WIDE), "--dtype bfloat16", compile=True)
    random = np.random.default_rng(0)

    def step():
        lengths = random.integers(100, 500, random.integers(3, 9))
        rows = [Example([continued([5], random.integers(4, 400, n))]) for n in lengths]
        for batch in micro_batches(rows, model.layout):
            Policy(model).logp(batch).sum().backward()

    for _ in range(3):
        step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(20):
                step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad.isfinite().all() for weight in model.trainable().values())


def train(script, data, flags, tmp_path):
    """On every GPU of the machine."""
    model, out = make_model(tmp_path / "model", "qwen3", **WIDE), tmp_path / "out"
    command = f"-m torch.distributed.run --standalone --nproc-per-node gpu {ROOT}/train_{script}.py"
    command += f" --model {model} --data {ROOT}/examples/{data}.jsonl --output-dir {out} {flags}"
    subprocess.run([sys.executable, *command.split()], check=True, timeout=500)
    assert load_model(out)
    return [json.loads(line) for line in (out / "metrics.jsonl").open()]


@pytest.mark.parametrize(
    "flags", ["--compile on", "--lora --gradient-checkpointing --shard", "--lora --load-in-4bit"]
)
def test_dpo_learns(flags, tmp_path):
    if "4bit" in flags and not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    first, *_, last = train("dpo", "dpo", f"--lr 1e-3 --epochs 4 --save-every 5 {flags}", tmp_path)
    assert first["loss"] == pytest.approx(np.log(2), abs=0.01) and last["loss"] < 0.5


def test_grpo_learns(tmp_path):
    flags = f"--reward {ROOT}/tests/rewards.py:vowels --max-new-tokens 4 --max-steps 25 --lr 0.002"
    first, *_, last = train("ppo", "questions", flags, tmp_path)
    assert abs(first["kl"]) < 0.01 and last["reward"] > 2 * first["reward"]


def test_ddp_over_nccl_accumulates_and_holds_each_gradient_once(tmp_path):
    folder = make_model(tmp_path, "qwen3", **WIDE)
    model = build(folder, "--dtype bfloat16 --attention tiles")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        ddp = torch.nn.parallel.DistributedDataParallel(model, **DDP_OPTIONS)
        gradients = [weight.grad for weight in model.trainable().values()]
        with ddp.no_sync():
            our_logp(model, Policy(ddp)).mean().backward()
        once = [gradient.clone() for gradient in gradients]
        our_logp(model, Policy(ddp)).mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    gradients = [weight.grad for weight in model.trainable().values()]
    assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == 1
    assert all((a - 2 * b).norm() < 0.02 * b.norm() for a, b in zip(gradients, once, strict=True))
