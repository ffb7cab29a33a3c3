"""Where our kernels are at least level with PyTorch's. A model may move, so each call asks."""

import functools

import torch
from torch import Tensor

from .. import _native
from .._info import Device

_WIDEST_HOPPER_HEAD = 256
_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)

# Our CPU products widen bf16 to f32, and PyTorch's use these instructions. AVX-512's make up for
# the cost of its calls only with a large weight, and never for the logits that a loss stores.
_HAS_AMX = torch.cpu._is_amx_tile_supported()
_HAS_AVX512_BF16 = torch.cpu._is_avx512_bf16_supported()
_LARGE_WEIGHT = 2**16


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


def computing_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """That of a product of such operands, under autocast if it is on."""
    if dtype is torch.float64 or device.type not in ("cpu", "cuda"):
        return dtype
    return (
        torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype
    )


def why_no_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in _FLOATS:
        return f"epifuse has no kernels for {dtype}"
    if device.type != "cuda":
        return None if device.type == "cpu" else f"epifuse does not run on {device}"
    path = _gpu_path(device.index)
    return None if path in ("tuned", "general") else f"epifuse does not run on {device} ({path})"


def why_no_product(weight: Tensor, device: torch.device, *, is_loss: bool = False) -> str | None:
    if device.type == "cpu" and computing_dtype(weight.dtype, device) is torch.bfloat16:
        if _HAS_AMX:
            return "PyTorch's bf16 products are faster on a processor with AMX"
        if _HAS_AVX512_BF16 and not is_loss and weight.numel() >= _LARGE_WEIGHT:
            return "PyTorch's bf16 products are faster on a processor with AVX-512 BF16"
    return why_no_kernels(device, weight.dtype)


def why_sdpa(device: torch.device, dtype: torch.dtype, head_dimension: int = 0) -> str | None:
    """A GPU's general path is slower than SDPA, and no smaller."""
    reason = why_no_kernels(device, dtype)
    if reason or device.type == "cpu":
        return reason
    if _gpu_path(device.index) != "tuned":
        return "only Hopper GPUs have a tuned kernel, and sdpa is faster here"
    if head_dimension > _WIDEST_HOPPER_HEAD:
        return f"sdpa is faster with heads wider than {_WIDEST_HOPPER_HEAD}"
    if computing_dtype(dtype, device) not in _HALVES:
        return f"sdpa is faster in {dtype}; ours runs under autocast"
    return None


def home(module: torch.nn.Module) -> torch.device:
    """Where the report expects a module to run. One that is still on "meta" counts as the CPU's."""
    device = next((each.device for each in module.parameters()), torch.device("cpu"))
    return torch.device("cpu") if device.type == "meta" else device
