"""What lets a plain eager call skip the dispatcher, which would take longer than all the rest."""

import ctypes
import os
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native
from .._export import takes_tensors
from .._structs import DTYPES

is_compiling = torch.compiler.is_dynamo_compiling  # every other tracer has a mode


def new_bytes(like: Tensor, size: int) -> Tensor:
    return _native.new_dense(like, (size,), torch.uint8)


_FLOATING_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # from EF_F32 on
DTYPES.update(
    {each: DTYPES[str(each).removeprefix("torch.")] for each in (*_FLOATING_DTYPES, torch.int64)}
)


def private(path: str, otherwise: object = None) -> Any:
    """One of PyTorch's private names, since any version may lack one."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _always() -> bool:
    return True


is_any_autocast = private("_C._is_any_autocast_enabled", _always)
knows_forward_level = private("autograd.forward_ad._current_level") is not None
_precision_of = private("_C._get_fp32_precision_getter")

# By the names in native/torch.h. Each private name here is one that a user would miss. On a
# call of 2 us, Inductor's allocator saves 0.5 us, the getter of the precision 0.5 us (for f32 on
# CUDA), and the one question about autocast 0.15 us.
_has_threads = _native.use_torch(
    tensor=Tensor,
    parameter=torch.nn.Parameter,
    dtype_name="dtype",
    floating_dtypes=_FLOATING_DTYPES,
    open_blocks=_execution.open_blocks,
    current_options=_execution.current,
    new_bytes=new_bytes,
    forward_mode=torch.autograd.forward_ad,
    is_negated=Tensor.is_neg,
    is_grad_enabled=torch.is_grad_enabled,
    is_autocast=is_any_autocast,
    is_deterministic=torch.are_deterministic_algorithms_enabled,
    cuda_precision=partial(_precision_of, "cuda", "matmul")
    if _precision_of
    else lambda: torch.backends.cuda.matmul.fp32_precision,
    current_device=private("_C._cuda_getDevice", torch.cuda.current_device),
    empty_on_cpu=private("_C._dynamo.guards._empty_strided_cpu"),
    empty_on_cuda=private("_C._dynamo.guards._empty_strided_cuda"),
    # A tensor in another's memory, in a third of the time of a view. A block makes up to 30.
    reinterpret=private("_C._dynamo.guards._reinterpret_tensor", torch.as_strided),
    new_empty=lambda like, shape, dtype: like.new_empty(shape, dtype=dtype),
    empty_like=lambda like, dtype: torch.empty_like(like, dtype=dtype),
    # These have no public form, and without them every call would need the dispatcher.
    is_profiled=private("_C._autograd._profiler_enabled", _always),
    interceptors=(
        private("_C._len_torch_dispatch_stack", _always),
        private("_C._is_torch_function_mode_enabled", _always),
        private("_C._are_functorch_transforms_active", _always),
        private("_C._is_tracing", _always),
        *(() if knows_forward_level else (_always,)),
    ),
)
if not (_has_threads and takes_tensors(torch)):
    raise ImportError(f"epifuse.torch needs PyTorch 2.10 or later, not {torch.__version__}")

# PyTorch's OpenMP workers may have been started by our calls. A forked child would wait for them
# for ever, so they are ended first; the next parallel region starts new ones.
_OMP_PAUSE_SOFT = 1
if _pause := getattr(ctypes.CDLL("libtorch_cpu.so"), "omp_pause_resource_all", None):
    os.register_at_fork(before=partial(_pause, _OMP_PAUSE_SOFT))
