"""The head with its vocabulary divided between two processes, against the whole head in one."""

import contextlib
import functools
import io
import itertools
import math
import runpy
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode

import epifuse
import epifuse.torch as ef
from cases import EVERY_OPTION, as_tuple, assert_near, class_weights, labels

ROOT = Path(__file__).parents[2]
TOKENS, CLASSES, DEPTH = 22, 37, 16


def head(device, dtype, tokens=TOKENS, classes=CLASSES):
    x, weight, bias = torch.randn(tokens, DEPTH), torch.randn(classes, DEPTH), torch.randn(classes)
    tensors = (x, weight * DEPTH**-0.5, bias)
    return *(each.to(device, dtype) for each in tensors), labels((tokens,), classes, device)


def step(function, x, weight, bias, target, **keywords):
    """The outputs, and the gradients for upstream ones that depend on the shapes alone."""
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    outputs = as_tuple(function(*inputs, target, **keywords))
    terms = [
        (each * (torch.arange(each.numel(), device=x.device).view(each.shape) % 5 - 1.5)).sum()
        for each in outputs
        if each.requires_grad
    ]
    return [each.detach() for each in outputs], torch.autograd.grad(sum(terms), inputs)


def sharded_step(function, shard, x, weight, bias, target):
    own = slice(shard.start, shard.stop)
    return step(function, x, weight[own], bias[own], target, shard=shard)


def compare(function, shard, x, weight, bias, target, sharded_function=None):
    """With the whole head in f64. The ranks must agree with each other in every bit."""
    outputs, gradients = sharded_step(sharded_function or function, shard, x, weight, bias, target)
    exact_outputs, exact = step(function, x.double(), weight.double(), bias.double(), target)
    for output, expected in zip(outputs, exact_outputs, strict=True):
        if output.is_floating_point():
            assert_near(output, expected, torch.promote_types(x.dtype, torch.float32))
        else:
            assert torch.equal(output, expected)
    own = slice(shard.start, shard.stop)
    for gradient, whole, part in zip(gradients, exact, (slice(None), own, own), strict=True):
        assert gradient.dtype == x.dtype
        floor = whole.square().mean().sqrt().item() if whole.numel() else 0
        assert_near(gradient, whole[part], x.dtype, floor)
    for shared in *outputs, gradients[0]:
        first = shared.cpu().clone()
        distributed.broadcast(first, 0)
        assert torch.equal(first, shared.cpu())


def loss(x, weight, bias, target, weighted=False, **keywords):
    return ef.linear_cross_entropy(
        x,
        weight,
        target,
        linear_bias=bias,
        weight=class_weights(CLASSES, x) if weighted else None,
        out_dtype=torch.promote_types(x.dtype, torch.float32),
        **keywords,
    )


def logprobs(x, weight, bias, target, **keywords):
    x, target = x.view(2, -1, DEPTH), target.view(2, -1)
    wanted = {"return_entropy": True, "return_prediction": True, "return_mean_logit": True}
    return ef.linear_logprobs(x, weight, target, bias, **wanted, **keywords)


everything = functools.partial(
    loss, weighted=True, return_lse=True, return_prediction=True, **EVERY_OPTION
)
FUNCTIONS = {
    "plain": loss,
    "everything": everything,
    "per-token": functools.partial(everything, reduction="none"),
    "sum": functools.partial(loss, reduction="sum", label_smoothing=0.2),
    "divisor": functools.partial(loss, divisor=7, weighted=True),
    "divisor-0": functools.partial(loss, divisor=0),
    "logprobs": functools.partial(logprobs, temperature=0.7, softcap=4.0, logit_scale=1.5),
}


def _options(device, name):
    divisions = CLASSES, (1, CLASSES - 1), (0, CLASSES), (CLASSES, 0)
    dtypes = torch.float64, torch.float32, torch.bfloat16, torch.float16
    for classes, dtype in itertools.product(divisions, dtypes):
        compare(FUNCTIONS[name], ef.VocabularyShard(classes), *head(device, dtype))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_even_uneven_and_empty_shards(ranks, device, name):
    ranks(_options, device, name)


