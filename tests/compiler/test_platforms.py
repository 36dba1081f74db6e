"""Emits code for other platforms, and checks that LLVM's loader can link it wherever it lands."""

import platform
import sys

import lief
import llvmlite.binding as llvm
import numpy as np
import pytest

from pytensor_fastpath.compiler.codegen.loading import assembly_runtime
from pytensor_fastpath.compiler.codegen.render import render
from pytensor_fastpath.compiler.codegen.targets import Platform
from pytensor_fastpath.compiler.ir.kernels import entry_point
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.schedule import arrays, flat
from pytensor_fastpath.compiler.schedule.formula import Formula
from pytensor_fastpath.link import launching
from tests.compiler.common import add_input
from tests.compiler.test_flat import poisson, total
from tests.helpers import run_python

# With the size of a C `long`, and the relocations that reach any address: those that hold all of
# it, and those that go through a table or a stub which the loader puts nearby.
PLATFORMS = {
    "arm64-apple-darwin": (8, {"GOT_LOAD_PAGE21", "GOT_LOAD_PAGEOFF12", "UNSIGNED"}),
    "x86_64-apple-darwin": (8, {"GOT", "GOT_LOAD", "UNSIGNED"}),
    "aarch64-unknown-linux-gnu": (
        8,
        {"CALL26", "JUMP26", "ABS64", "UABS_G0_NC", "UABS_G1_NC", "UABS_G2_NC", "UABS_G3"},
    ),
    "x86_64-pc-windows-msvc": (4, {"X86_64_64"}),
    "x86_64-unknown-linux-gnu": (8, {"X86_64_64", "PLT32", "GOTPCREL", "GOTPCRELX"}),
}


def kernels(target):
    """With scratch memory, threads, the C library and SciPy."""
    formula = Formula()
    shapes = [((50,), "float64"), ((10**6,), "int64"), ((10**6,), "float64")]
    given = [add_input(formula, shape, dtype) for shape, dtype in shapes]
    results = list(poisson(*given))
    for name in ("atan", "erfinv", "exp"):
        mapped = arrays.elementwise(lambda x, name=name: table.call(name, x), "float64", given[0])
        results.append(total(mapped))
    for result in results:
        arrays.add_output(formula, result)
    return render({"kernel": entry_point(flat.schedule(formula, target.machine))}).text


def outside_relocations(code):
    """The name of each symbol that the object lacks, and the kind of each reference to it."""
    binary = lief.parse(np.frombuffer(code, "uint8").tolist())
    if isinstance(binary, lief.ELF.Binary):
        found = [x for x in binary.relocations if x.symbol.name and not x.symbol.shndx]
        return {(x.symbol.name, x.type.name) for x in found}
    is_arm = binary.header.cpu_type == lief.MachO.Header.CPU_TYPE.ARM64
    kinds = lief.MachO.ARM64_RELOCATION if is_arm else lief.MachO.X86_64_RELOCATION
    found = [x for section in binary.sections for x in section.relocations if x.has_symbol]
    return {
        (x.symbol.name.removeprefix("_"), kinds(x.type).name)
        for x in found
        if not x.symbol.numberof_sections
    }


@pytest.mark.parametrize("triple", PLATFORMS)
def test_no_outside_symbol_is_reached_by_a_short_relocation(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    long_bytes, far_reaching = PLATFORMS[triple]
    # On Windows, llvmlite asks for ELF objects, as LLVM's loader has trouble with COFF.
    target = Platform(f"{triple}-elf" if "windows" in triple else triple)
    found = set()
    between = render(running.routines(running.fastpath_run, launching.fastpath_launch)).text
    for text in (assembly_runtime(long_bytes), between, kernels(target)):
        found |= outside_relocations(target.object_code(text))
    assert {"malloc", "free", "atan", "fastpath_result", "Py_DecRef"} <= {name for name, _ in found}
    assert not {pair for pair in found if not pair[1].endswith(tuple(far_reaching))}


def test_a_thread_identifier_is_as_wide_as_a_long():
    assert "call i32 @PyThread_start_new_thread" in assembly_runtime(4)
    assert "call i64 @PyThread_start_new_thread" in assembly_runtime(8)


@pytest.mark.skipif(sys.platform != "linux", reason="it stands in for macOS on Linux")
def test_kernels_run_when_loaded_as_mach_o():
    triple = f"{platform.machine().replace('aarch64', 'arm64')}-apple-darwin"
    code = f"""
        import sys
        from tests.compiler import elsewhere
        sys.argv[1:] = ["{triple}"]
        elsewhere.main()
    """
    assert run_python(code) == f"Kernels agree on {triple}"
