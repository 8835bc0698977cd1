"""Run many sequences as one row, with each shared prefix once. This file can be pasted anywhere.

    A B C D               A B C D E F G H     the tree's tokens, in depth-first order
    A B E F       ->      0 1 2 3 2 3 0 1     depth: the position in its own sequence
    G H                   6 6 4 4 6 6 8 8     end: one past its last descendant

Token q attends to token k if k <= q < end[k], that is, if k is its ancestor.

    tree = prefix_tree.enable(model)  # raises Unsupported, with the reason
    packed = tree([prompt + chosen, prompt + rejected])
    logits = model(**packed.inputs).logits[0][packed.paths[0]]  # as if it had run alone
    tree.disable()  # the model's own attention again, as generate() needs
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface

TILE = 128  # attention skips each square of about this size in which no token sees another


class Unsupported(Exception):
    """This model, or this kernel on this device, cannot run a prefix tree."""


class Tree(NamedTuple):
    ids: np.ndarray  # (T,)
    depth: np.ndarray  # (T,)
    end: np.ndarray  # (T,)
    paths: list[np.ndarray]  # for each sequence, where its tokens are in the row


class Packed(NamedTuple):
    inputs: dict[str, Any]  # the model's keyword arguments
    paths: list[np.ndarray]  # for each sequence, where its tokens are in the flattened output


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU to finish its queue."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def sort_key(ids: np.ndarray) -> bytes:
    """In this order, each sequence shares its longest prefix with a neighbour."""
    return ids.astype(">u4").tobytes()


def shared_prefix(a: np.ndarray, b: np.ndarray, min_shared_prefix: int = 1) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    if len(differences):
        length = int(differences[0])
    return length if length >= min_shared_prefix else 0


def count_tokens(sequences: Sequence[np.ndarray], min_shared_prefix: int = 1) -> int:
    """How many tokens the tree of these sequences has."""
    ordered = sorted(sequences, key=sort_key)
    shared = sum(shared_prefix(a, b, min_shared_prefix) for a, b in pairwise(ordered))
    return sum(map(len, ordered)) - shared


def build(sequences: Sequence[np.ndarray], min_shared_prefix: int = 1, multiple: int = 1) -> Tree:
    """The tree, padded to a multiple. Sorting the sequences gives the depth-first order."""
    previous = path = np.empty(0, np.int64)
    paths, used = [path] * len(sequences), 0
    for i in sorted(range(len(sequences)), key=lambda i: sort_key(sequences[i])):
        shared = shared_prefix(previous, sequences[i], min_shared_prefix)
        new = len(sequences[i]) - shared
        paths[i] = path = np.concatenate([path[:shared], used + np.arange(new)])
        previous, used = sequences[i], used + new

    # At least two tiles: the compiler treats a size of 1 as a special case, and compiles again.
    width = round_up(max(used, 2 * multiple), multiple)
    ids, depth = np.zeros(width, np.int64), np.zeros(width, np.int64)
    end = np.arange(1, width + 1)  # padding sees only itself
    for tokens, path in zip(sequences, paths, strict=True):
        ids[path], depth[path] = tokens, np.arange(len(path))
        end[path] = np.maximum(end[path], path[-1] + 1)
    return Tree(ids, depth, end, paths)


def visible(q: Any, k: Any, end: Any, depth: Any, window: int | None) -> Any:
    is_ancestor = (k <= q) & (q < end[k])
    return is_ancestor if window is None else is_ancestor & (depth[q] - depth[k] < window)


# Two attention kernels. Each takes (1, heads, T, D) tensors, and returns (1, T, heads, D).


def tile_edges(tree: Tree) -> list[int]:
    """A tile ends where a branch does, if one is near. Spanning two branches takes more keys."""
    edges, drop = [0], -np.diff(tree.depth, prepend=0)  # the depth drops where a branch starts
    while edges[-1] + 2 * TILE < len(drop):
        near = edges[-1] + np.arange(TILE // 2, TILE * 3 // 2)
        branch = near[drop[near].argmax()]
        edges.append(branch if drop[branch] > 0 else edges[-1] + TILE)
    return [*edges, len(drop)]


class Tiles:
    """Plain PyTorch: a loop over tiles of queries, each with only the keys that it sees."""

    def __init__(self, tree: Tree, window: int | None, device: torch.device) -> None:
        self.tiles = []
        for start, stop in pairwise(tile_edges(tree)):
            q, k = np.arange(start, stop), np.flatnonzero(tree.end[:stop] > start)
            mask = visible(q[:, None], k, tree.end, tree.depth, window)
            seen = mask.any(0)
            padding = round_up(seen.sum(), 32) - seen.sum()  # a CPU builds a kernel per shape
            keys = to_device(np.pad(k[seen], (0, padding)), device)
            mask = np.pad(mask[:, seen], [(0, 0), (0, padding)])
            bias = torch.tensor(np.where(mask, 0, -np.inf)).to(device, torch.bfloat16).contiguous()
            self.tiles.append((slice(start, stop), keys, bias))

    @torch.compiler.disable  # every row has tiles of other sizes
    def __call__(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if torch.is_autocast_enabled(q.device.type):  # it will be off in backward()
            q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        q = (q[0] * scale).transpose(0, 1).unflatten(1, (k.shape[1], -1))
        k, v = k[0].contiguous(), v[0].contiguous()
        return TiledAttention.apply(q, k, v, self.tiles).flatten(1, 2)[None]


def attention_weights(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    """Written out, since on a CPU that takes a third of the fused kernel's time in bfloat16."""
    scores = q.bmm(k.mT).unflatten(1, (len(bias), -1)).add_(bias[:, None])
    return scores.softmax(-1, dtype=q.dtype).flatten(1, 2)


