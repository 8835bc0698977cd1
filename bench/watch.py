"""Run a training script and time it from outside: python watch.py REPORT.json SCRIPT [flags].

Every contender is measured by this one clock, at each step of its optimiser.
"""

import atexit
import json
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

report, sys.argv = Path(sys.argv[1]), sys.argv[2:]
times: list[float] = []


def stepped(*unused: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    times.append(time.perf_counter())


@atexit.register
def write() -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    report.write_text(json.dumps({"times": times, "peak": peak}))


register_optimizer_step_post_hook(stepped)
sys.path.insert(0, str(Path(__file__).parent.parent))
runpy.run_path(sys.argv[0], run_name="__main__")
