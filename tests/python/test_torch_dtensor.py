"""The operators on DTensors in two processes, against the same call on whole tensors."""

import functools
import itertools
import random

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode

import epifuse.torch as ef
from cases import BY_NAME, EVERY_OPTION, as_tuple, assert_near, each_case, labels

ROWS, COLUMNS, WHOLE = Shard(0), Shard(1), Replicate()


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (2,))


def divided(tensor, placement, mesh=None):
    mesh = mesh or mesh_of()
    placements = placement if isinstance(placement, list) else [placement]
    if placements == [Partial()]:
        share = tensor.detach() * (0.25, 0.75)[distributed.get_rank()]
        result = DTensor.from_local(share, mesh, placements)
    else:
        result = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return result.requires_grad_(tensor.requires_grad)


def compare(function, inputs, placements, mesh=None, divided_function=None):
    """Returns the placements of the first result. None leaves an input plain."""
    parts = [
        each.detach().requires_grad_(each.requires_grad) if p is None else divided(each, p, mesh)
        for each, p in zip(inputs, placements, strict=True)
    ]
    expected = as_tuple(function(*inputs))
    outputs = as_tuple((divided_function or function)(*parts))
    wholes = [each.full_tensor() for each in outputs]
    torch.testing.assert_close(
        wholes, list(expected), equal_nan=True, msg=lambda text: f"{placements}: {text}"
    )

    upstream = [
        torch.randn(each.shape, dtype=each.dtype) for each in expected if each.requires_grad
    ]
    got, exact = (
        torch.autograd.grad(
            [each for each in results if each.requires_grad],
            [each for each in leaves if each.requires_grad],
            upstream,
        )
        for results, leaves in ((wholes, parts), (expected, inputs))
    )
    got = [each.full_tensor() if isinstance(each, DTensor) else each for each in got]
    torch.testing.assert_close(got, list(exact), msg=lambda text: f"{placements}: {text}")
    return outputs[0].placements


def _any_placements(name):
    """Each input alone along each axis, and some mixtures. Extents of 3 and 5 divide unevenly."""
    case = BY_NAME[name]
    inputs = case.inputs("cpu", torch.float64, requires_grad=True)
    choices = [[WHOLE, Partial(), *map(Shard, range(each.dim()))] for each in inputs]
    alone = [
        [each if other == index else WHOLE for other in range(len(inputs))]
        for index, placements in enumerate(choices)
        for each in placements[2:]
    ]
    generator = random.Random(0)
    mixed = [[generator.choice(each) for each in choices] for _ in range(6)]
    for placements in alone + mixed:
        compare(case.ours, inputs, placements)


# The first two unbind a weight, which DTensor refuses along a sharded axis.
OTHERS = ("linear-gated-halves", "mlp-biases", "linear-lora", "mlp-block", "attention-block")
OTHERS += ("experts", "experts-joined")


def _refused(name):
    inputs = [divided(each, WHOLE) for each in BY_NAME[name].inputs("cpu", torch.float32)]
    with pytest.raises(NotImplementedError, match="takes no DTensors"):
        BY_NAME[name].ours(*inputs)


@each_case(*OTHERS[2:])
def test_adapters_blocks_and_experts_refuse_dtensors(ranks, case):
    ranks(_refused, case.name)


@each_case(*(name for name in BY_NAME if name not in OTHERS))
def test_any_placements_give_one_processs_result(ranks, case):
    ranks(_any_placements, case.name)


