"""What the tests of packaging share."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = (ROOT / "include/epifuse.h").read_text()
VERSION = ".".join(re.findall(r"#define EF_VERSION_\w+ (\d+)", HEADER))


def run(*command, cwd=None, fails=False, **variables):
    """Returns all that the command printed. Keywords in capitals add to its environment."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert (result.returncode != 0) == fails, f"{command}\n{result.stdout}"
    return result.stdout


def run_lines(*lines, cwd, **variables):
    """Runs lines of the docs in one shell. test_docs_commands.py looks for them in these files."""
    return run("bash", "-euo", "pipefail", "-c", "\n".join(lines), cwd=cwd, **variables)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def nvcc_of(build):
    return Path(re.search(r"EPIFUSE_NVCC:\w+=(.*)", (build / "CMakeCache.txt").read_text())[1])


def hidden_nvccs():
    """For CMAKE_IGNORE_PATH: every folder in which the build would find one."""
    places = [*map(Path, os.get_exec_path()), *Path("/usr/local").glob("cuda*/bin")]
    return ";".join(str(place) for place in places if (place / "nvcc").exists())


def needed_libraries(binary):
    return set(re.findall(r"NEEDED +(\S+)", run("objdump", "-p", binary)))


def defined_symbols(binary, *options):
    listing = run("nm", "--extern-only", "--defined-only", *options, binary)
    return set(re.findall(r"^[0-9a-f]+ \w (\S+)$", listing, re.MULTILINE))
