"""The compiled extension, as the dynamic loader sees it."""

import re
import subprocess

import epifuse


def test_libraries_are_sought_only_beside_the_package():
    """An empty or relative entry would load cuBLASLt from the current directory."""
    headers = subprocess.check_output(["objdump", "-p", epifuse._native.__file__], text=True)
    (path,) = re.findall(r"R(?:UN)?PATH +(.*)", headers)
    assert [entry for entry in path.split(":") if not entry.startswith("$ORIGIN/")] == []
