"""What lets a plain eager call skip the dispatcher, which would take longer than all the rest."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .. import _execution, _native

is_compiling = torch.compiler.is_dynamo_compiling  # every other tracer has a mode

# For kernels and fake kernels. Elsewhere, a mode or a tracer might miss the allocation.
new_dense = _native.new_dense
new_like = _native.new_like


def new_bytes(like: Tensor, size: int) -> Tensor:
    return new_dense(like, (size,), torch.uint8)


RUNTIME = _execution.Runtime(allocate=new_bytes, is_torch=True)


def _new_empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(like, dtype=dtype)


# In the order of native/torch_eager.h.
_native.use_torch(
    (
        Tensor,
        torch.nn.Parameter,
        (torch.float32, torch.bfloat16, torch.float16, torch.float64),
        _execution,
        RUNTIME,
        torch.autograd.forward_ad,
        Tensor.is_neg,
        torch.is_grad_enabled,
        torch._C._is_any_autocast_enabled,
        torch._C._get_deterministic_algorithms,
        partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
        getattr(torch._C, "_cuda_getDevice", None),
        getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None),
        getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None),
        _new_empty,
        _empty_like,
        # If one of the rest says yes, something wants to see every operator.
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._are_functorch_transforms_active,
        torch._C._is_tracing,
        torch._C._autograd._profiler_enabled,
    )
)
