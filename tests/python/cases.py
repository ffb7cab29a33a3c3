"""One table of calls of epifuse.torch, each with the same thing in plain PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn import functional

import epifuse.torch as ef
import layers
from epifuse import Norm, Projection

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass
class Case:
    """`shapes` spells each input's shape. A star marks an lse, which is never 16 bits wide."""

    name: str
    shapes: str
    ours: Callable
    plain: Callable

    def inputs(self, device, dtype, *, m=3, n=5, k=4, requires_grad=False):
        extents = {"M": m, "N": n, "K": k, "D": 2 * n, "B": 2, "C": 3, "1": 1}
        tensors = []
        for word in self.shapes.split():
            values = torch.randn([extents[letter] for letter in word.strip("*")]).double()
            values *= max(k, 1) ** -0.5 if word.endswith(("NK", "DK")) else 1
            values *= max(n, 1) ** -0.5 if word.endswith("KN") else 1
            wide = "*" in word and dtype.itemsize == 2
            tensors.append(values.to(device, torch.float32 if wide else dtype))
        return [tensor.requires_grad_(requires_grad) for tensor in tensors]


def z(x, weight, bias=0, scale=1):
    return scale * (x @ weight.mT) + bias


def with_lse(logits, log, axis=-1):
    return logits.log_softmax(axis) if log else logits.softmax(axis), logits.logsumexp(axis)


def visible(x):
    """A mask for the last two axes that hides every third entry, and never a whole row."""
    m, n = (torch.arange(extent, device=x.device) for extent in x.shape[-2:])
    return (m[:, None] + n) % 3 != 0


def hidden(x, gate_weight, value_weight, gate_bias=0, value_bias=0, activation=functional.silu):
    return activation(z(x, gate_weight, gate_bias)) * z(x, value_weight, value_bias)


def labels(tokens, classes, device):
    """They depend on the shapes alone. Every fourth is ignored."""
    index = torch.arange(math.prod(tokens), device=device).view(tokens)
    return torch.where(index % 4 == 1, -100, index * 7 % classes)


def head_labels(x, weight):
    return labels(x.shape[:-1], len(weight), x.device)


def class_weights(count, like):
    dtype = torch.promote_types(like.dtype, torch.float32)
    return 0.5 + torch.arange(count, device=like.device).to(dtype) % 3


EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.5, "temperature": 0.8}


def loss_with_every_option(logits, target, reduction):
    """The loss and the lse, with the classes on axis 1."""
    scores = 2.5 * torch.tanh(logits / 2.5) / 0.8
    weights, counted = class_weights(logits.shape[1], logits), target >= 0
    lse, token_weights = scores.logsumexp(1) * counted, weights[target * counted] * counted
    loss = functional.cross_entropy(scores, target, weights, reduction="none", label_smoothing=0.1)
    loss = loss + 0.01 * token_weights * lse.square()
    return loss if reduction == "none" else loss.sum() / token_weights.sum(), lse


def logprobs_and_entropy(logits, target):
    logprobs, counted = logits.log_softmax(-1), target >= 0
    picked = logprobs.gather(-1, (target * counted)[..., None])[..., 0]
    return picked * counted, -(logprobs.exp() * logprobs).sum(-1) * counted


