"""Cross-entropy, of logits and of the GEMM that would make them."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

from .. import _execution
from .._arguments import Reduction, check_number, checked_axis, fold_logit_scale
from .._arrays import Array, library_of, run, shape_of
from .._streams import Stream
from .description import (
    Allocator,
    Description,
    Labels,
    Names,
    ResultRule,
    ScalarType,
    Tensor,
    numbered,
)
from .gemm import Layer

CLASSES = "classes"  # a label that is divided once at most: a head merges its shards over one group


@dataclass
class Loss(Description):
    """The arguments that follow the logits."""

    target: Tensor
    class_weights: Tensor | None
    divisor: Tensor | None
    ignore_index: int | None
    reduction: str
    label_smoothing: float
    z_loss: float
    softcap: float | None
    temperature: float
    nan_if_empty: bool = False  # the mean over no token, as in PyTorch; otherwise it is 0

    def needs_lse(self) -> bool:
        return True


@dataclass
class _Logits:
    logits: Tensor


@dataclass
class CrossEntropy(Loss, _Logits):
    axis: int = -1
    dtype: ScalarType = None
    keep_lse: bool = False
    overwrite_logits: bool = False

    name = "cross_entropy"
    results = ("loss", "lse", "lse_remainder")
    operands = ("logits",)
    shortcut_rule = ResultRule.REDUCTION

    def allocate(self, new: Allocator) -> None:
        logits, wide = self.logits, new.statistics(self.logits)
        if self.reduction == "none":
            self.loss = new.per_row(logits, self.axis, self.dtype or wide)
        else:
            self.loss = new.dense(logits, (), self.dtype or wide)
        if self.keep_lse:
            self.lse = new.per_row(logits, self.axis, wide)
            self.lse_remainder = new.like(self.lse, wide)

    def axes(self) -> dict[str, Labels]:
        logits = numbered(self.logits.dim(), self.axis)
        return {"logits": logits, "target": (*logits[: self.axis], *logits[self.axis + 1 :])}


@dataclass
class LinearCrossEntropy(Loss, Layer):
    """x is [M, K], and the weight [V, K]."""

    max_workspace: int | None = None
    dtype: ScalarType = None
    keep_lse: bool = False
    keep_entropy: bool = False
    keep_prediction: bool = False
    keep_score_sum: bool = False

    name = "linear_cross_entropy"
    results: ClassVar[Names] = ("loss", "lse", "lse_remainder")
    results += ("entropy", "prediction", "score_sum")
    constants = ("lse_remainder", "prediction", "score_sum", "saved")
    operands = ("x",)
    shortcut_rule = ResultRule.REDUCTION

    def allocate(self, new: Allocator) -> None:
        x, tokens, wide = self.x, (self.x.shape[0],), new.statistics(self.x)
        self.loss = new.dense(x, tokens if self.reduction == "none" else (), self.dtype or wide)
        if self.keep_lse:
            self.allocate_lse(new, x, tokens)
        if self.keep_entropy:
            self.entropy = new.dense(x, tokens, wide)
        if self.keep_prediction:
            self.prediction = new.dense(x, tokens, new.int64)
        if self.keep_score_sum:
            self.score_sum = new.dense(x, tokens, wide)

    def axes(self) -> dict[str, Labels]:
        """Before the tokens of x [..., K] are flattened."""
        tokens = numbered(self.x.dim() - 1)
        classes: dict[str, Labels] = {"weight": (CLASSES, None), "bias": (CLASSES,)}
        return {"x": (*tokens, None), **classes, "target": tokens}


def _as_divisor(name: str, divisor: Array | float | None, like: Array) -> Any:
    if not isinstance(divisor, Real):
        return divisor
    check_number(name, "divisor", divisor)
    with library_of(name, "divisor as an array", like) as library:
        return library.full((), divisor, "float64")


def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | None = None,
    *,
    axis: int = -1,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    divisor: Array | float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse_out: Array | None = None,
    gradient_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the loss of the scores softcap * tanh(logits / softcap) / temperature.

    Args:
        logits: Any view, with the classes along `axis`.
        target: i32 or i64 labels, of the logits' shape without `axis`.
        weight: One for each class.
        axis: That of the classes.
        ignore_index: Tokens with this label are skipped: their loss, lse and gradient are 0.
        reduction: "mean" divides the sum by the counted tokens' weights, and gives 0 for none.
        label_smoothing: The share of each label that is spread over all classes.
        z_loss: Adds this times the squared lse to each token's loss.
        softcap: Default: the scores are not capped.
        temperature: Divides the scores after the cap.
        divisor: A number, or an array of rank 0; what "mean" divides by instead.
        return_lse: Return (loss, each token's lse).
        out: Receives the loss, in f32 (f64 for f64): of rank 0, or per token for "none".
        lse_out: Receives the lse.
        gradient_out: Receives the logits' gradient, from the same pass; may be `logits`.
    """
    name = "cross_entropy"
    axis = checked_axis(name, axis, shape_of(name, "logits", logits))
    divisor = _as_divisor(name, divisor, logits)
    formula = (ignore_index, reduction, label_smoothing, z_loss, softcap, temperature)
    call = CrossEntropy(logits, target, weight, divisor, *formula, axis=axis, keep_lse=return_lse)
    loss, lse, _ = run(call, stream, bad_data_out, loss=out, lse=lse_out, dlogits=gradient_out)
    return (loss, lse) if return_lse else loss


