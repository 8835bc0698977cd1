"""Agreement with TRL. These run where it is installed; plaintune itself never needs it."""

import subprocess
import sys

import pytest
import torch
from helpers import ROOT, load_model, make_config, make_tokenizer, run, write_rows

from bench import peers, workloads
from lib.data import read_chats, read_pairs

trl = pytest.importorskip("trl")


@pytest.fixture
def padded(tiny, tmp_path):
    """The tiny model as TRL wants it: with a pad token, and no dropout."""
    load_model(tiny, attention_dropout=0.0).save_pretrained(tmp_path / "model")
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def rendered(script, model, count):
    return list(workloads.rows(script, str(ROOT / f"examples/{script}.jsonl"), str(model), 512))[
        :count
    ]


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_twenty_steps_follow_trl(script, padded, tmp_path):
    rows = rendered(script, padded, 40)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = "--batch-size 2 --lr 1e-3 --schedule constant --warmup-steps 0"
    ours = run(script, padded, data, tmp_path / "ours", flags).metrics
    read = read_pairs if script == "dpo" else read_chats
    in_order = read(make_config(script, padded, data, flags="--batch-size 40")).batch(0)
    flags = f"--model {padded} --output-dir {tmp_path} --lr 1e-3 --batch-size 2 --in-order"
    args = peers.parse_args(["trl", script, *flags.split()])
    theirs = peers.train_trl(args, [example.row for example in in_order])
    assert len(ours) == 20
    assert [m["loss"] for m in ours] == pytest.approx([m["loss"] for m in theirs], rel=2e-3)


@pytest.mark.parametrize(
    "flags, options",
    [
        ("--loss hinge", dict(loss_type="hinge")),
        ("--loss ipo", dict(loss_type="ipo")),
        ("--sft-weight 0.5", dict(loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5])),
    ],
)
def test_dpo_variants_follow_trl(flags, options, padded, tmp_path):
    import datasets

    rows = rendered("dpo", padded, 4)
    flags += " --max-steps 4 --lr 1e-3 --schedule constant"
    ours = run("dpo", padded, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "ours", flags)
    options |= dict(max_steps=4, learning_rate=1e-3, lr_scheduler_type="constant", logging_steps=1)
    config = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", **options)
    trainer = trl.DPOTrainer(
        str(padded), args=config, train_dataset=datasets.Dataset.from_list(rows)
    )
    assert trainer.model.dtype == torch.float32
    trainer.train()
    theirs = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    assert [m["loss"] for m in ours.metrics] == pytest.approx(theirs, rel=2e-3)


@pytest.mark.slow
def test_grpo_learns_as_fast_per_step_as_trl(padded, tmp_path):
    rows = list(workloads.rows("ppo", str(ROOT / "examples/questions.jsonl"), str(padded), 512))[
        :80
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    shared = "--lr 0.002 --batch-size 8 --epochs 3 --max-new-tokens 4 --passes 1 --kl-weight 0"
    curves = []
    for seed in range(5):  # one run's mean reward varies by a fifth
        flags = f"{shared} --seed {seed} --reward {workloads.__file__}:reward"
        flags += " --schedule constant --warmup-steps 0"
        ours = run("ppo", padded, data, tmp_path / str(seed), flags).metrics
        flags = f"{shared} --seed {seed} --model {padded} --output-dir {tmp_path} --micro-batch 64"
        theirs = peers.train_trl(peers.parse_args(["trl-grouped", "ppo", *flags.split()]), rows)
        curves.append([[line["reward"] for line in log] for log in (ours, theirs)])
    ours, theirs = torch.tensor(curves).mean(0)
    assert theirs[-5:].mean() > 4 * theirs[:5].mean()  # there was something to learn
    assert ours.mean() > 0.85 * theirs.mean()


@pytest.mark.slow
def test_the_benchmark_runs_with_no_download():
    command = "-m bench.run dpo=examples/dpo.jsonl --model tiny --rows 8 --repeats 1"
    command += " --micro-batch 2 --attention sdpa"
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| dpo | plaintune |" in done.stdout and "| dpo | trl-grouped" in done.stdout
