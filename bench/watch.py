"""Run a training script and measure it from outside: python watch.py REPORT.json SCRIPT [flags].

Every contender is timed by this one clock, at each step of its optimiser. With COUNT=1 in the
environment, the work of its second step is counted as well, which slows that step.
"""

import atexit
import json
import os
import resource
import runpy
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

report, sys.argv = Path(sys.argv[1]), sys.argv[2:]
times: list[float] = []
work: Counter[str] = Counter()


class CountWork(TorchDispatchMode):
    """Tokens embedded, FLOPs in matrix products and attention, and operator calls."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **kwargs or {})
        if len(times) == 1 and not op.is_view:
            name = op.overloadpacket.__name__
            work["calls"] += name != "_unsafe_view"
            work["tokens"] += args[1].numel() if name == "embedding" else 0
            if op.overloadpacket in flop_registry:
                work["flops"] += flop_registry[op.overloadpacket](*args, out_val=out)
            elif name.endswith("attention_for_cpu"):  # torch has no formula under these names
                work["flops"] += sdpa_flop_count(*(x.shape for x in args[:3]))
            elif name.endswith("attention_for_cpu_backward"):
                work["flops"] += sdpa_backward_flop_count(*(x.shape for x in args[:4]))
        return out


def stepped(*unused: Any) -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    times.append(time.perf_counter())


@atexit.register
def write() -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    report.write_text(json.dumps({"times": times, "peak": peak, "work": work}))


register_optimizer_step_post_hook(stepped)
sys.path.insert(0, str(Path(__file__).parent.parent))
if os.environ.get("COUNT"):
    CountWork().__enter__()
runpy.run_path(sys.argv[0], run_name="__main__")
