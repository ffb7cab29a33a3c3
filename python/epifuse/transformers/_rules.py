"""Reading the rule behind one of transformers' mask functions.

Such a function takes the indices of a row, a head, a query and a key, and says whether the query
sees the key. Called with symbols for the indices, it gives its rule instead.
Whatever is not a band, or a test for the same sequence, makes the rule unknown.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _least(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


class Rule:
    """A query sees so many keys before and after it, among those with its number in `sequences`.

    The distances may be between `positions`, in place of indices. Both tensors are [B, S].
    """

    device = None

    def __init__(
        self,
        before: int | None = None,
        after: int | None = None,
        sequences: Tensor | None = None,
        positions: Tensor | None = None,
        is_known: bool = True,
    ) -> None:
        self.before, self.after, self.is_known = before, after, is_known
        self.sequences, self.positions = sequences, positions

    def to(self, device: None) -> "Rule":
        return self

    def __and__(self, other: "Rule") -> "Rule":
        tables = [(self.sequences, other.sequences), (self.positions, other.positions)]
        agree = all(a is None or b is None or a is b for a, b in tables)
        return Rule(
            _least(self.before, other.before),
            _least(self.after, other.after),
            other.sequences if self.sequences is None else self.sequences,
            other.positions if self.positions is None else self.positions,
            self.is_known and other.is_known and agree,
        )


class _Index:
    """The index of the row, the query or the key, or table[row, index]; less a number."""

    def __init__(self, name: str, table: Tensor | None = None, less: int = 0) -> None:
        self.name, self.table, self.less = name, table, less

    def _is_key_and_query(self, other: Any) -> bool:
        if not isinstance(other, _Index) or self.table is not other.table:
            return False
        return self.name == "key" and other.name == "query" and self.less == 0

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, _: Any = None) -> Any:
        if function is not Tensor.__getitem__ or not isinstance(arguments[1], tuple):
            return _Index("unknown")
        table, (row, index) = arguments
        is_plain = row.name == "row" and index.table is None and index.less == 0
        return _Index(index.name if is_plain else "unknown", table)

    def new_ones(self, *_: Any, **__: Any) -> Rule:
        return Rule()

    def new_zeros(self, *_: Any, **__: Any) -> Rule:
        raise ValueError("a union of rules is no band")

    def __sub__(self, other: Any) -> "_Index":
        if isinstance(other, int):
            return _Index(self.name, self.table, self.less + other)
        is_offset = isinstance(other, _Index) and other._is_key_and_query(self) and self.less == 0
        return _Index("offset" if is_offset else "unknown", self.table)

    def __abs__(self) -> "_Index":
        is_offset = self.name == "offset" and self.less == 0
        return _Index("distance" if is_offset else "unknown", self.table)

    def __floordiv__(self, other: Any) -> "_Index":
        return _Index("unknown")

    def __le__(self, other: Any) -> Rule:
        if self.name == "distance" and isinstance(other, int):
            return Rule(other + self.less, other + self.less, positions=self.table)
        if self._is_key_and_query(other):
            return Rule(after=-other.less, positions=self.table)
        return Rule(is_known=False)

    def __gt__(self, other: Any) -> Rule:
        if self._is_key_and_query(other):
            return Rule(before=other.less - 1, positions=self.table)
        return Rule(is_known=False)

    def __ge__(self, other: Any) -> Rule:
        is_zero = isinstance(other, int) and other == 0
        return Rule(
            is_known=is_zero and self.name == "query" and self.less == 0 and self.table is None
        )

    def __eq__(self, other: Any) -> Rule:  # type: ignore[override]
        is_known = isinstance(other, _Index) and other._is_key_and_query(self) and self.less == 0
        return Rule(sequences=self.table, is_known=is_known and self.table is not None)


def _symbolically(mask_function: Callable[..., Any]) -> Rule | None:
    try:
        rule = mask_function(_Index("row"), _Index("head"), _Index("query"), _Index("key"))
    except (AttributeError, TypeError, ValueError):  # it did something else with an index
        return None
    if not isinstance(rule, Rule) or not rule.is_known:
        return None
    sees_itself = (rule.before or 0) >= 0 and (rule.after or 0) >= 0
    is_band = rule.before is None or rule.after is not None
    has_sequences = rule.positions is None or rule.sequences is not None
    return rule if sees_itself and is_band and has_sequences else None


class _Queries(Tensor):
    """Real indices, which notice a union of rules by the empty one that it starts from."""

    is_in_union: bool

    def new_zeros(self, *arguments: Any, **keywords: Any) -> Tensor:
        self.is_in_union = True
        return torch.zeros(*arguments, **keywords, device=self.device)

    def new_ones(self, *arguments: Any, **keywords: Any) -> Tensor:
        return torch.ones(*arguments, **keywords, device=self.device)


def _of_packed_batch(arguments: dict[str, Any], is_two_sided: bool) -> Rule | None:
    """A sequence starts at each token that does not see the one before it."""
    batch, device, window = (
        arguments["batch_size"],
        arguments["device"],
        arguments.get("local_size"),
    )
    rows = torch.arange(batch, device=device)[:, None]
    keys = torch.arange(arguments["q_length"] - 1, device=device)[None]
    queries = (keys + 1).as_subclass(_Queries)
    queries.is_in_union = False
    with torch._C.DisableTorchFunctionSubclass():
        continues = arguments["mask_function"](rows, rows.new_zeros(()), queries, keys)
        sequences = functional.pad(~continues.expand(batch, -1), (1, 0)).cumsum(1)
    if queries.is_in_union:
        return None
    if is_two_sided:
        return Rule(window, window, sequences)
    return Rule(None if window is None else window - 1, 0, sequences)


def read(arguments: dict[str, Any]) -> Rule | None:
    """Takes the arguments of `sdpa_mask`."""
    if arguments.get("use_vmap"):  # the caller laid a function of their own over the rule
        return None
    if torch.compiler.is_compiling():
        # Here a symbol cannot index a tensor, as the rules of chunks and of packed batches need.
        chunk = getattr(arguments["config"], "attention_chunk_size", None)
        if chunk is not None and chunk == arguments.get("local_size"):
            return None
        is_two_sided = "allow_is_bidirectional_skip" in arguments
        may_be_packed = (
            arguments.get("attention_mask") is None
            and not arguments.get("allow_is_causal_skip")
            and not arguments.get("allow_is_bidirectional_skip")
            and arguments["q_length"] == arguments["kv_length"]
            and arguments["mask_function"].__code__.co_name == "and_mask"
        )
        if may_be_packed:
            return _of_packed_batch(arguments, is_two_sided)
    return _symbolically(arguments["mask_function"])
