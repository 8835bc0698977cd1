"""Resuming, stopping, failing safely, and what the output folder holds."""

import json
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE, STDOUT

import plain
import pytest
import torch
from helpers import (
    ROOT,
    at_step,
    free_port,
    load_model,
    make_config,
    make_model,
    run,
    write_rows,
)
from safetensors.torch import load_file

from lib.run.stopping import Stopping

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
SFT = ROOT / "examples/sft.jsonl"
OWN_FLAGS = {
    "seq": "--max-length 16",
    "sft": "--lora --lora-r 2",
    "dpo": "--teacher ema --ema-decay 0.8",
    "ftpo": "--lora --lora-r 2",
    "ppo": f"--reward {ROOT}/tests/rewards.py:noisy --advantage gae --group-size 2"
    " --max-new-tokens 4",
    "distill": "--teacher snapshot --snapshot-every 3 --max-new-tokens 4",
}


def data_for(script, folder):
    prompts = [{"prompt": prompt, "hint": hint} for prompt, hint, _ in plain.TEXTS]
    return write_rows(
        folder / "rows.jsonl", prompts if script in ("ppo", "distill") else plain.rows(script)
    )


def timeless(result):
    return [line | {"tokens_per_s": 0} for line in result.metrics]


def assert_same_weights(a, b, tolerance=0.0):
    torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "script, size", [*((script, 1) for script in OWN_FLAGS), ("dpo", 3), ("ppo", 2)]
)
def test_a_killed_run_resumes_bit_for_bit(script, size, tiny, tmp_path):
    data = data_for(script, tmp_path)
    flags = f"{OWN_FLAGS[script]} --max-steps 8 --batch-size 2 --lr 0.01 --save-every 2"
    flags += " --resume --save-ema --ema-decay 0.8"
    flags += f" --eval-data {data} --eval-every 3 --early-stop loss:min --stop-window 3"
    whole = run(script, tiny, data, tmp_path / "whole", flags, size)
    updates = 12 if script == "ppo" else 6
    killed = run(script, tiny, data, tmp_path / "out", flags, size, False, at_step(updates, KILL))
    assert -signal.SIGKILL in killed.codes and len(killed.metrics) == 5
    resumed = run(script, tiny, data, tmp_path / "out", flags, size)
    assert "resuming after step 4" in resumed.output
    assert timeless(resumed) == timeless(whole) and len(whole.metrics) == 8
    assert_same_weights(resumed.weights, whole.weights)
    assert_same_weights(
        *(load_file(next(r.folder.glob("ema/*.safetensors"))) for r in (whole, resumed))
    )
    assert len(list(resumed.folder.glob("checkpoints/*"))) == 3


