"""What the README and docs/ refer to must exist: commands, options, links, files and names."""

import functools
import itertools
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import epifuse
from manual import PAGES, ROOT, blocks, prose

pytestmark = pytest.mark.skipif(not (ROOT / "src").exists(), reason="needs the whole checkout")

FOLDERS = ("bench", "cmake", "examples", "include", "python", "src", "tests", "tools", ".ci")


@functools.cache
def files():
    """The text of each file but the pages, by its path from the root."""
    paths = [ROOT / name for name in ("CMakeLists.txt", "Makefile", "pyproject.toml")]
    paths += [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    return {
        str(path.relative_to(ROOT)): path.read_text()
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    }


def text_under(prefix):
    """The tests of the docs repeat names from them, which proves nothing."""
    chosen = [path for path in files() if path.startswith(prefix) and "test_docs" not in path]
    return "\n".join(files()[path] for path in chosen)


# ---- Commands

# Those that install or build take minutes, so other tests run them, with paths of their own.
RUN_BY = {
    r"pip install (--[\w-]+ )*(\.|git\+file:\S+|epifuse-\S+\.tar\.gz)$": "test_installs_and_runs",
    r"cmake (-B|--build|--install) build": "test_find_package",
    r"export PKG_CONFIG_PATH=|cc main\.c .*pkg-config": "test_pkg_config",
    r"pip install cuda-toolkit\[|export CUDA_HOME=": "install_nvcc",  # a step of .ci/run
}


def commands(code):
    lines = code.replace("\\\n", " ").splitlines()
    return filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines))


def check_options(words, source):
    for option in re.findall(r"(?<!\S)--[\w-]+", " ".join(words)):
        assert f'"{option}"' in source, f"there is no {option}"


def check_make(words):
    makefile = files()["Makefile"]
    for word in words:
        name, assigns, value = word.partition("=")
        assert (f"$({name})" if assigns else f"\n{name}:") in makefile, f"make has no {name}"
        if name == "ARGS" and "bench" in words:
            check_options(shlex.split(value), text_under("bench/"))


def check_python(words):
    program, *options = words[1:] if words[0] == "-m" else words
    path = program if program.endswith(".py") else program.replace(".", "/")
    source = text_under(path) or text_under(f"python/{path}/__main__.py")
    assert source, f"there is no {program}"
    check_options(options, source)


def check_c_tests(words):
    """One case on the CPU is quick enough to run."""
    check_options(words, text_under("tests/support/"))
    if words[0] == "cpu" and "--case" in words:
        program = Path(epifuse.__file__).parents[2] / "tests/epifuse_tests"
        subprocess.run([program, *words], check=True)


def check_command(line):
    words = list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, shlex.split(line)))
    for pattern, runner in RUN_BY.items():
        if re.match(pattern, " ".join(words)):
            assert re.search(rf"\b{runner}\(", text_under("tests/packaging") + text_under(".ci"))
            return
    program, *rest = words
    if program == "make":
        check_make(rest)
    elif program == "python":
        check_python(rest)
    elif program == "torchrun":
        check_python(list(itertools.dropwhile(lambda word: not word.endswith(".py"), rest)))
    elif program == "compute-sanitizer":
        check_command(shlex.join(rest[2:]))
    elif program == "build/tests/epifuse_tests":
        check_c_tests(rest)
    elif program == "build/address/tests/epifuse_fuzzer":
        assert "tests/epifuse_fuzzer" in files()["tools/sanitize"]
    else:
        pytest.fail(f"no rule covers: {line}")


@pytest.mark.parametrize("block", blocks("sh"), ids=str)
def test_commands(block):
    for line in commands(block.code):
        check_command(line)


@pytest.mark.parametrize("block", blocks("cmake"), ids=str)
def test_cmake(block):
    """test_find_package builds this project."""
    project = files()["tests/packaging/consumer/CMakeLists.txt"]
    project = project.replace("with_${library}", "program").replace("${library}", "epifuse")
    assert [line for line in commands(block.code) if line not in project] == []


# ---- Other blocks


@pytest.mark.parametrize("block", blocks("excerpt"), ids=str)
def test_excerpt(block):
    """A block that follows a link to a file and a colon quotes that file."""
    assert " ".join(block.code.split()) in " ".join(block.source.read_text().split())


@pytest.mark.parametrize("block", blocks("indented"), ids=str)
def test_only_formulas_and_folders_are_indented(block):
    """Code and commands are fenced and name their language, so that they are run."""
    if not all((ROOT / line.split()[0]).exists() for line in block.code.splitlines()):
        assert re.search(r" [=·] ", block.code)
        assert not re.search(r";$|\bef[_.]|epifuse|^import |^make ", block.code, re.MULTILINE)


# ---- Links and names


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_files_in_the_prose(page):
    """Any tail of a path will do."""
    paths = "\n".join(f"/{path}" for path in files()) + "\n"
    named = re.findall(r"`([\w/]+\.(?:c|h|cu|cuh|py|pyi|cmake))`", prose(PAGES[page]))
    assert [name for name in named if f"/{name}\n" not in paths] == []


def test_names():
    name = re.compile(r"(?:\b|(?<=-D))(?:ef|EF|EPIFUSE)_\w+\b(?!\*)")
    known = set(name.findall(text_under("")))
    unknown = {page: set(name.findall(path.read_text())) - known for page, path in PAGES.items()}
    assert {page: names for page, names in unknown.items() if names} == {}


def test_make_in_the_prose():
    for path in PAGES.values():
        for line in re.findall(r"`(make(?: [^`]*)?)`", prose(path)):
            check_command(line)
