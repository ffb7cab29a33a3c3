"""Tells FlopCounterMode what the operators' descriptions count."""

import importlib.util
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from .._ops.description import Description
from ._operators import OPERATORS


def _count(operator: Any, *values: object, out_val: object = None, options: object = None) -> Any:
    return operator.schema.unpack(*values).flops()


def _register(counter: ModuleType) -> None:
    for operator in OPERATORS:
        if operator.description.flops is not Description.flops:
            packet = getattr(torch.ops.epifuse, operator.name)
            register = counter.register_flop_formula(packet, get_raw=True)
            register(partial(_count, operator))


_COUNTER = "torch.utils.flop_counter"


class _AfterImport:
    """A finder that only waits for the counter's module, which imports Triton and takes 0.1 s."""

    is_finding = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != _COUNTER or self.is_finding:
            return None
        self.is_finding = True
        spec: Any = importlib.util.find_spec(name)
        self.is_finding = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_formulas() -> None:
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER])
    else:
        sys.meta_path.insert(0, _AfterImport())