def _large_scores(device):
    """Whole numbers near 1e7 are exact in f32, and their lse is not."""
    x, weight, _, target = head(device, torch.float32)
    bias = 1e7 + torch.arange(CLASSES, device=device) % 3
    for function in logprobs, functools.partial(loss, reduction="none"):
        compare(function, ef.VocabularyShard(CLASSES), x.round(), weight.sign(), bias, target)


def test_large_scores(ranks, device):
    ranks(_large_scores, device)


def _special_values(device):
    """A masked shard, masked rows, +inf, NaN, ties, and a mean of nothing."""
    shard = ef.VocabularyShard((20, CLASSES - 20))
    x, weight, bias, target = head(device, torch.float32)
    place = torch.arange(CLASSES, device=device)
    problems = [
        (x, weight, bias.masked_fill(place < 20, -math.inf), target.where(target >= 20, -100)),
        (x, weight, torch.full_like(bias, -math.inf), target),
        (x, weight, bias.masked_fill(place == 30, math.inf), target),
        (x.index_fill(0, place[:2], math.nan), weight, bias, target),  # one of them is ignored
        (x * 0, weight, (place % 9 == 8).float(), target),
        (x, weight, bias, torch.full_like(target, -100)),
        (x[:0], weight, bias, target[:0]),
    ]
    per_token = functools.partial(loss, reduction="none", return_lse=True, return_prediction=True)
    for problem, function in itertools.product(problems, (loss, everything, per_token, logprobs)):
        if function is logprobs and not len(problem[0]):
            continue
        outputs, (dx, *_) = sharded_step(function, shard, *problem)
        expected, (expected_dx, *_) = step(function, *problem)
        torch.testing.assert_close((outputs, dx), (expected, expected_dx), equal_nan=True)


def test_special_values(ranks, device):
    ranks(_special_values, device)


def _workspace_limit(device):
    limit, classes = 2**20, 4099
    function = functools.partial(loss, max_workspace=limit)
    inputs, shard = head(device, torch.bfloat16, 512, classes), ef.VocabularyShard(classes)
    compare(loss, shard, *inputs, function)
    for bounded in False, True:
        with epifuse.trace() as calls:
            sharded_step(function if bounded else loss, shard, *inputs)
        assert (max(call.workspace_size + call.saved_size for call in calls) <= limit) == bounded


def test_workspace_limit(ranks, device):
    ranks(_workspace_limit, device)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives, self.ours = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "c10d" in operator.namespace and "wait" not in operator.name():
            self.collectives.append((operator._opname, args[0].dtype, tuple(args[0].shape)))
        if operator.namespace == "epifuse":
            self.ours.append((operator, args))
        return operator(*args, **(kwargs or {}))


def _collectives():
    x, weight, bias, target = head("cpu", torch.bfloat16)
    shard = ef.VocabularyShard(CLASSES)
    check = ("all_reduce", torch.int64, (2, 7))
    gather = ("all_reduce", torch.int32, (2, 3, TOKENS))
    with Calls() as calls:
        sharded_step(loss, shard, x, weight, bias, target)
    assert calls.collectives == [
        check,
        gather,
        check,
        ("all_reduce", torch.float32, (TOKENS, DEPTH)),
    ]

    own = weight[shard.start : shard.stop].requires_grad_()
    with Calls() as calls:
        ef.linear_cross_entropy(x, own, target, shard=shard).backward()
    assert calls.collectives == [check, gather, check]


def test_a_check_and_one_collective_each_way(ranks):
    ranks(_collectives)


def _unsummed():
    inputs = head("cpu", torch.float64)
    _, (dx, *_) = sharded_step(loss, ef.VocabularyShard(CLASSES, sum_input_gradient=False), *inputs)
    distributed.all_reduce(dx)
    torch.testing.assert_close(dx, step(loss, *inputs)[1][0])


