"""Whose options and traces a call has: its thread's, and in a backward pass its forward call's."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, as_tuple, each_case
from epifuse import _execution

GENERAL = {"force_general": True}


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def paths(function):
    with epifuse.trace() as calls:
        function()
    return [call.path for call in calls]


def small_calls():
    epifuse.linear(numpy.ones((2, 3), "float32"), numpy.ones((4, 3), "float32"))
    ef.linear(torch.ones(2, 3), torch.ones(4, 3))


def test_options_belong_to_their_thread():
    has_entered, may_leave = threading.Event(), threading.Event()

    def other():
        with epifuse.options(deterministic=False, allow_tf32=True, force_general=False):
            has_entered.set()
            may_leave.wait()

    with ThreadPoolExecutor(2) as pool, epifuse.options(deterministic=True, **GENERAL):
        assert pool.submit(paths, small_calls).result() == ["tuned"] * 2
        pool.submit(other)
        has_entered.wait()
        mine, seen = _execution.current(), paths(small_calls)
        may_leave.set()
    assert (mine.deterministic, mine.allow_tf32, seen) == (True, False, ["general"] * 2)


def test_a_trace_belongs_to_its_thread():
    assert paths(lambda: on_another_thread(small_calls)) == []


def test_a_block_may_end_on_another_thread():
    block = epifuse.options(**GENERAL)
    block.__enter__()
    on_another_thread(lambda: block.__exit__(None, None, None))
    assert paths(small_calls) == ["tuned"] * 2


def inputs_of(case, device="cpu"):
    return case.inputs(device, torch.bfloat16, m=16, n=24, k=16, requires_grad=True)


def eager(function):
    return function


def through_the_dispatcher(function):
    def call(*inputs):
        with torch.autograd.profiler.profile():
            return function(*inputs)

    return call


def compiled(function):
    torch.compiler.reset()
    return torch.compile(lambda *t: function(*t), fullgraph=True, backend="aot_eager")


def checkpointed(function):
    """A node of PyTorch's sets off the recomputation."""
    return lambda *t: checkpoint(
        lambda *t: as_tuple(function(*t))[0].tanh(), *t, use_reentrant=False
    )


@each_case("linear-residual", "mlp", "head", "attention")
@pytest.mark.parametrize("form", [eager, through_the_dispatcher, compiled, checkpointed])
def test_a_backward_pass_has_its_forwards_options(device, case, form):
    function, inputs = form(case.ours), inputs_of(case, device)
    best = {*paths(lambda: case.ours(*inputs).sum().backward())}
    for forward, backward, expected in (GENERAL, {}, {"general"}), ({}, GENERAL, best):
        with epifuse.options(**forward):
            loss = function(*inputs).sum()
        with epifuse.options(**backward):
            assert {*paths(loss.backward)} == expected


def test_a_block_inside_a_checkpoint_stays_where_it_is():
    def function(x, weight):
        x = ef.linear_softmax(x, weight)
        with epifuse.options(**GENERAL):
            return ef.linear_softmax(x, weight.T)

    loss = checkpoint(function, *inputs_of(BY_NAME["head"]), use_reentrant=False).sum()
    assert paths(loss.backward) == ["tuned", "general", "general", "tuned"]


def test_determinism_may_be_asked_of_a_backward_pass_alone():
    with epifuse.options(threads=1):
        forward = _execution.current()
    with epifuse.options(deterministic=True, allow_tf32=True):
        backward = _execution.resume(forward, _execution.current)
    assert (backward.threads, backward.deterministic, backward.allow_tf32) == (1, True, False)


def test_a_trace_follows_its_backward_pass_until_it_ends():
    case = BY_NAME["linear"]
    with epifuse.trace() as calls:
        loss = case.ours(*inputs_of(case)).sum()
        on_another_thread(lambda: loss.backward(retain_graph=True))
    loss.backward()
    assert [call.operator for call in calls] == ["linear", "linear_backward"]


def test_blocks_reach_autograds_threads(device):
    """Past 60 nested backward passes, autograd changes threads on the CPU too."""
    threads = set()

    def nested(x, depth):
        if depth:
            return checkpoint(nested, x, depth - 1, use_reentrant=True)
        threads.add(threading.get_ident())
        return ef.linear(x, x)

    x = torch.ones(8, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    with epifuse.options(**GENERAL):
        seen = paths(lambda: nested(x, 64).sum().backward())
    assert len(threads) > 1
    assert seen == ["general"] * 66
    assert _execution.current() == _execution.Options()


def test_a_compiled_function_follows_the_options_but_not_the_traces():
    case = BY_NAME["linear"]
    function, inputs = compiled(case.ours), inputs_of(case)
    function(*inputs)
    with epifuse.options(**GENERAL):
        function(*inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        for options, path in ({}, "tuned"), (GENERAL, "general"):
            with epifuse.options(**options):
                assert paths(lambda: function(*inputs)) == [path]


def test_a_block_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def function(x):
        with epifuse.options(**GENERAL):
            x = ef.linear(x, x)
        return ef.linear(x, x)

    for _ in range(2):
        assert paths(lambda: function(torch.ones(4, 4))) == ["general", "tuned"]


@pytest.mark.parametrize("block", [contextlib.nullcontext, lambda: epifuse.options(**GENERAL)])
def test_an_exported_program_has_its_callers_options(block):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return ef.linear(x, x)

    x = torch.ones(4, 4)
    with block():
        layer = torch.export.export(Layer(), (x,)).module()
    assert paths(lambda: layer(x)) == ["tuned"]
    with epifuse.options(**GENERAL):
        assert paths(lambda: layer(x)) == ["general"]
