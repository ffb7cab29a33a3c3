"""What the README and docs/ refer to must exist: commands, options, links, files and names."""

import functools
import re
import shlex

import pytest

from manual import PAGES, ROOT, blocks, lines_of, prose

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


# ---- Commands. test_docs_commands.py runs those in blocks.


def check_options(words, source):
    for option in re.findall(r"(?<!\S)--[\w-]+", " ".join(words)):
        assert option == "--help" or f'"{option}"' in source, f"there is no {option}"


def check_make(words):
    makefile = files()["Makefile"]
    for word in words:
        name, assigns, value = word.partition("=")
        use = rf"\$\((value )?{name}\)" if assigns else f"\n{name}:"
        assert re.search(use, makefile), f"make has no {name}"
        if name == "ARGS" and "bench" in words:
            check_options(shlex.split(value), text_under("bench/"))


def check_python(words):
    program, *options = words[1:] if words[0] == "-m" else words
    path = program if program.endswith(".py") else program.replace(".", "/")
    source = text_under(path) or text_under(f"python/{path}/__main__.py")
    assert source, f"there is no {program}"
    check_options(options, source)


def test_options_of_commands_for_a_gpu():
    """Without one they are not run."""
    lines = "\n".join(line for block in blocks("sh") for line in lines_of(block) if " cuda" in line)
    for options in re.findall(r"epifuse_tests (.*)", lines):
        check_options(options.split(), text_under("tests/support/"))
    for example in re.findall(r"examples/.*", lines):
        check_python(example.split())


@pytest.mark.parametrize("block", blocks("cmake"), ids=str)
def test_cmake(block):
    """test_find_package builds this project."""
    project = files()["tests/packaging/consumer/CMakeLists.txt"]
    project = project.replace("with_${library}", "program").replace("${library}", "epifuse")
    assert [line for line in lines_of(block) if line not in project] == []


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


def test_commands_in_the_prose():
    for path in PAGES.values():
        for line in re.findall(r"`(make(?: [^`]*)?|python (?!-m build)[^`]*)`", prose(path)):
            program, *words = shlex.split(line)
            (check_make if program == "make" else check_python)(words)
