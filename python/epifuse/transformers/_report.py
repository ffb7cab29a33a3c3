"""What `patch` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

_NO_MODEL = (
    "patch changes the model in place and returns a report: write patch(model), without `model =`"
)


@dataclass(frozen=True)
class Report:
    """Each of "attention", "mlp", "loss" and "norm" is a key of one of the two dictionaries."""

    model: str
    patched: dict[str, str] = field(default_factory=dict)  # with what was done
    left_alone: dict[str, str] = field(default_factory=dict)  # with the reason
    verified: dict[str, float] = field(default_factory=dict)  # relative differences from stock

    def __str__(self) -> str:
        lines = [f"epifuse in {self.model}"]
        lines += [f"  {part}: {what}" for part, what in self.patched.items()]
        lines += [f"  {part}: left alone, as {why}" for part, why in self.left_alone.items()]
        lines += [f"  verified: {name} within {gap:.0e}" for name, gap in self.verified.items()]
        return "\n".join(lines)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a Report has no attribute {name!r}; {_NO_MODEL}")

        def __call__(self, *_: object, **__: object) -> NoReturn:
            raise TypeError(_NO_MODEL)
