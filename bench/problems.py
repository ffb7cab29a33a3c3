"""A problem has random inputs, our call, the same in PyTorch, and the exact result."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import epifuse.torch

from .accuracy import Expected
from .marks import Row

Contender = Callable[[], Sequence[Tensor]]
Function = Callable[..., Sequence[Tensor]]

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


# In f32, an exponential's error is that of a sum of so many terms.
EXPONENTIAL_TERMS = 64


class Problem(ABC):
    """`inputs` is passed to `ours`, `composed` and `bare`.

    With the option `arrays`, ours takes NumPy's or CuPy's. With `autocast`, f32 inputs hold values
    of bf16, to which every contender casts them.
    """

    inputs: tuple[Tensor, ...]
    flops = 0.0
    moved_bytes = 0  # each input and output once; counted when ours has run
    unread_bytes = 0  # of inputs that only an untimed forward pass reads
    retains_graph = False  # one forward pass serves many backward ones

    def __init__(self, row: Row) -> None:
        self.row = row

    @property
    def library(self) -> Any:
        return epifuse if self.row.options.get("arrays") else epifuse.torch

    def our_inputs(self) -> Sequence[Any]:
        if not self.row.options.get("arrays"):
            return self.inputs
        arrays = importlib.import_module("cupy" if self.row.device == "cuda" else "numpy")
        return [arrays.from_dlpack(each) for each in self.inputs]

    def random(self, *shape: int, deviation: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.row.device).normal_(std=deviation)
        values = values.bfloat16() if self.row.options.get("autocast") else values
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


class RowOperator(Problem):
    """y = f(x, *constants) along `axis`. For *_backward, only the backward pass is timed."""

    def __init__(self, row: Row, y_shape: Sequence[int], constants: Sequence[Tensor] = ()) -> None:
        super().__init__(row)
        self.axis: int = row.options.get("axis", -1)
        self.backward = self.retains_graph = row.operator.endswith("_backward")
        self.x = self.random(*row.shape)
        self.y_dtype = torch.float32 if row.options.get("to_f32") else None
        self.inputs = (self.x, *constants)
        if self.backward:
            self.inputs += (self.random(*y_shape).to(self.y_dtype or self.x.dtype),)

    def timed(self, function: Function, inputs: Sequence[Tensor]) -> Contender:
        if not self.backward:
            return lambda: function(*inputs)
        x = inputs[0].detach().requires_grad_()
        y = function(x, *inputs[1:-1])
        return lambda: torch.autograd.grad(y, x, inputs[-1], retain_graph=True)

    @abstractmethod
    def fused(self, *inputs: Tensor) -> Tensor: ...

    def ours(self, *inputs: Tensor) -> Contender:
        return self.timed(lambda *inputs: (self.fused(*inputs),), inputs)
