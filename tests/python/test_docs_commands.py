"""Each line of a shell block in the README and docs/ is run: here, or by another step of CI."""

import ast
import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import epifuse
from manual import ROOT, blocks, lines_of

pytestmark = pytest.mark.skipif(not (ROOT / "src").exists(), reason="needs the whole checkout")

BUILD = Path(epifuse.__file__).parents[2]

# A line, the script that runs it, and what it is there.
IN_SCRIPTS = {
    "make test": (".ci/run", "make test CMAKE_FLAGS="),
    "EPIFUSE_FUZZER_VERBOSE=1 build/address/tests/epifuse_fuzzer build/address/tests/crash-*": (
        "tools/sanitize",
        'EPIFUSE_FUZZER_VERBOSE=1 "$tests/epifuse_fuzzer" "$tests/corpus/0"',
    ),
}


@functools.cache
def lines_of_packaging():
    """The lines that install or build are spelled out in those tests."""
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("tests/packaging/test_*.py"))
    return {node.value for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant}


def run(line):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-c", line.replace("build/", f"{BUILD}/")],
        cwd=ROOT,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def check_c_tests(line):
    """The whole suite is CTest's to run, so this is a share of it."""
    if not (BUILD / "tests/epifuse_tests").exists():
        pytest.skip("needs the C tests, which a wheel does not have")
    if line.startswith("compute-sanitizer") and not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    if "TARGET" in line:
        program, synopsis = line.split(maxsplit=1)
        assert run(program).stdout.splitlines()[0].endswith(synopsis)
        return
    line = line.replace("softsign", "hardswish")  # the one that a reader would add
    is_whole = re.search(r"(cpu|--quick)$", line)
    result = run(f"{line} --shard 1/40" if is_whole else line)
    if result.returncode == 77:
        pytest.skip(result.stdout)
    assert result.returncode == 0, result.stdout
    assert re.search(r"^[1-9]\d* passed, 0 failed", result.stdout, re.MULTILINE)


def check_training(line):
    result = run(line)
    assert result.returncode == 0, result.stdout
    first, *_, last = map(float, re.findall(r"loss +(\S+)", result.stdout))
    assert last < first / 5


@pytest.mark.parametrize("line", sorted({line for each in blocks("sh") for line in lines_of(each)}))
def test_line(line, request):
    if line in lines_of_packaging():
        return
    if line in IN_SCRIPTS:
        script, there = IN_SCRIPTS[line]
        assert there in (ROOT / script).read_text()
        return
    if " cuda" in line:
        request.getfixturevalue("cuda")
    if "build/tests/epifuse_tests" in line:
        check_c_tests(line)
    elif line.startswith("torchrun"):
        check_training(line)
    else:
        pytest.fail(f"nothing runs: {line}")
