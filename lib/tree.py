"""Lay many sequences out as one row, in which each shared prefix appears once.

    A B C D               A B C D E F G H     in depth-first order
    A B E F       ->      0 1 2 3 2 3 0 1     depth: the position in its own sequence
    G H                   6 6 4 4 6 6 8 8     end: one past its last descendant

Token q may see token k if k <= q < end[k], which is to say that k is its ancestor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass
class Tree:
    ids: np.ndarray  # (T,)
    depth: np.ndarray  # (T,)
    end: np.ndarray  # (T,)
    paths: list[np.ndarray]  # for each sequence, where its tokens lie in the row


def sort_key(ids: np.ndarray) -> bytes:
    """In this order, each sequence shares its longest prefix with a neighbour."""
    return ids.astype(">u4").tobytes()


def overlap(a: np.ndarray, b: np.ndarray, least: int = 1) -> int:
    """The length of the common prefix, or 0 if that is under `least`."""
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    length = int(differs[0]) if len(differs) else length
    return length if length >= least else 0


def pack(sequences: Sequence[np.ndarray], least: int = 1, multiple: int = 1) -> Tree:
    """Share prefixes of at least `least` tokens, and pad the row to a multiple."""
    previous = path = np.empty(0, np.int64)
    paths, used = [path] * len(sequences), 0
    for i in sorted(range(len(sequences)), key=lambda i: sort_key(sequences[i])):
        shared = overlap(previous, sequences[i], least)
        fresh = len(sequences[i]) - shared
        paths[i] = path = np.concatenate([path[:shared], used + np.arange(fresh)])
        previous, used = sequences[i], used + fresh

    width = max(multiple, used + -used % multiple)  # a rank with no rows still runs
    ids, depth = np.zeros(width, np.int64), np.zeros(width, np.int64)
    end = np.arange(1, width + 1)  # padding sees only itself
    for tokens, path in zip(sequences, paths, strict=True):
        ids[path], depth[path] = tokens, np.arange(len(path))
        end[path] = np.maximum(end[path], path[-1] + 1)
    return Tree(ids, depth, end, paths)


def size(sequences: Sequence[np.ndarray], least: int = 1) -> int:
    """How many tokens pack() would lay out."""
    ordered = sorted(sequences, key=sort_key)
    shared = sum(overlap(a, b, least) for a, b in pairwise(ordered))
    return sum(map(len, ordered)) - shared
