"""Time a --dry-run, which reads and tokenises everything, as the data grows.

python -m bench.startup HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl corpus.txt
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from lib.data import records


def measure(label: str, script: str, model: str, data: Path, *flags: str) -> None:
    report, here = data.with_name("report.json"), Path(__file__).parent
    command: list[Any] = [sys.executable, here / "watch.py", report, here.parent / script]
    command += ["--model", model, "--data", data, "--dry-run", *flags]
    caches = {"XDG_CACHE_HOME": str(data.parent), "HF_HOME": constants.HF_HOME}
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | caches)
    seconds, peak = time.perf_counter() - began, json.loads(report.read_text())["peak"]
    print(f"| {label} | {seconds:.1f} | {peak / 2**20:,.0f} |", flush=True)


def main() -> None:
    model, chats, corpus = sys.argv[1:]
    print("| Data | Process, s | Peak, MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path, lines = (
            Path(scratch, "rows.jsonl"),
            [json.dumps(r) + "\n" for _, r in records(chats)],
        )
        for count in (10, 10_000, 100_000):
            path.write_text("".join(islice(cycle(lines), count)))
            measure(f"{count:,} chats", "train_sft.py", model, path)
        turns = [{"role": role, "content": "A short turn."} for role in ("user", "assistant")]
        path.write_text((json.dumps({"messages": turns * 100}) + "\n") * 10)
        measure("10 chats of 200 turns", "train_sft.py", model, path, "--max-length", "8192")

        path, text = Path(scratch, "corpus.txt"), Path(corpus).read_text()
        for megabytes in (20, 200):
            with open(path, "w") as file:
                file.writelines([text] * round(megabytes * 1e6 / len(text)))
            measure(f"{megabytes} MB of text", "train_seq.py", model, path)
        measure("200 MB of text, from the cache", "train_seq.py", model, path)


if __name__ == "__main__":
    main()
