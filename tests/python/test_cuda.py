"""Streams, graphs, PyTorch's CUDA settings, and CuPy."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, OPERATORS, as_tuple, assert_near, each_case, each_operator

SIZES = {"m": 200, "n": 520, "k": 72}


def step(case, inputs, function=None):
    """The first output and every gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with epifuse.options(deterministic=True):
        y = as_tuple((function or case.ours)(*inputs))[0]
        return y.detach(), *torch.autograd.grad(y, inputs, y.detach())


def arrives_late(tensor):
    """A copy that is NaN until the current stream has been busy for some milliseconds."""
    late = torch.full_like(tensor, torch.nan)
    torch.cuda.synchronize()
    torch.cuda._sleep(50_000_000)
    return late.copy_(tensor)


@each_operator
def test_runs_on_the_current_stream(cuda, case):
    x, *others = case.inputs(cuda, torch.bfloat16, **SIZES)
    serial = step(case, [x, *others])
    with torch.cuda.stream(torch.cuda.Stream()):
        late = step(case, [arrives_late(x), *others])
    torch.cuda.synchronize()
    assert all(map(torch.equal, late, serial))


def test_decoding_sees_weights_that_the_call_before_is_still_writing(cuda):
    """The long GEMM lets the next kernels start while it runs."""
    x, up = (torch.randn(rows, 256, device=cuda).bfloat16() / 16 for rows in (1, 256))
    for _ in range(3):
        a, b = torch.randn(2, 256, 2**18, device=cuda).bfloat16() / 64
        torch.cuda._sleep(5_000_000)
        down = ef.linear(a, b)
        at_once = ef.mlp_block(x, epifuse.Projection(up), epifuse.Projection(down))
        torch.cuda.synchronize()
        assert torch.equal(at_once, ef.mlp_block(x, *map(epifuse.Projection, (up, down))))


@pytest.mark.parametrize("depth", [4097, 16385, 49160])
@pytest.mark.parametrize("general", [False, True], ids=["default", "general"])
def test_a_split_product_sums_its_whole_depth(cuda, depth, general):
    """At such depths, cuBLASLt's first choice of kernel often leaves out the last few terms."""
    for m, n in (8, 4096), (4096, 16), (1000, 200), (64, 64):
        x, weight = (torch.ones(depth, rows, device=cuda).bfloat16().T for rows in (m, n))
        with epifuse.options(force_general=general):
            y = ef.linear(x, weight, out_dtype=torch.float32)
        assert y.unique().tolist() == [depth]


@pytest.mark.parametrize(("m", "n", "depth"), [(8, 200, 4097), (1000, 1024, 16385)])
def test_such_depths_keep_cublaslt(cuda, m, n, depth):
    x, weight = (torch.ones(rows, depth, device=cuda).bfloat16() for rows in (m, n))
    with epifuse.options(force_general=True), epifuse.trace() as calls:
        y = ef.linear(x, weight, out_dtype=torch.float32)
    assert y.unique().tolist() == [depth]
    assert "cublasLtMatmul" in calls[0].kernels


def test_four_threads_with_four_streams(cuda):
    case = BY_NAME["softmax-lse"]
    problems = [case.inputs(cuda, torch.bfloat16, **SIZES) for _ in range(4)]
    serial = [step(case, inputs) for inputs in problems]
    torch.cuda.synchronize()

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [step(case, inputs) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, problems))
    torch.cuda.synchronize()
    for repeats, expected in zip(results, serial, strict=True):
        assert all(all(map(torch.equal, result, expected)) for result in repeats)


@each_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_graph_replays_with_new_values(cuda, case, dtype):
    inputs, fresh = (case.inputs(cuda, dtype, **SIZES) for _ in range(2))
    expected = step(case, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(case, inputs)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert all(map(torch.equal, captured, expected))


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in OPERATORS), ("head", False), ("head", True)]
)
def test_inductor_replays_its_graphs(cuda, name, dynamic):
    case = BY_NAME[name]
    torch.compiler.reset()
    function = torch.compile(
        lambda *t: case.ours(*t), fullgraph=True, dynamic=dynamic, mode="reduce-overhead"
    )
    for _ in range(4):  # the first ones warm up and record
        inputs = case.inputs(cuda, torch.bfloat16, **SIZES)
        torch.compiler.cudagraph_mark_step_begin()
        with epifuse.trace() as calls:
            results = step(case, inputs, function)
        torch.testing.assert_close(results, step(case, inputs), rtol=0, atol=0)
    assert calls == []


@each_case(
    "linear", "linear-residual", "softmax", "logsumexp", "exp-rows", "linear-gated", "mlp", "head"
)
def test_16_bits_take_the_devices_best_path(cuda, case):
    with epifuse.trace() as calls:
        case.ours(*case.inputs(cuda, torch.bfloat16, **SIZES))
    assert [call.path for call in calls] == [epifuse.info().devices["cuda:0"].path]


def test_workspace_comes_from_pytorch(cuda):
    x, weight = torch.randn(512, 64, device=cuda), torch.randn(4096, 64, device=cuda)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with epifuse.trace() as calls:
        ef.linear_logsumexp(x, weight)
    assert torch.cuda.max_memory_allocated() - before >= calls[0].workspace_size > 2**16


def test_tf32_only_when_pytorch_allows_it(cuda, monkeypatch):
    if not re.search(r"cuBLASLt \d", epifuse.info().devices["cuda:0"].detail):
        pytest.skip("only cuBLASLt's products use TF32")
    x, weight = (torch.randn(1024, 512, device=cuda) for _ in range(2))
    exact = x.double() @ weight.double().T
    assert (ef.linear(x, weight) - exact).abs().max() < 1e-3
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-3 < (ef.linear(x, weight) - exact).abs().max() < 0.2


def test_mixed_devices_are_refused(cuda):
    with pytest.raises(ValueError, match="weight"):
        ef.linear(torch.ones(3, 4, device=cuda), torch.ones(5, 4))


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_cupy_on_its_current_stream(cupy, dtype):
    case = BY_NAME["softmax"]
    inputs = case.inputs("cpu", getattr(torch, dtype), **SIZES)
    with cupy.cuda.Stream(non_blocking=True):
        arrays = [cupy.asarray(tensor.numpy()) for tensor in inputs]
        y, lse = epifuse.linear_softmax(*arrays, return_lse=True)
        assert isinstance(y, cupy.ndarray)
        assert (y.dtype, lse.dtype) == (numpy.dtype(dtype), numpy.float32)
        result = torch.from_numpy(y.get())
    assert_near(result, case.plain(*(t.double() for t in inputs)), inputs[0].dtype)


def test_waits_for_an_array_on_another_librarys_stream(cupy):
    x, weight = cupy.ones((8, 16), "float32"), torch.ones(24, 16, device="cuda")
    epifuse.linear(x, weight)  # loading the kernels would outlast the delay
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        late = arrives_late(weight)
        y = epifuse.linear(x, late).get()
    assert (y == 16).all()
