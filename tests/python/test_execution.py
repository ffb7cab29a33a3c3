"""Options, traces, threads and importing."""

import subprocess
import sys
import threading
import time

import numpy
import pytest
import torch

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, check


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_needs_neither_torch_nor_numpy():
    code = "import sys, epifuse; epifuse.info(); print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python(code) == "set()"


def test_info():
    info = epifuse.info()
    assert info.devices["cpu"].processors >= 1
    assert ("cuda:0" in info.devices) == (info.why_no_cuda is None)
    assert str(info).startswith(f"epifuse {epifuse.__version__}\ncpu: ")


def current_path():
    with epifuse.trace() as calls:
        epifuse.linear(numpy.ones((2, 3), "float32"), numpy.ones((4, 3), "float32"))
    (call,) = calls
    assert call.operator == "linear"
    assert call.kernels
    return call.path


def test_options_nest_and_end():
    with epifuse.options(force_general=True):
        with epifuse.options(threads=1):
            assert current_path() == "general"
        with pytest.raises(KeyError), epifuse.options(force_general=False):
            raise KeyError(current_path())
        assert current_path() == "general"
    assert current_path() == "tuned"


def test_blocks_may_end_out_of_order():
    first, second = epifuse.options(force_general=True), epifuse.options(threads=1)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
    assert current_path() == "tuned"


@pytest.mark.parametrize("option", [{"threads": -1}, {"threads": 2**31}, {"max_workspace": -1}])
def test_bad_option(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        epifuse.options(**option)


def test_options_reach_the_backward_pass(device):
    case = BY_NAME["logsumexp"]
    inputs = case.inputs(device, torch.bfloat16, m=1024, n=1024, k=16, requires_grad=True)
    limit = 2**21
    with epifuse.options(force_general=True), epifuse.trace() as unlimited:
        case.ours(*inputs).sum().backward()
        with epifuse.options(max_workspace=limit), epifuse.trace() as limited:
            check(case, inputs)
    assert [(call.operator, call.path) for call in limited] == [
        ("linear_softmax", "general"),
        ("linear_softmax_backward", "general"),
    ]
    assert max(call.workspace_size for call in limited) <= limit < unlimited[1].workspace_size


def test_a_call_may_need_more_workspace_than_the_last(device):
    """Only a traced call is sure to ask how much it needs."""
    case, sizes = BY_NAME["head"], (3, 30, 5000, 3, 200, 30)
    problems = [case.inputs(device, torch.bfloat16, m=m, n=40, k=16) for m in sizes]
    tried = [case.ours(*inputs) for inputs in problems]
    with epifuse.trace() as calls:
        assert tried == [case.ours(*inputs) for inputs in problems]
    if calls[0].path == "tuned" or device == "cpu":  # cuBLASLt always wants more than a little
        assert calls[0].workspace_size < 2**13 < calls[4].workspace_size < 2**16
        assert calls[2].workspace_size > 2**16


def test_too_small_a_workspace_limit(device):
    x = torch.ones(64, 64, device=device)
    limited = epifuse.options(force_general=True, max_workspace=1)
    with limited, pytest.raises(ValueError, match="max_workspace"):
        ef.linear_logsumexp(x, x)


def test_other_threads_run_during_a_call():
    x, ticks, done = numpy.ones((600, 600)), [], threading.Event()
    y = numpy.empty_like(x)

    def tick():
        while not done.wait(1e-4):
            ticks.append(None)

    # With this interval, the other thread runs only when this one lets go of the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    thread = threading.Thread(target=tick)
    thread.start()
    try:
        before, deadline = len(ticks), time.monotonic() + 10
        while len(ticks) == before and time.monotonic() < deadline:
            epifuse.linear(x, x, out=y)
        assert len(ticks) > before
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_uses_pytorchs_threads():
    code = """if True:
        import os, torch, epifuse.torch
        x = torch.empty(512, 512)
        for threads in 1, 3:
            torch.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            epifuse.torch.linear(x, x)
            started = len(os.listdir("/proc/self/task")) - before
            torch.ones(2**20).exp()  # would start PyTorch's workers, had that call not
            print(started, len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code).splitlines() == ["0 0", "2 2"]


FORK = """
import os, signal, threading, torch, epifuse, epifuse.torch as ef

def step():
    with epifuse.options(deterministic=True), torch.autocast("cpu"):  # whose casts are PyTorch's
        return torch.autograd.grad(ef.linear(x, x).sum(), x)[0]

def enter_blocks():
    while True:
        with epifuse.options(threads=1), epifuse.trace():
            pass

torch.set_num_threads(2)
x = torch.randn(256, 256, requires_grad=True)
expected = step()
threading.Thread(target=enter_blocks, daemon=True).start()
for _ in range(5):
    if not os.fork():
        signal.alarm(30)
        os._exit(not torch.equal(step(), expected))
    print(os.wait()[1], torch.equal(step(), expected), flush=True)
os._exit(0)
"""


def test_a_forked_child_finishes():
    assert run_python(FORK).splitlines() == ["0 True"] * 5
