"""The check that every contender passes before it is timed.

An error is measured per element, in units of u * magnitude. u is the unit roundoff of the output's
dtype. For a sum, the magnitude is |exact value| + the root of the summed squares of its terms. So
a result that was only rounded once scores under 1, and a sum that lost some terms scores hundreds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Expected:
    """Some rows of one output, in f64."""

    rows: Tensor | None  # indices along the second last axis; None for the whole output
    value: Tensor
    magnitude: Tensor
    terms: int  # in each sum
    rounded_to: torch.dtype | None = None  # the dtype of its terms, if it may have a wider one


class WrongResultError(Exception):
    pass


def sample_rows(count: int, device: torch.device) -> Tensor:
    """The first row, the last, and a random one from each of some equal stretches."""
    stretches = min(count, 256 if device.type == "cuda" else 32)
    rows = (torch.arange(stretches) + torch.rand(stretches, dtype=torch.float64)) * count
    rows = torch.cat([(rows / stretches).long(), torch.tensor([0, count - 1])])
    return rows.clamp(max=count - 1).to(device)


def product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """a @ b.mT, and the root of the summed squares of each element's terms."""
    spread = (a.float().square() @ b.float().square().mT).sqrt()
    return a.double() @ b.double().mT, spread.double()


def by_typical_size(exact: Tensor, stages: float, terms: int) -> Expected:
    """For an output whose typical size can stand for its terms', which so many stages rounded."""
    typical = torch.linalg.vector_norm(exact) / math.sqrt(exact.numel())
    rows = sample_rows(exact.shape[-2], exact.device) if exact.dim() > 1 else None
    sample = exact if rows is None else exact[..., rows, :]
    return Expected(rows, sample, sample.abs() + stages * typical, terms)


def largest_error(outputs: Sequence[Tensor], expected: Sequence[Expected], slack: float) -> float:
    """Raises WrongResultError beyond `slack` times what rounding can explain."""
    largest = 0.0
    for index, (output, exact) in enumerate(zip(outputs, expected, strict=True)):
        limits = torch.finfo(exact.rounded_to or output.dtype)
        sample = output.to_dense() if output.is_mkldnn else output
        sample = sample if exact.rows is None else sample[..., exact.rows, :]
        if sample.shape != exact.value.shape:
            raise WrongResultError(f"output {index} has shape {list(output.shape)}")
        unit = limits.eps / 2 * (exact.magnitude + limits.tiny)
        error = ((sample.double() - exact.value).abs() / unit).max().item()
        # Four roundings to the dtype, and f32 sums: sum |terms| <= sqrt(terms) * magnitude.
        allowed = 4 + 4 * math.sqrt(exact.terms) * torch.finfo(torch.float32).eps / limits.eps
        if not error <= slack * allowed:
            raise WrongResultError(
                f"output {index} is off by {error:.3g} units; {slack * allowed:.3g} are allowed"
            )
        largest = max(largest, error)
    return largest
