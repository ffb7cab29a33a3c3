"""A layer's two blocks, from its halves and from its modules as they are now.

Everything is gathered and checked before the first block runs. Anything amiss raises `LeftAlone`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._ops.blocks import Fields, fields_of
from ..torch import Norm, Projection
from ..torch._blocks import Inference, run_attention, run_mlp
from . import _activations, _attention, _caches
from ._caches import Heads, Place
from ._deferred import Keywords
from ._devices import computing_dtype, why_no_product, why_sdpa
from ._guard import LeftAlone, is_dense
from ._halves import Frame, Halves, Inputs, Mixture, Mlp
from ._norm import norm_of
from ._passes import Pass
from ._projections import dropout_of, projection_of
from ._quantised import Packed
from ._trace import CONSTANTS

NOT_DENSE = "a layer's weights are quantised or distributed"


class NoProduct(LeftAlone):
    """PyTorch's products are better for this kind of call, whoever watches the layer."""


class _Part(NamedTuple):
    module: nn.Module
    projection: Projection


class _Modules:
    """Describes a layer's modules, given by number, for an input x."""

    def __init__(self, found: list[Any], x: Tensor) -> None:
        self.found, self.x = found, x
        self.dtype = computing_dtype(x.dtype, x.device)
        if x.dtype is not self.dtype and x.dtype is not torch.float32:
            raise LeftAlone("a layer mixes two 16-bit dtypes")

    def _check(self, weight: Tensor | None, dtype: torch.dtype) -> None:
        """Under autocast, a weight may also be f32."""
        if weight is None:
            return
        if not is_dense(weight):
            raise LeftAlone(NOT_DENSE)
        if weight.dtype is not dtype and computing_dtype(weight.dtype, weight.device) is not dtype:
            raise LeftAlone("a layer's weights have several dtypes")

    def projection(self, number: int) -> _Part:
        found = projection_of(self.found[number])
        if found is None:
            raise LeftAlone("a projection is quantised or hooked, or its adapter is no plain LoRA")
        if type(found.weight) is Packed:
            found.weight.use_in(self.dtype)
        else:
            self._check(found.weight, self.dtype)
        self._check(found.bias, self.dtype)
        a, b = found.lora_a, found.lora_b
        if a is not None and b is not None:
            if not (is_dense(a) and is_dense(b)):
                raise LeftAlone(NOT_DENSE)
            if not (a.dtype is b.dtype and a.dtype in (found.weight.dtype, torch.float32)):
                raise LeftAlone("a layer's weights have several dtypes")
        return _Part(self.found[number], found)

    def inputs(self, inputs: Inputs) -> list[_Part]:
        parts = [self.projection(number) for number in inputs.modules]
        weight = parts[0].projection.weight
        if reason := why_no_product(weight, self.x):
            raise NoProduct(reason)
        if inputs.sizes and weight.shape[0] != sum(inputs.sizes):
            raise LeftAlone("a joined projection has changed its size")
        return parts

    def norm(self, number: int | None, width: int, is_in_result: bool = False) -> Norm | None:
        if number is None:
            return None
        found = norm_of(self.found[number])
        if found is None or (found.weight is not None and found.weight.shape != (width,)):
            raise LeftAlone("a norm is hooked, or not of a form that we know")
        self._check(found.weight, self.dtype)
        if is_in_result and self.x.dtype is not torch.float32:
            is_autocast = found.centered and torch.is_autocast_enabled(self.x.device.type)
            if is_autocast or (found.weight is not None and found.weight.dtype is not self.x.dtype):
                raise LeftAlone("a norm widens the residual stream")
        return found

    def frame(self, frame: Frame) -> Keywords:
        dropout = 0.0 if frame.dropout is None else dropout_of(self.found[frame.dropout])
        if dropout is None:
            raise LeftAlone("a dropout is hooked or replaced")
        width = self.x.shape[2]
        return {
            "norm_before": self.norm(frame.before, width),
            "norm_branch": self.norm(frame.branch, width, True),
            "norm_after": self.norm(frame.after, width, True),
            "branch_dropout": dropout,
            "branch_scale": frame.scale,
        }


