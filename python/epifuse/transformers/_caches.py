"""transformers' caches, as memory into which `attention_block` writes its keys and values.

A cache stays transformers' own object, and nothing is added to it. Where stock would copy a
DynamicLayer's tensor to append to it, ours is the start of a longer buffer, and grows in place.
It does so only while no other tensor shares that buffer, so no earlier reader sees a change.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache, StaticLayer

from ..torch._eager import private
from ._guard import Stock, is_dense

_GROWING = (DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_UPDATES = Stock(*((kind, "update") for kind in (cache_utils.Cache, *_GROWING, StaticLayer)))

# A buffer has room for this many more tokens, and for this share more. So a token is copied eight
# times on average, however long the text gets.
_SPARE_TOKENS, _SPARE_SHARE = 64, 8

_use_count = private("_C._storage_Use_Count")
_alias = private("_C._dynamo.guards._reinterpret_tensor", torch.as_strided)  # quicker than a view
# The address and the strides of each of our buffers. A move to shared memory changes the address.
_buffers: weakref.WeakKeyDictionary[Any, tuple[int, tuple[int, ...]]] = weakref.WeakKeyDictionary()


class Heads(NamedTuple):
    """Stands for q, k or v, which only the block will see."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device


def is_known(cache: Any) -> bool:
    return type(cache) is DynamicCache or type(cache) is StaticCache


def _has_stock_update(cache: Any) -> bool:
    is_inherited = type(cache).update is cache_utils.Cache.update and "update" not in cache.__dict__
    return is_inherited and _UPDATES.is_intact()


def counts_on_device(cache: StaticCache) -> bool:
    """Whether a graph may update this cache: that changes nothing but the contents of tensors."""
    return (
        not cache.offloading
        and _has_stock_update(cache)
        and all(
            type(layer) is StaticLayer and layer.is_initialized and "update" not in layer.__dict__
            for layer in cache.layers
        )
    )


def is_empty(cache: Any, index: Any) -> bool:
    """Whether the cache would give back just the keys and values that it is given."""
    if type(cache) is not DynamicCache:
        return False
    if index < len(cache.layers):
        layer = cache.layers[index]
        if type(layer) not in _GROWING or layer.is_initialized or "update" in layer.__dict__:
            return False
    elif cache.layer_class_to_replicate is not DynamicLayer:
        return False
    return _has_stock_update(cache)


def _length(layer: Any, new: Heads) -> int | None:
    """That of the layer's tensors, if they are like the new keys in everything else."""
    keys, values = layer.keys, layer.values
    if not (is_dense(keys) and is_dense(values) and keys.dtype is values.dtype is new.dtype):
        return None
    shape, (batch, heads, _, size) = keys.shape, new.shape
    if len(shape) != 4 or not (batch, heads, shape[2], size) == shape == values.shape:
        return None
    return shape[2] if keys.device == values.device == new.device else None


def _count_users(storage: Any) -> int:
    return _use_count(storage._cdata) if _use_count else 0


def _count_of_one_user() -> int:
    tensor = torch.empty(1, device="cpu")
    return _count_users(tensor.untyped_storage()) if _use_count else -1


_ONE_USER = _count_of_one_user()


def _grow_in_place(layer: Any, name: str, shape: tuple[int, ...]) -> bool:
    """The longer tensor takes the old one's place, which frees that unless somebody holds it."""
    old = getattr(layer, name)
    storage, strides = old.untyped_storage(), old.stride()
    if (
        _buffers.get(storage) != (old.data_ptr(), strides)
        or shape[2] * strides[2] > strides[1]
        or old.is_inference() != torch.is_inference_mode_enabled()
    ):
        return False
    setattr(layer, name, _alias(old, shape, strides, 0))
    del old
    return _count_users(storage) == _ONE_USER


def _grow(layer: Any, name: str, length: int, shape: tuple[int, ...]) -> Tensor:
    """Gives the layer's keys or values this shape, and keeps the first `length` of them."""
    if not _grow_in_place(layer, name, shape):
        old, (batch, heads, total, size) = getattr(layer, name)[:, :, :length], shape
        buffer = old.new_zeros(batch, heads, total + total // _SPARE_SHARE + _SPARE_TOKENS, size)
        buffer[:, :, :length] = old
        _buffers[buffer.untyped_storage()] = buffer.data_ptr(), buffer.stride()
        setattr(layer, name, _alias(buffer, shape, buffer.stride(), 0))
    grown: Tensor = getattr(layer, name)
    return grown


class Place(NamedTuple):
    """Where the new keys and values go, in one layer of a cache."""

    layer: Any
    new: Heads
    keys: int  # how many attention will see

    def open(
        self, arange: Callable[[int, int, torch.device], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Makes room for the new tokens. Returns the `cache` of `attention_block`."""
        layer, ((batch, heads, tokens, size), dtype, device), keys = self
        if type(layer) is DynamicLayer:
            length, shape = keys - tokens, (batch, heads, keys, size)
            return (
                _grow(layer, "keys", length, shape),
                _grow(layer, "values", length, shape),
                arange(length, keys, device),
            )
        if not layer.is_initialized:
            nothing = torch.empty(batch, heads, 0, size, dtype=dtype, device=device)
            layer.lazy_initialization(nothing, nothing)
        first = layer.cumulative_length
        positions = first if tokens == 1 else first + arange(0, tokens, device)
        return layer.keys, layer.values, positions

    def close(self, count: Callable[[Tensor, int], None]) -> None:
        """Counts them in, once the block has read its positions."""
        if type(self.layer) is StaticLayer:
            count(self.layer.cumulative_length, self.new.shape[2])


def _capacity(layer: Any, new: Heads) -> int | None:
    """That of a StaticLayer. It counts on its device, so only on the CPU do we look at that.

    A cache that is too short is left to stock, for the sake of its error.
    """
    count, capacity = layer.cumulative_length, layer.max_cache_len
    if not is_dense(count) or (count.is_cpu and not 0 <= count.tolist() <= capacity - new.shape[2]):
        return None
    if layer.is_initialized and not (
        _length(layer, new) == capacity and layer.keys.stride(3) == layer.values.stride(3) == 1
    ):
        return None
    return int(capacity)


def place_among(layers: list[Any], index: Any, new: Heads) -> Place | None:
    """For the layers of a cache that has passed `place_in`."""
    if index >= len(layers):
        return None
    layer, keys = layers[index], None
    if "update" in layer.__dict__:
        return None
    if type(layer) is StaticLayer:
        keys = _capacity(layer, new)
    elif type(layer) is DynamicLayer and layer.is_initialized:
        length = _length(layer, new)
        keys = None if length is None else length + new.shape[2]
    return None if keys is None else Place(layer, new, keys)


def place_in(cache: Any, index: Any, new: Heads) -> Place | None:
    """None unless the cache's `update` would only store these keys, and return all it has."""
    is_stock = not cache.offloading and _has_stock_update(cache)
    return place_among(cache.layers, index, new) if is_stock else None
