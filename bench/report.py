"""Results as text."""

from collections.abc import Sequence

from .ceilings import Ceilings
from .measure import OURS, Result, Verdict
from .overheads import Overhead

HEADER = (
    f"{'row':<48}{'ms':>9}  {'best peer':<12}{'ratio':>6}  {'ceiling':<11}{'error, peer':<13}mark"
)


def format_ceilings(ceilings: Ceilings) -> str:
    return (
        f"ceilings: copy {ceilings.bytes_per_second / 1e9:,.0f} GB/s, "
        f"the fastest product {ceilings.flops_per_second / 1e9:,.0f} GFLOP/s"
    )


def format_outcome(met: bool | None) -> str:
    return "not judged" if met is None else "met" if met else "MISSED"


def _format_verdict(verdict: Verdict) -> str:
    mark = f"{verdict.mark:.3g}" + ("" if verdict.over == "best" else f" over {verdict.over}")
    if verdict.memory:
        unit = "MiB" if verdict.over == "MiB" else f"of {verdict.over}'s"
        mark = f"memory {verdict.mark:g} {unit}"
    if verdict.over == "TFLOP/s":
        mark = f"{verdict.mark:g} TFLOP/s"
    if verdict.ratio is None:
        return f"{mark}: {format_outcome(None)}"
    ratio = "" if verdict.over == "best" else f" ({verdict.ratio:.2f})"
    without = f" without {', '.join(verdict.without)}" if verdict.without else ""
    return f"{mark}: {format_outcome(verdict.met)}{ratio}{without}"


def format_result(result: Result) -> str:
    details = [f"{name} FAILED: {why}" for name, why in result.failures.items()]
    if result.kernels:
        kernels = " ".join(result.kernels)
        saved = f" + {result.saved_size / 2**20:.1f} saved" if result.saved_size else ""
        buffers = f"{result.workspace_size / 2**20:.1f} MiB{saved}"
        details.insert(0, f"{result.path}, {buffers}: {kernels}")
    if any(size >= 2**20 for size in result.peak_bytes.values()):
        peaks = (f"{name} {size / 2**20:,.0f}" for name, size in result.peak_bytes.items())
        details.insert(0, f"peak MiB: {', '.join(peaks)}")
    line = f"{result.name + ' ':<48}"
    if OURS in result.seconds:
        peer = result.best_peer
        ratio = f"{result.ratio:.2f}" if result.ratio else "-"
        share = f"{result.share_of_ceiling:.0%} {result.ceiling}" if result.ceiling else "-"
        errors = ", ".join(f"{result.errors[name]:.1f}" for name in (OURS, peer) if name)
        line += f"{result.seconds[OURS] * 1e3:>9.4f}  {peer or '-':<12}{ratio:>6}  {share:<11}"
        line += f"{errors:<13}{'; '.join(map(_format_verdict, result.verdicts))}"
        times = [f"{name} {s * 1e3:.4f}" for name, s in result.seconds.items() if name != OURS]
        if times:
            details.insert(0, ", ".join(times))
    return "\n    ".join([line.rstrip(), *details])


def format_growth(small: Result, large: Result, work: int) -> str:
    if OURS not in small.seconds or OURS not in large.seconds:
        return "    growth: not judged"
    before, after = ((each.workspace_size + each.saved_size) / 2**20 for each in (small, large))
    time = large.seconds[OURS] / small.seconds[OURS]
    return (
        f"    {work} times the work: {time:.1f} times the time, {before:,.1f} to {after:,.1f} MiB"
    )


def format_overhead(overhead: Overhead) -> str:
    line = f"{overhead.name:<48}{overhead.seconds * 1e6:>9.2f} us"
    if overhead.limit is None:
        return line
    outcome = format_outcome(overhead.seconds < overhead.limit)
    return f"{line}  under {overhead.limit * 1e6:,.0f}: {outcome}"


def format_summary(results: Sequence[Result], overheads: Sequence[Overhead]) -> str:
    outcomes = [verdict.met for result in results for verdict in result.verdicts]
    outcomes += [each.seconds < each.limit for each in overheads if each.limit is not None]
    failed = sum(OURS in result.failures for result in results)
    return (
        f"marks: {outcomes.count(True)} met, {outcomes.count(False)} missed, "
        f"{outcomes.count(None)} not judged; {failed} rows failed"
    )
