"""Fused transformer kernels for CPUs and NVIDIA GPUs.

The functions here take NumPy, CuPy and other DLPack arrays, with any strides and without a copy.
Results are allocated for NumPy and CuPy; other libraries pass `out=`. For PyTorch, with autograd,
import `epifuse.torch`.

CUDA work is ordered after the earlier work of the arrays' libraries, and before their later work.
It runs on `stream=`, or else on the current stream of the first library that can be asked for one:
CuPy, and those with DLPack's C exchange interface. For an array of any other library the call waits
until the work is done, unless `stream=` names that library's stream.

A label out of range, a negative index of an expert, bad sequence starts, lengths or positions, and
an lse of 4,096 or more without its remainder raise ValueError on the CPU. On CUDA only a kernel can
see them, and the rows concerned are NaN. It also writes its ef_bad_data to `bad_data_out=`, an
array of one i32; given PyTorch's tensors and no such array, it fails a device-side assertion.
"""

from . import _native
from ._arguments import Activation
from ._arrays import Array
from ._execution import Call, options, trace
from ._info import Device, Info, info
from ._ops.attention import attention, merge_attention
from ._ops.blocks import attention_block, mlp_block
from ._ops.experts import experts
from ._ops.gated import gated, gated_mlp, glu, linear_gated
from ._ops.linear import linear, linear_exp, linear_logsumexp, linear_softmax
from ._ops.loss import cross_entropy, linear_cross_entropy, linear_logprobs
from ._ops.norm import layer_norm, norm, rms_norm, rope
from ._ops.parts import Norm, Projection
from ._ops.softmax import log_softmax, logsumexp, softmax

__version__ = _native.version

__all__ = [
    "Activation",
    "Array",
    "Call",
    "Device",
    "Info",
    "Norm",
    "Projection",
    "attention",
    "attention_block",
    "cross_entropy",
    "experts",
    "gated",
    "gated_mlp",
    "glu",
    "info",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_exp",
    "linear_gated",
    "linear_logprobs",
    "linear_logsumexp",
    "linear_softmax",
    "log_softmax",
    "logsumexp",
    "merge_attention",
    "mlp_block",
    "norm",
    "options",
    "rms_norm",
    "rope",
    "softmax",
    "trace",
]
