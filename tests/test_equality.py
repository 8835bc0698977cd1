"""Each script equals the plain computation, however its work is divided."""

import math

import plain
import pytest
import torch
from helpers import ROOT, make_model, run, write_rows

TEACHERS = {
    "ema": "--teacher ema --ema-decay 0.7",
    "snapshot": "--teacher snapshot --snapshot-every 2",
}
CASES = {
    "tree": dict(),
    "padded": dict(model="hybrid", flags="--micro-tokens 90"),
    "tiny micro-batches, checkpointed": dict(
        flags="--micro-tokens 1 --gradient-checkpointing", teacher="snapshot"
    ),
    "2 ranks, AGC, EMA": dict(size=2, flags="--micro-tokens 40", agc=0.01, teacher="ema"),
    "3 ranks, one with no rows": dict(size=3, rows=1),
    "3 ranks, padded, one with no rows": dict(model="hybrid", size=3, rows=1),
    "LoRA, 2 ranks, checkpointed": dict(
        model="adapter",
        size=2,
        flags="--lora --gradient-checkpointing --micro-tokens 40",
        teacher="ema",
    ),
    "sharded, AGC, EMA": dict(size=2, flags="--shard --micro-tokens 40", agc=0.01, teacher="ema"),
    "sharded LoRA, one with no rows": dict(
        model="adapter",
        size=3,
        rows=2,
        flags="--lora --shard --gradient-checkpointing",
        teacher="snapshot",
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("script", ["seq", "sft", "dpo", "ftpo"])
def test_loss_and_gradients_equal_the_plain_computation(script, case, request, tmp_path):
    case = CASES[case]
    model, rows = (
        request.getfixturevalue(case.get("model", "tiny")),
        plain.rows(script, case.get("rows", 5)),
    )
    teacher, agc = case.get("teacher") if "po" in script else None, case.get("agc", 0)
    flags = f"--max-steps 3 --batch-size 64 --lr 1e-3 --schedule constant --agc {agc} "
    flags += f"--max-length {plain.MAX_LENGTH[script]} {TEACHERS.get(teacher, '')}"
    flags += f" {case.get('flags', '')}"
    flags += " --head-lr-scale 3" if script == "ftpo" else ""  # or the loss would be 0 at once
    data = write_rows(tmp_path / "rows.jsonl", rows)
    result = run(script, model, data, tmp_path / "out", flags, case.get("size", 1))

    assert ("using padded rows" in result.output) == (case.get("model") == "hybrid")
    expected = plain.train(script, model, rows, 3, 1e-3, teacher, agc)
    for logged, gradients, (loss, norm, wanted) in zip(
        result.metrics, result.gradients, expected, strict=True
    ):
        assert logged["loss"] == pytest.approx(loss, rel=1e-4)
        assert logged["grad_norm"] == pytest.approx(norm, rel=1e-3)
        for ours, theirs in zip(gradients, wanted, strict=True):
            assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-7
    if script == "dpo":
        assert result.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("script", ["seq", "sft", "dpo", "ftpo"])
def test_every_metric_is_the_same_on_any_number_of_ranks(script, tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", plain.rows(script))
    held_out = write_rows(tmp_path / "held.jsonl", plain.rows(script) + plain.rows(script, 2))
    flags = f"--eval-data {held_out} --eval-every 1 --batch-size 3 --max-steps 3"
    flags += " --lr 1e-3 --max-length 64"
    one, *others = (
        run(
            script,
            tiny,
            data,
            tmp_path / str(size),
            f"{flags} --micro-tokens {900 // size**3}",
            size,
        )
        for size in (1, 2, 3)
    )
    for other in others:
        for ours, theirs in zip(one.metrics, other.metrics, strict=True):
            assert "eval_loss" in ours
            assert ours | {"tokens_per_s": 0} == pytest.approx(
                theirs | {"tokens_per_s": 0}, rel=1e-3, abs=1e-5
            )


@pytest.mark.parametrize("lora", ["", "--lora --lora-r 4"])
def test_sharding_under_bfloat16_stays_close(lora, tiny, tmp_path):
    flags = f"{lora} --dtype bfloat16 --max-steps 4 --lr 1e-3 --teacher ema --shard"
    data = ROOT / "examples/dpo.jsonl"
    one, two = (
        [m["loss"] for m in run("dpo", tiny, data, tmp_path / str(n), flags, n).metrics]
        for n in (1, 2)
    )
    assert two[0] == pytest.approx(math.log(2), abs=1e-5) and two == pytest.approx(one, abs=0.01)


def test_compiling_and_checkpointing_under_ddp(tmp_path):
    """Wide enough that the compiler, left to itself, would split a block at DDP's buckets."""
    model = make_model(
        tmp_path / "model", hidden_size=1024, intermediate_size=3072, num_hidden_layers=1
    )
    data = write_rows(tmp_path / "rows.jsonl", plain.rows("sft", 2))
    traced = "import functools, torch\n"
    traced += "torch.compile = functools.partial(torch.compile, backend='aot_eager')"
    flags = "--compile on --gradient-checkpointing"
    (logged,) = run("sft", model, data, tmp_path / "out", flags, 2, prelude=traced).metrics
    ((loss, norm, _),) = plain.train("sft", model, plain.rows("sft", 2), 1, 0.0)
    assert [logged["loss"], logged["grad_norm"]] == pytest.approx([loss, norm], rel=1e-3)


def test_a_new_adapter_learns_under_agc_and_bfloat16(tiny, tmp_path):
    flags = "--lora --lora-r 4 --agc 0.01 --dtype bfloat16 --max-steps 12 --batch-size 48 --lr 1e-3"
    result = run("dpo", tiny, ROOT / "examples/dpo.jsonl", tmp_path / "out", flags)
    assert result.metrics[0]["loss"] == pytest.approx(math.log(2), abs=5e-3)
    assert result.metrics[-1]["loss"] < 0.4
    assert {w.dtype for w in result.weights.values()} == {torch.float32}


VARIANTS = {
    "--loss hinge --beta 0.2": plain.preference("hinge", 0.2),
    "--loss ipo": plain.preference("ipo", 0.1),
    "--loss simpo": plain.preference("simpo", 2.0),
    "--label-smoothing 0.2": plain.preference("smoothed", 0.1, 0.2),
    "--sft-weight 0.5": plain.preference("sft", 0.1, 0.5),
}


@pytest.mark.parametrize("flags", VARIANTS)
def test_dpo_variants_away_from_a_margin_of_zero(flags, tiny, tmp_path):
    rows, more = plain.rows("dpo"), "--max-steps 4 --lr 1e-3 --schedule constant --micro-tokens 50"
    data = write_rows(tmp_path / "rows.jsonl", rows)
    metrics = run("dpo", tiny, data, tmp_path / "out", f"{flags} {more}").metrics
    expected = [loss for loss, _, _ in plain.train(VARIANTS[flags], tiny, rows, 4, 1e-3)]
    assert [line["loss"] for line in metrics] == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert abs(metrics[-1]["reward_margin"]) > 0.1
