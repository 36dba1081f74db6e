"""Imports run downwards, and no family imports another."""

import re
from pathlib import Path

import pytest

import pytensor_fastpath
from pytensor_fastpath.activation import FAMILIES

ROOT = Path(pytensor_fastpath.__file__).parent
# From the bottom. The packages of one floor are strangers to each other.
FLOORS = [
    {"loopir"},
    {"rewriting", "backends"},
    {"primitives"},
    {"linear"},
    {*FAMILIES, "data"},
    {"hosts"},
    {"tools"},
]
PACKAGES = {name: height for height, floor in enumerate(FLOORS) for name in floor}


def test_every_package_has_its_floor():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(PACKAGES)


@pytest.mark.parametrize("package", sorted(PACKAGES))
def test_a_package_imports_only_from_below(package):
    text = "".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
    imported = set(re.findall(r"from pytensor_fastpath(?:\.| import )(\w+)", text)) - {package}
    assert not {name for name in imported if PACKAGES.get(name, -1) >= PACKAGES[package]}