@pytest.mark.parametrize("size", [1, 2])
def test_a_fixed_reference_scores_each_pair_once_even_across_a_resume(size, tiny, tmp_path):
    data = data_for("dpo", tmp_path)
    flags = "--max-steps 8 --batch-size 2 --lr 0.01 --save-every 1 --resume --eval-fraction 0.2"
    never_retaken = "--teacher snapshot --snapshot-every 99"
    recomputed = run("dpo", tiny, data, tmp_path / "again", f"{flags} {never_retaken}", size)
    whole = run("dpo", tiny, data, tmp_path / "whole", flags, size)
    for ours, theirs in zip(timeless(whole), timeless(recomputed), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    run("dpo", tiny, data, tmp_path / "out", flags, size, False, at_step(5, KILL))
    no_reference = "import lib.teacher; lib.teacher.Policy = lambda reference: None"
    resumed = run("dpo", tiny, data, tmp_path / "out", flags, size, True, no_reference)
    assert timeless(resumed) == timeless(whole)
    assert_same_weights(resumed.weights, whole.weights)


@pytest.mark.parametrize("lora", ["", "--lora --lora-r 3 --merge"])
@pytest.mark.parametrize("before, after", [((2, "--shard"), (1, "")), ((1, ""), (3, "--shard"))])
def test_resuming_on_other_ranks(before, after, lora, tiny, tmp_path):
    data = data_for("dpo", tmp_path)
    flags = f"{lora} --max-steps 6 --batch-size 3 --lr 1e-3 --save-every 3 --resume"
    flags += " --teacher ema --ema-decay 0.8 --early-stop loss:min --stop-window 2 "
    whole = run("dpo", tiny, data, tmp_path / "whole", flags)
    run("dpo", tiny, data, tmp_path / "out", flags + before[1], before[0], False, at_step(5, KILL))
    resumed = run("dpo", tiny, data, tmp_path / "out", flags + after[1], after[0])
    assert "resuming after step 3" in resumed.output
    assert [m["loss"] for m in resumed.metrics] == pytest.approx(
        [m["loss"] for m in whole.metrics], rel=1e-4
    )
    assert_same_weights(resumed.weights, whole.weights, 1e-4)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_to_one_rank_checkpoints_all(name, tiny, tmp_path):
    prelude = at_step(2, f"os.environ['RANK'] == '1' and os.kill(os.getpid(), signal.{name})")
    result = run("sft", tiny, SFT, tmp_path / "out", "--max-steps 9", 2, False, prelude)
    assert result.codes == [128 + getattr(signal, name)] * 2
    assert [path.name for path in result.folder.glob("checkpoints/*")] == ["step-00000002"]


@pytest.mark.parametrize("failure", [KILL, "raise OSError(28, 'No space left on device')"])
def test_a_failed_save_leaves_the_last_checkpoint(failure, tiny, tmp_path):
    prelude = f"""
import os, signal, lib.run.checkpoint as c
def save_file(tensors, path, real=c.save_file):
    real(tensors, path)
    if "00000004" in str(path) and "optimizer" in path.name:
        os.truncate(path, 99)
        {failure}
c.save_file = save_file
"""
    flags = "--max-steps 5 --save-every 2 --resume"
    failed = run("sft", tiny, SFT, tmp_path / "out", flags, ok=False, prelude=prelude)
    assert failure == KILL or "No space left" in failed.error
    resumed = run("sft", tiny, SFT, tmp_path / "out", flags)
    assert "resuming after step 2" in resumed.output
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4, 5]


def test_long_runs_checkpoint_unasked(tiny, tmp_path):
    prelude = at_step(2, "import lib.run.run as r; r.SAVE_SECONDS = 0")
    result = run("sft", tiny, SFT, tmp_path / "out", "--max-steps 2", prelude=prelude)
    assert list(result.folder.glob("checkpoints/step-00000002/weights.safetensors"))


@pytest.mark.parametrize("saving", ["", "--save-every 1"])
def test_nothing_is_overwritten(saving, tiny, tmp_path):
    model, data = shutil.copytree(tiny, tmp_path / "model"), data_for("sft", tmp_path)
    flags, out = f"--max-steps 2 {saving}", tmp_path / "out"
    weights = run("sft", model, data, out, flags).weights
    again = lambda more, folder=out: run("sft", model, data, folder, f"{flags} {more}", ok=False)  # noqa: E731
    assert again("--resume --micro-tokens 9").codes == [0]
    assert "not empty" in again("").error
    assert "no run here wrote" in again("--resume", model).error
    assert "--seed was 0 and is now 1" in again("--resume --seed 1").error
    assert "cannot write" in again("", data / "out").error
    make_model(model, seed=5, tie_word_embeddings=True)
    assert "the model is not" in again("--resume").error
    make_model(model, tie_word_embeddings=True)
    write_rows(data, plain.rows("sft", 4))
    result = again("--resume")
    assert "the data is not" in result.error
    assert_same_weights(result.weights, weights)


def test_a_nan_reaches_neither_weights_nor_checkpoint(tiny, tmp_path):
    prelude = at_step(
        2, "optimizer.param_groups[0]['params'][1].register_hook(lambda g: g * torch.nan)"
    )
    result = run(
        "sft", tiny, SFT, tmp_path / "out", "--max-steps 5 --save-every 1", 2, False, prelude
    )
    assert "grad_norm is nan" in result.error and len(result.gradients) == 2
    saved = [load_file(path) for path in result.folder.rglob("*.safetensors")]
    assert saved and all(t.isfinite().all() for tensors in saved for t in tensors.values())


