"""Writes format-1.tar.gz: a run of each trainer, killed after its checkpoint at step 3 of 6.

Beside each run is the metrics.jsonl of the same run, unbroken. Use a checkout of commit 375988b:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import plain
from helpers import ROOT, at_step, make_model, run, write_rows

FLAGS = {
    "seq": "--max-length 16",
    "sft": "--lora --lora-r 2 --save-ema --ema-decay 0.8",
    "dpo": "--teacher ema --ema-decay 0.8 --early-stop loss:min --stop-window 2",
    "ftpo": "--lora --lora-r 2 --columns bad=rejected_token_id",
    "ppo": "--reward rewards.py:vowels --advantage gae --group-size 2 --max-new-tokens 4",
    "distill": "--eval-fraction 0.2 --eval-every 2 --max-new-tokens 4",
}

if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("format-1")
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
    os.chdir(tempfile.mkdtemp())
    shape = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    make_model("model", tie_word_embeddings=True, **shape)
    shutil.copy(ROOT / "tests/rewards.py", ".")
    prompts = [{"prompt": prompt, "hint": hint} for prompt, hint, _ in plain.TEXTS]
    for script, flags in FLAGS.items():
        rows = prompts if script in ("ppo", "distill") else plain.rows(script)
        data = write_rows(Path(f"{script}-rows.jsonl"), rows)
        flags += " --max-steps 6 --batch-size 2 --save-every 3"
        run(script, "model", data, "whole", flags)
        shutil.copy("whole/metrics.jsonl", f"{script}-unbroken.jsonl")
        shutil.rmtree("whole")
        kill = at_step(10 if script == "ppo" else 5, "os.kill(os.getpid(), signal.SIGKILL)")
        run(script, "model", data, script, flags, ok=False, prelude=kill)
    for path in Path().glob("*.gradients"):
        path.unlink()
    shutil.make_archive(str(archive), "gztar")
