"""Each module here has an operator's problems, their names in PROBLEMS, and its rows in any of the
sets that rows.py lists. A new one is found by itself."""

import importlib
import pkgutil
from collections.abc import Callable

from ..marks import Row
from ..problems import Problem

MODULES = [
    importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)
]

PROBLEMS: dict[str, Callable[[Row], Problem]] = {
    name: problem for module in MODULES for name, problem in module.PROBLEMS.items()
}