def test_a_rank_that_raises_ends_the_others(tiny, tmp_path):
    prelude = at_step(2, "1 / (os.environ['RANK'] != '0')")
    result = run("sft", tiny, SFT, tmp_path / "out", "--max-steps 9999", 2, False, prelude)
    assert all(result.codes) and "ZeroDivisionError" in result.output and len(result.metrics) < 3


def test_a_slow_rank_does_not_time_the_others_out(tiny, tmp_path):
    prelude = """
import datetime, functools, os, time, torch.distributed as d, lib.data.chats as e
brief = datetime.timedelta(seconds=3)
d.init_process_group = functools.partial(d.init_process_group, timeout=brief)
e.Data = lambda *args, real=e.Data: time.sleep(5 * int(os.environ["RANK"])) or real(*args)
"""
    assert (
        len(run("sft", tiny, SFT, tmp_path / "out", "--max-steps 2", 2, prelude=prelude).metrics)
        == 2
    )


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        ("sft", "--data missing.jsonl", "missing.jsonl: no such file"),
        ("sft", "--model ./missing", "neither a folder nor"),
        ("sft", "--learning-rate 1", "unrecognized arguments: --learning-rate"),
        ("sft", "--batch-size 0", "not 1 or more"),
        ("sft", "--max-steps 5 --warmup-steps 5", "less than the run's 5 steps"),
        ("sft", "--max-length 9999", "this model's limit, 512"),
        ("sft", "--lora --lora-targets q_proj nope", "nope matches nothing"),
        ("sft", "--stop-at reward>=1", "this run logs step, tokens_per_s, token_accuracy, loss"),
        ("sft", "--early-stop eval_loss:min", "needs --eval-data"),
        ("dpo", "--teacher dynamic", "cancel the reference"),
        ("sft", "--lora-r 64", "--lora-r needs --lora"),
        ("sft", "--seed 4294967296", "not from 0 to 2**32 - 1"),
        ("sft", "--max-steps 0", "not 1 or more"),
        ("sft", "--lr nan", "not 0 or more"),
        ("sft", "--lr 1e39 --max-steps 1", "not finite"),
        ("sft", "--stop-at loss<1", "write --stop-at as"),
        ("sft", "--attention flex", "FlexAttention fails here"),
        ("sft", "--load-in-4bit", "4-bit weights"),
    ],
)
def test_mistakes_get_one_line(script, flags, cause, tiny, tmp_path):
    assert (
        cause
        in run(script, tiny, data_for(script, tmp_path), tmp_path / "out", flags, ok=False).error
    )


def test_running_out_of_memory_names_the_flags(tiny, tmp_path):
    result = run(
        "sft", tiny, SFT, tmp_path / "out", ok=False, prelude=at_step(1, "torch.empty(2**60)")
    )
    assert "--micro-tokens" in result.error and "--gradient-checkpointing" in result.error


