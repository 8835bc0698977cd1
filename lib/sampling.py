"""Sample replies, with a KV cache that holds each prompt once for all of its samples.

Attention at a new token needs the keys and values of every earlier one. They never change, so
they are cached, and each step runs the model on just one token of each unfinished reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from . import load, prefix_tree, ranks
from .batching import concat
from .config import FilterConfig, SamplingConfig
from .model import Model

GROWTH = 32  # the cache grows by this many tokens at a time, so that kernels see few shapes


@dataclass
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
        self.model, self.windows = model, tree.windows
        groups: dict[bytes, list[Reply]] = {}
        for reply in replies:
            groups.setdefault(reply.prompt.tobytes(), []).append(reply)
        self.samples = max(map(len, groups.values()))
        self.slot = {  # in a (G, S) grid
            reply.number: g * self.samples + s
            for g, group in enumerate(groups.values())
            for s, reply in enumerate(group)
        }
        self.prompts: dict[Any, list[Tensor]] = {}  # layer -> keys and values, (G, H, P, D)
        self.own: dict[Any, list[Tensor]] = {}  # layer -> keys and values, (n, H, room, D)
        self.replies, self.room = list(replies), 0
        self.prefill(tree, [group[0].prompt for group in groups.values()])

    def prefill(self, tree: prefix_tree.PrefixTree, prompts: list[np.ndarray]) -> None:
        """Run the prompts as one tree, and keep what each layer's attention is given."""
        packed, self.width = tree(prompts), prefix_tree.round_up(max(map(len, prompts)), GROWTH)
        index = concat([np.pad(path, (0, self.width - len(path))) for path in packed.paths])

        def record(kernel: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
            stores = [x[0][:, index].unflatten(1, (len(prompts), -1)) for x in (k, v)]
            self.prompts[layer] = [x.transpose(0, 1).contiguous() for x in stores]
            self.own[layer] = [
                x.new_zeros(len(self.replies), x.shape[1], 0, x.shape[3]) for x in (k, v)
            ]
            return kernel(layer, q, k, v, scale)

        kernels = {w: partial(record, kernel) for w, kernel in packed.inputs["kernels"].items()}
        prefix_tree.hidden_states(self.model, **packed.inputs | {"kernels": kernels})

    def keep(self, is_running: list[bool]) -> None:
        """Finished replies leave. The last running ones move into their rows."""
        count = sum(is_running)
        holes = [i for i in range(count) if not is_running[i]]
        movers = [i for i in range(count, len(is_running)) if is_running[i]]
        for hole, mover in zip(holes, movers, strict=True):
            self.replies[hole] = self.replies[mover]
        del self.replies[count:]
        to, source = concat([holes]), concat([movers])
        for stores in self.own.values():
            for i, store in enumerate(stores):
                stores[i] = store.index_copy_(0, to, store[source])[:count]

    def step(self) -> Tensor:  # (n, width)
        """Run each reply's last token, for the hidden state that predicts its next."""
        if (longest := max(len(reply.ids) for reply in self.replies)) >= self.room:
            more = prefix_tree.round_up(longest + 1, GROWTH) - self.room
            self.room += more
            for stores in self.own.values():
                stores[:] = [F.pad(store, (0, 0, 0, more)) for store in stores]
        rows = [
            [
                r.ids[-1] if r.ids else r.prompt[-1],
                len(r.prompt) - 1,
                len(r.ids),
                self.slot[r.number],
            ]
            for r in self.replies
        ]
        tokens, starts, written, self.slots = concat(rows).view(-1, 4, 1).unbind(1)  # (n, 1) each
        self.rows, self.written = torch.arange(len(rows), device=tokens.device), written[:, 0]
        self.slots = self.slots[:, 0]

        # How far back each stored key is. Padding and rewound tokens get a negative distance.
        in_prompt = torch.arange(self.width, device=tokens.device)
        in_reply = torch.arange(self.room, device=tokens.device)
        to_prompt = torch.where(in_prompt < starts, starts + written - in_prompt, -1)
        distance = torch.cat([to_prompt, written - in_reply], -1)[:, None, None]
        kernels = {
            window: partial(self.attend, (distance < 0) | (distance >= (window or 2**31)))
            for window in self.windows
        }
        inputs = dict(input_ids=tokens, position_ids=starts + written, kernels=kernels)
        return prefix_tree.hidden_states(
            self.model, attention_mask=torch.ones_like(tokens), **inputs
        )[0]

    def attend(
        self, is_hidden: Tensor, layer: Any, q: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        (prompt_keys, prompt_values), (keys, values) = self.prompts[layer], self.own[layer]
        keys[self.rows, :, self.written] = k[:, :, 0]
        values[self.rows, :, self.written] = v[:, :, 0]
        q = (q[:, :, 0] * scale).unflatten(1, (k.shape[1], -1))  # (n, H, R, D)

        def times_prompts(x: Tensor, matrices: Tensor) -> Tensor:
            """Each reply's x @ its prompt's matrix, with one product for all a prompt's samples."""
            grid = x.new_zeros(len(matrices) * self.samples, *x.shape[1:])
            grid = grid.index_copy_(0, self.slots, x).unflatten(0, (-1, self.samples))
            product = grid.transpose(1, 2).flatten(2, 3) @ matrices  # (G, H, S * R, ...)
            product = product.unflatten(2, (self.samples, -1)).transpose(1, 2).flatten(0, 1)
            return product.index_select(0, self.slots)

        scores = torch.cat([times_prompts(q, prompt_keys.mT), q @ keys.mT], -1)
        weights = scores.masked_fill_(is_hidden, -torch.inf).softmax(-1).to(v.dtype)
        on_prompt, on_reply = weights.split([self.width, self.room], -1)
        output = times_prompts(on_prompt, prompt_values) + on_reply @ values
        return output.flatten(1, 2)[:, None]


def filters(config: FilterConfig) -> list[Any]:
    chain: list[Any] = [transformers.TopKLogitsWarper(config.top_k)] if config.top_k else []
    if config.top_p < 1:
        chain.append(transformers.TopPLogitsWarper(config.top_p))
    if config.min_p:
        chain.append(transformers.MinPLogitsWarper(config.min_p))
    return chain


@dataclass
class Sampler:
    model: Model
    config: SamplingConfig
    stops: list[int]
    filters: Sequence[Any] = ()  # transformers' logits processors, such as top-p
    editor: Editor | None = None

    def __post_init__(self) -> None:
        own_stops = load.stop_tokens(load.unwrap(self.model.model).generation_config)
        self.stops = self.stops + own_stops

    def __call__(
        self, prompts: Sequence[np.ndarray], step: int = -1, first: int = 0
    ) -> list[Reply]:
        """A reply to each prompt. Each rank samples some, and gets all.

        A reply's randomness comes from the seed, the step and its number, counted from `first`.
        """
        replies = []
        for number, prompt in enumerate(prompts, first):
            random = np.random.default_rng([self.config.seed, step + 1, number, 1])
            uniform = random.random(self.config.max_new_tokens, np.float32)
            replies.append(Reply(number, np.asarray(prompt), self.stops, uniform))
        return ranks.divide(partial(self.complete, most=max(map(len, prompts))), replies)

    @torch.no_grad()
    def complete(self, replies: Sequence[Reply], most: int) -> list[Reply]:
        model, size = self.model, self.config.sample_batch or self.batch_that_fits(most)
        if model.plan.shard:  # every rank must take part in every pass
            batches = max(ranks.gather(len(range(0, len(replies), size))))
            for i in range(batches):
                spare = Reply(
                    -1, np.array([0]), self.stops, np.zeros(self.config.max_new_tokens, np.float32)
                )
                self.with_generate(model, list(replies[i * size :][:size]) or [spare])
            return list(replies)
        # An uncompiled copy, with its weights rounded once and not by autocast at every token.
        named = model.model.named_parameters("model")
        weights = {name: w.to(model.dtype) for name, w in named if w.dtype == torch.float32}
        model = model.frozen_copy(weights, wrapped=False)
        for start in range(0, len(replies), size):
            method = self.with_cache if model.layout.tree else self.with_generate
            method(model, list(replies[start : start + size]))
        return list(replies)

    def batch_that_fits(self, longest_prompt: int) -> int:
        config = self.model.model.config.get_text_config()
        memory = 4 * 2**30
        if ranks.device().type == "cuda":
            memory = 0.8 * torch.cuda.get_device_properties().total_memory
            memory -= torch.cuda.memory_allocated()
            memory -= 2 * sum(w.numel() for w in self.model.trainable().values())  # the copy
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        cached = (
            2
            * config.num_hidden_layers
            * (getattr(config, "num_key_value_heads", None) or heads)
            * head_size
        )
        prefill = 16 * config.hidden_size * longest_prompt
        numbers = cached * (longest_prompt + self.config.max_new_tokens) + prefill
        return int(
            np.clip(
                memory // (numbers * self.model.dtype.itemsize + 24 * config.vocab_size), 1, 256
            )
        )

    def extend(self, replies: list[Reply], logits: Tensor, values: Tensor) -> None:
        """Add a token to each reply: the one at its random number's place in the distribution."""
        scores = logits.float() / (self.config.temperature or 1)
        for keep_likeliest in self.filters:
            scores = keep_likeliest(None, scores)
        logp = scores.log_softmax(-1)
        p = logp.exp()
        if self.config.temperature:
            below = p.cumsum(-1)
            uniform = concat([[reply.uniform[len(reply.ids)] for reply in replies]], np.float32)
            tokens = torch.searchsorted(below, uniform[:, None] * below[:, -1:], right=True)
            tokens = tokens.clamp(max=p.shape[1] - 1)
        else:
            tokens = p.argmax(-1, keepdim=True)
        entropy = -p.mul_(logp).nansum(-1)  # a filtered token has 0 * -inf
        stats = torch.stack([logp.gather(1, tokens)[:, 0], entropy, values], -1).tolist()
        for i, (reply, token) in enumerate(zip(replies, tokens[:, 0].tolist(), strict=True)):
            reply.ids.append(token)
            reply.stats.append(stats[i])
            if self.editor:
                self.editor(reply, logits[i])

    def with_cache(self, model: Model, replies: list[Reply]) -> None:
        inner = load.unwrap(model.model)
        cache = KVCache(inner, model.layout.tree, replies)
        while cache.replies:
            hidden = cache.step()
            logits = model.transform(inner.get_output_embeddings()(hidden))
            self.extend(cache.replies, logits, model.values(hidden))
            if not all(is_running := [reply.is_running for reply in cache.replies]):
                cache.keep(is_running)

    def with_generate(self, model: Model, replies: list[Reply]) -> None:
        """For a model that takes no tree, or is sharded. A reply that is rewound starts again."""
        inner, tree, values = load.unwrap(model.model), model.layout.tree, []

        def note_values(head: Any, arguments: tuple[Tensor, ...]) -> None:
            values[:] = [model.values(arguments[0][:, -1])]

        def draw(input_ids: Tensor, logits: Tensor) -> Tensor:
            """Extend the replies that generate() is in step with, and leave it no other choice."""
            position = input_ids.shape[1] - width
            rows = [i for i in active if len(replies[i].ids) == lengths[i] + position]
            self.extend([replies[i] for i in rows], logits[rows], values[0][rows])
            active[:] = [
                i
                for i in rows
                if replies[i].is_running and len(replies[i].ids) > lengths[i] + position
            ]
            tokens = [
                reply.ids[-1] if i in active else self.stops[0] for i, reply in enumerate(replies)
            ]
            return torch.full_like(logits, -torch.inf).scatter(1, concat([tokens])[:, None], 0.0)

        settings, inner.generation_config = inner.generation_config, transformers.GenerationConfig()
        if tree:
            tree.disable()
        with (
            inner.get_output_embeddings().register_forward_pre_hook(note_values),
            torch.compiler.set_stance("force_eager"),
        ):
            while replies := [reply for reply in replies if reply.is_running]:
                active, lengths = list(range(len(replies))), [len(reply.ids) for reply in replies]
                texts = [np.concatenate([reply.prompt, reply.ids]) for reply in replies]
                width = max(map(len, texts))
                padded = [np.pad(ids, (width - len(ids), 0), constant_values=-1) for ids in texts]
                ids = concat(padded).view(-1, width)
                model.generate(
                    input_ids=ids.clamp(min=0),
                    attention_mask=(ids >= 0).long(),
                    logits_processor=transformers.LogitsProcessorList([draw]),
                    max_new_tokens=self.config.max_new_tokens,
                    eos_token_id=self.stops[0],
                    pad_token_id=self.stops[0],
                    use_cache=True,
                    synced_gpus=model.plan.shard,
                )
        inner.generation_config = settings
        if tree:
            prefix_tree.set_attention(inner, "tree")
