"""Dividing one call on DTensors among the ranks of their mesh.

An operator's description gives each axis that may be divided a label, as an einsum does. On each
dimension of the mesh one label is chosen: the one that leaves the most elements in place. Then

    a tensor with that label     is sharded along it, and so is its gradient;
    an input without it          is replicated, and its gradient is a partial sum;
    an output without it         is a partial sum.

The operator runs on the local tensors, and DTensor's own functions carry the gradients. Importing
this module takes half a second, so that waits for the first DTensor.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._ops.description import HEADS, Labels
from .._ops.loss import CLASSES

if torch.__version__ < "2.11":  # whose gradient of a partial sum may stay partial
    raise ImportError(f"epifuse takes DTensors from PyTorch 2.11 on, not in {torch.__version__}")


def gathered(tensor: Any, axes: Sequence[int]) -> Any:
    placements = [
        Replicate() if isinstance(each, Shard) and each.dim in axes else each
        for each in tensor.placements
    ]
    return tensor.redistribute(placements=placements)


def _labels_of(tensor: Tensor, labels: Labels, extents: dict[str, list[int]]) -> list[str | None]:
    """An axis that is broadcast has none."""
    padded = [*[None] * tensor.dim(), *labels][len(labels) :]
    return [
        None if label is None or (extent == 1 and extents[label]) else label
        for label, extent in zip(padded, tensor.shape, strict=True)
    ]


class Division:
    """`inputs` has each tensor with its labels. The first is a DTensor. A plain one is whole."""

    def __init__(self, name: str, inputs: Sequence[tuple[Tensor | None, Labels]]) -> None:
        first: Any = inputs[0][0]
        self.mesh = first.device_mesh
        present = [(tensor, labels) for tensor, labels in inputs if tensor is not None]
        self._extents: dict[str, list[int]] = {}  # those other than 1
        for tensor, labels in present:
            if isinstance(tensor, DTensor) and tensor.device_mesh != self.mesh:
                raise ValueError(f"{name}: the DTensors are on different meshes")
            for label, extent in zip(labels[::-1], tensor.shape[::-1], strict=False):
                if label is not None:
                    self._extents.setdefault(label, []).extend([extent] if extent != 1 else [])

        # A label for each dimension of the mesh. The last, usually the tensor-parallel one, goes
        # first.
        self.chosen: list[str | None] = [None] * self.mesh.ndim
        for dimension in reversed(range(self.mesh.ndim)):
            self.chosen[dimension] = self._choose(dimension, present)

    def _choose(self, dimension: int, inputs: Sequence[tuple[Tensor, Labels]]) -> str | None:
        in_place: dict[str, int] = {}
        for tensor, labels in inputs:
            placement = tensor.placements[dimension] if isinstance(tensor, DTensor) else None
            if type(placement) is Shard:
                label = _labels_of(tensor, labels, self._extents)[placement.dim]
                if label is not None and self._is_divisible(label, dimension):
                    in_place[label] = in_place.get(label, 0) + tensor.numel()
        best = None
        for label, elements in in_place.items():
            if best is None or elements > in_place[best]:
                best = label
        return best

    def _is_divisible(self, label: str, dimension: int) -> bool:
        """Extents that differ are left whole, for the library to refuse, or as whole groups."""
        if label == CLASSES and label in self.chosen:
            return False
        extents = self._extents[label]
        if all(extent == extents[0] for extent in extents):
            return True
        ranks = self.ranks(label) * self.mesh.size(dimension)
        return label == HEADS and all(extent % ranks == 0 for extent in extents)

    def dimensions(self, label: str) -> list[int]:
        """Those of the mesh that divide this label."""
        return [dimension for dimension, each in enumerate(self.chosen) if each == label]

    def ranks(self, label: str) -> int:
        return math.prod([self.mesh.size(dimension) for dimension in self.dimensions(label)])

    def _placements(self, labels: list[str | None], otherwise: Placement) -> list[Placement]:
        return [
            Replicate()
            if each is None
            else Shard(labels.index(each))
            if each in labels
            else otherwise
            for each in self.chosen
        ]

    def replicated(self, tensor: Tensor) -> Any:
        return DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)

    def local(self, tensor: Any, labels: Labels) -> Any:
        """This rank's part of an input."""
        if tensor is None:
            return None
        own = _labels_of(tensor, labels, self._extents)
        placements = self._placements(own, Replicate())
        if not isinstance(tensor, DTensor):
            tensor = self.replicated(tensor)
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(self.mesh, placements)
        return tensor.to_local(grad_placements=self._placements(own, Partial()))

    def once(self, tensor: Tensor | None, label: str) -> Tensor | None:
        """A term of a result that is summed over `label`: zeros on all but the first rank."""
        if tensor is None or not any(map(self.mesh.get_local_rank, self.dimensions(label))):
            return tensor
        return tensor.where(tensor.new_zeros((), dtype=torch.bool), 0)

    def whole(self, tensor: Tensor | None, labels: Labels, merged: str = "") -> Any:
        """An output from this rank's part. The operator has itself summed over `merged`."""
        if tensor is None:
            return None
        own = [*[None] * tensor.dim(), *labels][len(labels) :]
        placements = self._placements(own, Partial())
        for dimension in self.dimensions(merged):
            placements[dimension] = Replicate()
        shape, is_even = list(tensor.shape), True
        for axis, label in enumerate(own):
            if label is not None and label in self.chosen:
                shape[axis] = max(self._extents[label]) if self._extents[label] else 1
                is_even = is_even and shape[axis] % self.ranks(label) == 0
        if is_even:
            return DTensor.from_local(tensor, self.mesh, placements)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(
            tensor.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides
        )
