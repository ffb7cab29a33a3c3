"""The sets of rows, each gathered from the lists of that name in the operators' modules."""

from .marks import Row
from .operators import MODULES


def _gather(name: str) -> list[Row]:
    return [row for module in MODULES for row in getattr(module, name, ())]


MARKED = _gather("MARKED")
# Neighbouring and odd shapes, and other epilogues: kernels must not be good at the marks alone.
EXTRA = _gather("EXTRA")
# What GPUs other than Hopper get. The marks are for an H100 that imitates sm_86.
CARDS = _gather("CARDS")
# Each larger row is judged against the one before it.
TENFOLD = _gather("TENFOLD")
SWEEP = _gather("SWEEP")
