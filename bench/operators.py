"""The problem behind each operator's name in a row."""

from collections.abc import Callable

from .attention import Attention
from .gated import GatedMlpStep, LinearGated
from .linear import Linear, LinearBackward, LinearExp, LinearLogsumexp, LinearSoftmax
from .loss import LinearCrossEntropy, LinearLogprobsStep
from .problems import Problem
from .row_operators import CrossEntropy, Glu, Softmax
from .rows import Row

PROBLEMS: dict[str, Callable[[Row], Problem]] = {
    "linear": Linear,
    "linear_backward": LinearBackward,
    "linear_softmax": LinearSoftmax,
    "linear_logsumexp": LinearLogsumexp,
    "linear_exp": LinearExp,
    "softmax": Softmax,
    "softmax_backward": Softmax,
    "glu": Glu,
    "glu_backward": Glu,
    "cross_entropy": CrossEntropy,
    "cross_entropy_backward": CrossEntropy,
    "cross_entropy_step": CrossEntropy,
    "linear_gated": LinearGated,
    "gated_mlp_step": GatedMlpStep,
    "linear_cross_entropy": LinearCrossEntropy,
    "linear_cross_entropy_step": LinearCrossEntropy,
    "linear_logprobs_step": LinearLogprobsStep,
    "attention": Attention,
}
