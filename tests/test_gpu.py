"""The compiled bfloat16 path against float32 eager attention. These need a GPU."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, load_model, make_args, make_model
from test_models import PADDED, TREE, our_logp, own_logp

from lib import examples, load
from lib.policy import Policy
from lib.tokens import Example, continued

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDE = dict(hidden_size=128, head_dim=32, initializer_range=0.05)  # FlexAttention's least is 16


def compiled(folder, **changes):
    args = make_args(folder, ROOT / "examples/sft.jsonl", dtype="bfloat16", compile="on", **changes)
    data, model = examples.chats(args), load.model(args)
    torch.compiler.reset()
    return Policy(model, args, data), model


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma3_text", "gemma2", "lfm2"])
def test_compiled_bfloat16_agrees_with_float32_eager(family, checkpointing, tmp_path):
    folder = make_model(tmp_path, family, **(TREE | PADDED)[family] | WIDE)
    policy, model = compiled(folder, gradient_checkpointing=checkpointing)
    stock = load_model(folder, attn_implementation="eager").cuda()
    ours, theirs = our_logp(policy), own_logp(stock)
    assert (ours - theirs).abs().mean() < 0.02
    (ours.mean() + theirs.mean()).backward()
    a, b = (torch.cat([w.grad.flatten() for w in m.parameters()]) for m in (model, stock))
    assert (a - b).norm() < 0.05 * b.norm()


def test_varied_lengths_stop_recompiling_and_never_wait_for_the_gpu(tmp_path):
    policy, _ = compiled(make_model(tmp_path, "qwen3", **WIDE))
    random = np.random.default_rng(0)

    def step():
        lengths = random.integers(100, 500, random.integers(3, 9))
        rows = [Example([continued([5], random.integers(4, 400, n))]) for n in lengths]
        for batch in policy.micro_batches(rows):
            policy.logp(batch).sum().backward()

    for _ in range(6):
        step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(20):
                step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad.isfinite().all() for weight in policy.parameters())


@pytest.mark.parametrize("flags", ["--compile on", "--lora --gradient-checkpointing", "--shard"])
def test_dpo_on_every_gpu(flags, tmp_path):
    model, out = make_model(tmp_path / "model", "qwen3", **WIDE), tmp_path / "out"
    command = f"-m torch.distributed.run --nproc-per-node gpu {ROOT}/train_dpo.py --model {model} "
    command += f"--data {ROOT}/examples/dpo.jsonl --output-dir {out} --lr 1e-3 --epochs 4 {flags}"
    subprocess.run([sys.executable, *command.split()], check=True, timeout=500)
    first, *_, last = (json.loads(line)["loss"] for line in (out / "metrics.jsonl").open())
    assert first == pytest.approx(np.log(2), abs=0.01) and last < 0.5
