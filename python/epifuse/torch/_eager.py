"""What lets a plain eager call skip the dispatcher, which would take longer than all the rest."""

import os
from collections.abc import Sequence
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


def _new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(like, dtype=dtype)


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

# In the order of native/torch_eager.h.
_native.use_torch(
    (
        Tensor,
        torch.nn.Parameter,
        (torch.float32, torch.bfloat16, torch.float16, torch.float64),
        _execution.open_blocks,
        _execution.DEFAULTS,
        _execution.current,
        RUNTIME,
        torch.autograd.forward_ad,
        Tensor.is_neg,
        torch.is_grad_enabled,
        is_any_autocast,
        torch.are_deterministic_algorithms_enabled,
        partial(_precision_of, "cuda", "matmul")
        if _precision_of
        else lambda: torch.backends.cuda.matmul.fp32_precision,
        private("_C._cuda_getDevice", torch.cuda.current_device),
        private("_C._dynamo.guards._empty_strided_cpu"),
        private("_C._dynamo.guards._empty_strided_cuda"),
        _new_empty,
        _empty_like,
        # If one of the rest says yes, something may want to see every operator.
        private("_C._len_torch_dispatch_stack", _always),
        private("_C._is_torch_function_mode_enabled", _always),
        private("_C._are_functorch_transforms_active", _always),
        private("_C._is_tracing", _always),
        private("_C._autograd._profiler_enabled", _always),
        *(() if knows_forward_level else (_always,)),
    )
)
