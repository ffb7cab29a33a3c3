"""Whatever was written against a recorded interface still compiles, links and runs.

tests/recorded/VERSION has that version's header, a program that uses it, and its Python signatures.
A release adds a folder, with the signatures that this file prints when it is run. None is changed.
"""

import ctypes
import dataclasses
import importlib
import inspect
import re
import subprocess
from pathlib import Path

import pytest

import epifuse

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(epifuse.__file__).resolve().parents[2]
RECORDS = sorted((ROOT / "tests/recorded").iterdir())
MODULES = ("epifuse", "epifuse.torch", "epifuse.transformers")

each_record = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
needs_library = pytest.mark.skipif(
    not (BUILD / "libepifuse.so").exists(), reason="needs the package in its build folder"
)


def declarations(folder):
    return re.sub(r"/\*.*?\*/", "", (folder / "epifuse.h").read_text(), flags=re.DOTALL)


def run_c(source, include, folder):
    program = folder / "program"
    link = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lepifuse", "-lm"]
    command = ["cc", "-std=c11", "-Werror", f"-I{include}", source, *link, "-o", program]
    subprocess.run(command, check=True)
    return subprocess.run(program, check=True, capture_output=True, text=True).stdout


def c_facts(header):
    """Expressions whose values must stay. Only a struct that starts with its size may grow."""
    facts = [*re.findall(r"\b(EF_\w+) = ", header), "EF_CPU", "EF_CUDA(1)", "EF_MAX_RANK"]
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        fields = re.findall(r"(\w[\w *]*?) ?\b(\w+)(\[\w+\])?;", body)
        assert len(fields) == body.count(";")
        if fields[0][1] != "size":
            facts.append(f"sizeof({name})")
        for kind, field, extent in fields:
            if field != "reserved":  # which may be given a meaning
                facts.append(f"offsetof({name}, {field})")
                facts.append(
                    f"_Generic(&(({name} *)0)->{field}, {kind} (*){extent}: 1, default: 0)"
                )
    return facts


@needs_library
@each_record
def test_layouts_and_constants(record, tmp_path):
    header = declarations(record)
    facts = c_facts(header)
    # C accepts a second declaration only if it agrees with the first.
    repeated = re.findall(r"^(?:EF_API |typedef (?!struct))[^;]*;", header, re.MULTILINE)
    prints = [f'printf("%s = %lld\\n", "{fact}", (long long)({fact}));' for fact in facts]
    lines = ["#include <stdio.h>", '#include "epifuse.h"', *repeated, "int main(void) {", *prints]
    source = tmp_path / "facts.c"
    source.write_text("\n".join([*lines, "}"]))
    then = run_c(source, record, tmp_path).splitlines()
    assert not [line for line in then if line.startswith("_Generic") and line.endswith("0")]
    assert run_c(source, ROOT / "include", tmp_path).splitlines() == then


@needs_library
@each_record
def test_symbols(record):
    library = ctypes.CDLL(BUILD / "libepifuse.so")
    names = re.findall(r"^EF_API [^(]*\b(ef_\w+)\(", declarations(record), re.MULTILINE)
    assert len(names) >= 34
    assert [name for name in names if not hasattr(library, name)] == []


@needs_library
@each_record
@pytest.mark.parametrize("header", ["recorded", "current"])
def test_program(record, header, tmp_path):
    include = record if header == "recorded" else ROOT / "include"
    assert run_c(record / "program.c", include, tmp_path) == "ok\n"


def bare_signature(function):
    """Without types, and without private keywords."""
    parameters = [
        each
        for each in inspect.signature(function).parameters.values()
        if not (each.kind is each.KEYWORD_ONLY and each.name.startswith("_"))
    ]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def describe(name, value):
    """The fields of a record, the parameters of a function or class, or a type's name alone."""
    if dataclasses.is_dataclass(value):
        return f"{name}: {' '.join(field.name for field in dataclasses.fields(value))}"
    if inspect.isfunction(value) or type(value) is type:
        return f"{name}{bare_signature(value)}"
    return name


def python_interface():
    modules = map(importlib.import_module, MODULES)
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in module.__all__
    }


def breaks(old, new):
    """How a call that fits the old signature could fail, or mean something else, in the new."""
    old, new = list(old.parameters.values()), new.parameters
    for place, parameter in enumerate(old):
        now = new.get(parameter.name)
        if now is None:
            yield f"{parameter.name} is gone"
        elif parameter.default is not parameter.empty and now.default != parameter.default:
            yield f"{parameter.name} has another default"
        elif parameter.kind <= parameter.VAR_POSITIONAL and (
            now.kind != parameter.kind or list(new).index(parameter.name) != place
        ):
            yield f"{parameter.name} has moved"
    for name in new.keys() - {parameter.name for parameter in old}:
        if new[name].default is new[name].empty:
            yield f"{name} is required"


def parse_signature(text):
    return inspect.signature(eval(f"lambda {text}: None"))


@each_record
def test_python(record):
    interface = python_interface()
    for line in (record / "python.txt").read_text().splitlines():
        name, rest = re.fullmatch(r"([\w.]+)(.*)", line).groups()
        assert name in interface
        if rest.startswith("("):
            old = parse_signature(rest[1:-1])
            assert list(breaks(old, bare_signature(interface[name]))) == [], name
        else:
            assert describe(name, interface[name]).split()[: len(line.split())] == line.split()


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("x, y=1, w=0, *, v=0, z=2", []),
        ("x, *, z=2", ["y is gone"]),
        ("x, y=1, *, z=3", ["z has another default"]),
        ("x, *, y=1, z=2", ["y has moved"]),
        ("x, w, y=1, *, z=2", ["y has moved", "w is required"]),
    ],
)
def test_breaks_are_seen(new, expected):
    assert list(breaks(parse_signature("x, y=1, *, z=2"), parse_signature(new))) == expected


if __name__ == "__main__":
    print(*(describe(*item) for item in python_interface().items()), sep="\n")
