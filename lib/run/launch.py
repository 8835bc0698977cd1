"""Start a script on this rank, and end it with one line if the user has something to fix."""

import ctypes
import gc
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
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


def keep_freed_memory() -> None:
    """Do for CPU tensors what PyTorch's caching allocator does on a GPU.

    Otherwise malloc returns large blocks to Linux, which must clear them again in the next step.
    """
    if sys.platform == "linux" and not torch.cuda.is_available():
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4  # from malloc.h
        mallopt(mmap_max, 0)  # take every block from the heap
        mallopt(trim_threshold, -1)  # and never shrink it


def agree_on_prefix(store: dist.Store, my_rank: int, world_size: int) -> str:
    """After a restart, torchrun's store still holds the dead ranks' addresses.

    So each attempt keeps its keys under a new prefix, which rank 0 sends to every rank that asks.
    """
    if my_rank > 0:
        request = store.add("requests", 1)
        prefix = store.get(f"answer/{request}").decode()
        store.add(prefix, 1)  # counts the ranks that have it
        return prefix
    prefix = os.urandom(8).hex()
    while store.add(prefix, 0) < world_size - 1:
        requests = store.add("requests", 0)
        for request in range(max(0, requests - world_size), requests):
            store.set(f"answer/{request + 1}", prefix)
        time.sleep(0.01)
    return prefix


def init_process_group() -> None:
    if torch.cuda.is_available():
        if ranks.local_rank() >= torch.cuda.device_count():
            raise UserError("there are more ranks than GPUs; use --nproc-per-node gpu")
        torch.cuda.set_device(ranks.device())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, my_rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(agree_on_prefix(store, my_rank, world_size), store)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=world_size)
        ranks.cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))


def destroy_process_group() -> None:
    ranks.wait()
    if dist.is_initialized():
        dist.destroy_process_group()
        ranks.cpu_group = None  # joins its threads, which could otherwise abort the exit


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
    keep_freed_memory()
    gc.freeze()  # the garbage collector need not walk the libraries again, which takes a second
    if ranks.local_rank() > 0:  # the first rank shows the same warnings
        warnings.simplefilter("ignore")
        transformers.logging.set_verbosity_error()
    try:
        init_process_group()
        main()
        destroy_process_group()
    except Interrupted as interrupted:
        destroy_process_group()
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