class _Block:
    """The fields of a block that no call changes."""

    def __init__(self, name: str, parts: dict[str, _Part], **rest: Any) -> None:
        # Conv1D's weight is a transposed view, which belongs to one step's graph.
        kinds = (nn.Parameter, Packed)
        kept = {key: each for key, (_, each) in parts.items() if type(each.weight) in kinds}
        self._others = {key: module for key, (module, _) in parts.items() if key not in kept}
        self._name, self._fields = name, fields_of(name, {**kept, **rest})
        packed = [key for key, each in kept.items() if type(each.weight) is Packed]
        self.makers = {f"{key}_weight": kept[key].weight.unpack for key in packed}
        self._inference: Inference | None = None

    def fields_for(self, x: Tensor) -> Fields:
        fields = {"x": x, **self._fields}
        for key, module in self._others.items():
            fields.update(fields_of(self._name, {key: projection_of(module)}))
        if self.makers:
            fields.update({name: make() for name, make in self.makers.items()}, makers=self.makers)
        return fields

    def infer(self, own: Fields) -> Tensor:
        """Runs without gradients. `own` is as for `Inference.run`."""
        if self._inference is None:
            others = {key: projection_of(module) for key, module in self._others.items()}
            inference = Inference(self._name, {**self._fields, **fields_of(self._name, others)})
            if others:  # a view would not follow its weight to new memory
                return inference.run(own)
            self._inference = inference
        return self._inference.run(own)


def _mlp_block(modules: _Modules, frame: Frame, mlp: Mlp) -> _Block:
    activation = _activations.name_of(modules.found[mlp.activation])
    if activation is None:
        raise LeftAlone("an activation has no kernel, or has hooks")
    *gate, up = modules.inputs(mlp.inputs)
    parts = {"up": up, "down": modules.projection(frame.output)}
    return _Block(
        "mlp_block",
        {"gate": gate[0], **parts} if gate else parts,
        **modules.frame(frame),
        activation=activation,
        joined=bool(mlp.inputs.sizes),
    )


class _MixtureHalf:
    """No block: it calls the layer's own modules as its code does, so their hooks run too."""

    def __init__(self, found: list[Any], frame: Frame, mixture: Mixture) -> None:
        def module(number: int | None) -> Any:
            return None if number is None else found[number]

        self._before, self._after = module(frame.before), module(frame.after)
        self._mixture, self._returns_pair = found[frame.output], mixture.returns_pair
        self._in_branch = [found[n] for n in (frame.dropout, frame.branch) if n is not None]
        self._scale = frame.scale

    def run(self, x: Tensor) -> Tensor:
        y: Tensor = self._mixture(x if self._before is None else self._before(x))
        if self._returns_pair:
            y, _ = y
        for module in self._in_branch:
            y = module(y)
        y = x + (y if self._scale == 1 else y * self._scale)
        return y if self._after is None else self._after(y)