def test_the_inputs_gradient_may_be_left_unsummed(ranks):
    ranks(_unsummed)


def _disagreement():
    """Every rank raises, so the group is still good for the next call."""
    x, weight, _, target = head("cpu", torch.bfloat16)
    shard, rank = ef.VocabularyShard(CLASSES), distributed.get_rank()
    own = weight[shard.start : shard.stop].requires_grad_()
    swapped = target[[2, 1, 0, *range(3, TOKENS)]] if rank else target

    def call(x=x, target=target, shard=shard, **keywords):
        return ef.linear_cross_entropy(x, own, target, shard=shard, **keywords)

    divided_otherwise = ef.VocabularyShard((19 + rank, 18))
    refusals = [
        ("labels", lambda: call(target=swapped)),
        ("labels", lambda: call(target=target + rank * CLASSES)),
        ("shapes", lambda: call(x[rank:], target[rank:])),
        ("divisor", lambda: call(divisor=1000 + rank)),
        ("class weights", lambda: call(weight=class_weights(CLASSES, x).roll(rank))),
        ("options", lambda: call(softcap=30.0 if rank else None)),
        ("options", lambda: call(return_prediction=bool(rank))),
        ("options", lambda: call(shard=divided_otherwise)),
        ("inputs", lambda: call(x.roll(rank, 0))),
        ("upstream", lambda: call(reduction="none").chunk(2)[rank].sum().backward()),
        ("differentiate", lambda: call(x.clone().requires_grad_(bool(rank))).backward()),
    ]
    for message, refused in refusals:
        with pytest.raises(RuntimeError, match=f"ranks of a VocabularyShard differ in.*{message}"):
            refused()
    rounded_otherwise = x * (1 + rank * 2**-7 * torch.randn_like(x).sign())
    torch.testing.assert_close(call(rounded_otherwise), ef.linear_cross_entropy(x, weight, target))

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="labels"):
        compiled(x, swapped)
    with pytest.raises(RuntimeError, match="upstream"):
        (compiled(x, target) * (1 + rank)).backward()


def test_ranks_that_differ_all_get_an_error(ranks):
    ranks(_disagreement)


def _sequence_parallel():
    from torch.distributed._functional_collectives import all_gather_tensor_autograd
    from torch.distributed.nn import all_gather

    x, weight, _, target = head("cpu", torch.float64)
    (exact,) = torch.autograd.grad(ef.linear_cross_entropy(x.requires_grad_(), weight, target), x)
    rank, group = distributed.get_rank(), distributed.group.WORLD
    piece = x.detach().chunk(2)[rank].requires_grad_()
    summing, leaving = (ef.VocabularyShard(CLASSES, sum_input_gradient=s) for s in (True, False))
    own = weight[summing.start : summing.stop]
    for whole in torch.cat(all_gather(piece)), all_gather_tensor_autograd(piece, 0, group):
        with pytest.raises(ValueError, match="sum_input_gradient=False"):
            ef.linear_logprobs(whole.view(2, -1, DEPTH), own, target.view(2, -1), shard=summing)
    loss = ef.linear_cross_entropy(torch.cat(all_gather(piece)), own, target, shard=leaving)
    torch.testing.assert_close(torch.autograd.grad(loss, piece)[0], exact.chunk(2)[rank])


def test_a_gradient_that_would_be_summed_twice_is_refused(ranks):
    ranks(_sequence_parallel)


def _dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    x, weight, _, target = head("cpu", torch.float32)
    divided = distribute_tensor(weight.requires_grad_(), mesh, [Shard(0)])
    shard = ef.VocabularyShard(len(divided), mesh.get_group())
    ef.linear_cross_entropy(x, divided.to_local(), target, shard=shard).backward()
    ef.linear_cross_entropy(x, weight, target).backward()
    torch.testing.assert_close(divided.grad.full_tensor(), weight.grad)