def randn(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def mlp(x, gate, value, down, bias):
    return ef.gated_mlp(x, gate, value, down, down_bias=bias)


causal = functools.partial(ef.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def _usual_placements():
    layer, heads = randn((6, 4), (8, 4), (8,)), randn((2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8))
    weights = randn((6, 4), (8, 4), (8, 4), (4, 8), (4,))
    for function, inputs, placements, expected in [
        (ef.linear, layer, (ROWS, WHOLE, WHOLE), ROWS),
        (ef.linear, layer, (WHOLE, ROWS, ROWS), COLUMNS),
        (ef.linear, layer, (COLUMNS, COLUMNS, WHOLE), Partial()),
        (ef.linear, layer, (ROWS, None, None), ROWS),
        (ef.linear_gated, weights[:3], (WHOLE, ROWS, ROWS), COLUMNS),
        (mlp, weights, (WHOLE, ROWS, ROWS, COLUMNS, WHOLE), Partial()),
        (causal, heads, (Shard(0),) * 3, Shard(0)),
        (causal, heads, (Shard(1),) * 3, Shard(1)),
        (ef.attention, heads, (Shard(2), WHOLE, WHOLE), Shard(2)),
        (lambda x: ef.logsumexp(x, (2, 3)), heads[:1], (Shard(1),), Shard(1)),
    ]:
        assert compare(function, inputs, placements) == (expected,)
        parts = [t if p is None else divided(t, p) for t, p in zip(inputs, placements, strict=True)]
        with CommDebugMode() as collectives:
            function(*parts)
        assert collectives.get_total_counts() == 0


def test_the_usual_placements_need_no_collective(ranks):
    ranks(_usual_placements)


def _attention():
    starts, lengths = torch.tensor([0, 2, 6]), torch.tensor([6, 3])
    packed = {"query_starts": starts, "key_starts": starts, "is_causal": True}
    for batch, keywords in (2, {"key_lengths": lengths, "bottom_right": True}), (1, packed):
        for key_heads, axis in itertools.product((1, 2, 3, 6), range(4)):
            inputs = randn((batch, 6, 6, 4), *[(batch, key_heads, 6, 4)] * 2, (6,))

            def attend(q, k, v, sinks, keywords=keywords):
                return ef.attention(q, k, v, sinks=sinks, return_lse=True, **keywords)

            compare(attend, inputs, (*[Shard(axis)] * 3, None))

    torch.manual_seed(distributed.get_rank())
    ones = torch.ones(2, 2, 16, 4)
    for placement, is_same in (WHOLE, True), (Shard(0), False), (Shard(1), False):
        y = ef.attention(*[divided(ones, placement)] * 3, dropout_p=0.5).to_local()
        first = y.clone()
        distributed.broadcast(first, 0)
        assert distributed.get_rank() == 0 or torch.equal(y, first) == is_same


def test_attention_with_groups_packing_and_dropout(ranks):
    ranks(_attention)


def _head():
    inputs, target = randn((3, 5, 4), (7, 4), (7,)), labels((3, 5), 7, "cpu")
    class_weights = torch.rand(7, dtype=torch.float64)

    def loss(x, w, bias, target, **keywords):
        return ef.linear_cross_entropy(x, w, target, linear_bias=bias, **keywords)

    def logprobs(x, weight, bias, target):
        wanted = {"return_entropy": True, "return_prediction": True, "return_mean_logit": True}
        return ef.linear_logprobs(x, weight, target, bias, **wanted)

    functions = [
        loss,
        logprobs,
        functools.partial(loss, weight=class_weights, return_lse=True, **EVERY_OPTION),
        functools.partial(loss, reduction="sum"),
        functools.partial(loss, divisor=3),
    ]
    for function, x, weight in itertools.product(functions, (WHOLE, Shard(1)), (WHOLE, ROWS)):
        compare(function, [*inputs, target], (x, weight, weight, x))
    for weight in WHOLE, ROWS:
        compare(loss, [*inputs, target * 0 - 100], (ROWS, weight, weight, None))
    for shape in (1, 2), (2, 1):  # data-parallel by tensor-parallel
        for weight in [WHOLE, ROWS], [ROWS, ROWS]:
            placements = ([ROWS, Shard(1)], weight, weight, [ROWS, WHOLE])
            compare(loss, [*inputs, target], placements, mesh_of(*shape))


def test_the_head_by_tokens_and_by_classes(ranks):
    ranks(_head)


def block(x, gate, value, down, bias, head):
    hidden = x + mlp(x, gate, value, down, bias)
    return ef.linear_cross_entropy(hidden, head, labels(x.shape[:-1], len(head), "cpu"))


def _training_step():
    inputs = randn((6, 4), (8, 4), (8, 4), (4, 8), (4,), (9, 4))
    placements = (ROWS, ROWS, ROWS, COLUMNS, WHOLE, ROWS)
    compare(block, inputs, placements)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    compare(block, inputs, placements, divided_function=compiled)

    x, weight = torch.randn(8, 64), torch.randn(16, 64) / 8
    with torch.autocast("cpu"):
        y = ef.linear(divided(x, COLUMNS), divided(weight, COLUMNS), activation="relu")
    exact = (x.bfloat16().double() @ weight.bfloat16().double().T).relu()
    assert y.dtype is torch.bfloat16
    assert_near(y.full_tensor(), exact, y.dtype)


def test_a_sequence_parallel_step_eager_and_compiled(ranks):
    ranks(_training_step)


def _refusals():
    x, target = torch.ones(4, 4), torch.arange(4)
    for function in ef.linear, lambda *t: ef.linear_cross_entropy(*t, target):
        with pytest.raises(TypeError, match="the first operand must be one too"):
            function(x, divided(x, ROWS))
    with pytest.raises(ValueError, match="different meshes"):
        ef.linear(divided(x, ROWS), divided(x, [WHOLE, ROWS], mesh_of(1, 2)))
    with pytest.raises(ValueError, match="take no shard"):
        ef.linear_logprobs(divided(x, WHOLE), x[:2], target, shard=ef.VocabularyShard(4))
    with pytest.raises(ValueError, match="weight"):  # on both ranks, though one's shards would fit
        ef.linear(divided(x, COLUMNS), divided(x[:, :3], COLUMNS))


def test_refusals(ranks):
    ranks(_refusals)
