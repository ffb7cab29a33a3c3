"""A C program outside the tree, against the installed libraries and against the source."""

import re
import shutil
import sys

import pytest

from commands import (
    HEADER,
    ROOT,
    VERSION,
    defined_symbols,
    needed_libraries,
    run,
    run_lines,
)

CONSUMER = ROOT / "tests/packaging/consumer"
SONAME = f"libepifuse.so.{VERSION.split('.')[0]}"


@pytest.fixture(scope="module")
def libraries(repository, with_nvcc, tmp_path_factory):
    """The library folder of a tree that was installed in a home folder, which has since moved."""
    folder = tmp_path_factory.mktemp("installed")
    source = shutil.copytree(repository, folder / "epifuse")
    run_lines(
        "cmake -B build -DEPIFUSE_TESTS=OFF",
        'cmake --build build -j "$(nproc)"',
        "cmake --install build --prefix ~/.local",
        cwd=source,
        HOME=folder / "before",
        **with_nvcc,
    )
    assert any(source.glob("build/kernels/*.fatbin"))
    shutil.rmtree(source)
    (archive,) = (folder / "before").rename(folder / "after").rglob("libepifuse.a")
    return archive.parent


def check_program(program, shared, **variables):
    assert run(program, **variables) == f"{VERSION}: 0.5 0.5\n"
    assert (SONAME in needed_libraries(program)) == shared


def check_cmake_project(folder, *options):
    run("cmake", "-S", CONSUMER, "-B", folder, "-G", "Unix Makefiles", *options)
    run("cmake", "--build", folder)
    check_program(folder / "with_epifuse", shared=True)
    check_program(folder / "with_static", shared=False)


def test_only_the_interface_is_global(libraries):
    interface = set(re.findall(r"^EF_API [^(]*\b(ef_\w+)\(", HEADER, re.MULTILINE))
    assert defined_symbols(libraries / "libepifuse.a") == interface
    assert defined_symbols(libraries / f"libepifuse.so.{VERSION}", "--dynamic") == interface


def test_no_file_names_the_checkout(libraries):
    source = libraries.parents[2] / "epifuse"
    for path in [*libraries.glob("cmake/epifuse/*"), libraries / "pkgconfig/epifuse.pc"]:
        assert str(source) not in path.read_text()


def test_find_package(libraries, tmp_path):
    (header,) = libraries.parents[1].rglob("epifuse.h")
    check_cmake_project(tmp_path, f"-DCMAKE_PREFIX_PATH={header.parents[1]}")


@pytest.mark.parametrize(
    "line",
    [
        "cc main.c $(pkg-config --cflags --libs epifuse) -Wl,-rpath,$HOME/.local/lib",
        "cc main.c $(pkg-config --cflags --libs --static epifuse"
        " | sed s/-lepifuse/-l:libepifuse.a/)",
    ],
    ids=["shared", "static"],
)
def test_pkg_config(libraries, tmp_path, line):
    shutil.copy(CONSUMER / "main.c", tmp_path)
    version = run_lines(
        "export PKG_CONFIG_PATH=~/.local/lib/pkgconfig",
        line,
        "pkg-config --modversion epifuse",
        cwd=tmp_path,
        HOME=libraries.parents[1],
    )
    assert version == f"{VERSION}\n"
    check_program(tmp_path / "a.out", shared="--static" not in line)


def test_add_subdirectory(checkout, tmp_path):
    check_cmake_project(tmp_path / "consumer", f"-DSOURCE={checkout}", "-DEPIFUSE_CUDA=OFF")
    # Nothing of ours joins the project's own installation.
    run("cmake", "--install", tmp_path / "consumer", "--prefix", tmp_path / "installed")
    assert not (tmp_path / "installed").exists()


def test_make_run(checkout):
    """With this BUILD, ccache knows the paths."""
    report = run_lines("make run", cwd=checkout, BUILD=".", TEXT="--steps 10 LICENSE")
    assert re.search(r"100% +10 ", report)

    # A text that is too short ends the example at once, and only if it was read.
    for name in ["a b.txt", 'it\'s "é" $(x) $y `z`; #*\\.txt', "$(open"]:
        (checkout / name).write_text("Short.")
        assert "too short" in run(
            "make", "run", f"TEXT={name}", cwd=checkout, fails=True, BUILD="."
        )
    report = run("make", "run", "TEXT=--steps 1 LICENSE README.*", cwd=checkout, BUILD=".")
    size = sum((checkout / name).stat().st_size for name in ["LICENSE", "README.md"])
    assert f"from {size} bytes" in report


def test_make_generate(checkout):
    settings = {"BUILD": ".", "VENV": sys.prefix}
    line = 'make generate PROMPT="What is the capital of France?"'
    report = run_lines(line, cwd=checkout, **settings)
    assert "Paris" in report
    assert re.search(r"answer: \d+ tokens/s", report)
    folder = checkout / "it's $(no) model"
    folder.mkdir()
    command = ["make", "generate", "PROMPT=--$(error x)", f"MODEL={folder}"]
    assert f"cannot load {folder}" in run(*command, cwd=checkout, fails=True, **settings)


def test_quick_build_for_extending(checkout):
    """tools/sanitize compiles with the same definition."""
    run_lines(
        "cmake -B build -DEPIFUSE_CUDA=OFF -DCMAKE_BUILD_TYPE=None"
        ' -DCMAKE_C_FLAGS="-O1 -DEF_COMPACT"',
        cwd=checkout,
    )
    commands = (checkout / "build/compile_commands.json").read_text()
    assert " -DEF_COMPACT " in commands
    assert set(re.findall(r" -O\w", commands)) == {" -O1"}
