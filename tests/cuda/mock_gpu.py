"""Makes torch compile for a mock GPU. Every patch of a private API is in this file.

The model's tensors are FakeTensors: they have a shape and the device "cuda", but no data. Inductor
generates its real CUDA program for them, and that program then runs in one of two ways:

- On the fake tensors. No kernel is launched, and `PROFILE` records each call.
- With TRITON_INTERPRET=1, on each fake tensor's CPU copy, in Triton's interpreter.
"""

import copy
import ctypes
import linecache
import os
import subprocess
import sys
import tempfile
import weakref
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from gpu_specs import GPU

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DRIVER_SOURCE = f"""
#include <driver_types.h>
#define STUB(call, ...) int call {{ __VA_ARGS__; return 0; }}
STUB(cudaGetDeviceProperties(struct cudaDeviceProp *p), *p = (struct cudaDeviceProp){{
    .major = {GPU.capability // 10}, .minor = {GPU.capability % 10},
    .multiProcessorCount = {GPU.sm_count}, .sharedMemPerBlockOptin = {GPU.shared_memory_bytes},
    .maxThreadsPerMultiProcessor = 2048, .maxThreadsPerBlock = 1024, .warpSize = 32,
    .regsPerMultiprocessor = 65536}})
STUB(cudaGetDeviceCount(int *count), *count = 1)
STUB(cudaGetDevice(int *index), *index = 0)
STUB(cudaSetDevice())
STUB(cudaDriverGetVersion(int *version), *version = 13000)
STUB(cudaGetLastError())
STUB(cudaDeviceGetStreamPriorityRange(int *low, int *high), *low = 0, *high = -1)
STUB(cudaStreamIsCapturing(void *stream, int *status), *status = 0)
STUB(cudaStreamGetCaptureInfo(void *stream, int *status), *status = 0)
STUB(cuDevicePrimaryCtxGetState(int device, int *flags, int *active), *flags = 0, *active = 1)
"""


def load_mock_driver():
    """Autograd queries the device from C++, so the mock driver must load before torch."""
    assert "torch" not in sys.modules
    site = Path(find_spec("triton").origin).parents[1]
    headers = [f"-I{site}/nvidia/cu13/include", f"-I{site}/triton/backends/nvidia/include"]
    with tempfile.TemporaryDirectory() as directory:
        gcc = ["gcc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", *headers]
        subprocess.run([*gcc, f"-o{directory}/driver"], input=DRIVER_SOURCE, text=True, check=True)
        ctypes.CDLL(f"{directory}/driver", ctypes.RTLD_GLOBAL)


load_mock_driver()
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a worker process would lack these patches

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GPUTarget
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

CUDA = torch.device("cuda", 0)
FAKE = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

# Fake tensors and their CPU copies

CPU_COPIES = {}


def make_fake_tensor(real):
    """Return a fake CUDA tensor whose CPU copy is `real`."""
    with FAKE:
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=CUDA)
    return register_cpu_copy(fake, real)


def register_cpu_copy(fake, real):
    if INTERPRETING:
        CPU_COPIES[fake.untyped_storage()] = fake, real
    return fake


def get_cpu_copy(fake):
    return CPU_COPIES[fake.untyped_storage()][1]


def make_fake_model(model):
    """Return a fake CUDA copy of `model`, whose CPU copies share storage with its parameters."""
    fakes = {id(p): torch.nn.Parameter(make_fake_tensor(p.data)) for p in model.parameters()}
    return copy.deepcopy(model, fakes)


def register_cpu_mask(fake, real):
    def list_mask_tensors(mask):
        starts = mask.blocks.mask_mod.__closure__[0].cell_contents
        return list_tensors(mask.position, mask.rotation, mask.blocks.as_tuple(), starts)

    for pair in zip(list_mask_tensors(fake), list_mask_tensors(real), strict=True):
        register_cpu_copy(*pair)


def list_tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if torch.is_tensor(leaf)]


# Profiling a program that runs on fake tensors


@dataclass
class Call:
    name: str
    byte_count: int  # read and written
    flops: int = 0  # of a matmul


@dataclass
class Profile:
    calls: list[Call] = field(default_factory=list)
    kernels: dict = field(default_factory=dict)  # Triton's, by name
    live_bytes: dict = field(default_factory=dict)  # by the id of each allocated storage
    peak_bytes: int = 0


PROFILE = Profile()


def count_bytes(*trees):
    return sum(t.numel() * t.element_size() for t in list_tensors(trees))