def attended(q, k, v, bias=None, sinks=None, *, seen=True, scale=None, softcap=None):
    """(result, lse) for a boolean matrix of the keys that each query sees."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if bias is None else scores + bias
    scores = scores.masked_fill(~torch.as_tensor(seen), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] @ v, scores.logsumexp(-1)


def ahead(q, k):
    """j - i for query i and key j."""
    return torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]


def merged(parts, lses):
    lse = lses.logsumexp(0) + 0 * parts.sum((0, -1))  # so that the parts have a gradient from it
    return (lses.softmax(0)[..., None] * parts).sum(0), lse


def tables(x):
    """cos and sin for all but the last two or three columns of x [..., M, N]."""
    m, n = x.shape[-2], (x.shape[-1] - 2) // 2 * 2
    angles = torch.arange(m * n, device=x.device).view(m, n).float().remainder(7).div(4)
    return (1 - angles).to(x.dtype), (angles - 0.5).to(x.dtype)  # exact in every dtype


def norm_with_residual(x, residual, weight, x_bias):
    """The sum takes a gradient whichever input needs one, as ours does."""
    total = residual + 0.5 * (x + x_bias)
    return layers.normed(total, Norm(weight, centered=True)), total + 0 * weight


def blocks_of(module):
    """The two blocks of epifuse.torch, or those of layers.py."""

    def mlp(x, gate, up, down):
        keywords = {"gate": Projection(gate), "norm_before": Norm(), "activation": "sigmoid"}
        return module.mlp_block(x, Projection(up), Projection(down), **keywords)

    def attention(x, q, k, v, output):
        qkv = (Projection(q), Projection(k), Projection(v))
        return module.attention_block(x, qkv, Projection(output), head_dim=len(q), is_causal=True)

    return mlp, attention


def choices(weights, count):
    """They depend on the shapes alone. Some tokens choose one expert twice."""
    index = torch.arange(weights.numel(), device=weights.device).view(weights.shape)
    return index * index // 2 % count


def experts_of(module):
    """Those of epifuse.torch or of layers.py, with separate weights and with joined ones."""

    def separate(x, gate, value, down, weights):
        return module.experts(x, choices(weights, len(gate)), weights, gate, value, down)

    def joined(x, up, down, up_bias, down_bias, weights):
        keywords = {"gate_bias": up_bias, "down_bias": down_bias, "joining": "interleaved"}
        # A bounded gate keeps the terms of each sum near the typical size that assert_near takes.
        keywords |= {"activation": "sigmoid", "gate_scale": 1.702, "value_offset": 1.0}
        return module.experts(x, choices(weights, len(up)), weights, up, None, down, **keywords)

    return separate, joined


EXPERTS = [*zip(experts_of(ef), experts_of(layers), strict=True)]
BLOCKS = [*zip(blocks_of(ef), blocks_of(layers), strict=True)]

CASES = [
    Case("linear", "MK NK N", ef.linear, z),
    Case("linear-no-bias", "BMK NK", ef.linear, z),
    Case("linear-broadcast", "B1MK CNK M1", ef.linear, z),
    Case("linear-vector", "K BNK BN", ef.linear, z),
    Case(
        "linear-residual",
        "BMK NK N BMN",
        lambda x, w, b, r: ef.linear(x, w, b, activation="gelu", residual=r, scale=0.5),
        lambda x, w, b, r: functional.gelu(z(x, w, b, 0.5)) + r,
    ),
    Case(
        "linear-add-add",
        "MK NK MN N",
        lambda x, w, d, r: ef.linear(x, w, then=[("add", d)], residual=r),
        lambda x, w, d, r: z(x, w) + d + r,
    ),
    Case(
        "linear-multiply-add",
        "MK NK MN MN",
        lambda x, w, d, r: ef.linear(x, w, then=[("multiply", d)], residual=r),
        lambda x, w, d, r: z(x, w) * d + r,
    ),
    Case(
        "linear-add-multiply",
        "MK NK MN N",
        lambda x, w, d, e: ef.linear(x, w, activation="silu", then=[("add", d), ("multiply", e)]),
        lambda x, w, d, e: (functional.silu(z(x, w)) + d) * e,
    ),
    Case(
        "linear-final",
        "MK NK N MN",
        lambda x, w, b, r: ef.linear(
            x, w, b, activation="sigmoid", residual=r, final_activation="tanh"
        ),
        lambda x, w, b, r: (z(x, w, b).sigmoid() + r).tanh(),
    ),
    Case("softmax", "MK NK N", ef.linear_softmax, lambda *t: z(*t).softmax(-1)),
    Case(
        "softmax-lse",
        "BMK BNK MN",
        partial(ef.linear_softmax, scale=0.5, return_lse=True),
        lambda *t: with_lse(z(*t, 0.5), log=False),
    ),
    Case(
        "softmax-log-lse",
        "BMK NK N",
        partial(ef.linear_softmax, log=True, return_lse=True),
        lambda *t: with_lse(z(*t), log=True),
    ),
    Case(
        "softmax-vector",
        "K NK N",
        partial(ef.linear_softmax, return_lse=True),
        lambda *t: with_lse(z(*t), log=False),
    ),
    Case(
        "logsumexp",
        "BMK NK N",
        partial(ef.linear_logsumexp, scale=-0.5),
        lambda *t: z(*t, -0.5).logsumexp(-1),
    ),
    Case("logsumexp-vector", "K BNK", ef.linear_logsumexp, lambda *t: z(*t).logsumexp(-1)),
    Case(
        "exp-rows",
        "BMK BNK BM* N",
        partial(ef.linear_exp, scale=0.5),
        lambda x, w, lse, b: (z(x, w, b, 0.5) - lse[..., None]).exp(),
    ),
    Case(
        "exp-columns",
        "BMK NK N* MN",
        partial(ef.linear_exp, axis=-2),
        lambda x, w, lse, b: (z(x, w, b) - lse).exp(),
    ),
    Case("exp-vector", "K NK *", ef.linear_exp, lambda x, w, lse: (z(x, w) - lse).exp()),
    Case("rows", "MN", lambda x: ef.softmax(x, -1), lambda x: x.softmax(-1)),
    Case("rows-log", "BMN", lambda x: ef.log_softmax(x, 1), lambda x: x.log_softmax(1)),
    Case(
        "rows-scored",
        "BMN MN",
        lambda x, b: ef.softmax(x, 1, scale=0.5, bias=b, mask=visible(x), return_lse=True),
        lambda x, b: with_lse((0.5 * x + b).where(visible(x), -math.inf), log=False, axis=1),
    ),
    Case(
        "rows-given-lse",
        "MN N* M1",
        lambda x, lse, b: ef.softmax(x, 0, bias=b, lse=lse),
        lambda x, lse, b: (x + b - lse).exp(),
    ),
    Case(
        "rows-lse",
        "BMN MN",
        lambda x, b: ef.logsumexp(x, (0, 2), keepdim=True, scale=-2, bias=b, mask=visible(x)),
        lambda x, b: (b - 2 * x).where(visible(x), -math.inf).logsumexp((0, 2), keepdim=True),
    ),
    Case("rows-only-lse", "BMN", lambda x: ef.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    Case("glu", "BDM", lambda x: ef.glu(x, 1), lambda x: functional.glu(x, 1)),
    Case("gated", "BMN BMN", ef.gated, lambda gate, value: functional.silu(gate) * value),
    Case(
        "gated-broadcast",
        "B1N M1",
        partial(ef.gated, activation="gelu"),
        lambda gate, value: functional.gelu(gate) * value,
    ),
    Case("linear-gated", "BMK NK NK N N", ef.linear_gated, hidden),
    Case(
        "linear-gated-halves",
        "K BNK",
        lambda x, w: ef.linear_gated(x, *w.unbind(), activation="tanh", recompute=True),
        lambda x, w: hidden(x, *w, activation=torch.tanh),
    ),
    Case("mlp", "MK NK NK KN", ef.gated_mlp, lambda x, g, v, d: z(hidden(x, g, v), d)),
    Case(
        "mlp-biases",
        "BMK BNK KN BN K",
        lambda x, w, d, b, c: ef.gated_mlp(
            x, *w.unbind(), d, gate_bias=b[0], value_bias=b[1], down_bias=c, recompute=True
        ),
        lambda x, w, d, b, c: z(hidden(x, *w, *b), d, c),
    ),
    Case(
        "loss",
        "MN",
        lambda x: ef.cross_entropy(x, labels(x.shape[:1], x.shape[1], x.device)),
        lambda x: functional.cross_entropy(x, labels(x.shape[:1], x.shape[1], x.device)),
    ),
    Case(
        "loss-options",
        "BNM",
        lambda x: ef.cross_entropy(
            x,
            labels(x[:, 0].shape, x.shape[1], x.device),
            class_weights(x.shape[1], x),
            reduction="none",
            return_lse=True,
            **EVERY_OPTION,
        ),
        lambda x: loss_with_every_option(x, labels(x[:, 0].shape, x.shape[1], x.device), "none"),
    ),
    Case(
        "head",
        "MK NK",
        lambda x, w: ef.linear_cross_entropy(x, w, head_labels(x, w)),
        lambda x, w: functional.cross_entropy(z(x, w), head_labels(x, w)),
    ),
    Case(
        "head-options",
        "MK NK N",
        lambda x, w, b: ef.linear_cross_entropy(
            x,
            w,
            head_labels(x, w),
            linear_bias=b,
            weight=class_weights(len(w), x),
            return_lse=True,
            **EVERY_OPTION,
        ),
        lambda x, w, b: loss_with_every_option(z(x, w, b), head_labels(x, w), "mean"),
    ),
    Case(
        "logprobs",
        "BMK NK N",
        lambda x, w, b: ef.linear_logprobs(
            x, w, head_labels(x, w), b, temperature=2, return_entropy=True
        ),
        lambda x, w, b: logprobs_and_entropy(z(x, w, b) / 2, head_labels(x, w)),
    ),
    Case(
        "attention",
        "BCMK B1NK B1NK CMN",
        lambda q, k, v, bias: ef.attention(q, k, v, bias=bias, causal_offset=k.shape[2] // 2),
        lambda q, k, *rest: attended(q, k, *rest, seen=ahead(q, k) <= k.shape[2] // 2)[0],
    ),
    Case("merge", "CMN CM*", ef.merge_attention, merged),
    Case(
        "linear-lora",
        "BMK NK N CK NC",
        lambda x, w, c, a, b: ef.linear(
            x, w, c, activation="tanh", lora_a=a, lora_b=b, lora_scale=1 / 16
        ),
        lambda x, w, c, a, b: (z(x, w, c) + z(z(x, a), b) / 16).tanh(),
    ),
    Case(
        "rms-norm",
        "BMN N",
        lambda x, w: ef.rms_norm(x, x.shape[-1:], w, 1e-3, unit_offset=True),
        lambda x, w: functional.rms_norm(x, x.shape[-1:], 1 + w, 1e-3),
    ),
    Case(
        "layer-norm",
        "BMN MN MN",
        lambda x, w, b: ef.layer_norm(x, w.shape, w, b),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    ),
    Case(
        "norm-residual",
        "BMN BMN N N",
        lambda x, r, w, b: ef.norm(x, Norm(w, centered=True), x_bias=b, residual=r, scale=0.5),
        lambda *t: norm_with_residual(*t)[0],
    ),
    Case(
        "norm-sum",
        "MN MN N N",
        lambda x, r, w, b: ef.norm(
            x, Norm(w, centered=True), x_bias=b, residual=r, scale=0.5, return_sum=True
        ),
        norm_with_residual,
    ),
    Case(
        "norm-branch",
        "MN MN N",
        lambda x, r, w: ef.norm(x, Norm(w), residual=r, scale=0.5, residual_after=True),
        lambda x, r, w: r + 0.5 * layers.normed(x, Norm(w)),
    ),
    Case("rope", "BCMN", lambda x: ef.rope(x, *tables(x)), lambda x: layers.rotated(x, *tables(x))),
    Case(
        "rope-norm",
        "BMN N",
        lambda x, w: ef.rope(x, *tables(x), interleaved=True, norm=Norm(w)),
        lambda x, w: layers.rotated(x, *tables(x), True, Norm(w)),
    ),
    Case("mlp-block", "BMK NK NK KN", *BLOCKS[0]),
    Case("attention-block", "BMK NK NK NK KN", *BLOCKS[1]),
    Case("experts", "MK CNK CNK CKN MB", *EXPERTS[0]),
    Case("experts-joined", "BMK CDK CKN CD CK BMB", *EXPERTS[1]),
]

BY_NAME = {case.name: case for case in CASES}


def each_case(*names):
    cases = [BY_NAME[name] for name in names] or CASES
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


# One for each operator, and for each way in which a backward pass gets its probabilities.
OPERATORS = (
    "linear-residual",
    "softmax-lse",
    "softmax-log-lse",
    "logsumexp",
    "exp-rows",
    "rows",
    "rows-scored",
    "rows-only-lse",
    "glu",
    "gated",
    "linear-gated",
    "mlp",
    "loss-options",
    "head-options",
    "attention",
    "merge",
    "linear-lora",
    "norm-sum",
    "rope-norm",
    "mlp-block",
    "attention-block",
    "experts",
)
each_operator = each_case(*OPERATORS)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_near(actual, exact, dtype, floor=0):
    """Each element within a few roundings to `dtype` of its own size plus the typical size.

    The typical size, or `floor` if that is more, stands in for the size of an element's terms. The
    C tests have the exact bound.
    """
    assert actual.shape == exact.shape
    exact = exact.detach().cpu()
    roundings = 4 if dtype.itemsize == 2 else 32
    unit = roundings * torch.finfo(dtype).eps
    typical = max(floor, exact.square().mean().sqrt().item() if exact.numel() else 0)
    torch.testing.assert_close(
        actual.detach().cpu().double(), exact, rtol=unit, atol=unit * typical
    )


def check(case, inputs, function=None):
    """Compares the outputs, and the gradients of inputs that need one, with f64 on the CPU."""
    dtype = inputs[0].dtype
    exact_inputs = [t.detach().cpu().double().requires_grad_(t.requires_grad) for t in inputs]
    outputs = as_tuple((function or case.ours)(*inputs))
    exact_outputs = as_tuple(case.plain(*exact_inputs))
    for output, exact in zip(outputs, exact_outputs, strict=True):
        assert output.device == inputs[0].device
        assert_near(output, exact, dtype)

    wanted = [t for t in inputs if t.requires_grad]
    if not wanted:
        return
    upstream = [torch.randn(output.shape).to(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, wanted, upstream)
    exact_gradients = torch.autograd.grad(
        exact_outputs,
        [t for t in exact_inputs if t.requires_grad],
        [each.cpu().double() for each in upstream],
    )
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert_near(gradient, exact, dtype)