class TiledAttention(torch.autograd.Function):
    """As in FlashAttention, backward() computes the weights again, though a CPU keeps small ones.

    k and v are (H, T, D). q is (T, H, R, D), with the R query heads that share each key head.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: list[Any]) -> Tensor:
        output, kept = q.new_empty(*q.shape[:3], v.shape[2]), []
        for rows, keys, bias in tiles:
            tile_q = q[rows].transpose(0, 1).flatten(1, 2)  # (H, rows * R, D)
            p = attention_weights(tile_q, k.index_select(1, keys), bias)
            tile_output = p.bmm(v.index_select(1, keys))
            output[rows] = tile_output.unflatten(1, (len(bias), -1)).transpose(0, 1)
            kept.append(p if p.is_cpu and len(keys) <= 1024 else None)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.tiles = tiles
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, *kept = ctx.saved_tensors
        dq = torch.empty_like(q)
        dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))  # sums over many tiles
        for (rows, keys, bias), p in zip(ctx.tiles, kept, strict=True):
            tile_q, tile_grad = (x[rows].transpose(0, 1).flatten(1, 2) for x in (q, grad))
            tile_k, tile_v = k.index_select(1, keys), v.index_select(1, keys)
            p = attention_weights(tile_q, tile_k, bias) if p is None else p
            d_scores = tile_grad.bmm(tile_v.mT).mul_(p)
            d_scores.addcmul_(p, d_scores.sum(-1, keepdim=True), value=-1)  # through the softmax
            dq[rows] = d_scores.bmm(tile_k).unflatten(1, (len(bias), -1)).transpose(0, 1)
            dk.index_add_(1, keys, d_scores.mT.bmm(tile_q).float())
            dv.index_add_(1, keys, p.mT.bmm(tile_grad).float())
        return dq, dk, dv, None


@cache
def compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


class Flex:
    """FlexAttention, for a GPU. Tiles are classed by their extremes, so no (T, T) mask is built."""

    def __init__(self, tree: Tree, window: int | None, device: torch.device, options: Any) -> None:
        ends, depths = tree.end.reshape(-1, TILE), tree.depth.reshape(-1, TILE)
        q, k = np.arange(len(ends))[:, None], np.arange(len(ends))
        some_visible = (k <= q) & (ends.max(1) > q * TILE)
        all_visible = (k < q) & (ends.min(1) >= (q + 1) * TILE)
        if window is not None:
            some_visible &= depths.min(1)[:, None] - depths.max(1) < window
            all_visible &= depths.max(1)[:, None] - depths.min(1) < window

        def table(tiles: np.ndarray) -> list[Tensor]:  # each row's count of tiles, and their list
            arrays = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
            return [to_device(array.astype(np.int32)[None, None], device) for array in arrays]

        end, depth = (to_device(x.astype(np.int32), device) for x in (tree.end, tree.depth))
        tables: list[Any] = table(some_visible & ~all_visible) + table(all_visible)
        rule: dict[str, Any] = {"mask_mod": lambda b, h, q, k: visible(q, k, end, depth, window)}
        self.mask = BlockMask.from_kv_blocks(*tables, **rule)
        self.options = options | {"FORCE_USE_FLEX_ATTENTION": True}  # never the decoding kernel

    def __call__(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        flex: Any = flex_attention if torch.compiler.is_compiling() else compiled_flex_attention()
        options = dict(scale=scale, enable_gqa=True, kernel_options=self.options)
        return flex(q, k, v, block_mask=self.mask, **options).transpose(1, 2)


def flex_blocks(size: int) -> dict[str, int]:
    """Smaller blocks need less of the GPU's shared memory."""
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
    return dict.fromkeys(names, size) | {"num_stages": 1, "num_warps": 4}


