"""The compiled extension, as the dynamic loader sees it."""

import re
import subprocess
from pathlib import Path

import epifuse


def test_libraries_are_sought_only_beside_the_package_and_in_the_toolkit():
    """An empty or relative entry would load cuBLASLt from the current directory."""
    headers = subprocess.check_output(["objdump", "-p", epifuse._native.__file__], text=True)
    (path,) = re.findall(r"R(?:UN)?PATH +(.*)", headers)
    for entry in path.split(":"):
        is_toolkit = entry.startswith("/") and any(Path(entry).glob("libcublasLt.so.*"))
        assert entry.startswith("$ORIGIN/") or is_toolkit
