"""The operators' descriptions agree with the C structs, and are enough to make an operator."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from epifuse import _structs
from epifuse.torch._operators import OPERATORS

FOR_PYTHON = re.compile(
    r"keep_\w+|dtype|recompute|overwrite_logits|contiguous_dq_dk|max_workspace|assumed_limit"
    r"|\w+_dtype"
)
WITH_OTHER_FIELDS = re.compile("^glu|shard")


@pytest.mark.parametrize(
    "operator",
    [each for each in OPERATORS if each.results and not WITH_OTHER_FIELDS.search(each.name)],
    ids=lambda each: each.name,
)
def test_every_field_reaches_c(operator):
    """The extension ignores a name that it does not know, so a misspelt option would be lost."""
    names = {name for name in (*operator.fields, *operator.results) if not FOR_PYTHON.match(name)}
    entry = operator.description.entry
    assert names <= _structs.ENTRIES[entry].fields.keys()
    # The backward pass gets each of its options from the forward's field of that name.
    backward = _structs.ENTRIES[f"{entry}_backward"]
    unset = backward.fields.keys() - backward.tensors - names - {"nan_if_empty"}
    unused = {"class_offset", "class_count", "x_activation"}
    unused |= {"lora_scale", "lora_dropout"} if operator.name == "linear" else set()
    unused |= {"dtype", "saved"}
    assert unset <= unused or operator.name.endswith("logsumexp")


def test_offsets_are_the_compilers(tmp_path):
    lines = ["#include <stddef.h>", '#include "epifuse.h"']
    for name, entry in _structs.ENTRIES.items():
        for field in (each for each in entry.fields.values() if each.owner is None):
            member = field.label.rpartition(" ")[2]
            lines.append(
                f'_Static_assert(offsetof(ef_{name}_args, {member}) == {field.offset}, "");'
            )
    assert len(lines) > 300
    for name, entry in _structs.ENTRIES.items():
        end = max(field.offset for field in entry.fields.values()) + 16
        lines.append(f'_Static_assert({end} <= EF_PY_MAX_ARGS_SIZE, "{name}");')
    native = Path(__file__).parents[2] / "python/native/invoke.h"
    lines[:0] = re.findall(r"enum { EF_PY_MAX_ARGS_SIZE.*", native.read_text())
    (tmp_path / "offsets.c").write_text("\n".join(lines))
    include = f"-I{Path(_structs.__file__).parent}"
    subprocess.run(["cc", "-fsyntax-only", include, tmp_path / "offsets.c"], check=True)


# In a process of its own, since it registers an operator.
NEW_OPERATOR = """
from dataclasses import dataclass
import numpy, torch
from epifuse._arrays import run
from epifuse._ops.description import Description, ResultRule, ScalarType, Tensor
from epifuse.torch._gradients import Differentiable

@dataclass
class Product(Description):
    gate: Tensor
    value: Tensor
    dtype: ScalarType = None

    name = "product"
    entry = "glu"
    results = ("y",)
    operands = ("value",)
    shortcut_rule = ResultRule.ELEMENTS

    def allocate(self, new):
        self.y = new.like(self.value, self.dtype)

operator = Differentiable(Product)
a, b = torch.randn(2, 3, 4).unbind()
torch.testing.assert_close(operator.shortcut((a, b)), a * b)
numpy.testing.assert_allclose(run(Product(a.numpy(), b.numpy()), None)[0], a * b, rtol=1e-6)
function = lambda a, b: operator.apply((a, b))
inputs = [each.double().requires_grad_() for each in (a, b)]
torch.autograd.gradcheck(function, inputs)
torch.library.opcheck(torch.ops.epifuse.product.default, (*inputs, torch.float64))
"""


def test_a_description_is_enough():
    subprocess.run([sys.executable, "-c", NEW_OPERATOR], check=True)
