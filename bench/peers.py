"""The other ways to compute a problem, each set up for its best speed.

A peer returns None for a problem that it has no way to run, and raises ImportError if it is not
installed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import torch
import torch._functorch.config
from torch import Tensor

from . import quack
from .operators import PROBLEMS, attention
from .operators.experts import sonic_moe
from .operators.head import cut_cross_entropy, liger
from .operators.linear import Linear, LinearBackward, LinearSoftmax
from .operators.softmax import Softmax
from .problems import Contender, Problem

# Shown for reference: they do something else than the row asks, and are not checked or ranked.
REFERENCES = {"bare", "copy", "own-plain"}
# They drop small gradients or sum in 16 bits. Their error is shown, but does not rule them out.
APPROXIMATE = {"liger", "cce", "cce-exact"}
# They spend seconds on their first call, and keep the result in a cache on disk.
COMPILING = {"compile", "flash4", "quack", "sonicmoe", *APPROXIMATE}


def eager(problem: Problem) -> Contender:
    return problem.timed(problem.composed, problem.inputs)


def compiled(problem: Problem) -> Contender:
    torch.compiler.reset()  # rows share code, and would use up its limit of recompilations
    torch._functorch.config.donated_buffer = not problem.retains_graph
    function = torch.compile(problem.composed, fullgraph=True, dynamic=False)
    return problem.timed(function, problem.inputs)


def bare(problem: Problem) -> Contender:
    return lambda: problem.bare(*problem.inputs)


def copy(problem: Problem) -> Contender:
    """It reads and writes as many bytes as the row does."""
    source = torch.rand(problem.moved_bytes // 8, device=problem.row.device)
    target = torch.empty_like(source)
    return lambda: (target.copy_(source),)


def own_f32(problem: Problem) -> Contender:
    return problem.ours(*(t.float() if t.is_floating_point() else t for t in problem.inputs))


def own_plain(problem: Problem) -> Contender:
    """Our own call without the row's options, to show what they cost or save."""
    plain = PROBLEMS[problem.row.operator](replace(problem.row, options={}))
    return plain.ours(*plain.inputs)


def _is_cpu_f32(problem: Problem) -> bool:
    return (problem.row.device, problem.row.dtype) == ("cpu", "f32")


def _is_for_inference(problem: Problem) -> TypeGuard[Linear | LinearSoftmax | Softmax]:
    """Whether the CPU's inference libraries can run it."""
    if isinstance(problem, Softmax):
        return _is_cpu_f32(problem) and not problem.backward and not problem.log
    return _is_cpu_f32(problem) and isinstance(problem, Linear | LinearSoftmax)


def onednn(problem: Problem) -> Contender | None:
    """PyTorch's copy of oneDNN, with the weight packed beforehand and the activation fused."""
    if not _is_for_inference(problem):
        return None
    if not torch.backends.mkldnn.is_available():
        raise ImportError("this PyTorch has no oneDNN")
    if isinstance(problem, Softmax):
        x = problem.x.to_mkldnn()
        return lambda: (x.softmax(problem.axis),)
    packed = torch.ops.mkldnn._reorder_linear_weight(problem.weight, problem.m)
    activation = problem.row.options.get("activation", "none")
    fused = "swish" if activation == "silu" else activation

    def run() -> Sequence[Tensor]:
        y = torch.ops.mkldnn._linear_pointwise(problem.x, packed, problem.bias, fused, [], "none")
        if isinstance(problem, LinearSoftmax):
            return (problem.normalize(y),)
        return (y.add_(problem.inputs[3]) if problem.inputs[3:] else y,)

    return run


def onnx_runtime(problem: Problem) -> Contender | None:
    """The weight is a constant, which the session packs; the output is allocated once."""
    if not _is_for_inference(problem):
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    feeds = {"x": problem.x}
    steps: list[tuple[str, list[str], dict[str, int]]]
    if isinstance(problem, Softmax):
        constants, y = {}, torch.empty_like(problem.x)
        steps = [("Softmax", [], {"axis": problem.axis})]
    else:
        constants = {"weight": problem.weight, "bias": problem.bias}
        y = torch.empty(problem.m, problem.n)
        steps = [("Gemm", [*constants], {"transB": 1})]
    if isinstance(problem, LinearSoftmax):
        steps.append(("LogSoftmax" if problem.log else "Softmax", [], {}))
    elif isinstance(problem, Linear) and problem.activation:
        name = {"relu": "Relu", "gelu": "Gelu"}.get(problem.activation)
        if name is None:
            return None
        steps.append((name, [], {}))
    if problem.inputs[3:]:
        feeds["residual"] = problem.inputs[3]
        steps.append(("Add", ["residual"], {}))

    def describe(name: str, tensor: Tensor) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, tensor.shape)

    values = ["x", *(f"step{i}" for i in range(1, len(steps))), "y"]
    graph = helper.make_graph(
        [
            helper.make_node(kind, [values[i], *operands], [values[i + 1]], **attributes)
            for i, (kind, operands, attributes) in enumerate(steps)
        ],
        "layer",
        [describe(name, tensor) for name, tensor in feeds.items()],
        [describe("y", y)],
        [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for name, tensor in feeds.items():
        binding.bind_input(name, "cpu", 0, TensorProto.FLOAT, tensor.shape, tensor.data_ptr())
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.data_ptr())

    def run() -> Sequence[Tensor]:
        session.run_with_iobinding(binding)
        return (y,)

    return run


def openblas(problem: Problem) -> Contender | None:
    """NumPy, whose wheels bring OpenBLAS. What follows a product is done in place."""
    if not _is_cpu_f32(problem) or problem.row.options.keys() - {"arrays"}:
        return None
    import numpy

    def linear() -> Any:
        z = x @ weight.T
        z += third
        return z

    def softmax() -> Any:
        z = linear()
        z -= z.max(-1, keepdims=True)
        numpy.exp(z, out=z)
        z *= 1 / z.sum(-1, keepdims=True)
        return z

    if not isinstance(problem, Linear | LinearSoftmax | LinearBackward):
        return None
    x, weight, third = (tensor.numpy() for tensor in problem.inputs)
    if isinstance(problem, LinearBackward):
        dy, ones = third, numpy.ones(problem.m, numpy.float32)
        return lambda: [torch.from_numpy(each) for each in (dy @ weight, dy.T @ x, ones @ dy)]
    forward = linear if isinstance(problem, Linear) else softmax
    return lambda: (torch.from_numpy(forward()),)


PEERS: dict[str, Callable[[Problem], Contender | None]] = {
    "eager": eager,
    "compile": compiled,
    "bare": bare,
    "copy": copy,
    "onnxruntime": onnx_runtime,
    "onednn": onednn,
    "openblas": openblas,
    "liger": liger,
    "cce": cut_cross_entropy,
    "cce-exact": partial(cut_cross_entropy, filter_eps=None),
    "sonicmoe": sonic_moe,
    "quack": quack.peer,
    "own-f32": own_f32,
    "own-plain": own_plain,
    "cudnn": attention.cudnn,
    "flash": attention.flash,
    "flash4": attention.flash4,
    "efficient": attention.efficient,
}
