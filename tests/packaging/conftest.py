"""Installs the library in every way that docs/install.md gives, and uses it from outside.

    python -m pytest tests/packaging --build FOLDER [--full]

FOLDER is a finished CMake build with CUDA. With ccache, the C is compiled only once more.
"""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

from commands import ROOT, nvcc_of, run, write_script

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


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=ROOT / "build", help="a finished CMake build")
    parser.addoption(
        "--full",
        action="store_true",
        help="take each route with and without nvcc, compile the kernels, and fetch PyPI's toolkit",
    )


@pytest.fixture(scope="session")
def build(request):
    return request.config.getoption("build").resolve()


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Each build is in build/ of a copy of the source, so ccache sees the same relative paths."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.delenv("EPIFUSE_CUDA", raising=False)
        patch.delenv("EPIFUSE_CUDA_ARCHITECTURES", raising=False)
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("temporary")))
        patch.setenv("SKBUILD_BUILD_DIR", "build")
        patch.setenv("CC", os.environ.get("CC", "cc"))  # pip would choose another name for it
        patch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
        if shutil.which("ccache"):
            patch.setenv("CMAKE_C_COMPILER_LAUNCHER", "ccache")
            patch.setenv("CCACHE_DIR", run("ccache", "--get-config", "cache_dir").strip())
            patch.setenv("CCACHE_BASEDIR", str(tmp_path_factory.getbasetemp()))
        yield


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A repository whose one commit is the checkout as it stands, edits included."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", folder)
    git = ["git", "--git-dir", folder / ".git", "--work-tree", ROOT]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--no-verify", "-m", "Test")
    run("git", "-C", folder, "reset", "--hard")
    return folder


@pytest.fixture
def checkout(repository, tmp_path):
    return shutil.copytree(repository, tmp_path / "epifuse")


@pytest.fixture(scope="session")
def with_nvcc(build, tmp_path_factory, request):
    """The environment of a machine with a good toolkit."""
    if request.config.getoption("full"):
        return {"CUDACXX": nvcc_of(build)}
    replay = REPLAY.format(nvcc=nvcc_of(build), build=build)
    return {"CUDACXX": write_script(tmp_path_factory.mktemp("replay") / "nvcc", replay)}


@pytest.fixture
def python(tmp_path, monkeypatch):
    """That of an empty environment, which is activated. Its pip is ours, which saves a copy."""
    venv.create(tmp_path / "environment", symlinks=True)
    python = tmp_path / "environment/bin/python"
    write_script(python.with_name("pip"), f'exec {sys.executable} -m pip --python {python} "$@"')
    monkeypatch.setenv("PATH", str(python.parent), prepend=os.pathsep)
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    return python


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """machine(driver) is the environment of one with that driver, as driver.c takes it, or none."""
    present, absent = tmp_path_factory.mktemp("driver"), tmp_path_factory.mktemp("no-driver")
    run("cc", "-shared", "-fPIC", "-o", present / "libcuda.so.1", ROOT / "tests/packaging/driver.c")
    (absent / "libcuda.so.1").touch()  # hides any real one

    def machine(driver):
        return {"LD_LIBRARY_PATH": present if driver else absent, "STAND_IN_DRIVER": driver or ""}

    return machine
