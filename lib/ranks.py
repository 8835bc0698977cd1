"""The processes of one job: starting them, talking between them, and ending them together."""

import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import huggingface_hub
import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from .errors import UserError

T = TypeVar("T")
OUT_OF_MEMORY = (
    "out of memory. Lower --micro-tokens or --max-length, or add --gradient-checkpointing, "
    "--lora or, on several GPUs, --shard"
)
# Python objects travel on a group of their own, which waits out any download or tokenising.
patient_group: Any = None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def device() -> torch.device:
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def to_device(array: np.ndarray | Tensor, target: torch.device | None = None) -> Tensor:
    """Copy without waiting for the GPU's queue to drain."""
    tensor, target = torch.as_tensor(array), target or device()
    return tensor.pin_memory().to(target, non_blocking=True) if target.type == "cuda" else tensor


def whole(tensor: Tensor) -> Tensor:
    """Under --shard each rank holds a slice; this puts the slices together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def say(text: str) -> None:
    if rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=patient_group)
    return values


def wait() -> None:
    gather(None)


def share(work: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """work(items), with each rank doing a part and getting every result."""
    parts = gather(work(items[rank() :: size()]))
    return [parts[i % size()][i // size()] for i in range(len(items))]


@contextmanager
def one_first() -> Iterator[None]:
    """One rank on each node goes ahead and fills a cache, which the others then find."""
    if local_rank() != 0:
        wait()
    yield
    if local_rank() == 0:
        wait()


def name_this_attempt(store: dist.Store, me: int, everyone: int) -> str:
    """After a restart, torchrun's store still holds the dead ranks' addresses.

    So each attempt keeps its keys under a new name, which rank 0 tells to all who ask.
    """
    if me > 0:
        name = store.get(f"answer/{store.add('asked', 1)}").decode()
        store.add(name, 1)
        return name
    name = os.urandom(8).hex()
    while store.add(name, 0) < everyone - 1:
        asked = store.add("asked", 0)
        for ticket in range(max(0, asked - everyone), asked):
            store.set(f"answer/{ticket + 1}", name)
        time.sleep(0.01)
    return name


def join() -> None:
    global patient_group
    if torch.cuda.is_available():
        if local_rank() >= torch.cuda.device_count():
            raise UserError("there are more ranks than GPUs; use --nproc-per-node gpu")
        torch.cuda.set_device(device())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, me, everyone = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(name_this_attempt(store, me, everyone), store)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=me, world_size=everyone)
        patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))


def leave(status: int) -> NoReturn:
    """End every rank together."""
    global patient_group
    wait()
    if dist.is_initialized():
        dist.destroy_process_group()
        patient_group = None  # joins its threads, which can abort a process that exits before them
    sys.exit(status)


def launch(main: Callable[[], None]) -> None:
    """Run a script's main() on this rank, under torchrun or alone."""
    # What these libraries warn of is either handled here or is an error of ours.
    warnings.filterwarnings("ignore", module=r"torch|transformers|peft|huggingface_hub|lib\.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    try:
        join()
        main()
        leave(0)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        # Most errors strike every rank. The first reports it, and torchrun then ends the rest.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(5 if local_rank() else 0)
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            sys.exit(f"error: {OUT_OF_MEMORY}")
        if isinstance(error, UserError | OSError):
            sys.exit("error: " + " ".join(str(error).split()))
        raise
