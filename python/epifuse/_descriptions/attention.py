"""Attention, and the merge of attentions over parts of the keys."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from .base import HEADS, Allocator, Description, Labels, SymInt, Tensor, count_present, numbered


def _scores(call: Any) -> Any:
    """How many there are. As in PyTorch's own count, packed starts are read if they hold values."""
    batch, heads, queries, _ = call.q.shape
    starts = (call.query_starts, call.key_starts)
    if any(type(each).__name__ != "Tensor" or each.is_meta for each in starts):
        return batch * heads * queries * call.k.shape[2]
    lengths = zip(*(each.diff().tolist() for each in starts), strict=True)
    return heads * sum(map(math.prod, lengths))


@dataclass
class Attention(Description):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    mask: Tensor | None
    sinks: Tensor | None
    query_starts: Tensor | None
    key_starts: Tensor | None
    key_lengths: Tensor | None
    dropout_state: Tensor | None
    scale: float | None
    softcap: float | None
    causal_offset: SymInt | None
    window: SymInt | None
    dropout: float
    max_queries: SymInt | None
    max_keys: SymInt | None
    bottom_right: bool
    keep_lse: bool = False
    contiguous_dq_dk: bool = False

    name = "attention"
    results = ("y", "lse", "lse_remainder")
    operands = ("q", "v")
    contracted = ("q", "k")
    shortcut_rule = "attention"

    @property
    def row_major(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("q", "k", "bias", "sinks") if self.contiguous_dq_dk else ("bias", "sinks")

    def allocate(self, new: Allocator) -> None:
        q, v = self.q.shape, self.v.shape
        if len(q) != 4 or len(v) != 4:
            raise ValueError(
                f"attention: q and v must be [B, H, S, D], not {list(q)} and {list(v)}"
            )
        rows = (q[0], q[1], q[2])
        self.y = new.heads(self.q, (*rows, v[3]))
        if self.keep_lse:
            wide = new.statistics(self.q)
            self.lse = new.dense(self.q, rows, wide)
            self.lse_remainder = new.dense(self.q, rows, wide)

    def needs_lse(self) -> bool:
        return True

    def axes(self) -> dict[str, Labels]:
        is_packed = self.query_starts is not None
        is_causal = self.causal_offset is not None or self.bottom_right
        batch = None if is_packed else "batch"
        row = (batch, HEADS, None if is_packed or is_causal else "queries")
        return {
            **dict.fromkeys(("q", "bias", "mask", "y"), (*row, None)),
            **dict.fromkeys(("k", "v"), (batch, HEADS, None, None)),
            **dict.fromkeys(("lse", "lse_remainder"), row),
            "sinks": (HEADS,),
            "key_lengths": (batch,),
        }

    def flops(self) -> Any:
        return 2 * _scores(self) * (self.q.shape[-1] + self.v.shape[-1])

    @staticmethod
    def backward_flops(call: Any) -> Any:
        needs_dscores = bool(count_present(call.dq, call.dk, call.dbias, call.dsinks))
        with_dy = 0 if call.dy is None else needs_dscores + count_present(call.dv)
        k = count_present(call.dq, call.dk) * call.q.shape[-1] + with_dy * call.v.shape[-1]
        return 2 * _scores(call) * k


@dataclass
class MergeAttention(Description):
    part_y: Tensor
    part_lse: Tensor
    part_lse_remainder: Tensor | None

    name = "merge_attention"
    results = ("y", "lse", "lse_remainder")
    operands = ("part_y",)

    def allocate(self, new: Allocator) -> None:
        parts, wide = self.part_y, new.statistics(self.part_y)
        shape = tuple(parts.shape)[1:]
        self.y = new.dense(parts, shape, getattr(parts, "dtype", None))
        self.lse = new.dense(parts, shape[:-1], wide)
        self.lse_remainder = new.dense(parts, shape[:-1], wide)

    def axes(self) -> dict[str, Labels]:
        row = numbered(self.part_y.dim() - 2)
        per_row = dict.fromkeys(("part_lse", "part_lse_remainder", "lse", "lse_remainder"), row)
        return {"part_y": (*row, None), "y": (*row, None), **per_row}
