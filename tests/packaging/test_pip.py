"""A wheel, an sdist and a git URL, each into an empty environment."""

import os
import platform
import re
import sys
import venv
import zipfile
from pathlib import Path

import numpy
import pytest

from commands import VERSION, defined_symbols, needed_libraries, run, write_script

# Without --full, each route and each kind of toolkit is taken once.
QUICK = [("wheel", "nvcc"), ("sdist", "no nvcc"), ("git", "old nvcc")]
REST = [("wheel", "no nvcc"), ("sdist", "nvcc"), ("git", "nvcc"), ("git", "no nvcc")]

REASONS = {"no nvcc": "no nvcc was found", "old nvcc": "is release 11.8, and 12.5 is needed"}

# Stands in for nvcc, and hands back the kernels of a finished build instead of compiling them.
REPLAY = """
case "$*" in *" -MF "*) ;; *) exec "{nvcc}" "$@";; esac
while [ $# -gt 1 ]; do
    case $1 in -o) output=$2;; -MF) dependencies=$2;; esac
    shift
done
echo "$output: $1" > "$dependencies"
cp "{build}/kernels/${{output##*/}}" "$output"
"""

PROGRAM = """
import epifuse, numpy
x, weight = numpy.ones((2, 3), "float32"), numpy.ones((4, 3), "float32")
print(epifuse.linear_softmax(x, weight)[1].tolist())
"""


def pytest_generate_tests(metafunc):
    cases = QUICK + REST if metafunc.config.getoption("full") else QUICK
    metafunc.parametrize(("route", "toolkit"), cases)


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    return folder / f"epifuse-{VERSION}.tar.gz"


@pytest.fixture
def variables(toolkit, build, tmp_path, request):
    """The environment of a machine with that toolkit."""
    if toolkit == "old nvcc":
        return {"CUDACXX": write_script(tmp_path / "nvcc", 'echo "release 11.8, V11.8.89"')}
    if toolkit == "no nvcc":
        places = [*os.get_exec_path(), "/usr/local/bin", "/usr/local/cuda/bin"]
        hidden = ";".join(place for place in places if Path(place, "nvcc").exists())
        return {"CUDACXX": "", "CUDA_HOME": "", "CMAKE_ARGS": f"-DCMAKE_IGNORE_PATH={hidden}"}
    if request.config.getoption("full"):
        return {"EPIFUSE_CUDA": "REQUIRED"}
    nvcc = re.search(r"EPIFUSE_NVCC:\w+=(.*)", (build / "CMakeCache.txt").read_text())[1]
    replay = write_script(tmp_path / "nvcc", REPLAY.format(nvcc=nvcc, build=build))
    return {"EPIFUSE_CUDA": "REQUIRED", "CUDACXX": replay}


def check_wheel(wheel, repository):
    assert wheel.name == f"epifuse-{VERSION}-cp310-abi3-linux_{platform.machine()}.whl"
    about = f"epifuse-{VERSION}.dist-info"
    expected = set(run("git", "ls-files", "epifuse", cwd=repository / "python").split())
    expected |= {f"{about}/{name}" for name in ["METADATA", "RECORD", "WHEEL", "licenses/LICENSE"]}
    with zipfile.ZipFile(wheel) as archive:
        assert set(archive.namelist()) == expected | {"epifuse/_native.abi3.so"}
        metadata = archive.read(f"{about}/METADATA").decode()
    assert "License-Expression: Apache-2.0" in metadata
    assert all("extra ==" in line for line in re.findall("Requires-Dist: .*", metadata))


def check_extension(extension):
    assert extension.stat().st_size < 15_000_000
    assert defined_symbols(extension, "--dynamic") == {"PyInit__native"}
    for library in needed_libraries(extension):
        assert re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", library)
    # The headers of glibc 2.38 and later rename strtol and its kin, so that they need 2.38.
    limit = 34 if int(platform.libc_ver()[1].split(".")[1]) < 38 else 38
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-p", extension)))) <= limit


def test_installs_and_runs(route, toolkit, variables, sdist, repository, tmp_path):
    venv.create(tmp_path / "environment", symlinks=True)
    python = tmp_path / "environment/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--no-cache-dir"]

    package = f"git+file://{repository}" if route == "git" else sdist
    if route == "wheel":
        run(*pip, "wheel", "--wheel-dir", tmp_path, sdist, **variables)
        (package,) = tmp_path.glob("*.whl")
        check_wheel(package, repository)
    run(*pip, "install", package, **variables)
    (extension,) = (tmp_path / "environment").glob("lib/*/site-packages/epifuse/*.so")
    check_extension(extension)

    report = run(python, "-m", "epifuse", cwd=tmp_path)
    assert report.startswith(f"epifuse {VERSION}\ncpu: ")
    assert "torch: not installed" in report
    assert f"location: {extension.parent}" in report
    assert ("built without CUDA" in report) == (toolkit in REASONS)
    assert REASONS.get(toolkit, "") in report

    # Only now is there a NumPy to import.
    for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
        (extension.parents[1] / folder.name).symlink_to(folder)
    assert run(python, "-c", PROGRAM, cwd=tmp_path) == "[0.25, 0.25, 0.25, 0.25]\n"
