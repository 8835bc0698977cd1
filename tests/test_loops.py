"""The loop in every script, and what a fork may change in it."""

import json
import math
import subprocess
import sys

import plain
import pytest
import torch
from helpers import ROOT, assistant, at_step, load_model, run, user, write_rows
from test_runs import KILL, OWN_FLAGS, SFT, assert_same_weights, data_for, timeless

SPY = """
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_pre_hook
from lib import ranks

def all_reduce(group, bucket):
    ranks.say("event all-reduce")
    return allreduce_hook(group, bucket)

def init(self, *args, real=DDP.__init__, **options):
    real(self, *args, **options)
    self.register_comm_hook(None, all_reduce)
    self.register_forward_hook(lambda *unused: ranks.say("event forward"))

def stepping(optimizer, *unused):
    ranks.say(f"event step {set(group['lr'] for group in optimizer.param_groups).pop()}")

DDP.__init__ = init
register_optimizer_step_pre_hook(stepping)
"""


@pytest.mark.parametrize("script", OWN_FLAGS)
def test_each_update_has_one_all_reduce_and_the_scheduled_rate(script, tiny, tmp_path):
    flags = f"{OWN_FLAGS[script]} --max-steps 6 --warmup-steps 2 --lr 0.01 --micro-tokens 1"
    flags += " --schedule cosine --head-lr-scale 1" if script == "ftpo" else ""  # as the others
    result = run(script, tiny, data_for(script, tmp_path), tmp_path / "out", flags, 2, prelude=SPY)
    rates = [0.0005, 0.005, *(0.005 * (1 + math.cos(math.pi * i / 4)) for i in range(4))]
    assert [line["lr"] for line in result.metrics] == pytest.approx(rates)

    events = [line.split()[1:] for line in result.output.splitlines() if line.startswith("event")]
    applied = [float(event[1]) for event in events if event[0] == "step"]
    assert applied == pytest.approx([rate for rate in rates for _ in range(1 + (script == "ppo"))])
    for update in " ".join(event[0] for event in events).split("step")[:-1]:
        *forwards, last = update.split()
        assert len(forwards) > 1 and set(forwards) == {"forward"} and last == "all-reduce"


OPTIMIZER = "optimizer = AdamW(parameter_groups(model, config.weight_decay), config.lr, fused=True)"
FORKS = {
    "SGD": "torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)",
    "Muon": "torch.optim.Muon([w for w in model.parameters() if w.ndim == 2], config.lr)",
    "groups": "AdamW([{'params': [w], 'lr': 0.01 * w.ndim} for w in model.trainable().values()])",
}


@pytest.mark.parametrize("fork", FORKS)
def test_another_optimiser_saves_and_resumes_exactly(fork, tiny, tmp_path):
    source, script = (ROOT / "train_sft.py").read_text(), tmp_path / "train_fork.py"
    assert OPTIMIZER in source
    source = source.replace(OPTIMIZER, f"optimizer = {FORKS[fork]}")
    if fork == "Muon":  # it takes only matrices, so the rest get a second optimiser
        second = "rest = AdamW([w for w in model.parameters() if w.ndim == 1], config.lr)"
        source = source.replace("scheduler = Lambda", f"{second}; scheduler = Lambda")
        source = source.replace(
            "scheduler.step()", "scheduler.step(); rest.step(); rest.zero_grad()"
        )
        source = source.replace("optimizer=optimizer", "muon=optimizer, rest=rest")
    script.write_text(source)
    flags = "--max-steps 5 --lr 0.01 --save-every 2 --resume --schedule constant"
    show = at_step(1, "print('rates', sorted({group['lr'] for group in optimizer.param_groups}))")
    whole = run(script, tiny, SFT, tmp_path / "whole", flags, prelude=show)
    run(
        script,
        tiny,
        SFT,
        tmp_path / "out",
        flags,
        ok=False,
        prelude=at_step(6 if fork == "Muon" else 4, KILL),
    )
    resumed = run(script, tiny, SFT, tmp_path / "out", flags, prelude=show)
    assert "resuming after step 2" in resumed.output and timeless(resumed) == timeless(whole)
    assert_same_weights(resumed.weights, whole.weights)
    assert f"rates {[0.01, 0.02] if fork == 'groups' else [0.01]}" in resumed.output


