"""How arrays cross into the extension."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode

import epifuse

HERE = Path(__file__).parent


def test_layouts_match_the_official_header(tmp_path):
    official_header = Path(torch.__file__).parent / "include/ATen/dlpack.h"
    if not (shutil.which("cc") and official_header.exists()):
        pytest.skip("needs a C compiler and PyTorch's headers")

    def layout(header):
        program = tmp_path / "layout"
        source = HERE / "dlpack_layout.c"
        subprocess.run(["cc", f'-DHEADER="{header}"', source, "-o", program], check=True)
        return subprocess.check_output([program], text=True).splitlines()

    official = layout(official_header)
    assert layout(HERE.parents[1] / "python/native/dlpack.h") == official
    assert official


class Foreign:
    """An array of some other library, which has only the protocol."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Foreign, Unversioned, lambda tensor: tensor])
def test_other_libraries_pass_out(device, kind):
    x, weight, y = (torch.randn(4, 4, device=device) for _ in range(3))
    epifuse.linear(kind(x), kind(weight), out=kind(y))
    torch.testing.assert_close(y, x @ weight.T)
    with pytest.raises(TypeError, match="pass out="):
        epifuse.linear(kind(x), kind(weight))


def test_libraries_mix():
    y = epifuse.linear(numpy.ones((2, 3), "float32"), torch.ones(4, 3, dtype=torch.bfloat16))
    assert y.tolist() == [[3] * 4] * 2


@pytest.mark.parametrize("kind", [Foreign, Unversioned, torch.from_numpy])
def test_arrays_are_given_back_after_success_and_failure(kind):
    arrays = [numpy.ones((4, 4)) for _ in range(2)]
    before = [sys.getrefcount(array) for array in arrays]
    epifuse.softmax(kind(arrays[0]), out=kind(arrays[1]))
    with pytest.raises(ValueError, match="shape"):
        epifuse.softmax(kind(arrays[0]), out=kind(arrays[1][:2]))
    assert [sys.getrefcount(array) for array in arrays] == before


def test_tensor_without_data_is_refused():
    with FakeTensorMode():
        fake = torch.ones(2, 3)
    with pytest.raises(ValueError, match="x has elements but no data"):
        epifuse.softmax(fake, out=torch.empty(2, 3))


def test_lazy_negation_is_refused():
    with pytest.raises(ValueError, match="x is lazily negated"):
        epifuse.softmax(torch._neg_view(torch.ones(3)), out=torch.empty(3))


def test_another_device_is_refused():
    with pytest.raises((BufferError, RuntimeError), match="meta"):
        epifuse.softmax(torch.ones(3, device="meta"), out=torch.empty(3))
