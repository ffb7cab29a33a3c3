"""The current options, for code that torch.compile traces.

It cannot trace `_execution.current`. But it reads a module's attribute without tracing,
and reads it again before each run, so a graph is used only under the options that it holds.
"""

from types import ModuleType

import torch

from .._execution import current


class _GuardedOptions(ModuleType):
    # An exported program holds none, and runs under its caller's.
    text = property(lambda _: None if torch.compiler.is_exporting() else current().text)
    force_general = property(lambda _: current().force_general)
    max_workspace = property(lambda _: current().max_workspace)


guarded_options = _GuardedOptions("guarded_options")
