"""The problem behind each operator's name in a row."""

from collections.abc import Callable

from .linear import Linear, LinearBackward, LinearExp, LinearLogsumexp, LinearSoftmax
from .problems import Problem
from .rows import Row

PROBLEMS: dict[str, Callable[[Row], Problem]] = {
    "linear": Linear,
    "linear_backward": LinearBackward,
    "linear_softmax": LinearSoftmax,
    "linear_logsumexp": LinearLogsumexp,
    "linear_exp": LinearExp,
}
