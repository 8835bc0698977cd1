"""Attention over a prefix tree, registered with transformers under the name "tree".

Both versions cut the row into tiles and skip those in which no token sees any other. A GPU
does that in FlexAttention. On a CPU, where that has no backward pass, it is a short loop.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from .ranks import to_device
from .tree import Tree

TILE = 128
MANY_KEYS = 2048  # past this, a tile's weights are computed again rather than kept
# What models pass to their attention that does not change it. Anything else is refused.
HARMLESS = {
    "cache_position", "logits_to_keep", "output_attentions", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "sliding_window", "use_cache",
}  # fmt: skip


def visible(q: Any, k: Any, end: Any, depth: Any, window: int | None) -> Any:
    ancestor = (k <= q) & (q < end[k])
    return ancestor if window is None else ancestor & (depth[q] - depth[k] < window)


@dataclass
class Tiles:
    keys: Tensor  # for each tile of queries in turn, the keys that any of them sees
    masks: list[Tensor]  # (queries, those keys): 0 where visible, else -inf


def tiles(tree: Tree, window: int | None, device: torch.device) -> Tiles:
    keys, masks = [], []
    for start in range(0, len(tree.ids), TILE):
        q = np.arange(start, min(start + TILE, len(tree.ids)))
        k = np.flatnonzero(tree.end[: q[-1] + 1] > start)
        mask = visible(q[:, None], k, tree.end, tree.depth, window)
        seen = mask.any(0)
        spare = -seen.sum() % 32  # a kernel is built for each shape, so there should be few
        keys.append(np.pad(k[seen], (0, spare)))
        bias = np.where(np.pad(mask[:, seen], [(0, 0), (0, spare)]), 0, -np.inf).copy()
        masks.append(torch.as_tensor(bias, dtype=torch.bfloat16, device=device))
    return Tiles(torch.as_tensor(np.concatenate(keys), device=device), masks)


def block_mask(tree: Tree, window: int | None, device: torch.device) -> BlockMask:
    """Tiles are classed by their extremes, so nothing of size (T, T) is built."""
    ends, depths = tree.end.reshape(-1, TILE), tree.depth.reshape(-1, TILE)
    q, k = np.arange(len(ends))[:, None], np.arange(len(ends))
    live = (k <= q) & (ends.max(1) > q * TILE)
    full = (k < q) & (ends.min(1) >= (q + 1) * TILE)
    if window is not None:
        live &= depths.min(1)[:, None] - depths.max(1) < window
        full &= depths.max(1)[:, None] - depths.min(1) < window
    partial_counts, partial_indices, full_counts, full_indices = (
        to_device(table.astype(np.int32), device)[None, None]
        for kind in (live & ~full, full)
        for table in (kind.sum(1), np.argsort(~kind, axis=1, kind="stable"))
    )
    end, depth = (to_device(array.astype(np.int32), device) for array in (tree.end, tree.depth))
    return BlockMask.from_kv_blocks(
        partial_counts,
        partial_indices,
        full_counts,
        full_indices,
        mask_mod=lambda batch, head, q, k: visible(q, k, end, depth, window),
        seq_lengths=(len(tree.ids), len(tree.ids)),
    )


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Written out, since on a CPU this takes a third of the fused kernel's time in bfloat16."""
    scores = (q.flatten(1, 2) @ k.mT).unflatten(1, q.shape[1:3]) + mask.to(q.dtype)[:, None]
    return (scores.softmax(-1).flatten(1, 2) @ v).unflatten(1, q.shape[1:3])


@torch.compiler.disable  # every row has tiles of other sizes
def attend_by_tile(q: Tensor, k: Tensor, v: Tensor, tiles: Tiles, scale: float | None) -> Tensor:
    q = q[0] * (scale or q.shape[-1] ** -0.5)
    q = q.unflatten(0, (k.shape[1], -1)).transpose(1, 2)  # (key heads, T, queries of each, D)
    sizes = [mask.shape[1] for mask in tiles.masks]
    keys, values = (x[0].index_select(1, tiles.keys).split(sizes, 1) for x in (k, v))
    outputs = [
        checkpoint(attend, *tile, use_reentrant=False) if size > MANY_KEYS else attend(*tile)
        for size, *tile in zip(sizes, q.split(TILE, 1), keys, values, tiles.masks, strict=True)
    ]
    return torch.cat([out.transpose(0, 1) for out in outputs]).flatten(1, 2)[None]


compiled_flex = torch.compile(flex_attention)


def tree_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, T, D)
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,  # the layer's sliding window: see the end of this file
    *,
    tree_masks: dict[int | None, BlockMask | Tiles],
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = True,
    **other: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name in other if name not in HARMLESS and other[name] is not None]
    if unknown or dropout or is_causal is False:
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'other options'}")
    mask = tree_masks[attention_mask]
    query, key = query.to(value.dtype), key.to(value.dtype)  # float32 norms and RoPE widen them
    if isinstance(mask, Tiles):
        return attend_by_tile(query, key, value, mask, scaling), None
    flex: Any = flex_attention if torch.compiler.is_compiling() else compiled_flex
    options = {"FORCE_USE_FLEX_ATTENTION": True}  # never the decoding kernel
    out = flex(
        query, key, value, block_mask=mask, scale=scaling, enable_gqa=True, kernel_options=options
    )
    return out.transpose(1, 2), None


AttentionInterface.register("tree", tree_attention)
# A model hands each layer what the mask function returned for it. Ours returns just the window.
AttentionMaskInterface.register("tree", lambda local_size=None, **unused: local_size)
