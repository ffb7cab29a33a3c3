"""Softmax, whose speed is that of memory. Whole outputs are checked."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import epifuse.torch

from ..accuracy import Expected
from ..marks import STREAMED, Row, both_ways, cpu, cpu_rows, gpu, tenfold
from ..problems import EXPONENTIAL_TERMS, RowOperator


class Softmax(RowOperator):
    """The options `bias` and `mask` give their shapes. A mask hides about a sixth of the scores."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.log = bool(row.options.get("log"))
        self.scale: float = row.options.get("scale", 1.0)
        self.names = [name for name in ("bias", "mask") if name in row.options]
        drawn = {name: self.random(*row.options[name]) for name in self.names}
        constants = [values > -1 if name == "mask" else values for name, values in drawn.items()]
        super().__init__(row, row.shape, constants)

    def fused(self, *inputs: Tensor) -> Tensor:
        given: dict[str, Any] = dict(zip(self.names, inputs[1:], strict=True))
        y: Tensor = epifuse.torch.softmax(
            inputs[0], self.axis, dtype=self.y_dtype, scale=self.scale, log=self.log, **given
        )
        return y

    def scores(self, x: Tensor, constants: Sequence[Tensor]) -> Tensor:
        z = x if self.scale == 1 else x * self.scale
        for name, constant in zip(self.names, constants, strict=False):
            z = z + constant if name == "bias" else torch.where(constant, z, -torch.inf)
        return z

    def composed(self, *inputs: Tensor) -> Sequence[Tensor]:
        function = torch.log_softmax if self.log else torch.softmax
        return (function(self.scores(inputs[0], inputs[1:]), self.axis, dtype=self.y_dtype),)

    def expected(self) -> list[Expected]:
        terms = self.x.shape[self.axis] + EXPONENTIAL_TERMS
        y = self.scores(self.x.double(), self.inputs[1:])
        # PyTorch's own softmax is very slow on some axes.
        y = y.exp_().div_(y.sum(self.axis, keepdim=True))
        if not self.backward:
            y = y.log_() if self.log else y
            return [Expected(None, y, y.abs() + self.log, terms)]
        dy = self.inputs[-1].double().mul_(self.scale)
        weighted = dy if self.log else y * dy
        total = weighted.sum(self.axis, keepdim=True)
        spread = torch.linalg.vector_norm(weighted, dim=self.axis, keepdim=True)
        floored = y + torch.finfo(self.x.dtype).tiny
        magnitude = floored * (total.abs() + spread) + dy.abs() * (1 if self.log else floored)
        return [Expected(None, weighted - y * total, magnitude, terms)]


PROBLEMS = {"softmax": Softmax, "softmax_backward": Softmax}

MARKED = [
    *both_ways("softmax", (32768, 4096), 0.9),
    *both_ways("softmax", (4096, 50257), 0.85),
    *both_ways("softmax", (2048, 131072), 0.85),
    *both_ways("softmax", (1048576, 64), 0.97),
    *both_ways("softmax", (8192, 8192), 0.65, axis=0),
    *both_ways("softmax", (64, 1024, 1024), 0.8, axis=1),
    *both_ways("softmax", (16, 21, 512, 512), 0.9, axis=1, dtype="f32"),
    *both_ways("softmax", (4096, 4096, 8), 0.8, axis=1),
    *both_ways("softmax", (32768, 260, 4), 0.75, axis=1, dtype="f16"),
    *both_ways("softmax", (32768, 260, 4), 0.85, axis=2, dtype="f16"),
    *cpu_rows("softmax", (4096, 4096), 1.8),
    *cpu_rows("softmax", (4096, 4096), 3.0, axis=0),
    *cpu_rows("softmax", (32, 21, 128, 128), 2.5, axis=1),
    *cpu_rows("softmax", (262144, 16), 2.5),
    *cpu_rows("softmax", (16, 131072), 2.0),
    *cpu_rows("softmax_backward", (4096, 4096), 1.0),
    *cpu_rows("softmax_backward", (4096, 4096), 3.0, axis=0),
]

EXTRA = [
    *both_ways("softmax", (8192, 32000), log=True),
    *both_ways("softmax", (1, 2**26)),
    *both_ways("softmax", (8191, 8193), axis=0),
    *both_ways("softmax", (16384, 4099), dtype="f32"),
    *both_ways("softmax", (8192, 32000), to_f32=True),
    *both_ways("softmax", (4096, 50257), to_f32=True),
    *both_ways("softmax", (32, 16, 512, 512), scale=0.125, mask=(32, 1, 1, 512)),
    *both_ways("softmax", (1, 2, 8192, 8192), scale=0.125, mask=(8192, 8192)),
    gpu("softmax", (2, 8, 2048, 2048), STREAMED, scale=0.125, bias=(2, 1, 2048, 2048)),
    gpu("softmax", (4, 8, 1500, 1500), STREAMED, bias=(8, 1500, 1500), mask=(4, 1, 1, 1500)),
    gpu("softmax", (2, 8, 256, 32768), STREAMED, scale=0.125, bias=(2, 1, 1, 32768)),
    cpu("softmax", (65536, 3, 7), ("eager", "onnxruntime", "copy"), axis=1),
    cpu("softmax", (16384, 21, 4), ("eager", "onnxruntime", "copy"), axis=1),
]

TENFOLD = [
    *tenfold(gpu("softmax", (32768, 4096), ()), 0),
    *tenfold(gpu("softmax", (4096, 50257), ()), 1),
    *tenfold(cpu("softmax", (4096, 4096), ()), 1),
]


def _sweep(device: str, dtype: str, elements: int) -> Iterator[Row]:
    """Softmax over row lengths and inner extents: the powers of two and their neighbours."""
    for length, top in (None, 20), (256, 14):
        for extent in sorted(
            {2**power + i for power in range(1, top + 1) for i in (-1, 0, 1)} - {1}
        ):
            inner = (extent,) if length is None else (length, extent)
            shape = (max(1, elements // math.prod(inner)), *inner)
            # Compiling each would take minutes.
            sampled = extent in {
                2**power + (power % 4 == 3) for power in range(21) if power % 4 != 1
            }
            peers = STREAMED if sampled and device == "cuda" else ("copy", "eager")
            for operator in "softmax", "softmax_backward":
                yield Row(device, operator, shape, dtype, peers, (), {"axis": 1})


SWEEP = [*_sweep("cuda", "bf16", 2**26), *_sweep("cpu", "f32", 2**22)]
