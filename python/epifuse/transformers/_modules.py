"""Opens a model that release 0.1 patched and pickled whole, as the stock model.

Such a pickle has each patched module as a call of `_restore` under this file's name, with the stock
class and a function of one of our parts. Only a pickle imports this file, and it does so before it
looks those functions up.
"""

from typing import Any

from . import _attention, _head, _mlp, _norm

for _part, _names in {
    _attention: ["backbone_methods"],
    _head: ["head_methods", "model_methods"],
    _mlp: ["gated_methods", "ungated_methods"],
    _norm: ["gemma_norm_methods", "norm_methods"],
}.items():
    vars(_part).update(dict.fromkeys(_names))


def _restore(stock: Any, methods: None) -> Any:
    def set_state(self: Any, state: dict[str, Any]) -> None:
        attention = state.pop("_epifuse_stock_attention", None)
        if attention and state["config"]._attn_implementation == "epifuse":
            state["config"]._attn_implementation = attention
        self.__class__ = stock
        self.__setstate__(state)

    return object.__new__(type(stock.__name__, (stock,), {"__setstate__": set_state}))
