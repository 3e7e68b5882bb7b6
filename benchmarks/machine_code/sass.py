"""A kernel's machine code (SASS), as the CUDA backend compiles it and nvdisasm lists it."""

from __future__ import annotations

import functools
import math
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

from benchmarks.machine_code.card import ARCHITECTURE, resident_workgroups
from infer.cache import cached_file, fingerprint
from infer.errors import InferError
from infer.lang import Kernel
from infer_cuda.backend import CudaBackend
from infer_cuda.compiler import Compiler
from infer_cuda.dialect import CudaC

INSTRUCTION_BYTES = 16
NO_SCOREBOARD = 7

_INSTRUCTION = re.compile(
    r"/\*(?P<address>[0-9a-f]+)\*/ +(?:@(?P<guard>\S+) +)?(?P<name>[A-Z][\w.]*) *(?P<operands>[^;\n]*);"
    r".*\n\s+/\* (?P<upper>0x[0-9a-f]{16})"
)
_LABEL = re.compile(r"^(\S+):\n(?=(?:(?!\s+/\*).*\n)*\s+/\*([0-9a-f]+)\*/)", re.MULTILINE)
_ANNOTATION = re.compile(r'\.reuse|\(\*".*"\*\)')
_PREDICATE = re.compile(r"U?P[0-6T]")
_TWO_RESULTS = ("ISETP", "FSETP", "HSETP2", "DSETP", "PLOP3", "SHFL")
_NO_RESULT = ("ST", "STG", "STS", "STL", "STSM", "RED", "REDG", "LDGSTS")


@dataclass(frozen=True)
class Instruction:
    """One instruction, such as `@!P0 LDG.E.128 R4, desc[UR8][R2.64]`."""

    opcode: str
    """An instruction of the uniform datapath has the opcode of its ordinary twin: IADD3 for UIADD3."""
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None
    target: int | None = None
    """The index of the instruction that a branch or a call goes to."""
    scoreboard: int = NO_SCOREBOARD
    """The scoreboard that tells when its result has arrived."""
    waits_for: tuple[int, ...] = ()
    """The scoreboards that must be clear before it is issued."""

    def __str__(self) -> str:
        return f"{'.'.join((self.opcode, *self.modifiers))} {', '.join(self.operands)}"

    @functools.cached_property
    def sources(self) -> tuple[str, ...]:
        return self.operands[self._result_count :]

    @functools.cached_property
    def results(self) -> tuple[str, ...]:
        """Every register and predicate that it writes. A wide result is listed as each of its registers."""
        results = []
        for name in self.operands[: self._result_count]:
            results += [name] if _PREDICATE.fullmatch(name) else consecutive(name, self.words)
        return tuple(results)

    @functools.cached_property
    def words(self) -> int:
        """The 32-bit words of its result, or of what each thread stores."""
        modifiers = self.modifiers
        if self.opcode in ("LDSM", "STSM"):
            return int(modifiers[-1]) if modifiers[-1].isdigit() else 1
        if self.opcode in ("HMMA", "IMMA"):
            return 2 if modifiers[1] == "F16" else 4
        if "128" in modifiers:
            return 4
        return 2 if "64" in modifiers or "WIDE" in modifiers or (self.opcode == "CS2R" and not modifiers) else 1

    @functools.cached_property
    def access_bytes(self) -> int:
        """The bytes that each thread loads or stores."""
        narrow = {"U8": 1, "S8": 1, "U16": 2, "S16": 2}
        return next((narrow[each] for each in self.modifiers if each in narrow), 4 * self.words)

    @functools.cached_property
    def multiply_adds(self) -> int:
        """How many it does for a whole warp."""
        if self.opcode in ("HMMA", "IMMA"):
            shape = re.fullmatch(r"(16|8)(8)(\d+)", self.modifiers[0])
            assert shape
            return math.prod(map(int, shape.groups()))
        return 32 * {"FFMA": 1, "HFMA2": 2, "IDP": 4 if "4A" in self.modifiers else 2}.get(self.opcode, 0)

    @functools.cached_property
    def _result_count(self) -> int:
        operands = self.operands
        if self.opcode in _NO_RESULT or not operands:
            return 0
        if self.opcode in ("VOTE", "VOTEU"):
            return len(operands) - 1
        if self.opcode in _TWO_RESULTS or (self.opcode == "LOP3" and _PREDICATE.fullmatch(operands[0])):
            return 2
        carries = [each for each in operands[1:3] if _PREDICATE.fullmatch(each)]
        return 1 + len(carries) if self.opcode in ("IADD3", "LEA", "IMAD") else 1


