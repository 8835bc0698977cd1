"""The peak memory of a full-size run, counted on tensors that have shapes but no data.

It sees live tensors only: no CUDA context, no fragmentation, and no savings from compiling.
"""

import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import transformers
from helpers import FORKS, make_config
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train_distill
import train_dpo
import train_ftpo
import train_sft
from lib import head, load, prefix_tree
from lib.batching import Batch
from lib.data import ChosenTokens, Example, continued
from lib.model import DDP_OPTIONS, Policy
from lib.run import Metrics, build_frozen, build_model, plan_memory
from lib.teacher import Teacher

GIB = 2**30
CARDS = {16: 14.6, 24: 23.5, 80: 79.2}  # the GiB that a T4, a 4090 and an H100 really have
NF4_BYTES = 1 / 2 + 1 / 64 + 4 / (64 * 256)  # a weight, a scale per 64, and a scale per 256 scales
FIELDS = (
    "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings",
)  # fmt: skip
MODELS = {
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "Qwen3-1.7B": ("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True),
    "Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True),
    "Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
    "Qwen3-14B": ("qwen3", 151936, 5120, 17408, 40, 40, 8, 128, False),
    "Qwen3-32B": ("qwen3", 151936, 5120, 25600, 64, 64, 8, 128, False),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
    "Gemma-2-2B": ("gemma2", 256000, 2304, 9216, 26, 8, 4, 256, True),
    "Gemma-3-1B": ("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, True),
    "Gemma-3-4B": ("gemma3_text", 262208, 2560, 10240, 34, 8, 4, 256, True),
    "OLMoE-1B-7B": ("olmoe", 50304, 2048, 1024, 16, 16, 16, 128, False),
}


def write_config(folder, name):
    """A model's folder, without its weights."""
    fields = dict(zip(FIELDS, MODELS[name], strict=True))
    config = transformers.AutoConfig.for_model(**fields, max_position_embeddings=32768)
    config.save_pretrained(folder / name)
    return folder / name


@contextmanager
def on_cards(card, gpus=1):
    """Act as the first of some ranks, each with such a card."""
    if gpus > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=gpus)
    try:
        with (
            patch("lib.run.memory.gpu_memory", lambda: int(CARDS[card] * GIB)),
            patch("lib.ranks.gather", lambda value: [value] * gpus),
        ):
            yield
    finally:
        if gpus > 1:
            dist.destroy_process_group()


def make_plan(script, folder, flags="", stops=()):
    """The settings and the plan, for data with a row as long as --max-length allows."""
    config = make_config(script, folder, flags=f"--dtype bfloat16 --compile off {flags}")
    if script == "dpo":
        config = replace(config, beta=0.1)
    longest = config.max_length * (2 if script == "dpo" else 1)
    data = SimpleNamespace(longest=longest, stops=stops, steps=1, batch=lambda step: [])
    needs = {} if script == "sft" else {"teacher": config.teacher}
    if script == "ftpo":
        config = train_ftpo.with_usual_adapter(config)
        needs |= {"logits": "whole"}
    if script == "distill":
        needs |= {"logits": "teacher", "teacher_model": config.teacher_model}
    return config, data, plan_memory(config, data, **needs)


class Meter(TorchDispatchMode):
    """Adds up the storage of every tensor that is made, until it is freed."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def count(self, storage, size):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.free, id(storage))
        self.live += size - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = size, max(self.peak, self.live)

    def free(self, key):
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as this rank's slice
        if op is torch.ops.aten._grouped_mm.default:  # on fake tensors, it takes only bfloat16
            result = op(args[0].bfloat16(), args[1].bfloat16(), *args[2:]).to(args[0].dtype)
        else:
            result = op(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.count(storage, storage.nbytes())
        return result


class FusedAttention(torch.autograd.Function):
    """Allocates and keeps what FlexAttention's kernels do."""

    @staticmethod
    def forward(ctx, q, k, v):
        output, logsumexp = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
        ctx.save_for_backward(q, k, v, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx, grad):
        return tuple(torch.empty_like(x) for x in ctx.saved_tensors[:3])


def stand_ins(meter):
    """Replacements for what reads a tensor's values, or takes another branch on a CPU."""
    real_resize = torch.UntypedStorage.resize_

    def pretrained(name, dtype, load_in_4bit, **unused):
        auto_class, options = load.architecture(load.config(name), False)
        with torch.device("meta"):
            model = auto_class.from_config(dtype=dtype, **options)
        fakes = {}  # so that tied weights stay tied
        for module in model.modules():
            for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if tensor is not None:
                    empty = torch.empty(tensor.shape, dtype=tensor.dtype)
                    empty = torch.nn.Parameter(empty) if key in module._parameters else empty
                    setattr(module, key, fakes.setdefault(tensor, empty))
        if load_in_4bit:
            weights = [model.get_submodule(n).weight for n in load.linear_layers(model, model)]
            for weight in weights:
                meter.count(weight.untyped_storage(), weight.numel() * NF4_BYTES)
            meter.live += max(weight.nbytes for weight in weights)  # one is unpacked at a time
        return model

    def resize(storage, size):  # how FSDP gathers and frees weights
        real_resize(storage, size)
        meter.count(storage, size)

    def transform(model):
        return head.LogitTransform(cap=getattr(model.config, "final_logit_softcapping", None))

    def flex(q, k, v, **unused):
        return FusedAttention.apply(q, k, v)

    return {
        "lib.load.pretrained": pretrained,
        "lib.run.rounding.dither_": lambda *unused: None,
        "lib.run.build.fingerprint": lambda model: "",
        "lib.run.build.find_logit_transform": transform,
        "lib.prefix_tree.probe": lambda *unused: (None, 0.0),
        "lib.prefix_tree.check_model": lambda model, tree: prefix_tree.set_attention(model, "tree"),
        "lib.prefix_tree.check_kernel": lambda *unused: None,
        "lib.prefix_tree.compiled_flex_attention": lambda: flex,
        "torch.UntypedStorage.resize_": resize,
        "torch.nn.Module._apply": lambda module, *unused, **more: module,  # it is in place already
        "torch._subclasses.fake_tensor.FakeTensor.is_cpu": False,
    }


def full_micro_batch(script, config, data, plan):
    """Rows that fill the plan's micro-batch. They share no prefix, and score all that they can."""
    tokens, sides = max(plan.micro_tokens, data.longest), 2 if script == "dpo" else 1
    count = plan.micro_logits if script == "ftpo" else -(-tokens // data.longest)
    random, length = np.random.default_rng(0), tokens // count // sides + 1
    prompt = length - 1 if script == "ftpo" else 1
    rows = []
    for ids in random.integers(9, 9999, (count, sides, length)):
        row = Example([continued(side[:prompt], side[prompt:]) for side in ids])
        if script == "ftpo":
            row.extra = ChosenTokens([5, 6])
        if script == "distill":
            row.extra = train_distill.Sample(SimpleNamespace(truncated=False), for_teacher=row)
        rows.append(row)
    return rows


def loss_of(script, config, policy, teacher, batch):
    if script == "sft":
        return train_sft.sft_loss(policy, batch, batch.tokens, Metrics())
    if script == "distill":
        return train_distill.distill_loss(config, policy, teacher, batch, batch.tokens, Metrics())
    loss = train_dpo.dpo_loss if script == "dpo" else train_ftpo.ftpo_loss
    return loss(config, policy, teacher, batch, batch.examples, Metrics())


def measure(script, folder, card, flags, gpus, stops):
    with on_cards(card, gpus), ExitStack() as stack:
        config, data, plan = make_plan(script, folder, f"--attention flex {flags}", stops)
        if plan.shard:  # a mesh cannot be made of fake tensors
            mesh = dist.device_mesh.init_device_mesh("cpu", (gpus,))
            stack.enter_context(patch("lib.model.init_device_mesh", lambda *unused: mesh))
        meter = Meter()
        for name, stand_in in stand_ins(meter).items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(meter)

        model, teacher = build_model(config, plan, data.stops), None
        if script != "sft":
            other = getattr(config, "teacher_model", None)
            teacher = Teacher(model, config, other and build_frozen(other, config, plan))
        ddp = DDP(model, init_sync=False, **DDP_OPTIONS) if gpus > 1 and not plan.shard else None
        policy = Policy(ddp or model, balance_experts=script == "sft")
        moments = [torch.empty_like(w) for w in model.trainable().values() for _ in range(2)]
        meter.peak = meter.live  # a sharded model was whole only in main memory
        batch = Batch(full_micro_batch(script, config, data, plan), model.layout)
        with ddp.no_sync() if ddp else nullcontext():
            loss_of(script, config, policy, teacher, batch).backward()
        del moments  # Adam's
    return plan, meter.peak / (CARDS[card] * GIB)


def rehearse(script, folder, card, flags="", gpus=1, stops=()):
    """The script's own plan, and its peak as a share of the card."""
    # A process for each: one that has trained stop tokens on fake tensors can crash later.
    with ProcessPoolExecutor(1, mp_context=FORKS) as process:
        return process.submit(measure, script, folder, card, flags, gpus, stops).result()
