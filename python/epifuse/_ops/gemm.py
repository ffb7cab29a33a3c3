"""What the operators that start with x @ weight.mT share."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from .._arguments import broadcast_shape
from .description import Description, Labels, Names, ResultRule, Shape, Tensor, numbered


def product_shape(name: str, x: Shape, weight: Shape) -> Shape:
    """[..., M, N] from [..., M, K] and [..., N, K], or [..., N] from [K]."""
    if len(weight) == 2 and x:
        *rows, _ = x  # slicing a torch.Size is slower
        return (*rows, weight[0])
    if len(weight) < 2 or not x:
        raise ValueError(
            f"{name}: x must be [..., K] and weight [..., N, K], not {list(x)} and {list(weight)}"
        )
    return (*broadcast_shape(x[:-2], weight[:-2]), *x[-2:-1], weight[-2])


def layer_shape(name: str, x: Shape, weight: Shape) -> Shape:
    """The same, for the operators whose weights have no leading axes."""
    if len(weight) != 2 or not x:
        raise ValueError(
            f"{name}: x must be [..., K] and a weight [N, K], not {list(x)} and {list(weight)}"
        )
    return product_shape(name, x, weight)


def gemm_flops(x: Tensor, weight: Tensor) -> int:
    shape = product_shape("flops", x.shape, weight.shape)
    return 2 * math.prod([*shape, x.shape[-1]])


def count_present(*tensors: Tensor | None) -> int:
    return sum(tensor is not None for tensor in tensors)


def projection_flops(call: Any, prefix: str, rows: int, needs_dx: bool | None = None) -> Any:
    """Of the weight and the adapter whose fields have this prefix. A backward's has `needs_dx`."""
    weight, a, b = (getattr(call, prefix + name) for name in ("weight", "lora_a", "lora_b"))
    counts = [1, 1, 1]
    if needs_dx is not None:
        dw, da, db = (
            getattr(call, f"d{prefix}{name}") is not None for name in ("weight", "lora_a", "lora_b")
        )
        counts = [needs_dx + dw, needs_dx + da, (needs_dx or da) + db]
    sizes = (0 if each is None else math.prod(each.shape) for each in (weight, a, b))
    return 2 * rows * sum(count * size for count, size in zip(counts, sizes, strict=True))


@dataclass
class Gemm(Description):
    x: Tensor

    shortcut_rule = ResultRule.LAYER

    def lift_vector(self) -> bool:
        if len(self.x.shape) != 1:
            return False
        for name in "x", "bias", "d0", "d1", "y", "product", "preactivation":
            if getattr(getattr(self, name, None), "shape", None):
                setattr(self, name, getattr(self, name)[..., None, :])
        for name in "lse", "lse_remainder", "given_lse", "given_remainder":
            if hasattr(getattr(self, name, None), "shape"):
                setattr(self, name, getattr(self, name)[..., None])
        return True


@dataclass
class Layer(Gemm):
    """What starts with x [..., M, K] @ weight [..., N, K].mT + bias."""

    weight: Tensor
    bias: Tensor | None

    operands: ClassVar[Names] = ("x", "weight")
    factors = contracted = ("x", "weight")
    row_major = ("x", "bias", "d0", "d1", "given_lse")

    def shape(self) -> Shape:
        return product_shape(self.name, self.x.shape, self.weight.shape)

    def drop_gemm(self) -> None:
        """Unless the GEMM is repeated, each operand is read only for the other's gradient."""
        x, weight = self.x, self.weight
        self.x = x if weight.requires_grad else None
        self.weight = weight if x.requires_grad else None
        self.bias = None

    def gemm_axes(self, n: str | None, k: str | None, *like_y: str) -> dict[str, Labels]:
        batch = numbered(max(self.x.dim(), self.weight.dim()) - 2)
        outputs = dict.fromkeys(("bias", "y", *like_y), (*batch, "m", n))
        return {"x": (*batch, "m", k), "weight": (*batch, n, k), **outputs}

    def flops(self) -> int:
        return gemm_flops(self.x, self.weight)

    @classmethod
    def backward_flops(cls, call: Any) -> int:
        """Where x or the weight was not saved, its gradient has its shape."""
        x = call.dx if call.x is None else call.x
        weight = call.dweight if call.weight is None else call.weight
        gemms = count_present(call.dx, call.dweight)
        return gemms and gemms * gemm_flops(x, weight)
