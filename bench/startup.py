"""Time a --dry-run, which reads and tokenises everything, as the data grows.

python -m bench.startup HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl corpus.txt
"""

import json
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from bench.process import ROOT, cache_in, watched
from lib.data import records


def measure(label: str, script: str, model: str, data: Path, *flags: str) -> None:
    command = ROOT / script, "--model", model, "--data", data, "--dry-run", *flags
    result = watched(*command, **cache_in(data.parent))
    print(f"| {label} | {result['seconds']:.1f} | {result['peak'] / 2**20:,.0f} |", flush=True)


def main() -> None:
    model, chats, corpus = sys.argv[1:]
    print("| Data | Process, s | Peak, MiB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rows.jsonl")
        lines = [json.dumps(row) + "\n" for _, row in records(chats)]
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
