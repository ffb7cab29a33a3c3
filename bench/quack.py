"""QuACK as a peer. It tunes a plain GEMM at its first call. The steps keep its default tiles, since
tuning compiles for minutes for each of their GEMMs."""

from collections.abc import Sequence
from importlib import import_module

import torch
from torch import Tensor

from .operators.glu import GatedMlpStep
from .operators.head import is_plain_loss
from .operators.linear import Linear
from .problems import Contender, Problem, step


def _linear(problem: Linear) -> Contender:
    linear = import_module("quack.linear").linear_func
    return lambda: (linear(*problem.inputs),)


def _gated_mlp(problem: GatedMlpStep) -> Contender:
    """Its own layout has the rows of the two weights interleaved."""
    mlp = import_module("quack.mlp").mlp_func
    x, gate, value, down = problem.inputs
    leaves = (x, torch.stack([gate, value], 1).flatten(0, 1), down)
    run = step(lambda *given: (mlp(*given, "swiglu", tuned=False),), leaves, range(3), problem.dy)

    def with_gradients_apart() -> Sequence[Tensor]:
        y, dx, dup, ddown = run()
        return y, dx, dup[0::2], dup[1::2], ddown

    return with_gradients_apart


def _head(problem: Problem) -> Contender:
    loss = import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
    return problem.timed(lambda *given: (loss(*given, tuned=False),), problem.inputs)


def peer(problem: Problem) -> Contender | None:
    if problem.row.device != "cuda":
        return None
    if isinstance(problem, Linear) and len(problem.row.shape) == 3 and not problem.row.options:
        return _linear(problem)
    if isinstance(problem, GatedMlpStep):
        return _gated_mlp(problem)
    return _head(problem) if is_plain_loss(problem) else None
