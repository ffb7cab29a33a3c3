"""What `patch` returns."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from ._guard import LeftAlone

ABSENT = "the model has none"  # a reason that is not worth printing
_NO_MODEL = (
    "patch changes the model in place and returns a report: write patch(model), without `model =`"
)


def summary(reasons: Iterable[str | None], nothing: str) -> str:
    """What runs of a part, from why each of its places is left alone. None stands for fused."""
    counts = collections.Counter(reasons)
    total, fused = counts.total(), counts.pop(None, 0)
    why = "; ".join(map(str, counts))
    if not fused:
        raise LeftAlone(why or nothing)
    return f"fused in {fused} of {total} layers; {why}" if counts else "fused"


@dataclass(frozen=True)
class Report:
    """Each part, such as "attention" or "layer", is a key of one of the first two dictionaries."""

    model: str
    patched: dict[str, str] = field(default_factory=dict)  # with what was done
    left_alone: dict[str, str] = field(default_factory=dict)  # with the reason
    verified: dict[str, float] = field(default_factory=dict)  # relative differences from stock

    def __str__(self) -> str:
        lines = [f"epifuse in {self.model}"]
        lines += [f"  {part}: {what}" for part, what in self.patched.items()]
        reasons = ((part, why) for part, why in self.left_alone.items() if why != ABSENT)
        lines += [f"  {part}: left alone, as {why}" for part, why in reasons]
        lines += [f"  verified: {name} within {gap:.0e}" for name, gap in self.verified.items()]
        return "\n".join(lines)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Report has no attribute {name!r}; {_NO_MODEL}")

        def __call__(self, *_: object, **__: object) -> NoReturn:
            raise TypeError(_NO_MODEL)
