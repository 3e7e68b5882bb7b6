"""Turns LLVM IR into functions of this process."""

import ctypes
import functools
from collections.abc import Callable, Sequence

from infer.backend import Unavailable
from llvmlite import binding as llvm

_RUN = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)


def processor() -> str:
    """This processor as LLVM knows it."""
    if llvm.get_host_cpu_features().get("f16c") is False:
        raise Unavailable("the llvm backend needs an x86 processor to have F16C, for halves. Use --backend cpu.")
    return f"{llvm.get_host_cpu_name()} (LLVM {llvm.llvm_version_info[0]})"


class Jit:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._engines: dict[str, llvm.ExecutionEngine] = {}

    def compile(self, source: str) -> int:
        """The address of the source's function `run`."""
        if source not in self._engines:
            self._engines[source] = _engine(source)
        return int(self._engines[source].get_function_address("run"))

    def bind(self, source: str, addresses: Sequence[int]) -> Callable[[int, int], None]:
        """A function that runs a kernel on these buffers, given the width and the height of its grid."""
        return functools.partial(_RUN(self.compile(source)), (ctypes.c_void_p * len(addresses))(*addresses))

    def close(self) -> None:
        while self._engines:
            self._engines.popitem()[1].close()


def _engine(source: str) -> llvm.ExecutionEngine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
