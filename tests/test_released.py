"""What an earlier release stored still opens. See released/make.py."""

import json
import shutil

import pytest
from helpers import ROOT, load_model, run

SCRIPTS = ["seq", "sft", "dpo", "ftpo", "ppo", "distill"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/released/format-1.tar.gz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def unbroken(script):
    with open(f"{script}-unbroken.jsonl") as file:
        return [json.loads(line) | {"tokens_per_s": 0} for line in file]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_format_1_run_resumes_with_its_own_options(script, stored):
    resumed = run(script, None, None, script, "--resume")
    assert "resuming after step 3" in resumed.output and " is now " not in resumed.output
    for ours, theirs in zip(resumed.metrics, unbroken(script), strict=True):
        ours = {name: ours[name] for name in theirs} | {"tokens_per_s": 0}
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert load_model(resumed.folder)


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_a_format_1_checkpoint_is_a_model(script, stored):
    rows = f"{script}-rows.jsonl"
    (line,) = run(script, f"{script}/checkpoints/step-00000003", rows, "a", "--lr 0").metrics
    (start,) = run(script, "model", rows, "b", "--lr 0").metrics
    assert line["loss"] < start["loss"] or line["logp_chosen"] > start["logp_chosen"]


def test_rows_that_are_now_read_differently(stored):
    path = stored / "sft/checkpoints/step-00000003/state.json"
    state = json.loads(path.read_text())
    state["run"]["digests"]["data"] = "what a faulty reader made of the same rows"
    path.write_text(json.dumps(state))
    rows = (stored / "sft-rows.jsonl").read_text()
    (stored / "more.jsonl").write_text(rows * 2)
    assert "the data is not" in run("sft", None, "more.jsonl", "sft", "--resume", ok=False).error
    assert "using the corrected tokens" in run("sft", None, None, "sft", "--resume").output
