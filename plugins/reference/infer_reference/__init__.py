"""The reference backend. It runs each op's NumPy definition: slow, obvious, and what the others are held to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from infer import hookimpl

if TYPE_CHECKING:
    from infer.backend import Backend, DeviceInfo
    from infer.kernels import Candidate


@hookimpl
def infer_backends() -> list[Backend]:
    from infer_reference.backend import ReferenceBackend

    return [ReferenceBackend()]


@hookimpl
def infer_kernels(device: DeviceInfo) -> list[Candidate]:
    if device.backend != "reference":
        return []
    from infer_reference.backend import DEFINITION

    return [DEFINITION]
