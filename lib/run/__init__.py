"""What happens before, between and after a loop's steps.

Before: launch.py starts the ranks, flags.py reads the command into settings.py, memory.py plans
micro-batches, and build.py makes the model.
Between: run.py logs metrics (metrics.py, log.py), applies stopping.py and writes checkpoint.py.
After: export.py saves the model, with rounding.py. All of it goes in the output folder (folder.py).
"""

from .build import build_frozen, build_model
from .checkpoint import as_second_model
from .flags import parse
from .folder import dated_folder
from .launch import launch
from .memory import plan_memory
from .metrics import Metrics, check_finite
from .reward import Reward
from .run import Run
from .settings import TrainConfig

__all__ = [
    "Metrics", "Reward", "Run", "TrainConfig", "as_second_model", "build_frozen", "build_model",
    "dated_folder", "launch", "parse", "plan_memory", "check_finite",
]  # fmt: skip