def test_weight_decay_shrinks_matrices_only(tiny, tmp_path):
    flags = "--max-steps 1 --lr 0.01 --weight-decay"
    without, decayed = (run("sft", tiny, SFT, tmp_path / d, f"{flags} {d}").weights for d in "03")
    start = load_model(tiny).state_dict()
    expected = {k: w - 0.03 * start[k] * (w.ndim > 1) for k, w in without.items()}
    assert_same_weights(decayed, expected, 1e-6)


def test_the_kto_fork_reads_its_label(tiny, tmp_path):
    rows = [
        {"prompt": p, "completion": c, "label": i % 2} for i, (p, c, _) in enumerate(plain.TEXTS)
    ]
    data, flags = write_rows(tmp_path / "a.jsonl", rows), "--epochs 3 --lr 1e-3 --schedule constant"
    result = run(ROOT / "examples/train_kto.py", tiny, data, tmp_path / "out", flags, 2)

    def kto(model, reference, rows):
        losses = []
        for row in rows:
            chat = [user(row["prompt"]), assistant(row["completion"])]
            gain = plain.reply_logps(model, chat).sum() - plain.reply_logps(reference, chat).sum()
            losses.append(1 - torch.sigmoid(0.1 * gain if row["label"] else -0.1 * gain))
        return torch.stack(losses).mean()

    expected = [loss for loss, _, _ in plain.train(kto, tiny, rows, 3, 1e-3)]
    assert [line["loss"] for line in result.metrics] == pytest.approx(expected, rel=1e-4)
    assert result.metrics[-1]["reward_good"] > 0 > result.metrics[-1]["reward_bad"]


RECORD_REPLIES = """
import json, lib.sampling as s
def call(self, *args, real=s.Sampler.__call__):
    replies = real(self, *args)
    print("replies", json.dumps([[r.prompt.tolist(), r.ids] for r in replies]))
    return replies
s.Sampler.__call__ = call
"""


@pytest.mark.parametrize(
    "advantage, kl_weight, passes, temperature",
    [("group", 0.5, 2, 1.0), ("group", 0, 1, 1.0), ("gae", 0.5, 3, 0.7)],
)
def test_ppo_equals_the_plain_computation(
    advantage, kl_weight, passes, temperature, tiny, tmp_path
):
    flags = f"--reward {ROOT}/tests/rewards.py:vowels --advantage {advantage} --passes {passes}"
    flags += f" --kl-weight {kl_weight} --temperature {temperature} --group-size 3 --batch-size 2"
    flags += " --max-new-tokens 5 --max-steps 2 --lr 0.003 --schedule constant --micro-tokens 40"
    entropy_weight = 0.1 if advantage == "gae" else 0
    flags += f" --entropy-weight {entropy_weight}"
    result = run(
        "ppo", tiny, data_for("ppo", tmp_path), tmp_path / "out", flags, prelude=RECORD_REPLIES
    )
    lines = result.output.splitlines()
    steps = [json.loads(line[8:]) for line in lines if line.startswith("replies")]
    rewards = [json.loads(line)["reward"] for line in (result.folder / "samples.jsonl").open()]
    model, logs = plain.ppo(
        tiny, steps, rewards, advantage == "gae", kl_weight, passes, temperature, entropy_weight
    )
    for ours, theirs in zip(result.metrics, logs, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=2e-3, abs=1e-5)
    trained, start = load_model(result.folder).lm_head.weight, load_model(tiny).lm_head.weight
    assert (trained - model.lm_head.weight).norm() < 0.01 * (trained - start).norm()


REUSE = """
import resource, torch
from lib.run import launch

def main():
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**26)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

launch(main)
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="for Linux CPUs")
def test_a_freed_tensors_memory_is_used_again():
    faults = subprocess.check_output([sys.executable, "-c", REUSE], cwd=ROOT)
    assert int(faults) < 32  # fresh memory takes 128 page faults, even in huge pages
