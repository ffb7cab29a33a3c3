"""The layers of which the larger operators are made. Their tensors may also be arrays."""

from typing import Annotated, Any, NamedTuple, TypeAlias

Tensor: TypeAlias = Annotated[Any, "Tensor"]


class Norm(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, along the last axis.

    Attributes:
        centered: LayerNorm. Otherwise it is RMSNorm, which takes the mean to be 0.
        unit_offset: The gain is 1 + weight, as in Gemma.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    epsilon: float = 1e-5
    centered: bool = False
    unit_offset: bool = False


class Projection(NamedTuple):
    """x @ weight.T + bias + lora_scale * dropout(x) @ lora_a.T @ lora_b.T.

    Attributes:
        weight: [N, K], with any strides.
        bias: [N].
        lora_a: [R, K]. It and `lora_b` may be f32 beside a 16-bit weight.
        lora_b: [N, R].
    """

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0
    lora_dropout: float = 0.0


PARTS: tuple[Any, ...] = (Norm, Projection)
_NO_NORM, _NO_PROJECTION = (None,) * len(Norm._fields), (None,) * len(Projection._fields)


def members(name: str, kind: type[Norm | Projection], *parts: object) -> tuple[Any, ...]:
    """Those of these parts, end to end, as a description takes them. An absent part's are None."""
    fields: tuple[Any, ...] = ()
    for part in parts:
        if part is None:
            fields += _NO_NORM if kind is Norm else _NO_PROJECTION
        elif isinstance(part, kind):
            fields += tuple(part)  # PyTorch 2.11's compiler cannot add a NamedTuple
        else:
            raise TypeError(f"{name}: expected an epifuse.{kind.__name__}, not {type(part)}")
    return fields