def test_weight_from_a_dtensor(ranks):
    ranks(_dtensor)


def _compiled(device):
    shard = ef.VocabularyShard(CLASSES)
    for function in everything, logprobs:
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        compare(function, shard, *head(device, torch.bfloat16), compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            compare(function, shard, *head(device, torch.bfloat16, tokens=30), compiled)


def test_compiles_whole_and_once(ranks, device):
    ranks(_compiled, device)


def _opcheck(device):
    with Calls() as calls:
        sharded_step(everything, ef.VocabularyShard(CLASSES), *head(device, torch.float32))
    fingerprint, agreed, statistics, merge, *_ = calls.ours
    for call in fingerprint, agreed, statistics, merge:
        torch.library.opcheck(*call)


def test_opcheck(ranks, device):
    ranks(_opcheck, device)


def _bad_input():
    x, weight, _, target = head("cpu", torch.float32)
    shard = ef.VocabularyShard(CLASSES)
    own = weight[shard.start : shard.stop]
    alone = distributed.new_group([0])
    refusals = {
        "3 counts of classes for 2 ranks": lambda: ef.VocabularyShard([1, 2, 3]),
        "must not be negative": lambda: ef.VocabularyShard([5, -1]),
        "the weight has 37 classes": lambda: ef.linear_logprobs(x, weight, target, shard=shard),
        "a shard needs labels": lambda: ef.linear_cross_entropy(x, own, x @ own.T, shard=shard),
        "target": lambda: ef.linear_cross_entropy(x, own, target * 0 + CLASSES, shard=shard),
        "label_smoothing": lambda: loss(x, own, None, target, label_smoothing=2, shard=shard),
        "class_weights": lambda: ef.linear_cross_entropy(
            x, own, target, weight=weight[:5, 0], shard=shard
        ),
    }
    if distributed.get_rank() == 1:
        refusals["not in the group"] = lambda: ef.VocabularyShard(CLASSES, alone)
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()

    x.requires_grad_()
    (dx,) = torch.autograd.grad(loss(x, own, None, target, shard=shard), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.square().sum().backward()


def test_bad_input(ranks):
    ranks(_bad_input)


def _nccl():
    """One GPU has room for only one rank of NCCL, so each process is a group."""
    groups = [distributed.new_group([rank], backend="nccl") for rank in range(2)]
    shard = ef.VocabularyShard(CLASSES, groups[distributed.get_rank()])
    inputs, fresh = head("cuda", torch.bfloat16), head("cuda", torch.bfloat16)
    compare(everything, shard, *inputs)

    torch.cuda.set_sync_debug_mode("error")
    expected = sharded_step(everything, shard, *fresh)
    torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = sharded_step(everything, shard, *inputs)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


def test_nccl_never_waits_and_can_be_captured(ranks, cuda):
    ranks(_nccl)


def _documented():
    page = (ROOT / "docs" / "distributed.md").read_text()
    x, weight, _, target = head("cpu", torch.float32)
    names = {"torch": torch, "ef": ef, "hidden": x, "weight": weight, "labels": target}
    for block in page.split("```python")[1:]:
        exec(block.partition("```")[0], names)
    torch.testing.assert_close(names["divided_loss"].to_local(), names["loss"])
    torch.testing.assert_close(names["loss"], ef.linear_cross_entropy(x, weight, target))
    assert names["own_weight"].grad.any()


def test_the_documented_calls(ranks):
    ranks(_documented)


def _example(device):
    example = runpy.run_path(str(ROOT / "examples" / "sharded_head.py"))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        example["train"](torch.device(device), steps=21)
    return [float(line.split()[3]) for line in printed.getvalue().splitlines()]


def test_the_example_learns(ranks, device):
    losses, _ = ranks(_example, device)
    assert losses[-1] < losses[0] / 5
