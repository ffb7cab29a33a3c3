import collections
import functools

import pytest
import torch

import epifuse
from ranks import Ranks


@functools.cache
def why_no_cuda():
    reason = epifuse.info().why_no_cuda
    return reason or (None if torch.cuda.is_available() else "PyTorch sees no GPU")


@pytest.fixture
def cuda():
    if why_no_cuda():
        pytest.skip(f"needs CUDA: {why_no_cuda()}")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session")
def ranks():
    """ranks(function, *arguments) calls a module's function on each of two ranks."""
    processes = Ranks()
    yield processes
    processes.stop()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    """Says once, not for each test, why some were skipped."""
    skipped = terminalreporter.stats.get("skipped", [])
    for reason, count in collections.Counter(report.longrepr[2] for report in skipped).items():
        terminalreporter.write_line(f"{reason} ({count} tests)")
