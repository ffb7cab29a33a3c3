"""A checkout, a wheel, an sdist and a git URL, each into an empty environment."""

import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import numpy
import pytest

from commands import (
    VERSION,
    defined_symbols,
    hidden_nvccs,
    needed_libraries,
    run,
    run_lines,
    write_script,
)

ROUTES = {
    "checkout": "pip install .",
    "again": "EPIFUSE_CUDA=REQUIRED pip install --force-reinstall --no-deps --no-cache-dir .",
    "git": "pip install git+file:///path/to/epifuse",
    "sdist": "pip install epifuse-0.1.0.tar.gz",
    "wheel": "pip wheel epifuse-0.1.0.tar.gz && pip install *.whl",
}

# Without --full, each route and each kind of toolkit is taken once at least, here or in
# test_toolkit.py.
QUICK = [("wheel", "nvcc"), ("sdist", "no nvcc"), ("git", "old nvcc")]
QUICK += [("again", "nvcc")]
REST = [("wheel", "no nvcc"), ("sdist", "nvcc"), ("git", "nvcc"), ("git", "no nvcc")]
REST += [("checkout", "nvcc"), ("checkout", "no nvcc")]

REASONS = {"no nvcc": "no nvcc was found", "old nvcc": "is release 11.8, and 12.5 is needed"}

PROGRAM = """
import epifuse, numpy
x, weight = numpy.ones((2, 3), "float32"), numpy.ones((4, 3), "float32")
print(epifuse.linear_softmax(x, weight)[1].tolist())
"""


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        cases = QUICK + REST if metafunc.config.getoption("full") else QUICK
        metafunc.parametrize(("route", "toolkit"), cases)


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    return folder / f"epifuse-{VERSION}.tar.gz"


@pytest.fixture
def variables(toolkit, with_nvcc, machine, tmp_path):
    """The environment of a machine with that toolkit."""
    if toolkit == "old nvcc":
        nvcc = write_script(tmp_path / "nvcc", 'echo "release 11.8, V11.8.89"')
        return machine(None) | {"CUDACXX": nvcc}
    if toolkit == "no nvcc":
        hidden = f"-DCMAKE_IGNORE_PATH={hidden_nvccs()}"
        return machine(None) | {"CUDACXX": "", "CUDA_HOME": "", "CMAKE_ARGS": hidden}
    return with_nvcc | {"EPIFUSE_CUDA": "REQUIRED"}


def check_wheel(wheel, repository):
    assert wheel.name == f"epifuse-{VERSION}-cp310-abi3-linux_{platform.machine()}.whl"
    about = f"epifuse-{VERSION}.dist-info"
    expected = set(run("git", "ls-files", "epifuse", cwd=repository / "python").split())
    expected |= {f"{about}/{name}" for name in ["METADATA", "RECORD", "WHEEL", "licenses/LICENSE"]}
    expected |= {"epifuse/_native.abi3.so", "epifuse/epifuse.h"}
    with zipfile.ZipFile(wheel) as archive:
        assert set(archive.namelist()) == expected
        metadata = archive.read(f"{about}/METADATA").decode()
    assert "License-Expression: Apache-2.0" in metadata
    assert all("extra ==" in line for line in re.findall("Requires-Dist: .*", metadata))


def check_extension(extension):
    assert extension.stat().st_size < 30_000_000
    assert defined_symbols(extension, "--dynamic") == {"PyInit__native"}
    for library in needed_libraries(extension):
        assert re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", library)
    # The headers of glibc 2.38 and later rename strtol and its kin, so that they need 2.38.
    limit = 34 if int(platform.libc_ver()[1].split(".")[1]) < 38 else 38
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("objdump", "-p", extension)))) <= limit


def test_installs_and_runs(route, toolkit, variables, python, sdist, checkout, tmp_path):
    shutil.copy(sdist, tmp_path)
    line = ROUTES[route].replace("/path/to/epifuse", str(checkout))
    run_lines(line, cwd=checkout if line.endswith(" .") else tmp_path, **variables)
    if route == "wheel":
        check_wheel(*tmp_path.glob("*.whl"), checkout)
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
