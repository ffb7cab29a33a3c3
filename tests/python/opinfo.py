"""PyTorch's own samples for an operator, and the comparison of a drop-in with it."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cases import assert_near


def find(name, variant=""):
    pytest.importorskip("expecttest", reason="PyTorch's samples need expecttest")
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    for info in op_db:
        if (info.name, info.variant_test_name) == (name, variant):
            return info
    pytest.skip(f"PyTorch {torch.__version__} has no {name}")


def _leaves(arguments):
    return [each for each in tree_leaves(arguments) if torch.is_tensor(each) and each.requires_grad]


def _exact(tensor):
    exact = tensor.detach().cpu()
    return (
        exact.double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else exact
    )


def check_sample(ours, theirs, sample, dtype, ignored=(), floors=(1, 1)):
    """Shape and dtype are PyTorch's. Values and gradients are its own in f64, on the CPU.

    Keywords in `ignored` are kept from the f64 call. `floors` are those of `assert_near`, for the
    result and for the gradients.
    """
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    y = ours(*args, **kwargs)
    with torch.no_grad():
        stock = theirs(*args, **kwargs)
    assert (y.shape, y.dtype, y.device) == (stock.shape, stock.dtype, stock.device)

    kept = {key: value for key, value in kwargs.items() if key not in ignored}
    exact_args, exact_kwargs = tree_map_only(torch.Tensor, _exact, (args, kept))
    exact = theirs(*exact_args, **exact_kwargs)
    assert_near(y, exact, dtype, floor=floors[0])
    if leaves := _leaves((args, kept)):
        dy = torch.randn(y.shape).to(y)
        gradients = torch.autograd.grad(y, leaves, dy)
        exact_leaves = _leaves((exact_args, exact_kwargs))
        exact_gradients = torch.autograd.grad(exact, exact_leaves, dy.cpu().double())
        for gradient, wanted in zip(gradients, exact_gradients, strict=True):
            assert_near(gradient, wanted, dtype, floor=floors[1])