class ProfilingMode(TorchDispatchMode):
    """Records the allocated memory, and each call that is not to a Triton kernel."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out, name = op(*args, **kwargs or {}), op.__name__.split(".")[0]
        if op.namespace != "aten" or op.is_view:
            return out
        for storage in (t.untyped_storage() for t in list_tensors(out)):
            if id(storage) not in PROFILE.live_bytes:
                PROFILE.live_bytes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, PROFILE.live_bytes.pop, id(storage), None)
        PROFILE.peak_bytes = max(PROFILE.peak_bytes, sum(PROFILE.live_bytes.values()))
        if name in ("mm", "addmm"):
            flops = 2 * out.numel() * len(args[-1])
            PROFILE.calls.append(Call("matmul", count_bytes(args, out), flops))
        elif name != "empty_strided":
            PROFILE.calls.append(Call(name, count_bytes(args, out)))
        return out


def launch_kernel(kernel, *args, stream, interpret=CachingAutotuner.run):
    if INTERPRETING:
        kernel.configs.sort(key=lambda config: -config.kwargs.get("XBLOCK", 0))  # fewest programs
        return interpret(kernel, *args, stream=stream)
    name = kernel.inductor_meta["kernel_name"]
    names = kernel.fn.arg_names
    in_place_args = [t for arg, t in zip(names, args, strict=False) if arg.startswith("in_out")]
    PROFILE.kernels[name] = kernel
    byte_count = count_bytes(args, in_place_args)
    if name.startswith("triton_poi") and "index_put" in name:  # it accesses only `xnumel` elements
        xnumel, tensors = args[names.index("xnumel")], list_tensors(args, in_place_args)
        byte_count = sum(min(t.numel(), xnumel) * t.element_size() for t in tensors)
    PROFILE.calls.append(Call(name, byte_count))


def assemble_kernel(kernel):
    """Return Triton's binary for each configuration that the autotuner would try."""
    return [kernel._precompile_config(config).kernel for config in kernel.configs]


# Running Inductor's program

PROGRAMS = {}  # by source code


def load_program(source):
    def reinterpret_tensor(tensor, shape, strides, offset=0):
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    def allocate_tensor(shape, strides, dtype):
        device = "cpu" if INTERPRETING else CUDA
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    filename = f"<generated {len(PROGRAMS)}>"  # triton.jit reads its functions' source
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), names := {"__name__": "generated"})
    names.update(reinterpret_tensor=reinterpret_tensor, empty_strided_cuda=allocate_tensor)
    names["copy_if_misaligned"] = names["assert_alignment"] = lambda tensor, *_: tensor
    return names["call"]


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
@torch.autocast("cuda", enabled=False)
def run_program(graph, args):
    if graph.source_code not in PROGRAMS:
        PROGRAMS[graph.source_code] = load_program(graph.source_code)
    program = PROGRAMS[graph.source_code]
    if not INTERPRETING:
        with ProfilingMode():
            return program(args)
    with fake_tensor.unset_fake_temporarily(), np.errstate(all="ignore"):
        outputs = program([get_cpu_copy(arg) for arg in args])
    return [None if real is None else make_fake_tensor(real) for real in outputs]


class ForceCpuMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, op, types, args=(), kwargs=None):
        return op(*args, **{k: "cpu" if k == "device" else v for k, v in (kwargs or {}).items()})


def fold_constants(self, fold=UniformValueConstantFolder.run):
    with ForceCpuMode():  # Inductor would compute them on the GPU
        return fold(self)


def patch_compiler():
    def do_nothing(*args, **kwargs):
        return None

    fake_tensor.init_gpu_context = triton_helpers.set_driver_to_gpu = do_nothing
    fake_tensor.FakeTensorMode.avoid_device_init = True
    CachingAutotuner.precompile, CachingAutotuner.run = do_nothing, launch_kernel
    CompiledFxGraph.__call__ = run_program
    UniformValueConstantFolder.run = fold_constants
    target = GPUTarget("cuda", GPU.capability, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.use_static_cuda_launcher = False
    torch._inductor.config.shape_padding = False  # Inductor would benchmark it on the GPU
    torch.autograd.set_multithreading_enabled(False)


def patch_interpreter():
    """Add libdevice and bfloat16, fix the broadcast masks of atomics, and remove overhead."""
    Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    patch_language, atomic = interpreter._patch_lang, Builder.create_atomic_rmw

    def wrap_torch_op(op):
        def apply(x):
            data = op(torch.tensor(x.handle.data)).numpy()
            return tl.tensor(Handle(data, x.handle.dtype), x.type)

        return apply

    def to_float32(a):  # the interpreter stores bfloat16 as uint16
        return (a.astype("u4") << 16).view("f") if a.dtype == "u2" else a.astype("f")

    def convert_float(a, source, target, rounding):
        if not target.is_bf16():
            return to_float32(a)
        return torch.tensor(a).bfloat16().view(torch.uint16).numpy()

    def create_dot(builder, a, b, accumulator, *options):
        product = to_float32(a.data) @ to_float32(b.data)
        return Handle(product + accumulator.data, accumulator.dtype.scalar)

    def unbroadcast_atomic(builder, op, *args):
        copies = [Handle(handle.data.copy(), handle.dtype) for handle in args[:3]]
        return atomic(builder, op, *copies, *args[3:])

    def patch_both_languages(function):
        patch_language(SimpleNamespace(__globals__={"core": tl.core}))
        return patch_language(function)

    for name in ("exp", "exp2", "log2", "log1p", "rsqrt", "tanh", "erf"):
        setattr(triton_helpers.libdevice, name, wrap_torch_op(getattr(torch, name)))
    triton_helpers.max2 = lambda x, dim: tl.max(x, dim)
    interpreter._convert_float, interpreter._patch_lang = convert_float, patch_both_languages
    Builder.create_dot, Builder.create_atomic_rmw = create_dot, unbroadcast_atomic
    # For speed: patch the language per launch instead of per call, and skip overflow checks.
    interpreter.InterpretedFunction.__call__ = lambda f, *args, **kw: f.rewrite()(*args, **kw)
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
    torch._inductor.config.triton.mix_order_reduction_non_strict_mode = True  # fuse as at full size


patch_compiler()
if INTERPRETING:
    patch_interpreter()
