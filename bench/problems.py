"""A problem has random inputs, our call, the same in PyTorch, and the exact result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .accuracy import Expected
from .rows import Row

Contender = Callable[[], Sequence[Tensor]]
Function = Callable[..., Sequence[Tensor]]

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


class Problem(ABC):
    """`inputs` is passed to `ours`, `composed` and `bare`."""

    inputs: tuple[Tensor, ...]
    flops = 0.0
    moved_bytes = 0  # each input and output once; counted when ours has run
    retains_graph = False  # one forward pass serves many backward ones

    def __init__(self, row: Row) -> None:
        self.row = row

    def random(self, *shape: int, deviation: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.row.device).normal_(std=deviation)
        return values.to(DTYPES[self.row.dtype])

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        """What is timed of `composed`. A problem with a backward pass adds that here."""
        return lambda: function(*inputs)

    @abstractmethod
    def ours(self, *inputs: Tensor) -> Contender: ...

    @abstractmethod
    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The same from PyTorch's operators, as one would write it for eager or torch.compile."""

    def bare(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Only the matrix products."""
        raise NotImplementedError(f"{self.row.operator} has no products to run on their own")

    @abstractmethod
    def expected(self) -> list[Expected]: ...


def step(
    function: Function, inputs: Sequence[Tensor], trained: Sequence[int], dy: Tensor | None = None
) -> Contender:
    """Forward and backward. The outputs are the result, then the gradient of each trained input."""
    inputs = [tensor.detach().requires_grad_(i in trained) for i, tensor in enumerate(inputs)]
    leaves = [inputs[i] for i in trained]

    def run() -> Sequence[Tensor]:
        (y,) = function(*inputs)
        return (y.detach(), *torch.autograd.grad(y, leaves, dy))

    return run
