"""A GPU that is not ours alone: green and other contexts, and streams that hold part of it."""

import contextlib
import ctypes
import time

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, OPERATORS
from test_cuda import SIZES, arrives_late, step


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def with_gradient(function, x, *others):
    x = x.detach().requires_grad_()
    y = function(x, *others)
    return y.detach(), *torch.autograd.grad(y, x, y.detach())


# Calls whose blocks work together, as functions and their inputs' shapes.
WIDE_CALLS = {
    "softmax in clusters": (lambda x: ef.softmax(x.float(), -1), (64, 151936)),
    "softmax of long rows": (lambda x: ef.softmax(x.float(), -1), (8, 2**21)),
    "softmax of one row": (lambda x: ef.softmax(x, -1), (1, 2**25)),
    "softmax of long columns": (lambda x: ef.softmax(x, 0), (2**17, 40)),
    "softmax with a bias": (lambda x, b: ef.softmax(x, -1, bias=b), (4, 200000), (200000,)),
    "cross_entropy": (lambda x: ef.cross_entropy(x, x[:, :9].argmax(1)), (4, 151936)),
    "linear_softmax": (lambda x, w: ef.linear_softmax(x, w, scale=0.03), (4096, 768), (4096, 768)),
    "linear_softmax in a batch": (ef.linear_softmax, (3, 700, 16), (3, 3000, 16)),
    "linear, split": (ef.linear, (16, 16384), (128, 16384)),
    "linear in f32": (lambda x, w: ef.linear(x.float(), w.float()), (1024, 4096), (1024, 4096)),
    "decoding": (lambda q, k: ef.attention(q, k, k), (1, 1, 1, 64), (1, 1, 2048, 64)),
    "attention": (lambda q: ef.attention(q, q, q, is_causal=True), (2, 8, 2048, 64)),
}
IN_WIDE_CLUSTERS = "softmax in clusters", "softmax with a bias"


@pytest.fixture(params=WIDE_CALLS)
def wide_call(request, cuda):
    function, *shapes = WIDE_CALLS[request.param]
    inputs = [normal(*shape) for shape in shapes]

    def call():
        with epifuse.options(deterministic=True):
            return with_gradient(function, *inputs)

    return call


def assert_alike(results, expected):
    """A share has other plans than the whole GPU, so its sums have another order."""
    for got, want in zip(results, expected, strict=True):
        assert (got.float() - want.float()).norm() <= 0.01 * want.float().norm()


@contextlib.contextmanager
def current(green):
    torch.cuda.synchronize()
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def test_is_ordered_with_the_current_green_context(cuda):
    x = normal(64, 1000)
    expected = ef.softmax(x, -1)
    with current(GreenContext.create(num_sms=32)):
        ef.softmax(x, -1)  # loading the kernel would outlast the delay
        y = ef.softmax(arrives_late(x), -1).cpu()
    assert_alike([y], [expected.cpu()])


@pytest.mark.parametrize("multiprocessors", [8, 16, 64])
def test_runs_on_a_stream_of_a_green_context(wide_call, multiprocessors):
    expected = wide_call()
    green = GreenContext.create(num_sms=multiprocessors)
    torch.cuda.synchronize()
    with torch.cuda.stream(green.Stream()):
        results = [result.cpu() for result in wide_call()]
    assert_alike(results, [each.cpu() for each in expected])


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("general", [False, True], ids=["default", "general"])
def test_every_operator_runs_on_a_share(cuda, name, general):
    case = BY_NAME[name]
    inputs = case.inputs(cuda, torch.bfloat16, **SIZES)
    green = GreenContext.create(num_sms=8)
    with epifuse.options(force_general=general):
        expected = [each.cpu() for each in step(case, inputs)]
        with torch.cuda.stream(green.Stream()):
            assert_alike([each.cpu() for each in step(case, inputs)], expected)


def test_runs_in_a_context_of_the_callers_own(cuda):
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cupy = pytest.importorskip("cupy")
    assert driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    try:
        with cupy.cuda.using_allocator(None):
            x, weight = (cupy.zeros((rows, 64), "float32") for rows in (32, 48))
            x.set(torch.ones(32, 64).numpy())
            weight.set(torch.ones(48, 64).numpy())
            y = epifuse.linear(x, weight).get()
            del x, weight
    finally:
        driver.cuCtxDestroy_v2(context)
    assert (y == 64).all()


SPIN = """
extern "C" __global__ void spin(volatile int *ends) {
    for (long long start = clock64(); !*ends;)
        if (clock64() - start > 4000000000) *ends = 1;
}
"""


@contextlib.contextmanager
def another_stream_holds(multiprocessors):
    """As a receive does until its peer sends. Yields a function that says if it still does."""
    cupy = pytest.importorskip("cupy")
    properties = torch.cuda.get_device_properties()
    kernel = cupy.RawKernel(SPIN, "spin")
    kernel.max_dynamic_shared_size_bytes = room = properties.shared_memory_per_block_optin
    ends = torch.zeros(1, dtype=torch.int32).pin_memory()
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kernel((multiprocessors,), (32,), (cupy.uint64(ends.data_ptr()),), shared_mem=room)
    time.sleep(0.01)
    try:
        yield lambda: not ends.item()
    finally:
        ends.fill_(1)
        stream.synchronize()


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_gives_the_same_bits_while_another_stream_holds_part_of_the_gpu(request, wide_call, share):
    """It has run before, since the driver may wait for the device to load a kernel."""
    if share > 0.2 and request.node.callspec.params["wide_call"] in IN_WIDE_CLUSTERS:
        pytest.skip("a cluster of 16 blocks needs room on as many neighbouring multiprocessors")
    held = int(share * torch.cuda.get_device_properties().multi_processor_count)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        expected = wide_call()
        for result in wide_call():  # so that PyTorch has the memory, and it is not right already
            result.fill_(torch.nan)
        del result
        with another_stream_holds(held) as still_holds:
            results = wide_call()
            torch.cuda.current_stream().synchronize()
            assert still_holds()
    assert all(map(torch.equal, results, expected))
