"""Where our kernels are at least level with PyTorch's. A model may move, so each call asks."""

import functools

import torch
from torch import Tensor

from .. import _native
from .._info import Device
from ..torch._eager import is_any_autocast, is_compiling

_WIDEST_HEAD = 512
_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)

# Our CPU products widen bf16 to f32, and PyTorch's use these instructions. Against AVX-512's, ours
# are still level with a small weight or a few rows, and in the loss of a narrow head.
_HAS_AMX = torch.cpu._is_amx_tile_supported()
_HAS_AVX512_BF16 = torch.cpu._is_avx512_bf16_supported()
_SMALL_WEIGHT, _FEW_ROWS, _NARROW_HEAD = 2**14, 8, 640


@functools.cache
def _describe(index: int) -> Device | str:
    """Asks about this GPU alone, since asking gives it a context."""
    try:
        return Device(*_native.describe_device(index))
    except RuntimeError as error:
        return str(error)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _gpu_path(index: int | None) -> str:
    """ "tuned", "general", or why the library cannot use the GPU."""
    gpu = _describe(torch.cuda.current_device() if index is None else index)
    return gpu if isinstance(gpu, str) else gpu.path


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_level_mma(index: int | None) -> bool:
    """On sm_8x and sm_12x, PyTorch multiplies with mma.sync as we do. A B200 has faster ways."""
    gpu = _describe(torch.cuda.current_device() if index is None else index)
    return isinstance(gpu, Device) and (gpu.path == "tuned" or gpu.isa[:-1] in ("sm_8", "sm_12"))


def _unless_meta(device: torch.device) -> torch.device:
    """The report takes a model that has no memory yet for one on the CPU."""
    return torch.device("cpu") if device.type == "meta" else device


def computing_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """That of a product of such operands, under autocast if it is on."""
    if dtype is torch.float64 or not (is_compiling() or is_any_autocast()):
        return dtype
    if device.type not in ("cpu", "cuda"):
        return dtype
    return (
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype
    )


def is_same_in_product(a: torch.dtype, b: torch.dtype, device: torch.device) -> bool:
    return a is b or computing_dtype(a, device) is computing_dtype(b, device)


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in _FLOATS:
        return f"epifuse has no kernels for {dtype}"
    if (kind := device.type) != "cuda":
        return None if kind == "cpu" else f"epifuse does not run on {device}"
    path = _gpu_path(device.index)
    return None if path in ("tuned", "general") else f"epifuse does not run on {device} ({path})"


def _why_no_bf16_product(is_level_with_avx512: bool) -> str | None:
    if _HAS_AMX:
        return "PyTorch's bf16 products are faster on a processor with AMX"
    if _HAS_AVX512_BF16 and not is_level_with_avx512:
        return "PyTorch's large bf16 products are faster on a processor with AVX-512 BF16"
    return None


def why_no_product(weight: Tensor, x: Tensor | None = None, *, is_loss: bool = False) -> str | None:
    """Of x with the weight, or for the report of any large batch with it."""
    device = _unless_meta(weight.device) if x is None else x.device
    if device.type == "cpu" and computing_dtype(weight.dtype, device) is torch.bfloat16:
        has_few_rows = x is not None and x.numel() <= _FEW_ROWS * x.shape[-1]
        is_level = weight.numel() <= _SMALL_WEIGHT or has_few_rows
        is_narrow_head = is_loss and weight.shape[-1] <= _NARROW_HEAD
        if reason := _why_no_bf16_product(is_level or is_narrow_head):
            return reason
    return why_no_kernels(device, weight.dtype)


def why_sdpa(device: torch.device, dtype: torch.dtype, head_dimension: int = 0) -> str | None:
    """Where SDPA is faster, it takes no more memory either."""
    reason = why_no_kernels(device, dtype)
    if reason or device.type == "cpu":
        return reason
    if not _has_level_mma(device.index):
        return "sdpa is faster on this GPU"
    if head_dimension > _WIDEST_HEAD:
        return f"sdpa is faster with heads wider than {_WIDEST_HEAD}"
    if dtype not in _HALVES and computing_dtype(dtype, device) not in _HALVES:
        return f"sdpa is faster in {dtype}; ours runs under autocast"
    return None


def why_no_experts(weight: Tensor, dtype: torch.dtype, pairs: int | None = None) -> str | None:
    """With products in that dtype, for so many pairs of a token and an expert, or a large batch."""
    device = _unless_meta(weight.device) if pairs is None else weight.device
    if reason := why_no_kernels(device, dtype):
        return reason
    if device.type == "cpu":
        has_few_rows = pairs is not None and pairs <= _FEW_ROWS * weight.shape[0]
        is_level = has_few_rows or weight.shape[1] * weight.shape[2] <= _SMALL_WEIGHT
        return _why_no_bf16_product(is_level) if dtype is torch.bfloat16 else None
    if not _has_level_mma(device.index):
        return "PyTorch's grouped products are faster on this GPU"
    return None if dtype in _HALVES else "on a GPU, our experts are only faster in 16 bits"


def home(module: torch.nn.Module) -> torch.device:
    return _unless_meta(next((each.device for each in module.parameters()), torch.device("cpu")))