@dataclass(frozen=True, eq=False)
class MachineCode:
    """A compiled kernel, and what it takes of a multiprocessor."""

    name: str
    instructions: tuple[Instruction, ...]
    threads: int
    registers: int
    shared_bytes: int
    stack_bytes: int
    """Each thread's local memory, which holds spilled registers, and arrays that are indexed at run time."""

    @property
    def resident(self) -> int:
        """The workgroups that one multiprocessor holds at a time."""
        return resident_workgroups(self.threads, self.registers, self.shared_bytes)

    @functools.cached_property
    def loops(self) -> list[range]:
        """The instructions from the target of each backward branch to the branch, from the shortest loop."""
        branches = ((at, each.target) for at, each in enumerate(self.instructions) if each.opcode == "BRA")
        return sorted((range(target, at + 1) for at, target in branches if target is not None and target < at), key=len)


@functools.cache
def machine_code(kernel: Kernel) -> MachineCode:
    """The cubin and its listing are both cached on disk."""
    (cubin,) = _compiler().cubins([(kernel.name, CudaC().source(kernel))])
    listing = cached_file("sass", f"{fingerprint(cubin)}.txt", functools.partial(_disassemble, cubin)).read_text()
    registers, stack_bytes = (_attribute(listing, name) for name in ("REGCOUNT", "MIN_STACK_SIZE"))
    return MachineCode(kernel.name, parse(listing), kernel.workgroup, registers, kernel.shared_bytes, stack_bytes)


def parse(listing: str) -> tuple[Instruction, ...]:
    """Read the output of `nvdisasm -hex`."""
    code = listing[listing.index("\n.text.") :]
    labels = {name: int(address, 16) // INSTRUCTION_BYTES for name, address in _LABEL.findall(code)}
    return tuple(_instruction(match, labels) for match in _INSTRUCTION.finditer(code))


def consecutive(register: str, count: int) -> list[str]:
    """R4, R5 for two registers from R4. The zero register is followed by itself."""
    numbered = re.fullmatch(r"(U?R)(\d+)", register)
    return [f"{numbered[1]}{int(numbered[2]) + n}" for n in range(count)] if numbered else [register] * count


def _instruction(match: re.Match[str], labels: dict[str, int]) -> Instruction:
    opcode, *modifiers = match["name"].split(".")
    text, _, label = _ANNOTATION.sub("", match["operands"]).partition("`(")
    operands = tuple(filter(None, map(str.strip, text.split(","))))
    # From bit 41: a stall count (4 bits), yield (1), the scoreboards of the write and the read (3 each), the waits.
    control = int(match["upper"], 16) >> 41
    waits_for = tuple(scoreboard for scoreboard in range(6) if control >> 11 + scoreboard & 1)
    target = labels.get(label.strip().removesuffix(")"))
    scoreboard = control >> 5 & 7
    return Instruction(opcode.removeprefix("U"), (*modifiers,), operands, match["guard"], target, scoreboard, waits_for)


def _attribute(listing: str, name: str) -> int:
    found = re.search(rf"EIATTR_{name}\b.*?\.word\s+(0x[0-9a-f]+)", listing, re.DOTALL)
    if not found:
        raise InferError(f"nvdisasm's listing has no {name}. Install the nvdisasm of the same CUDA as NVRTC.")
    return int(found[1], 16)


@functools.cache
def _compiler() -> Compiler:
    return Compiler(CudaBackend().nvrtc, ARCHITECTURE)


def _disassemble(cubin: bytes, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "kernel.cubin"
        file.write_bytes(cubin)
        path.write_bytes(subprocess.run([nvdisasm(), "-hex", file], capture_output=True, check=True).stdout)


def nvdisasm() -> str:
    """The path of NVIDIA's disassembler."""
    try:
        installed = [str(file.locate()) for file in files("nvidia-cuda-nvdisasm") or () if file.stem == "nvdisasm"]
    except PackageNotFoundError:
        installed = []
    found = installed[0] if installed else shutil.which("nvdisasm")
    if not found:
        raise InferError("reading machine code needs nvdisasm. Install it with: pip install nvidia-cuda-nvdisasm")
    return found
