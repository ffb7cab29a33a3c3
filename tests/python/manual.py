"""The README and docs/ as data: their prose, and their blocks of code."""

import ast
import functools
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_FENCED = r"^(?P<indent> *)```(?P<language>[^\n]*)\n(?P<fenced>.*?)^(?P=indent)```$"
_INDENTED = r"(?<=\n\n)(?P<indented>(?: {4}(?! *```)[^\n]*\n)+)"
_BLOCK = re.compile(f"{_FENCED}|{_INDENTED}", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int  # of its first line of code
    kind: str  # its language, or "unnamed", "indented", "signatures" or "excerpt"
    code: str
    source: Path | None  # the file that an excerpt quotes

    def __str__(self):
        return f"{self.page}:{self.line}"


def signatures(code):
    """The functions of a block that only lists `name(parameters)`; otherwise none."""
    entries = re.split(r"\n+(?=\w)", code.strip())
    try:
        return ast.parse("\n".join(f"def {entry}: ..." for entry in entries)).body
    except SyntaxError:
        return []


@functools.cache
def blocks_of(page):
    text, found = PAGES[page].read_text(), []
    for match in _BLOCK.finditer(text):
        group = "indented" if match["indented"] else "fenced"
        code = textwrap.dedent(match[group])
        kind = "indented" if match["indented"] else match["language"] or "unnamed"
        quoted = re.search(r"\]\((\.\./[^)#]+)\):\n\n\Z", text[: match.start()])
        source = quoted and PAGES[page].parent / quoted[1]
        if source:
            kind = "excerpt"
        elif kind == "python" and signatures(code):
            kind = "signatures"
        found.append(Block(page, text.count("\n", 0, match.start(group)) + 1, kind, code, source))
    return found


def blocks(*kinds):
    """Those of every page; by default of every kind."""
    return [each for page in PAGES for each in blocks_of(page) if not kinds or each.kind in kinds]


def lines_of(block):
    """Without their comments."""
    lines = block.code.replace("\\\n", " ").splitlines()
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


def prose(path):
    return _BLOCK.sub("", path.read_text())


def compiled(block):
    """A traceback then shows the page's own lines."""
    return compile("\n" * (block.line - 1) + block.code, str(PAGES[block.page]), "exec")


def run_python(page, **names):
    """Runs a page's Python blocks in order, in one namespace, and returns that."""
    for block in blocks_of(page):
        if block.kind == "python":
            exec(compiled(block), names)
    return names
