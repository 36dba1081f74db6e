"""Imports run downwards, no family imports another, and no two classes share a name."""

import re
from collections import Counter
from pathlib import Path

import pytest

import pytensor_fastpath
from pytensor_fastpath.rewrites.families import FAMILIES

ROOT = Path(pytensor_fastpath.__file__).parent
# From the bottom. The packages of one floor are strangers to each other.
FLOORS = [
    {"graphs", "compiler.ir"},
    {"compiler.schedule"},
    {"compiler.codegen"},
    {"compiler.subset"},
    {"compiler.runtime"},
    {"compiler.library", "compiler.foreign"},
    {"compiler.frontend"},
    {"link"},
    {"ops", "stored"},
    {"rewrites.framework"},
    {"rewrites.analysis"},
    {f"rewrites.{name}" for name in (*FAMILIES, "data")},
    {"integrations"},
    {"tools"},
]
PACKAGES = {name: height for height, floor in enumerate(FLOORS) for name in floor}


def text_of(folder):
    return "".join(path.read_text() for path in folder.rglob("*.py"))


def test_every_package_has_its_floor():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.rglob("*/__init__.py")}
    placed = {name for name in found if any(f"{name}.".startswith(f"{x}.") for x in PACKAGES)}
    assert found - placed == {"compiler", "rewrites"}
    assert [path.name for path in ROOT.glob("compiler/*.py")] == ["__init__.py"]


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_a_package_imports_only_from_below(package):
    text = text_of(ROOT.joinpath(*package.split(".")))
    paths = re.findall(r"from pytensor_fastpath([\w.]*) import \(?\s*(\w+)", text)
    imported = {x for x in PACKAGES for path in paths if ".".join([*path, ""]).startswith(f".{x}.")}
    assert not {x for x in imported - {package} if PACKAGES[x] >= PACKAGES[package]}


def test_no_class_name_stands_twice():
    names = Counter(re.findall(r"^ *class (\w+)[(:]", text_of(ROOT), re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
