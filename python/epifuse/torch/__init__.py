"""epifuse for PyTorch 2.10 and later: registered operators with autograd.

They run on PyTorch's current stream and its threads, take their workspace from its allocator, and
follow its autocast, TF32 and determinism settings. `torch.compile` and `torch.export` see them as
`torch.ops.epifuse.*`. They have first derivatives, in reverse mode.
"""

from .._ops.parts import Norm, Projection
from . import nn
from ._attention import attention, merge_attention
from ._blocks import attention_block, mlp_block
from ._cross_entropy import cross_entropy
from ._experts import experts
from ._flops import register_formulas
from ._gated import gated, gated_mlp, glu, linear_gated
from ._head_shards import VocabularyShard
from ._linear import linear, linear_exp, linear_logsumexp, linear_softmax
from ._linear_cross_entropy import linear_cross_entropy, linear_logprobs
from ._norm import layer_norm, norm, rms_norm, rope
from ._scaled_dot_product_attention import scaled_dot_product_attention
from ._softmax import log_softmax, logsumexp, softmax

register_formulas()

__all__ = [
    "Norm",
    "Projection",
    "VocabularyShard",
    "attention",
    "attention_block",
    "cross_entropy",
    "experts",
    "gated",
    "gated_mlp",
    "glu",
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
    "nn",
    "norm",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "softmax",
]
