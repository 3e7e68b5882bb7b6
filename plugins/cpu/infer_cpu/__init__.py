"""The CPU backend: C, generated and compiled on first use, with vector instructions and threads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_cpu.backend import CpuBackend

    return [CpuBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend != "cpu":
        return []
    from infer_cpu.candidates import candidates
    from infer_cpu.isa import ISAS

    return candidates(ISAS[device.id])
