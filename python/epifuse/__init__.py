"""Fused transformer kernels for CPUs and NVIDIA GPUs.

The functions here take NumPy, CuPy and other DLPack arrays, with any strides and without a copy.
Results are allocated for NumPy and CuPy; other libraries pass `out=`. For PyTorch, with autograd,
import `epifuse.torch`.

CUDA work is enqueued on the current stream of x's library if that is CuPy or has DLPack's C
exchange interface, and otherwise on the legacy default stream.
"""

from . import _native
from ._arguments import Activation
from ._arrays import Array
from ._attention import attention, merge_attention
from ._execution import Call, options, trace
from ._gated import gated_mlp, linear_gated
from ._glu import gated, glu
from ._info import Device, Info, info
from ._linear import linear, linear_exp, linear_logsumexp, linear_softmax
from ._loss import cross_entropy, linear_cross_entropy, linear_logprobs
from ._softmax import log_softmax, logsumexp, softmax

__version__ = _native.version

__all__ = [
    "Activation",
    "Array",
    "Call",
    "Device",
    "Info",
    "attention",
    "cross_entropy",
    "gated",
    "gated_mlp",
    "glu",
    "info",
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
    "options",
    "softmax",
    "trace",
]