def _run_head(
    call: LinearCrossEntropy,
    logit_scale: float,
    stream: Stream | None,
    bad_data_out: Array | None,
    **outputs: Array | None,
) -> list[Any]:
    name, shape = call.name, shape_of(call.name, "x", call.x)
    if len(shape) != 2:
        raise ValueError(f"{name}: x must be [M, K], not {list(shape)}")
    call.softcap, call.temperature = fold_logit_scale(
        name, logit_scale, call.softcap, call.temperature
    )
    options = _execution.with_workspace_limit(name, call.max_workspace)
    return run(call, stream, bad_data_out, options, **outputs)


def linear_cross_entropy(
    x: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    divisor: Array | float | None = None,
    return_lse: bool = False,
    max_workspace: int | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    entropy_out: Array | None = None,
    prediction_out: Array | None = None,
    gradients_out: tuple[Array | None, Array | None, Array | None] = (None, None, None),
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns `cross_entropy` of x @ linear_weight.T + linear_bias, which is never stored.

    Args:
        x: [M, K].
        linear_weight: [V, K].
        target: [M].
        linear_bias: [V].
        logit_scale: A positive number that multiplies the logits, before the softcap.
        max_workspace: Use at most this many bytes of scratch memory.
        entropy_out: Receives each token's entropy.
        prediction_out: Receives each token's likeliest class, in i32 or i64.
        gradients_out: Receive the gradients of x, linear_weight and linear_bias, from this call.
    """
    divisor = _as_divisor("linear_cross_entropy", divisor, x)
    tensors = (x, linear_weight, linear_bias, target, weight, divisor)
    formula = (ignore_index, reduction, label_smoothing, z_loss, softcap, temperature)
    call = LinearCrossEntropy(*tensors, *formula, max_workspace=max_workspace, keep_lse=return_lse)
    outputs = {"loss": out, "lse": lse_out, "entropy": entropy_out, "prediction": prediction_out}
    outputs["dx"], outputs["dweight"], outputs["dbias"] = gradients_out
    loss, lse, *_ = _run_head(call, logit_scale, stream, bad_data_out, **outputs)
    return (loss, lse) if return_lse else loss


def linear_logprobs(
    x: Array,
    weight: Array,
    target: Array,
    bias: Array | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_entropy: bool = False,
    ignore_index: int | None = -100,
    max_workspace: int | None = None,
    out: Array | None = None,
    entropy_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns the log-probability of each token's label: minus its `linear_cross_entropy`.

    With `return_entropy` the result is (log-probabilities, entropies), each [M].
    """
    name = "linear_logprobs"
    if out is not None and not hasattr(out, "__imul__"):
        raise TypeError(f"{name}: out must be an array that `*=` changes in place, not {type(out)}")
    formula = (ignore_index, "none", 0.0, 0.0, softcap, temperature)
    call = LinearCrossEntropy(x, weight, bias, target, None, None, *formula)
    call.name, call.max_workspace, call.keep_entropy = name, max_workspace, return_entropy
    results = _run_head(call, logit_scale, stream, bad_data_out, loss=out, entropy=entropy_out)
    logprobs, _, _, entropy, _, _ = results
    logprobs *= -1
    return (logprobs, entropy) if return_entropy else logprobs
