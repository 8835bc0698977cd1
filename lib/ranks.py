"""The processes of one job, which torch.distributed calls ranks. Each drives one GPU."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from .errors import UserError

T = TypeVar("T")
# Python objects travel in a process group of their own, whose time limit outlasts any download.
cpu_group: Any = None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def device() -> torch.device:
    return torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")


def full_tensor(tensor: Tensor) -> Tensor:
    """Under --shard each rank holds a slice; this all-gathers them."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def say(text: str) -> None:
    if rank() == 0:
        with suppress(OSError):  # a closed terminal must not stop a checkpoint
            tqdm.write(text)
            sys.stdout.flush()


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=cpu_group)
    return values


def wait() -> None:
    gather(None)


def divide(work: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """work(items), with each rank doing a slice and getting every result."""
    start, end = rank() * len(items) // size(), (rank() + 1) * len(items) // size()
    return [result for results in gather(work(items[start:end])) for result in results]


@contextmanager
def one_first() -> Iterator[None]:
    """One rank on each node goes ahead and fills a cache, which the others then find."""
    if local_rank() != 0:
        wait()
    yield
    if local_rank() == 0:
        wait()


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
    global cpu_group
    if torch.cuda.is_available():
        if local_rank() >= torch.cuda.device_count():
            raise UserError("there are more ranks than GPUs; use --nproc-per-node gpu")
        torch.cuda.set_device(device())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, my_rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(agree_on_prefix(store, my_rank, world_size), store)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=world_size)
        cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))


def destroy_process_group() -> None:
    global cpu_group
    wait()
    if dist.is_initialized():
        dist.destroy_process_group()
        cpu_group = None  # joins its threads, which can abort a process that exits before them
