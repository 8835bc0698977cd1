"""Stand-ins with which a CPU takes the GPU's branch. They use private names of torch."""

import copy
import re
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.attention.flex_attention as flex
from pytest import MonkeyPatch

from lib import prefix_tree

# By compute capability: the most shared memory that one of a kernel's blocks may have, in bytes.
CARDS = {"T4": (75, 65536), "A100": (80, 166912), "4090": (89, 101376)}
CARDS |= {"H100": (90, 232448), "5090": (120, 101376)}


class LooksLikeAGpu(str):
    """To torch, this is the device that it spells. To the prefix tree, it is a GPU."""

    type = "cuda"


def take_the_gpus_branch(backend="aot_eager", patch=None):
    """aot_eager traces as Inductor does, but then runs torch's unfused FlexAttention."""
    patch, real_enable = patch or MonkeyPatch(), prefix_tree.enable

    def enable(model, kernel="auto", device=None, dtype=None):
        return real_enable(model, kernel, LooksLikeAGpu("cpu"), dtype)

    patch.setattr(prefix_tree, "enable", enable)
    patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    patch.setattr(flex, "_validate_device", lambda *tensors: None)  # it refuses a backward pass
    patch.setattr(torch, "compile", partial(torch.compile, backend=backend))


def pretend_to_have(card):
    """Inductor and Triton compile for this card from now on. Only a new process can undo it."""
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime import triton_helpers

    capability, limit = CARDS[card]
    properties = SimpleNamespace(
        name=card, gcnArchName="", major=capability // 10, minor=capability % 10, warp_size=32,
        multi_processor_count=80, regs_per_multiprocessor=65536, max_threads_per_block=1024,
        max_threads_per_multi_processor=1536, total_memory=24 << 30, L2_cache_size=6 << 20,
        shared_memory_per_block_optin=limit, shared_memory_per_block=49152,
    )  # fmt: skip
    torch.cuda._lazy_init = triton_helpers.set_driver_to_gpu = lambda: None
    torch.cuda.device_count, torch._C._cuda_getDevice = lambda: 1, lambda: 0
    torch.cuda.get_device_properties = lambda device=None: properties
    for interface in (CudaInterface, CudaInterface.Worker):
        interface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.is_available = staticmethod(lambda: True)
    CudaInterface.is_bf16_supported = staticmethod(lambda **unused: capability >= 80)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    torch._inductor.config.fx_graph_cache = torch._inductor.config.use_static_cuda_launcher = False
    torch._inductor.config.compile_threads = 1
    real_options = flex._apply_kernel_options  # on a CPU, it drops what backward() needs
    flex._apply_kernel_options = lambda *args: real_options(*args) | {"OUTPUT_LOGSUMEXP": True}

    def compile_to_module(graph):
        code = graph.codegen()[0].value
        for name, source in re.findall(r"async_compile.triton\('(\w+)', '''(.*?)'''", code, re.S):
            if "SPARSE_KV_BLOCK_SIZE" in source:  # FlexAttention's
                load_kernel(name, source, limit)
        return SimpleNamespace(call=None, key="", __file__="")

    GraphLowering.compile_to_module = compile_to_module


loaded = []  # the shared memory of each kernel that the card has accepted


def load_kernel(name, source, limit):
    """Compile it down to machine code, and refuse it as a card would."""
    from triton import OutOfResources

    tuner = getattr(torch._inductor.codecache.PyCodeCache.load(source), name)
    real_compile = tuner._precompile_config

    def compile_and_load(config):
        result = real_compile(config)
        if result.kernel.metadata.shared > limit:
            raise OutOfResources(result.kernel.metadata.shared, limit, "shared memory")
        loaded.append(result.kernel.metadata.shared)
        return result

    tuner._precompile_config = compile_and_load
    tuner._precompile_worker()


def compile_for_the_card(graph, inputs):
    """A torch.compile backend. It compiles each pass for the card, and then runs it on the CPU."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table

    def compile_pass(graph, inputs):
        def on_card(x):
            if isinstance(x, torch.Tensor):
                with torch._guards.detect_fake_mode(inputs):
                    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
            return torch.device("cuda:0") if isinstance(x, torch.device) else x

        moved = copy.deepcopy(graph)
        for module in moved.modules():
            for node in module.graph.nodes:
                node.kwargs = torch.fx.node.map_aggregate(node.kwargs, on_card)
                if "val" in node.meta:
                    node.meta["val"] = torch.utils._pytree.tree_map(on_card, node.meta["val"])
            module.recompile()
        compile_fx_inner(moved, [on_card(x) for x in inputs])
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    partition = torch._functorch.partitioners.min_cut_rematerialization_partition
    options = dict(decompositions=select_decomp_table(), partition_fn=partition)
    return aot_autograd(fw_compiler=compile_pass, **options)(graph, inputs)
