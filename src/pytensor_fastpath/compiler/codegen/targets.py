"""The CPU and the operating system that kernels are compiled for, and the compile itself."""

import os
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from pytensor_fastpath.compiler.schedule.machine import Machine

# Every object has writable data, so that the loader sets such a page aside.
_WRITABLE = "@writable = global i64 1\n"


class Platform(NamedTuple):
    triple: str
    cpu: str = ""
    features: str = ""

    @property
    def machine(self) -> Machine:
        features, is_arm = self.features.split(","), self.triple.startswith(("aarch64", "arm64"))
        if "+avx512f" in features:
            return Machine(register_bytes=64, registers=32)
        return Machine(32 if "+avx2" in features else 16, registers=32 if is_arm else 16)

    def llvm_machine(self) -> Any:
        # Only on x86-64 Linux does LLVM's loader extend every short call that must reach a distant
        # library. Elsewhere such a call aborts the process, so addresses are written in full.
        is_near = self.triple.startswith("x86_64") and "linux" in self.triple
        model = {"reloc": "pic", "codemodel": "small"} if is_near else {"codemodel": "jitdefault"}
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True, **model)

    def object_code(self, text: str, is_optimised: bool = False) -> bytes:
        """Where a schedule has done the optimising, LLVM only puts variables in registers."""
        machine = self.llvm_machine()
        module = llvm.parse_assembly(_WRITABLE + text, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        if is_optimised:
            passes = builder.getModulePassManager()
        else:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_sroa_pass()  # again, for buffers whose address the first pass removed
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        return machine.emit_object(module)


@cache
def host() -> Platform:
    """This machine, unless `NUMBA_CPU_NAME` or `NUMBA_CPU_FEATURES` names another CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME")
    features = "" if name else llvm.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", features)
    return Platform(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)
