"""Attention for arrays."""

import secrets
from collections.abc import Sequence
from typing import Any

from ._arrays import Array, library_of, run
from ._descriptions.attention import Attention, MergeAttention
from ._streams import Stream


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    bias: Array | None = None,
    mask: Array | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    bottom_right: bool = False,
    query_starts: Array | None = None,
    key_starts: Array | None = None,
    key_lengths: Array | None = None,
    max_queries: int | None = None,
    max_keys: int | None = None,
    dropout_state: Array | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """Returns softmax(scale * q @ k.mT + bias) @ v, without storing the scores.

    Args:
        q: [B, H, Sq, D].
        k: [B, Hk, Sk, D]. Query head h uses key head h // (H // Hk).
        v: [B, Hk, Sk, Dv].
        bias: Broadcasts to [B, H, Sq, Sk].
        mask: Boolean, true to attend; broadcasts likewise.
        scale: Default: 1 / sqrt(D).
        is_causal: Query i sees key j only if j <= i. The same as a `causal_offset` of 0.
        causal_offset: Query i sees key j only if j <= i + causal_offset.
        window: And only the last `window` of those keys.
        softcap: Scores become softcap * tanh(score / softcap) before the bias is added.
        sinks: [H]: one more score in each row of a head, whose value is 0.
        dropout_p: The share of the probabilities that is dropped.
        return_lse: Return (result, lse). The log-sum-exp is [B, H, Sq] in f32 (f64 for f64).
        bottom_right: Be causal, and add each sequence's keys less its queries to the offset.
        query_starts: [sequences + 1] integers, for sequences that are packed into a B of 1.
        key_starts: The same for the keys. Give both or neither.
        key_lengths: [sequences] integers: how many of its keys each sequence uses.
        max_queries: A promise that no sequence has more, which spares the general path work.
        max_keys: Likewise.
        dropout_state: [2] in int64, a seed and an offset, which fix the mask. Default: random.
        out: Receives the result, [B, H, Sq, Dv]. Default: a new array of q's dtype.
        lse_out: Receives the lse.
        remainder_out: Receives what rounding took from it; see `merge_attention`.
    """
    if dropout_p and dropout_state is None:
        with library_of("attention", "dropout_state=", q) as library:
            dropout_state = library.array([secrets.randbits(63), 0], "int64")
    if is_causal and causal_offset is None:
        causal_offset = 0
    optional = (bias, mask, sinks, query_starts, key_starts, key_lengths, dropout_state)
    settings = (scale, softcap, causal_offset, window, dropout_p, max_queries, max_keys)
    call = Attention(q, k, v, *optional, *settings, bottom_right, keep_lse=return_lse)
    y, lse, _ = run(call, stream, bad_data_out, y=out, lse=lse_out, lse_remainder=remainder_out)
    return (y, lse) if return_lse else y


def _stacked(argument: str, parts: Array | Sequence[Array] | None) -> Any:
    if not isinstance(parts, Sequence):
        return parts
    if not parts:
        raise ValueError(f"merge_attention: {argument} is empty")
    with library_of("merge_attention", f"{argument} as one array", parts[0]) as library:
        return library.stack(parts)


def merge_attention(
    outputs: Array | Sequence[Array],
    lses: Array | Sequence[Array],
    *,
    lse_remainders: Array | Sequence[Array] | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    remainder_out: Array | None = None,
    bad_data_out: Array | None = None,
    stream: Stream | None = None,
) -> tuple[Any, Any]:
    """Returns (result, lse) of attention over all the keys, from those over P disjoint parts.

    Args:
        outputs: [P, ..., Dv], or a sequence of P arrays, which is stacked first.
        lses: [P, ...] likewise. A part is skipped in the rows where its lse is -inf.
        lse_remainders: Those of the lses, needed where the largest has a size of 4,096 or more.
        out: Receives the result. Default: a new array of the dtype of `outputs`.
        lse_out: Receives the lse.
        remainder_out: Receives what rounding took from it, for a further merge.
    """
    parts = _stacked("outputs", outputs), _stacked("lses", lses)
    call = MergeAttention(*parts, _stacked("lse_remainders", lse_remainders))
    y, lse, _ = run(call, stream, bad_data_out, y=out, lse=lse_out, lse_remainder=remainder_out)
    return y, lse