class Blocks:
    """Holds for any batch of x's dtype, device and width, while the layer stays as it is."""

    def __init__(self, halves: Halves, found: list[Any], x: Tensor) -> None:
        first, attention, second, mlp, _ = self.halves = halves
        modules, size = _Modules(found, x), attention.head_dimension
        self.dtype, self.module = modules.dtype, found[attention.module]
        self.cache_index = attention.cache_index
        qkv = modules.inputs(attention.inputs)
        widths = attention.inputs.sizes or [each.projection.weight.shape[0] for each in qkv]
        if widths[1] != widths[2]:
            raise LeftAlone("a layer has more heads of keys than of values, or fewer")
        self.heads, self.key_heads = widths[0] // size, widths[1] // size
        self.attention = _Block(
            "attention_block",
            {
                **dict(zip(("q", "k", "v"), qkv, strict=False)),
                "output": modules.projection(first.output),
            },
            **modules.frame(first),
            head_dim=size,
            q_norm=modules.norm(attention.q_norm, size),
            k_norm=modules.norm(attention.k_norm, size),
        )
        self.mlp = (
            _MixtureHalf(found, second, mlp)
            if isinstance(mlp, Mixture)
            else _mlp_block(modules, second, mlp)
        )

    def place_in(self, cache: Any, x: Tensor) -> Place | None:
        """None with 4-bit weights: bitsandbytes multiplies a row without unpacking them."""
        if self.attention.makers or (isinstance(self.mlp, _Block) and self.mlp.makers):
            return None
        attention, (batch, tokens, _) = self.halves.attention, x.shape
        new = Heads((batch, self.key_heads, tokens, attention.head_dimension), self.dtype, x.device)
        return _caches.place_in(cache, self.cache_index, new)

    def keywords_for(
        self, x: Tensor, given: Keywords, rest: Keywords, place: Place | None
    ) -> Keywords:
        """The rest of the attention block's, from the layer's arguments and its unnamed ones."""
        attention, module = self.halves.attention, self.module
        (batch, tokens, _), device, size = x.shape, x.device, attention.head_dimension
        q = Heads((batch, self.heads, tokens, size), self.dtype, device)
        k = Heads(
            (batch, self.key_heads, tokens if place is None else place.keys, size),
            self.dtype,
            device,
        )
        function: Any = ALL_ATTENTION_FUNCTIONS.get_interface(
            attention.implementation, attention.default
        )
        stock = function.args[0] if getattr(function, "func", None) is _attention.attend else None
        keywords = {**(rest if attention.takes_rest else {}), **dict(attention.keywords)}
        options = None
        if stock and _attention.is_ours(stock, module) and keywords.get("position_bias") is None:
            mask = given.get("attention_mask")
            options = _attention.kernel_keywords(stock, module, q, k, k, mask, keywords)
        if options is None:
            raise LeftAlone(why_sdpa(device, x.dtype, size) or "a layer's attention is not fused")
        if place is not None and "query_starts" in options:
            raise LeftAlone("a packed batch has no rows that match those of a cache")
        if attention.rotation is not None:
            cos, sin = given["position_embeddings"]
            if not attention.rotation.takes(cos, sin, q):
                raise LeftAlone("the rotary tables are trained, or of a form that we do not know")
            cos, sin = attention.rotation.widened(cos), attention.rotation.widened(sin)
            options.update(cos=cos, sin=sin, interleaved=attention.rotation.interleaved)
        return options

    def run(self, x: Tensor, keywords: Keywords, cache: Any) -> Tensor:
        shape = x.shape
        is_joined = "query_starts" in keywords and shape[0] > 1  # then the rows go end to end
        if is_joined:
            x = x.flatten(0, 1)[None]
            for name in ("cos", "sin") if "cos" in keywords else ():
                keywords[name] = keywords[name].expand(shape[0], -1, -1).flatten(0, 1)[None]
        fields = self.attention.fields_for(x)
        fields.update(fields_of("attention_block", keywords))
        if cache is None:
            x = run_attention(fields, False)
        else:
            x, k, v = run_attention(fields, True)
            if is_joined:
                k, v = (each[0].unflatten(1, shape[:2]).transpose(0, 1) for each in (k, v))
            cache.update(k, v, self.cache_index)
        del fields  # which may hold unpacked weights
        if isinstance(self.mlp, _MixtureHalf):
            return self.mlp.run(x.view(shape) if is_joined else x)
        y = run_mlp(self.mlp.fields_for(x))
        return y.view(shape) if is_joined else y

    def likeness(self) -> tuple[Any, ...]:
        """Equal for two layers to which `keywords_for` gives the same, from the same arguments."""
        attention, module = self.halves.attention._replace(cache_index=None), self.module
        settings = {name: each for name, each in vars(module).items() if type(each) in CONSTANTS}
        settings.pop("layer_idx", None)
        owners = type(module), id(getattr(module, "config", None))
        return (*owners, *attention, self.heads, self.key_heads, self.halves.reserved, settings)

    def fields_in_cache(self, keywords: Keywords) -> Fields:
        """The result of `keywords_for` is the block's fields already, but for the name of one."""
        keywords.update(dtype=self.dtype, dropout=keywords.pop("dropout_p"))
        return {name: each for name, each in keywords.items() if each is not None}

    def run_in_cache(self, x: Tensor, fields: Fields, place: Place, shared: Pass) -> Tensor:
        fields = {"x": x, **fields}
        fields["key_cache"], fields["value_cache"], fields["positions"] = place.open(shared.arange)
        x = shared.run(self.attention.infer, fields)
        place.close(shared.count)
        if isinstance(self.mlp, _MixtureHalf):
            shared.result = self.mlp.run(x)
        else:
            shared.result = shared.run(self.mlp.infer, {"x": x, "dtype": self.dtype})
        return shared.result
