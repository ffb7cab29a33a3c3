"""What lets a plain eager call skip the dispatcher, which would take longer than all the rest."""

import os
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _execution, _native

is_compiling = torch.compiler.is_dynamo_compiling  # every other tracer has a mode


def new_bytes(like: Tensor, size: int) -> Tensor:
    return _native.new_dense(like, (size,), torch.uint8)


RUNTIME = _execution.Runtime(allocate=new_bytes, is_torch=True, asserts=True)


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

_sample = torch.empty(0, device="meta")
_native.watch_storages(Tensor, _sample, _sample._cdata)

# PyTorch's workers may have been started by our calls, and would hang the same calls in a child.
os.register_at_fork(before=_native.dismiss_torch_threads)

# By the names in native/torch_eager.h. Each private name here is one that a user would miss. On a
# call of 2 us, Inductor's allocator saves 0.5 us, the getter of the precision 0.5 us (for f32 on
# CUDA), and the one question about autocast 0.15 us.
_native.use_torch(
    TENSOR=Tensor,
    PARAMETER=torch.nn.Parameter,
    FLOATING_DTYPES=(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    OPEN_BLOCKS=_execution.open_blocks,
    DEFAULT_OPTIONS=_execution.DEFAULTS,
    CURRENT_OPTIONS=_execution.current,
    RUNTIME=RUNTIME,
    FORWARD_MODE=torch.autograd.forward_ad,
    IS_NEGATED=Tensor.is_neg,
    IS_GRAD_ENABLED=torch.is_grad_enabled,
    IS_AUTOCAST=is_any_autocast,
    IS_DETERMINISTIC=torch.are_deterministic_algorithms_enabled,
    CUDA_PRECISION=partial(_precision_of, "cuda", "matmul")
    if _precision_of
    else lambda: torch.backends.cuda.matmul.fp32_precision,
    CURRENT_DEVICE=private("_C._cuda_getDevice", torch.cuda.current_device),
    EMPTY_ON_CPU=private("_C._dynamo.guards._empty_strided_cpu"),
    EMPTY_ON_CUDA=private("_C._dynamo.guards._empty_strided_cuda"),
    NEW_EMPTY=lambda like, shape, dtype: like.new_empty(shape, dtype=dtype),
    EMPTY_LIKE=lambda like, dtype: torch.empty_like(like, dtype=dtype),
    # These have no public form, and without them every call would need the dispatcher.
    INTERCEPTORS=(
        private("_C._len_torch_dispatch_stack", _always),
        private("_C._is_torch_function_mode_enabled", _always),
        private("_C._are_functorch_transforms_active", _always),
        private("_C._is_tracing", _always),
        private("_C._autograd._profiler_enabled", _always),
        *(() if knows_forward_level else (_always,)),
    ),
)