@pytest.mark.parametrize("script", OWN_FLAGS)
def test_a_dry_run_needs_no_weights_and_writes_nothing(script, tiny, tmp_path):
    model = shutil.copytree(
        tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    result = run(
        script,
        model,
        data_for(script, tmp_path),
        tmp_path / "out",
        f"{OWN_FLAGS[script]} --dry-run",
    )
    assert all(words in result.output for words in ("5 rows read", "1 steps", "###", "sharing"))
    assert not result.folder.exists()


def test_a_threshold_stops_every_rank_and_saves(tiny, tmp_path):
    flags = "--max-steps 99 --lr 0.003 --stop-at chosen_win>=0.85 --stop-window 2"
    result = run("ftpo", tiny, data_for("ftpo", tmp_path), tmp_path / "out", flags, 2)
    assert len(result.metrics) < 30 and result.metrics[-1]["chosen_win"] >= 0.85 and result.weights


def test_early_stopping_keeps_the_best_model(tiny, tmp_path):
    rows = plain.rows("sft")
    data, held_out = (
        write_rows(tmp_path / "a.jsonl", rows[:2]),
        write_rows(tmp_path / "b.jsonl", rows[2:]),
    )
    flags = f"--eval-data {held_out} --eval-every 2 --early-stop eval_loss:min"
    flags += " --patience 2 --max-steps 99 --lr 0.02 --warmup-steps 0"
    result = run("sft", tiny, data, tmp_path / "out", flags)
    seen = [line["eval_loss"] for line in result.metrics if "eval_loss" in line]
    assert len(result.metrics) < 99 and min(seen) == seen[-3]
    assert plain.sft(load_model(result.folder), None, rows[2:]).item() == pytest.approx(
        min(seen), rel=1e-5
    )


def test_from_scratch_learns_without_weights(tiny, tmp_path):
    model = shutil.copytree(
        tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    flags = "--from-scratch --max-length 32 --max-steps 30 --lr 0.01 --eval-fraction 0.1"
    result = run("seq", model, ROOT / "examples/seq.txt", tmp_path / "out", flags)
    before = json.loads((result.folder / "run.json").read_text())["before_training"]
    assert result.metrics[-1]["eval_loss"] < before["eval_loss"] - 0.3
    assert before["eval_perplexity"] == pytest.approx(
        torch.tensor(before["eval_loss"]).exp().item(), rel=1e-4
    )


@pytest.mark.parametrize(
    "name, pattern", [("tensorboard", "tensorboard/events*"), ("wandb", "wandb/*/*.wandb")]
)
def test_reporting(name, pattern, tiny, tmp_path):
    pytest.importorskip(name)
    offline = "import os; os.environ.update(WANDB_MODE='offline', WANDB_ERROR_REPORTING='false')"
    result = run("sft", tiny, SFT, tmp_path / "out", f"--report-to {name}", prelude=offline)
    assert b"token_accuracy" in next(result.folder.glob(pattern)).read_bytes()


def test_torchrun_restarts_a_run_whose_rank_died(tiny, tmp_path):
    dies = f"os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' < os.environ['RANK'] and {KILL}"
    script = f"import runpy; runpy.run_path({str(ROOT / 'train_sft.py')!r}, run_name='__main__')"
    (tmp_path / "dies.py").write_text(at_step(3, dies) + script)
    command = f"-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 {tmp_path}/dies.py"
    command += f" --model {tiny} --data {SFT} --output-dir {tmp_path}/out --save-every 2 --resume"
    began = subprocess.run([sys.executable, *command.split()], capture_output=True, timeout=200)
    assert began.returncode == 0 and b"resuming after step" in began.stdout, began.stderr


def test_two_torchrun_agents_train_as_one_process_does(tiny, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    script = [
        ROOT / "train_sft.py",
        "--model",
        tiny,
        "--data",
        SFT,
        "--dtype",
        "float32",
        "--output-dir",
        tmp_path / "two",
    ]
    commands = [[*map(str, [*launch, "--node-rank", n, *script])] for n in (0, 1)]
    agents = [
        subprocess.Popen(command, stdout=PIPE, stderr=STDOUT, text=True) for command in commands
    ]
    said = [agent.communicate(timeout=200)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], said
    assert "saved the model" in said[0] and "Warning" not in said[0] and "rows read" not in said[1]
    one = run("sft", tiny, SFT, tmp_path / "one")
    assert_same_weights(load_file(tmp_path / "two/model.safetensors"), one.weights, 1e-5)


def test_stopping_rules_see_window_means(tiny):
    def stops_at(values, flags, name="win"):
        stopping = Stopping(make_config("sft", tiny, flags=f"{flags} --eval-fraction 0.1"))
        for step, value in enumerate(values, 1):
            seen = {name: value}
            stopping.update(step, stopping.window_means(seen) if name == "win" else seen)
            if stopping.state["reason"]:
                return step

    assert stops_at([0.9, 0.5, 0.9, 0.9, 0.9], "--stop-at win>=0.85 --stop-window 2") == 4
    assert stops_at([3, 2, 1], "--stop-at eval_loss<=2", "eval_loss") == 2
    patient = "--early-stop eval_loss:min --patience 2 --min-delta 0.5"
    assert stops_at([5, 6, 4, 3.9, 3.8, 0], patient, "eval_loss") == 5


@pytest.mark.parametrize(
    "flags", ["--max-steps 40", "--eval-every 3 --max-steps 99 --stop-at step>=4 --stop-window 1"]
)
def test_early_stopping_sees_enough_validations_to_keep_the_best(flags, tiny, tmp_path):
    rows = plain.rows("sft")
    data = write_rows(tmp_path / "a.jsonl", rows[:2])
    held_out = write_rows(tmp_path / "b.jsonl", rows[:2] if "stop-at" in flags else rows[2:])
    flags += f" --eval-data {held_out} --early-stop eval_loss:min --lr 0.01"
    result = run("sft", tiny, data, tmp_path / "out", flags)
    seen = [line["eval_loss"] for line in result.metrics if "eval_loss" in line]
    before = json.loads((result.folder / "run.json").read_text())["before_training"]["eval_loss"]
    kept = plain.sft(load_model(result.folder), None, [json.loads(row) for row in held_out.open()])
    assert kept.item() == pytest.approx(min(before, *seen), rel=1e-5)
    assert len(seen) == 2 and seen[1] < seen[0] if "stop-at" in flags else len(seen) >= 10


def test_the_saved_average_is_of_the_trained_weights(tiny, tmp_path):
    flags = "--max-steps 2 --lr 0.1 --save-ema --ema-decay 0.5 --save-every 1"
    folder = run("sft", tiny, SFT, tmp_path / "out", flags).folder
    first, second = map(load_file, sorted(folder.glob("checkpoints/*/weights.safetensors")))
    expected = {name.removeprefix("model."): (first[name] + 2 * second[name]) / 3 for name in first}
    assert_same_weights(load_file(folder / "ema/model.safetensors"), expected, 1e-6)


def test_a_run_goes_on_longer_at_another_rate_with_nothing_else_typed(tiny, adapter, tmp_path):
    out, flags = tmp_path / "out", "--lora --batch-size 5 --schedule constant --warmup-steps 0"
    whole = run("sft", adapter, SFT, tmp_path / "whole", f"{flags} --max-steps 5 --lr 0.01")
    run("sft", adapter, SFT, out, f"{flags} --max-steps 3 --lr 0.01 --save-every 2")
    assert "already finished" in run("sft", None, None, out, "--resume").output
    assert "has taken 3" in run("sft", None, None, out, "--resume --max-steps 2", ok=False).error
    longer = run("sft", None, None, out, "--resume --max-steps 5")
    assert timeless(longer) == timeless(whole)
    assert_same_weights(longer.weights, whole.weights)
    slower = run("sft", None, None, out, "--resume --max-steps 6 --lr 0.001 --merge")
    assert [line["lr"] for line in slower.metrics] == [0.01] * 5 + [0.001]
    assert (out / "config.json").exists() and not (out / "adapter_config.json").exists()
    changes = json.loads((out / "run.json").read_text())["changes"]
    assert {"step": 5, "option": "lr", "from": 0.01, "to": 0.001} in changes and len(changes) == 4
    assert (
        "are fixed"
        in run("sft", adapter, SFT, tmp_path / "b", "--lora --lora-r 64", ok=False).error
    )


def test_a_stopping_rule_can_be_added_and_lifted(tiny, tmp_path):
    out = tmp_path / "out"
    run("sft", tiny, SFT, out, "--max-steps 9 --save-every 1", ok=False, prelude=at_step(3, KILL))
    stopped = run("sft", None, None, out, "--resume --stop-at step>=4 --stop-window 1")
    assert len(stopped.metrics) == 4
    assert len(run("sft", None, None, out, "--resume --stop-at step>=6").metrics) == 6


@pytest.mark.parametrize("lora", ["", "--lora --lora-r 2"])
def test_a_checkpoint_or_an_unfinished_run_is_a_model(lora, tiny, tmp_path):
    data, out = data_for("sft", tmp_path), tmp_path / "out"
    flags = f"{lora} --max-steps 9 --lr 0.01 --save-every 1"
    killed = run("sft", tiny, data, out, flags, ok=False, prelude=at_step(4, KILL))
    losses = [line["loss"] for line in run("sft", tiny, data, tmp_path / "whole", flags).metrics]
    assert len(killed.metrics) == 3
    for name, step in [(out, 3), (out / "checkpoints/step-00000002", 2)]:
        (line,) = run("sft", name, data, tmp_path / f"from{step}", "--lr 0").metrics
        assert line["loss"] == pytest.approx(losses[step], rel=1e-5)


BAD_BATCH = """
from lib.data import Data
Data.batch = lambda self, step, real=Data.batch: real(self, step) if step < 2 else 1 / 0
"""
FULL_DISK = """
import lib.run.export
def save(*unused):
    raise OSError(28, "No space left on device")
lib.run.export.save = save
"""
CLOSED_PIPE = "import sys; r, w = os.pipe(); os.close(r); sys.stdout = open(w, 'w')"
FAILURES = {  # what goes wrong, and the step that is saved
    "data": (BAD_BATCH, 2),
    "export": (FULL_DISK, 4),
    "Ctrl-C into a closed pipe": (at_step(2, f"{CLOSED_PIPE}; signal.raise_signal(2)"), 2),
    "a half-made update": (at_step(3, "1 / 0"), None),
    "a second Ctrl-C": (at_step(2, "signal.raise_signal(2); signal.raise_signal(2)"), None),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_saves_the_last_whole_step_and_no_other(failure, tiny, tmp_path):
    prelude, step = FAILURES[failure]
    failed = run("sft", tiny, SFT, tmp_path / "out", "--max-steps 4", ok=False, prelude=prelude)
    saved = [int(path.name[5:]) for path in failed.folder.glob("checkpoints/*")]
    assert all(failed.codes) and saved == ([step] if step else [])
    again = run("sft", tiny, SFT, tmp_path / "out", "--max-steps 4" + " --resume" * bool(step))
    assert_same_weights(
        again.weights, run("sft", tiny, SFT, tmp_path / "b", "--max-steps 4").weights
    )


def test_a_folder_has_one_writer(tiny, tmp_path):
    out = tmp_path / "out"
    second = [sys.executable, ROOT / "train_sft.py", "--model", tiny, "--data", SFT, "--resume"]
    second = [*map(str, second), "--output-dir", str(out)]
    meanwhile = f"import subprocess; print(subprocess.run({second}, capture_output=True).stderr)"
    first = run("sft", tiny, SFT, out, "--max-steps 2", prelude=at_step(1, meanwhile))
    assert "another run is writing" in first.output and len(first.metrics) == 2


@pytest.mark.parametrize("name", ["weights", "optimizer.exp_avg_sq"])
def test_zeroed_bytes_are_detected(name, tiny, tmp_path):
    flags, out = "--max-steps 9 --save-every 1 --resume", tmp_path / "out"
    run("sft", tiny, SFT, out, flags, ok=False, prelude=at_step(2, KILL))
    path = out / f"checkpoints/step-00000001/{name}.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    assert "is damaged" in run("sft", tiny, SFT, out, flags, ok=False).error


def test_options_can_come_from_a_file(tiny, tmp_path):
    (tmp_path / "flags").write_text("--lr 0.5  # high\n--stop-at 'loss <= 1'\n\n--lora\n")
    config = make_config("sft", tiny, flags=f"@{tmp_path}/flags --lr 0.25")
    assert (config.lr, config.stop_at, config.lora) == (0.25, "loss <= 1", True)
