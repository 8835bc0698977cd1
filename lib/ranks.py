"""The processes of one job, which torch.distributed calls ranks. Each drives one GPU.

run/launch.py joins them in a process group.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from tqdm import tqdm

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


def my_slice(items: list[T]) -> list[T]:
    return items[rank() * len(items) // size() : (rank() + 1) * len(items) // size()]


def gather_lists(mine: list[T]) -> list[T]:
    """Every rank's list, end to end. This undoes my_slice."""
    return [item for theirs in gather(mine) for item in theirs]


@contextmanager
def one_first() -> Iterator[None]:
    """One rank on each node goes ahead and fills a cache, which the others then find."""
    if local_rank() != 0:
        wait()
    yield
    if local_rank() == 0:
        wait()
