"""epifuse.torch under PyTorch's tracers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import epifuse
import epifuse.torch as ef
from cases import BY_NAME, OPERATORS, as_tuple, check, each_case, each_operator, head_labels


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "epifuse":
            self.calls.append((operator, args))
        return result


def calls_of(case, device):
    """The forward operator and the backward one, each with its arguments."""
    inputs = case.inputs(device, torch.float32, requires_grad=True)
    with OperatorCalls() as mode:
        as_tuple(case.ours(*inputs))[0].sum().backward()
    return mode.calls


def test_each_operator_means_all_that_are_registered():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name for name in names if name.startswith("epifuse::")}
    called = {call[0].name() for name in OPERATORS for call in calls_of(BY_NAME[name], "cpu")}
    # test_torch_shards.py and test_torch_layer.py have all but the last, which is the patch's.
    others = ("fingerprint", "agreed", "shard_statistics", "merge_shards")
    others += ("merge_shards_backward", "cached_attention_block", "sequence_starts")
    assert registered - {f"epifuse::{name}" for name in others} == called


def test_opcheck_of_the_patchs_operator(device):
    pytest.importorskip("epifuse.transformers")
    is_first = torch.arange(12, device=device).view(2, 6) % 3 == 0
    torch.library.opcheck(torch.ops.epifuse.sequence_starts.default, (is_first,))


@each_operator
def test_opcheck(device, case):
    (forward, forward_args), (backward, backward_args) = calls_of(case, device)
    assert backward.name().endswith("_backward")

    # The other checks would compare, and differentiate, what is kept for the backward pass alone.
    keeps = [
        each.name.startswith(("keep_preactivation", "keep_saved", "save"))
        for each in forward._schema.arguments[:-1]
    ]
    if any(keeps):
        torch.library.opcheck(forward, forward_args, test_utils="test_faketensor")
        forward_args = [
            False if keep else each for each, keep in zip(forward_args, keeps, strict=True)
        ]
    torch.library.opcheck(forward, forward_args)
    # The gradients are zeroed so that opcheck can see them being written.
    written = [argument.alias_info is not None for argument in backward._schema.arguments[:-1]]
    backward_args = [
        tree_map_only(torch.Tensor, torch.zeros_like if write else torch.Tensor.detach, value)
        for value, write in zip(backward_args, written, strict=True)
    ]
    torch.library.opcheck(backward, backward_args)


def compiled(case, **settings):
    return torch.compile(lambda *t: case.ours(*t), fullgraph=True, backend="aot_eager", **settings)


@each_case(
    "linear-residual",
    "linear-add-multiply",
    "softmax-vector",
    "logsumexp",
    "exp-columns",
    "rows-scored",
    "rows-lse",
    "glu",
    "mlp",
    "loss-options",
    "head-options",
    "logprobs",
)
def test_compiles_whole(device, case):
    inputs = case.inputs(device, torch.float32)
    inputs[:2] = (each.mT.contiguous().mT if each.dim() > 1 else each for each in inputs[:2])
    function = compiled(case)
    check(case, inputs, function)
    check(case, [tensor.requires_grad_() for tensor in inputs], function)


@each_case(*OPERATORS, "linear-broadcast", "rows-log", "head")
def test_dynamic_shapes_compile_once(device, case):
    function = compiled(case, dynamic=True)
    check(case, case.inputs(device, torch.bfloat16, m=7, n=9, k=8, requires_grad=True), function)
    with torch.compiler.set_stance("fail_on_recompile"):
        is_queried = "block" in case.name or case.name == "experts"  # for its saved buffer's size
        n, k = (9, 8) if is_queried else (6, 16)
        inputs = case.inputs(device, torch.bfloat16, m=11, n=n, k=k, requires_grad=True)
        check(case, inputs, function)


def test_the_heads_saved_buffer_has_a_known_size():
    """Inductor could not put it in a CUDA graph otherwise."""
    case, graphs = BY_NAME["head"], []
    function = torch.compile(case.ours, backend=lambda graph, _: graphs.append(graph) or graph)
    check(case, case.inputs("cpu", torch.float32, requires_grad=True), function)
    (graph,) = graphs
    (call,) = (node for node in graph.graph.nodes if "linear_cross_entropy" in str(node.target))
    assert type(call.meta["example_value"][-1].numel()) is int


@pytest.mark.parametrize(("limit", "saves"), [(None, True), (2**30, True), (2**21, False)], ids=str)
def test_the_compiled_head_saves_what_fits(device, limit, saves):
    def ours(x, w):
        return ef.linear_cross_entropy(x, w, head_labels(x, w), max_workspace=limit)

    case = BY_NAME["head"]
    function = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, n in (1024, 4099), (2, 513), (3, 17):
        with epifuse.trace() as calls:
            check(
                case,
                case.inputs(device, torch.bfloat16, m=m, n=n, k=16, requires_grad=True),
                function,
            )
        assert [call.saved_size > 0 for call in calls] == [saves, saves]

    def then_general(*inputs):
        with epifuse.options(force_general=False):
            return function(*inputs)

    inputs = case.inputs(device, torch.bfloat16, m=600, n=99, k=16, requires_grad=True)
    with epifuse.options(force_general=True):
        check(case, inputs, then_general)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("linear-residual", "linear"),
        ("loss", "cross_entropy"),
        ("head", "linear_cross_entropy"),
        ("attention", "attention"),
    ],
)
def test_exported_without_gradients_and_run_with_them(name, operator):
    case = BY_NAME[name]

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return case.ours(*inputs)

    program = torch.export.export(Layer(), tuple(case.inputs("cpu", torch.float32)))
    assert f"torch.ops.epifuse.{operator}.default" in program.graph_module.code
    check(case, case.inputs("cpu", torch.float32, requires_grad=True), program.module())


def test_head_is_exported_for_any_number_of_tokens():
    class Head(torch.nn.Module):
        def forward(self, x, weight, target):
            return ef.linear_cross_entropy(x, weight, target)

    case, tokens = BY_NAME["head"], {0: torch.export.Dim("tokens")}
    x, weight = case.inputs("cpu", torch.float32, requires_grad=True)
    example = (x, weight, head_labels(x, weight))
    head = torch.export.export(Head(), example, dynamic_shapes=(tokens, None, tokens)).module()
    inputs = case.inputs("cpu", torch.float32, m=17, requires_grad=True)
    check(case, inputs, lambda x, weight: head(x, weight, head_labels(x, weight)))


@each_case()
def test_through_the_dispatcher(device, case):
    """Plain calls skip it; a mode makes them take it."""
    with OperatorCalls() as mode:
        check(case, case.inputs(device, torch.float32, requires_grad=True))
    assert len(mode.calls) == 2


def test_the_profiler_sees_the_operators():
    case = BY_NAME["linear"]
    with torch.autograd.profiler.profile() as profile:
        check(case, case.inputs("cpu", torch.float32, requires_grad=True))
    names = {event.name for event in profile.function_events}
    assert {"epifuse::linear", "epifuse::linear_backward"} <= names


@each_operator
def test_meta_tensors(case):
    real, meta = (as_tuple(case.ours(*case.inputs(d, torch.bfloat16))) for d in ("cpu", "meta"))
    assert [(t.shape, t.dtype) for t in meta] == [(t.shape, t.dtype) for t in real]


def test_fake_kernel_refuses_unequal_k():
    with pytest.raises(ValueError, match="differ in their last extent"):
        ef.linear(torch.empty(3, 4, device="meta"), torch.empty(5, 6, device="meta"))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_autograd_after_an_eager_forward():
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))

    def loss():
        hidden = ef.glu(ef.linear(x, weight, activation="gelu", residual=x).repeat(1, 2))
        return ef.linear_cross_entropy(hidden, weight, torch.arange(8))

    expected, recorded = torch.autograd.grad(loss(), (x, weight)), loss()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        recorded.backward()
    torch.testing.assert_close((x.grad, weight.grad), expected, rtol=0, atol=0)
