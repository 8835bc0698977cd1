"""Start a script on this rank, and end it with one line if the user has something to fix."""

import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable

import torch
import transformers

from .. import load, ranks
from ..errors import UserError

OUT_OF_MEMORY = (
    "out of memory. Lower --micro-tokens or --max-length, or add --gradient-checkpointing, "
    "--lora, --load-in-4bit or, on several GPUs, --shard"
)
# The starts of library warnings that do not apply here, and why. Any other is shown.
MUTED = (
    "`broadcast_buffers` is deprecated",  # torch 2.11 lacks its replacement
    r"Detected call of `lr_scheduler.step\(\)` before",  # resuming replays the schedule
    "None of the inputs have requires_grad",  # frozen blocks are checkpointed too
    "TensorFloat32 tensor cores",  # --dtype float32 means all of its bits
)


class Interrupted(BaseException):
    """A signal stopped the run, between two steps. The argument is its number."""


def one_line(error: Exception) -> str | None:
    if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return OUT_OF_MEMORY
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    is_refusal = isinstance(error, ValueError) and raised_in == load.__file__  # it pastes alone
    if is_refusal or isinstance(error, UserError | OSError):
        return " ".join(str(error).split())
    return None


def launch(main: Callable[[], None]) -> None:
    """Run main() under torchrun, or alone."""
    for message in MUTED:
        warnings.filterwarnings("ignore", message)
    transformers.logging.disable_progress_bar()
    if ranks.local_rank() > 0:  # the first rank shows the same warnings
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
    try:
        ranks.init_process_group()
        main()
        ranks.destroy_process_group()
    except Interrupted as interrupted:
        ranks.destroy_process_group()
        sys.exit(128 + interrupted.args[0])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        # Most errors strike every rank. The first reports it, and torchrun then ends the others.
        if ranks.local_rank() > 0:
            time.sleep(5)
        if line := one_line(error):
            sys.exit(f"error: {line}")
        raise