# The kernels to try, fastest first: a name, and FlexAttention's options.
KERNELS: list[tuple[str, dict[str, int] | None]] = [
    ("FlexAttention", {}),
    ("FlexAttention in blocks of 32", flex_blocks(32)),
    ("FlexAttention in blocks of 16", flex_blocks(16)),
    ("tiles", None),
]
# What models pass to their attention that does not change it. Anything else is refused.
HARMLESS = {
    "cache_position", "logits_to_keep", "output_attentions", "output_hidden_states",
    "output_router_logits", "position_ids", "return_dict", "sliding_window", "use_cache",
}  # fmt: skip


def tree_attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,  # the layer's sliding window: see the mask function below
    *,
    kernels: dict[int | None, Callable[..., Tensor]],  # one for each window
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = True,
    **other: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name in other if name not in HARMLESS and other[name] is not None]
    if unknown or dropout or is_causal is False:
        raise Unsupported(f"its attention takes {', '.join(unknown) or 'dropout or no mask'}")
    query, key = query.to(value.dtype), key.to(value.dtype)  # float32 norms and RoPE widen them
    scale = scaling or query.shape[-1] ** -0.5
    return kernels[attention_mask](layer, query, key, value, scale), None


AttentionInterface.register("tree", tree_attention)
# A model hands each layer what the mask function returned for it. Ours returns just the window.
AttentionMaskInterface.register("tree", lambda local_size=None, **unused: local_size)


