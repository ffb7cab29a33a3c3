"""The operators' descriptions agree with the C structs, and are enough to make an operator."""

import re
import subprocess
import sys

import pytest

from epifuse import _native
from epifuse.torch._operators import OPERATORS

FOR_PYTHON = re.compile(
    r"keep_\w+|dtype|recompute|overwrite_logits|contiguous_dq_dk|max_workspace|assumed_limit"
)
WITH_OTHER_FIELDS = re.compile("^glu|shard|fingerprint|agreed")


@pytest.mark.parametrize(
    "operator",
    [each for each in OPERATORS if each.results and not WITH_OTHER_FIELDS.search(each.name)],
    ids=lambda each: each.name,
)
def test_every_field_reaches_c(operator):
    """The extension ignores a name that it does not know, so a misspelt option would be lost."""
    names = {name for name in (*operator.fields, *operator.results) if not FOR_PYTHON.match(name)}
    entry = operator.description.entry
    assert names <= _native.fields[entry].keys()
    # The backward pass gets each of its options from the forward's field of that name.
    backward = _native.fields[f"{entry}_backward"]
    unset = {name for name, role in backward.items() if role == "option"} - names
    assert unset <= {"class_offset", "class_count"} or operator.name.endswith("logsumexp")


# In a process of its own, since it registers an operator.
NEW_OPERATOR = """
from __future__ import annotations
from dataclasses import dataclass
import numpy, torch
from epifuse._arrays import run
from epifuse._descriptions.base import Description, ScalarType, Tensor
from epifuse.torch._gradients import Differentiable
from epifuse.torch._operators import shortcut

@dataclass
class Product(Description):
    gate: Tensor
    value: Tensor
    dtype: ScalarType = None

    name = "product"
    entry = "glu"
    results = ("y",)
    operands = ("value",)
    shortcut_rule = "elements"

    def allocate(self, new):
        self.y = new.like(self.value, self.dtype)

operator = Differentiable(Product)
a, b = torch.randn(2, 3, 4).unbind()
torch.testing.assert_close(shortcut(Product)(a, value=b), a * b)
numpy.testing.assert_allclose(run(Product(a.numpy(), b.numpy()), None)[0], a * b, rtol=1e-6)
function = lambda a, b: operator.run(Product(a, b, a.dtype))[0]
inputs = [each.double().requires_grad_() for each in (a, b)]
torch.autograd.gradcheck(function, inputs)
torch.library.opcheck(torch.ops.epifuse.product.default, (*inputs, torch.float64))
"""


def test_a_description_is_enough():
    subprocess.run([sys.executable, "-c", NEW_OPERATOR], check=True)
