"""Checks that the ranks of a divided head make the same call, without a wait for the device.

Each rank makes a fingerprint of a fixed size, so that they can be gathered whatever the shapes. A
device-side assertion compares them, ahead of the collective that unequal shapes would hang.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from ._operands import require_data

Tensors = Sequence[Tensor | None]

_internals: Any = torch._C

_SAMPLED_COLUMNS = 16
_PROBES = 4
_TOLERANCE = 2**-5  # of a tensor's norm; replicas may differ by a few roundings to bf16

# A fingerprint is int64 [2 + _PROBES + 1]: a hash of the call, one of the tensors that must be
# equal, and then, as the bits of f64, some projections of the others and their norm.
_SIZE = 2 + _PROBES + 1


def sum_over(group: str, tensor: Tensor) -> Any:
    collectives = torch.ops._c10d_functional
    return collectives.wait_tensor(collectives.all_reduce(tensor, "sum", group))


def gather_over(group: str, other_ranks: tuple[int, int], integers: Tensor) -> Any:
    """[ranks, ...], by a sum among zeros: gloo's own all-gather cannot take CUDA tensors."""
    padding = (*(0, 0) * integers.dim(), *other_ranks)
    return sum_over(group, torch.nn.functional.pad(integers[None], padding))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _hash(tensors: Sequence[Tensor]) -> Tensor:
    bits = [
        each.double().view(torch.int64) >> 16 if each.is_floating_point() else each
        for each in tensors
    ]
    values = _joined([each.flatten().long() for each in bits])
    return (
        (values * torch.arange(1, 2 * len(values), 2, device=values.device)).sum()
        if len(values)
        else values.sum()
    )


def _projections(tensors: Sequence[Tensor], probes: Tensor, norm: Tensor) -> None:
    """Onto a few sinusoids. A matrix takes part with some of its columns."""
    samples = [
        each[:, :: max(each.shape[1] // _SAMPLED_COLUMNS, 1)] if each.dim() == 2 else each
        for each in tensors
    ]
    values = _joined([each.double().flatten() for each in samples]).nan_to_num(0, 0, 0)
    phases = torch.arange(_PROBES * len(values), dtype=values.dtype, device=values.device)
    torch.sum(phases.square_().cos_().view(_PROBES, len(values)) * values, 1, out=probes)
    torch.linalg.vector_norm(values, out=norm)


@torch.library.custom_op("epifuse::fingerprint", mutates_args=())
def _fingerprint(
    equal: list[Tensor], close: list[Tensor], words: str, numbers: list[float]
) -> Tensor:
    fingerprint = close[0].new_zeros(_SIZE, dtype=torch.int64)
    for tensor in *equal, *close:
        require_data("linear_cross_entropy", "a tensor", tensor)
    shapes = [
        (*each.shape, each.dtype if each.is_floating_point() else None) for each in (*equal, *close)
    ]
    fingerprint[0].fill_(zlib.crc32(repr((shapes, words, numbers)).encode()))
    if equal:
        fingerprint[1].copy_(_hash(equal))
    reals = fingerprint[2:].view(torch.float64)
    _projections(close, reals[:-1], reals[-1])
    return fingerprint


@torch.library.custom_op("epifuse::agreed", mutates_args=())
def _agreed(value: Tensor, fingerprints: Tensor, if_unequal: str, if_not_close: str) -> Tensor:
    """It copies a value that is needed next, so that a compiler neither drops nor delays it."""
    hashes, reals = fingerprints[:, :2], fingerprints[:, 2:].view(torch.float64)
    torch._assert_async((hashes == hashes[0]).all(), if_unequal)
    distance = (reals - reals[0]).abs_().max()
    torch._assert_async(distance <= _TOLERANCE * reals[:, -1].max(), if_not_close)
    require_data("linear_cross_entropy", "a tensor", value)
    return value.clone()


_fingerprint.register_fake(lambda equal, close, *_: close[0].new_empty(_SIZE, dtype=torch.int64))
_agreed.register_fake(lambda value, *_: torch.empty_like(value))


def once_agreed(
    value: Tensor,
    place: tuple[str, tuple[int, int]],
    equal: Tensors,
    close: Tensors,
    options: tuple[str, list[float]],
    messages: tuple[str, str],
) -> Any:
    """A copy of `value`, or an error on every rank with the first message or the second.

    Args:
        place: The group, and how many of its ranks come before and after this one.
        equal: What must have the same values everywhere.
        close: What may differ by roundings.
        options: Words and numbers that must be the same.
    """
    present = "".join("-" if each is None else "+" for each in (*equal, *close))
    same, near = ([each.detach() for each in kind if each is not None] for kind in (equal, close))
    words, numbers = options
    own = _fingerprint(same, near, present + words, numbers)
    return _agreed(value.detach(), gather_over(*place, own), *messages)


# PyTorch's all-gathers whose backward pass sums over the ranks, and Megatron's regions that do.
_SUMMING = (
    "_AllGatherBackward",
    "_AllGatherBaseBackward",
    "all_gather_into_tensor",
    "AllGatherIntoTensor",
    "_GatherFromSequenceParallelRegionBackward",
    "_CopyToModelParallelRegionBackward",
)
_MOVING = (
    *("View", "UnsafeView", "Reshape", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Alias"),
    *(
        "Cat",
        "Stack",
        "Split",
        "Slice",
        "Clone",
        "ToCopy",
        "wait_tensor",
        "wrap_tensor",
        "_FromTorchTensor",
    ),
)


def _ranks_of(group: Any) -> set[int]:
    if isinstance(group, str):
        group = _internals._distributed_c10d._resolve_process_group(group)
    return set(distributed.get_process_group_ranks(group or distributed.group.WORLD))


def node_that_sums(x: Tensor, group: str) -> str | None:
    """The name of a node that made x, but for moving its elements, and sums over these ranks."""
    node: Any = x.grad_fn
    while node is not None:
        name = node.name()
        if any(each in name for each in _SUMMING):
            # A node that does not tell its group is taken for one over all ranks.
            theirs = getattr(node, "group", None) or getattr(node, "group_name", None)
            sums = getattr(node, "tensor_parallel_output_grad", True)
            return name if sums and _ranks_of(theirs) <= _ranks_of(group) else None
        if not any(each in name for each in _MOVING):
            return None
        node = node.next_functions[0][0]
    return None