@dataclass
class PrefixTree:
    """Call it with lists of token ids, for the model's inputs."""

    model: Any
    own_attention: str
    device: torch.device
    windows: set[int | None]  # of the model's layers; None is full attention
    flex_options: dict[str, int] | None = None  # None means tiles
    fallback: str = ""  # if the fastest kernel failed: which is used, and why
    shapes: set[tuple[int, ...]] = field(default_factory=set)  # see check_model

    def disable(self) -> None:
        set_attention(self.model, self.own_attention)

    @property
    def min_shared_prefix(self) -> int:
        """Sharing a short prefix activates extra attention tiles, which cost more than it saves."""
        return 1 if self.flex_options is None else 32

    def kernel(self, tree: Tree, window: int | None) -> Tiles | Flex:
        if self.flex_options is None:
            return Tiles(tree, window, self.device)
        return Flex(tree, window, self.device, self.flex_options)

    def __call__(self, sequences: Sequence[Any]) -> Packed:
        multiple = 32 if self.flex_options is None else TILE
        tree = build([np.asarray(ids) for ids in sequences], self.min_shared_prefix, multiple)
        ids = to_device(tree.ids[None], self.device)
        inputs = {
            "input_ids": ids,
            "position_ids": to_device(tree.depth[None], self.device),
            "attention_mask": torch.ones_like(ids),  # with none, transformers waits for the GPU
            "kernels": {window: self.kernel(tree, window) for window in self.windows},
        }
        return Packed(inputs, tree.paths)


def pad(sequences: Sequence[np.ndarray], device: torch.device) -> Packed:
    """The plain alternative to a tree, which suits any causal model: a row for each sequence."""
    width = max([2, *map(len, sequences)])
    ids = np.zeros((max(1, len(sequences)), width), np.int64)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence  # the padding comes after, so it needs no mask
    paths = [i * width + np.arange(len(sequence)) for i, sequence in enumerate(sequences)]
    return Packed({"input_ids": to_device(ids, device)}, paths)


# The checks. They experiment on the model and the device, in place of a list of what works.


def hidden_states(model: Any, **inputs: Any) -> tuple[Tensor, Any]:
    """What the model feeds its head, as (tokens, width), and its output. The head gets no rows."""
    captured = []

    def capture(head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        captured.append(arguments[0])
        return arguments[0][..., :0, :]

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        output = model(**inputs, use_cache=False)
    return captured[0].flatten(0, 1), output


def probe_sequences(model: Any) -> list[np.ndarray]:
    """Three test sequences: two share a prefix, and one is unrelated. No token is special."""
    middle = model.get_input_embeddings().weight.shape[0] // 2
    return [middle + np.array(ids) for ids in ([0, 1, 2, 3], [0, 1, 4, 5, 6], [7, 8, 9])]


@torch.enable_grad()
def probe(model: Any, packed: Packed) -> tuple[Tensor, float]:
    """The test sequences' hidden states, and how much a token depends on those it must not see."""
    size = packed.inputs["input_ids"].numel()
    nudge = torch.zeros(size, 1, device=model.device, requires_grad=True)

    def add_nudge(module: nn.Module, ids: Any, embeddings: Tensor) -> Tensor:
        direction = torch.linspace(-1, 1, embeddings.shape[-1], device=nudge.device)
        return embeddings + (nudge * direction).view_as(embeddings).to(embeddings.dtype)

    with model.get_input_embeddings().register_forward_hook(add_nudge):
        hidden = hidden_states(model, **packed.inputs)[0].float()
    seen = packed.paths[1][:-1]  # by a token with another branch before it and its own future after
    (gradient,) = torch.autograd.grad(hidden[seen[-1]].sin().sum(), nudge)
    influence = gradient[:, 0].abs().cpu().numpy()
    leak = np.delete(influence, seen).max() / influence.max()
    return hidden[np.concatenate(packed.paths)].detach(), float(leak)


def set_attention(model: Any, name: str) -> None:
    is_multimodal = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if is_multimodal else name)


