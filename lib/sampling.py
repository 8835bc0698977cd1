"""Sample replies, with a KV cache that holds each prompt once for all of its samples.

Attention at a new token needs the keys and values of every earlier one. They never change, so
they are cached, and each step runs the model on just one token of each unfinished reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import load, prefix_tree, ranks
from .batching import concat
from .config import FilterConfig, SamplingConfig
from .head import row_blocks
from .model import Model

GROWTH = 32  # the cache grows by this many tokens at a time, so that kernels see few shapes


@dataclass(eq=False)
class Reply:
    number: int  # its place among the prompts
    prompt: np.ndarray
    stops: list[int]
    uniform: np.ndarray  # a random number for each position: its batch and rank do not matter
    ids: list[int] = field(default_factory=list)  # with its stop token, if it reached one
    stats: list[list[float]] = field(default_factory=list)  # of each token: logp, entropy, value

    @property
    def truncated(self) -> bool:
        """Whether it has not reached a stop token."""
        return not self.ids or self.ids[-1] not in self.stops

    @property
    def is_running(self) -> bool:
        return self.truncated and len(self.ids) < len(self.uniform)

    def rewind(self, length: int) -> None:
        """Keep only the first tokens. Sampling goes on from there."""
        del self.ids[length:], self.stats[length:]

    def text(self, tokenizer: Any) -> str:
        """As written, less its stop token."""
        return tokenizer.decode(self.ids if self.truncated else self.ids[:-1])


# Called after each new token, with the logits that gave it. It may replace that token, or rewind.
Editor = Callable[[Reply, Tensor], None]


class KVCache:
    """A reply attends to two stores: its prompt's, which other samples share, and its own.

    A prompt's last token counts as its replies' first, so a step always feeds a reply's last token,
    and rewinding just moves the place where that is written.
    Shapes: G prompts, S samples of each, n replies, H key heads, R queries per key head, D size.
    """

    def __init__(self, model: Any, tree: prefix_tree.PrefixTree, replies: list[Reply]) -> None:
        self.model, self.windows, self.replies, self.room = model, tree.windows, list(replies), 0
        groups: dict[bytes, list[Reply]] = {}
        for reply in replies:
            groups.setdefault(reply.prompt.tobytes(), []).append(reply)
        self.grid = len(groups), max(map(len, groups.values()))  # (G, S)
        self.slot_of: dict[Reply, int] = {}  # each reply's place in that grid
        for g, group in enumerate(groups.values()):
            self.slot_of |= {reply: g * self.grid[1] + s for s, reply in enumerate(group)}
        self.prompts: dict[Any, list[Tensor]] = {}  # layer -> keys and values, (H * G, width, D)
        self.own: dict[Any, list[Tensor]] = {}  # layer -> keys and values, (n, H, room, D)

        # Prefill: run the prompts as one tree, and keep what each layer's attention is given.
        packed = tree([group[0].prompt for group in groups.values()])
        self.width = prefix_tree.round_up(max(map(len, packed.paths)), GROWTH)
        longest = prefix_tree.round_up(len(replies[0].uniform), GROWTH)
        index = concat([np.pad(path, (0, self.width - len(path))) for path in packed.paths])

        def record(kernel: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
            along_paths = (x[0].index_select(1, index) for x in (k, v))
            self.prompts[layer] = [x.view(-1, self.width, x.shape[2]) for x in along_paths]
            full = [x.new_empty(len(replies), x.shape[1], longest, x.shape[3]) for x in (k, v)]
            self.own[layer] = [store[:, :, :0] for store in full]  # reserved now, and grown into
            return kernel(layer, q, k, v, scale)

        kernels = {w: partial(record, kernel) for w, kernel in packed.inputs["kernels"].items()}
        prefix_tree.hidden_states(model, **packed.inputs | {"kernels": kernels})

    def drop_finished(self) -> None:
        """The last running replies move into the rows of finished ones."""
        count = sum(reply.is_running for reply in self.replies)
        holes = [i for i, reply in enumerate(self.replies[:count]) if not reply.is_running]
        movers = [i for i, reply in enumerate(self.replies) if i >= count and reply.is_running]
        for hole, mover in zip(holes, movers, strict=True):
            self.replies[hole] = self.replies[mover]
        del self.replies[count:]
        to, source = concat([holes]), concat([movers])
        for stores in self.own.values():
            stores[:] = [store.index_copy_(0, to, store[source])[:count] for store in stores]

    def step(self) -> Tensor:  # (n, hidden size)
        """Run each reply's last token, for the hidden state that predicts its next."""
        if max(len(reply.ids) for reply in self.replies) == self.room:
            self.room += GROWTH
            for store in chain(*self.own.values()):
                grown = F.pad(store, (0, 0, 0, GROWTH))
                store.resize_(grown.shape).copy_(grown)  # in place, so memory does not fragment
        tokens = concat([reply.ids[-1:] or reply.prompt[-1:] for reply in self.replies])[:, None]
        start = concat([[len(reply.prompt) - 1 for reply in self.replies]])[:, None]
        written = concat([[len(reply.ids) for reply in self.replies]])[:, None]
        self.slots = concat([[self.slot_of[reply] for reply in self.replies]])
        rows = concat([range(len(tokens))])
        self.row_in_slot = rows.new_zeros(self.grid).flatten().index_copy_(0, self.slots, rows)
        self.write_at = rows, slice(None), written[:, 0]

        # How far back each stored key is. Padding and rewound tokens get a negative distance.
        in_prompt, in_reply = concat([range(self.width)]), concat([range(self.room)])
        to_prompt = torch.where(in_prompt < start, start + written - in_prompt, -1)
        distance = torch.cat([to_prompt, written - in_reply], -1)[:, None, None]
        seen = {w: (distance >= 0) & (distance < (w or 2**31)) for w in self.windows}
        masks = {w: torch.where(seen[w], 0.0, -torch.inf).bfloat16() for w in seen}
        inputs = {"position_ids": start + written, "attention_mask": torch.ones_like(tokens)}
        kernels = {window: partial(self.attend, mask) for window, mask in masks.items()}
        return prefix_tree.hidden_states(self.model, input_ids=tokens, kernels=kernels, **inputs)[0]

    def attend(
        self, mask: Tensor, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Any:
        (prompt_keys, prompt_values), (keys, values) = self.prompts[layer], self.own[layer]
        keys[self.write_at], values[self.write_at] = k[:, :, 0], v[:, :, 0]
        q = q.reshape(*k.shape[:2], -1, q.shape[3])  # (n, H, R, D)
        scores = torch.cat([self.by_prompt(q, prompt_keys.mT), q @ keys.mT], -1)
        weights = torch.add(mask, scores, alpha=scale).softmax(-1)  # mask + scale * scores
        on_prompt, on_reply = weights.split([self.width, self.room], -1)
        output = (on_reply @ values).add_(self.by_prompt(on_prompt, prompt_values))
        return output.view(len(q), 1, -1, output.shape[3])

    def by_prompt(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each reply's x @ its prompt's matrix, with one product for all of a prompt's samples."""
        grid = x.transpose(0, 1).index_select(1, self.row_in_slot)  # (H, G * S, R, ...)
        product = grid.view(len(matrices), -1, x.shape[3]).bmm(matrices)  # (H * G, S * R, ...)
        return product.view(*grid.shape[:3], -1).index_select(1, self.slots).transpose(0, 1)


def filters(config: FilterConfig) -> list[Any]:
    top_k = [transformers.TopKLogitsWarper(config.top_k)] if config.top_k else []
    top_p = [transformers.TopPLogitsWarper(config.top_p)] if config.top_p < 1 else []
    min_p = [transformers.MinPLogitsWarper(config.min_p)] if config.min_p else []
    return top_k + top_p + min_p


@dataclass
class Sampler:
    model: Model
    config: SamplingConfig
    stops: list[int]
    filters: Sequence[Any] = ()  # transformers' logits processors, such as top-p
    editor: Editor | None = None

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], step: int = -1, first: int = 0) -> list[Reply]:
        """A reply to each prompt. Each rank samples some, and gets all.

        A reply's randomness comes from the seed, the step and its number, counted from `first`.
        """
        model = self.model.sampling_copy()
        stops = self.stops + load.stop_tokens(load.unwrap(model.model).generation_config)
        replies = []
        for number, prompt in enumerate(prompts, first):
            random = np.random.default_rng([self.config.seed, step + 1, number, 1])
            uniform = random.random(self.config.max_new_tokens, np.float32)
            replies.append(Reply(number, np.asarray(prompt), stops, uniform))

        mine = ranks.my_slice(replies)
        size = self.config.sample_batch or self.batch_that_fits(max(map(len, prompts)))
        complete = self.with_cache if model.layout.tree else self.with_generate
        for start in range(0, len(mine), size):
            complete(model, mine[start : start + size])
        return ranks.gather_lists(mine)

    def batch_that_fits(self, longest_prompt: int) -> int:
        config, memory = self.model.model.config.get_text_config(), 4 * 2**30
        if ranks.device().type == "cuda":
            total = torch.cuda.get_device_properties().total_memory
            memory = int(0.8 * total) - torch.cuda.memory_allocated()
        tree = self.model.layout.tree
        sizes = [heads * (k + v) for _, heads, k, v in tree.shapes] if tree else []
        per_token = config.num_hidden_layers * max(sizes, default=2 * config.hidden_size)
        cached = per_token * (longest_prompt + self.config.max_new_tokens)
        passing = 16 * config.hidden_size * longest_prompt + 12 * config.vocab_size  # MLP, logits
        return max(1, min(256, memory // ((cached + passing) * self.model.dtype.itemsize)))

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:  # (n, V), (n,) -> (n, 3)
        """The token at each random number's place in the distribution; its logp; the entropy."""
        scores = logits.to(torch.float32, copy=True).div_(self.config.temperature or 1)
        for keep_likeliest in self.filters:
            scores = keep_likeliest(None, scores)
        logp = scores.log_softmax(-1)
        p = logp.exp()
        if self.config.temperature:
            below = p.cumsum(-1)
            tokens = torch.searchsorted(below, uniform[:, None] * below[:, -1:], right=True)
            tokens = tokens.clamp(max=p.shape[1] - 1)
        else:
            tokens = p.argmax(-1, keepdim=True)
        entropy = -p.mul_(logp).nansum(-1, keepdim=True)  # a filtered token has 0 * -inf
        return torch.cat([tokens, logp.gather(1, tokens), entropy], -1)

    def extend(self, replies: list[Reply], logits: Tensor, values: Tensor) -> None:
        """Add a token to each reply."""
        uniform = concat([[reply.uniform[len(reply.ids)] for reply in replies]], np.float32)
        drawn = torch.cat([self.draw(*block) for block in row_blocks(logits, uniform)])
        rows = torch.cat([drawn, values[:, None]], -1).tolist()
        for i, (reply, (token, *stats)) in enumerate(zip(replies, rows, strict=True)):
            reply.ids.append(int(token))
            reply.stats.append(stats)
            if self.editor:
                self.editor(reply, logits[i])

    @torch.inference_mode()
    def with_cache(self, model: Model, replies: list[Reply]) -> None:
        inner = load.unwrap(model.model)
        cache = KVCache(inner, model.layout.tree, replies)  # type: ignore[arg-type]
        while cache.replies:
            hidden = cache.step()
            logits = model.transform(inner.get_output_embeddings()(hidden))
            self.extend(cache.replies, logits, model.values(hidden))
            if not all(reply.is_running for reply in cache.replies):
                cache.drop_finished()

    def with_generate(self, model: Model, replies: list[Reply]) -> None:
        """For a model that takes no tree. A reply that is rewound waits for the next round."""
        inner, stop = load.unwrap(model.model), replies[0].stops[0]
        hidden: list[Tensor] = []
        special_tokens = {"eos_token_id": stop, "pad_token_id": stop}
        inner.generation_config = transformers.GenerationConfig(**special_tokens)

        def force(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Extend the active replies, and leave generate() no choice but their new tokens."""
            rows, lengths = list(active), [len(reply.ids) for reply in replies]
            self.extend([replies[i] for i in rows], logits[rows], model.values(hidden.pop()[rows]))
            not_rewound = [i for i in rows if len(replies[i].ids) > lengths[i]]
            active[:] = [i for i in not_rewound if replies[i].is_running]
            tokens = [reply.ids[-1] if i in active else stop for i, reply in enumerate(replies)]
            return torch.full_like(logits, -torch.inf).scatter(1, concat([tokens])[:, None], 0.0)

        head = inner.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][:, -1])):
            while replies := [reply for reply in replies if reply.is_running]:
                active = list(range(len(replies)))
                texts = [concat([reply.prompt, reply.ids]) for reply in replies]
                ids = pad_sequence(texts, batch_first=True, padding_value=-1, padding_side="left")
                inner.generate(
                    input_ids=ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    logits_processor=transformers.LogitsProcessorList([force]),
                    max_new_tokens=self.config.max_new_tokens,
                    use_cache=True,
                    synced_gpus=False,
                )
