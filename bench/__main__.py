"""The command line, and the settings that must be made before NumPy and PyTorch load."""

import argparse
import ctypes
import os
import sys
from pathlib import Path

import epifuse

DESCRIPTION = """Times epifuse beside the peers that are installed. Each result is first checked
against f64. A row shows our median time, the best peer's time over ours, our share of the ceiling
that bounds the row, our largest error and that peer's (1 is about one rounding), and the mark.
With "model" as the first argument, it times whole models instead, and with "example", the decoding
of examples/generate.c."""

SETS = {
    "marked": "the rows with marks, and the overheads",
    "extra": "odd shapes and other options",
    "all": "those two",
    "cards": "the kernels of GPUs other than Hopper",
    "drawn": "random layers of published models",
    "tenfold": "time and memory at ten times the size",
    "sweep": "softmax over many shapes, for bench.plot",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=DESCRIPTION)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: all that are present")
    add("--set", choices=SETS, default="marked", help="; ".join(map(": ".join, SETS.items())))
    add("--seed", type=int, default=0, help="of the drawn rows")
    add("--row", nargs="+", metavar="REGEX", help='as in "softmax.*30522" or "overheads"')
    add("--skip-row", nargs="+", default=[], metavar="REGEX")
    add("--peer", nargs="+", default=[], help="run these instead of each row's own")
    add("--skip-peer", nargs="+", default=[], metavar="PEER", help='as in "compile", the slow one')
    add("--seconds", type=float, help="to spend on each contender; default: 0.25, 0.08 on CUDA")
    add("--threads", type=int, help="default: the CPUs that the process may use")
    add("--jobs", type=int, help="processes that compile peers beforehand; default: CPUs - 1")
    add("--force-general", action="store_true", help="time the general path")
    add("--no-ceilings", action="store_true", help="do not measure the ceilings")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def prepare_process(threads: int) -> None:
    # These would override the kernels and block sizes that OpenBLAS picks for the processor.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    # One kernel is compiled at a time, so a pool of workers would only take time to start.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Keep freed memory in the heap, or each large result is timed together with its page faults.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        m_trim_threshold, m_mmap_max = -1, -4
        mallopt(m_trim_threshold, -1)
        mallopt(m_mmap_max, 0)


def main() -> int:
    if sys.argv[1:2] == ["model"]:
        from .model import command

        return command.main(sys.argv[2:])
    if sys.argv[1:2] == ["example"]:
        from . import example

        return example.main(sys.argv[2:])
    arguments = parse_arguments()
    processors = epifuse.info().devices["cpu"].processors
    arguments.threads = arguments.threads or processors
    arguments.jobs = arguments.jobs or min(processors - 1, 16)
    prepare_process(arguments.threads)
    from .run import run

    return run(arguments)


if __name__ == "__main__":
    sys.exit(main())