def check_model(model: Any, tree: PrefixTree) -> None:
    """Switch the model to tree attention, and test that each sequence scores as it does alone."""
    config, sequences = model.config.get_text_config(), probe_sequences(model)
    kinds = set(getattr(config, "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(others))} layers")
    with torch.no_grad():
        padded = pad(sequences, model.device)
        expected = hidden_states(model, **padded.inputs)[0][np.concatenate(padded.paths)]
        set_attention(model, "tree")
        if config._attn_implementation != "tree":
            raise Unsupported("its attention cannot be replaced")
        if expected.dtype != torch.float32:  # two kernels round too differently to be compared
            alone = [hidden_states(model, **tree([ids]).inputs)[0][: len(ids)] for ids in sequences]
            expected = torch.cat(alone)

    def record(kernel: Tiles, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        tree.shapes.add((q.shape[1], k.shape[1], k.shape[3], v.shape[3]))  # heads, and their sizes
        return kernel(layer, q, k, v, scale)

    packed = tree(sequences)
    packed.inputs["kernels"] = {w: partial(record, k) for w, k in packed.inputs["kernels"].items()}
    hidden, leak = probe(model, packed)
    tolerance = 1e-4 if expected.dtype == torch.float32 else 0.02
    if leak != 0 or not (hidden - expected).norm() <= tolerance * expected.float().norm():
        raise Unsupported("its sequences would not score as they do alone")


@torch.enable_grad()
def check_kernel(tree: PrefixTree, dtype: torch.dtype) -> None:
    """Run the kernel forward and backward at the model's shapes, against PyTorch's attention."""
    row = build([np.arange(300), np.r_[np.arange(150), np.arange(150)]], multiple=TILE)
    index, window = np.arange(len(row.ids)), max(tree.windows, key=lambda window: window or 0)
    mask = to_device(visible(index[:, None], index, row.end, row.depth, window), tree.device)
    random = torch.Generator().manual_seed(0)
    for heads, key_heads, key_size, value_size in tree.shapes:
        sizes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
        inputs = [torch.randn(1, len(index), *size, generator=random) for size in sizes]
        q, k, v = (x.to(tree.device, dtype).transpose(1, 2).requires_grad_() for x in inputs)
        ours = tree.kernel(row, window)(None, q, k, v, key_size**-0.5).transpose(1, 2)
        theirs = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        results = [[y, *torch.autograd.grad(y, (q, k, v), theirs.detach())] for y in (ours, theirs)]
        if not all((a - b).norm() <= 0.05 * b.norm() for a, b in zip(*results, strict=True)):
            raise Unsupported("its results are wrong")


def first_line(error: BaseException) -> str:
    """The cause, without what torch.compile wraps around it."""
    error = getattr(error, "inner_exception", error)
    if hasattr(error, "details"):  # a traceback, from one of the compiler's worker processes
        return error.details.strip().splitlines()[-1][:300]
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def choose_kernel(tree: PrefixTree, kernel: str, dtype: torch.dtype) -> None:
    if kernel == "auto" and tree.device.type != "cuda":
        kernel = "tiles"  # FlexAttention has no backward pass on a CPU
    failure = ""
    for name, options in {"auto": KERNELS, "flex": KERNELS[:-1], "tiles": KERNELS[-1:]}[kernel]:
        tree.flex_options = options
        try:
            check_kernel(tree, dtype)
        except Exception as error:  # no Triton, no C compiler, too little shared memory...
            failure = failure or f"{name} fails here ({first_line(error)})"
            continue
        tree.fallback = f"using {name}, since {failure}" if failure else ""
        return
    raise Unsupported(failure)


def enable(
    model: Any,
    kernel: str = "auto",  # or "flex" or "tiles"
    device: torch.device | None = None,  # where it will run, if it is not there yet
    dtype: torch.dtype | None = None,  # autocast's, if you use it
) -> PrefixTree:
    """Give a transformers model tree attention. If it raises, the model is left as it was."""
    config, was_training = model.config.get_text_config(), model.training
    windows = {None, getattr(config, "sliding_window", None)}
    tree = PrefixTree(model, config._attn_implementation, model.device, windows)
    try:
        check_model(model.eval(), tree)
        tree.device = device or model.device
        choose_kernel(tree, kernel, dtype or model.dtype)
    except Exception as error:
        tree.disable()
        reason = error if isinstance(error, Unsupported) else f"it fails ({first_line(error)})"
        raise Unsupported(reason) from error
    finally:
        model.train(was_training)
    return tree
