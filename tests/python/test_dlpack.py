"""How arrays cross into the extension."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode

import epifuse
from epifuse import _streams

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


# ---- Streams


class OnItsOwnStream(Foreign):
    """A library that works on a non-blocking stream, which only __dlpack__ knows of."""

    def __init__(self, tensor, stream):
        super().__init__(tensor)
        self.stream = stream

    def __dlpack__(self, **keywords):
        with torch.cuda.stream(self.stream):
            return super().__dlpack__(**keywords)


def keep_busy(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)


@pytest.mark.parametrize("first", ["foreign", "torch", "cupy"])
@pytest.mark.parametrize("others", ["foreign", "torch", "cupy"])
@pytest.mark.parametrize("is_given", [False, True], ids=["default", "stream"])
def test_every_librarys_stream_is_ordered_with_the_call(cuda, first, others, is_given):
    """The input comes late, and is overwritten and the result read as soon as the call returns."""
    cupy = pytest.importorskip("cupy") if "cupy" in (first, others) else None
    streams = {name: torch.cuda.Stream() for name in ("foreign", "torch", "cupy")}
    wrap = {
        "foreign": lambda tensor: OnItsOwnStream(tensor, streams["foreign"]),
        "torch": lambda tensor: tensor,
        "cupy": lambda tensor: cupy.from_dlpack(tensor),
    }
    x, weight, y, read = (torch.zeros(64, 64, device=cuda) for _ in range(4))
    arrays = wrap[first](x), wrap[others](weight), wrap[others](y)
    epifuse.linear(*arrays[:2], out=arrays[2])  # loading the kernels would outlast the delay
    for tensor in x, read:
        tensor.fill_(0), tensor.copy_(y)
    keep_busy(streams[first])
    torch.cuda.synchronize()

    for late, tensor, delays in (first, x, 2), (others, weight, 1):
        for _ in range(delays):
            keep_busy(streams[late])
        with torch.cuda.stream(streams[late]):
            tensor.fill_(1)
    in_cupy = cupy.cuda.ExternalStream(streams["cupy"].cuda_stream) if cupy else nullcontext()
    with torch.cuda.stream(streams["torch"]), in_cupy:
        epifuse.linear(*arrays[:2], out=arrays[2], stream=streams["foreign"] if is_given else None)
    if is_given or first == others != "foreign":
        assert not streams[first].query()  # the host has not waited
    with torch.cuda.stream(streams[others]):
        read.copy_(y)
        weight.fill_(0)
    torch.cuda.synchronize()
    assert read.unique().tolist() == [64]


class Unnamed:
    def __dlpack_device__(self):
        return 2, 3


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (None, (0, 3, {None})),
        (77, (77, 3, set())),
        (1, (0, 3, set())),
        (SimpleNamespace(ptr=77), (77, 3, set())),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 77)), (77, 3, set())),
    ],
)
def test_the_host_waits_only_for_a_stream_that_has_no_name(stream, expected):
    assert _streams.order_of("linear", [torch.ones(1), Unnamed()], stream) == expected


@pytest.mark.parametrize("stream", [True, -1, 1.0, "default"])
def test_bad_stream(stream):
    with pytest.raises((TypeError, ValueError), match="softmax: stream must be"):
        epifuse.softmax(numpy.ones(3), stream=stream)


def test_every_function_takes_a_stream():
    functions = {name: getattr(epifuse, name) for name in epifuse.__all__ if name.islower()}
    without = {
        name for name, each in functions.items() if "stream" not in signature(each).parameters
    }
    assert without == {"info", "options", "trace"}
