"""When a backward pass may write a gradient over the tensor that it is the gradient of.

PyTorch's version counter makes any other node that saved the tensor fail, but not one that saved it
under a hook, as a checkpoint's nodes do. So the memory is taken only if no other node can need it.
Otherwise the gradient gets its own, which changes no result.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._options import saved_tensor_hooks

_internals: Any = torch._C


def is_unread(tensor: Tensor) -> bool:
    """In the forward pass: whether autograd has recorded nothing but views since it was computed.

    Nodes that are recorded after the caller's do not matter, since they run before it.
    """
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or saved_tensor_hooks(True):
        return False
    maker = (tensor if tensor._base is None else tensor._base).grad_fn
    if maker is None:  # a leaf would come to share its memory with its own gradient
        return False
    node: Any = tensor.grad_fn
    number = _internals._autograd._get_sequence_nr() - 1
    while node is not None and node._sequence_nr() == number:
        if node is maker:
            return True
        node, number = node.next_functions[0][0], number - 1
    return False


def has_alias(tensor: Tensor) -> bool:
    """In the backward pass. A node that saves its own result keeps an alias of it."""
    storage = tensor.untyped_storage()
    expected = 2 + (tensor._base is not None)  # the tensor, its base, and `storage` itself
    return bool(_internals._storage_Use_Count(storage._cdata) > expected)


class Overwritten(NamedTuple):
    """Stands in for the layout of a gradient that goes where this tensor is."""

    tensor: Tensor

    def allocate(self, like: Tensor, is_plain: bool) -> Tensor:
        # So that a second backward pass fails, instead of reading a gradient.
        torch.autograd.graph.increment_version(self.tensor)
        return self.tensor.detach()
