"""Compiles kernels with AMD's RADV, for a card that Mesa only pretends is there. Nothing can run on it.

The driver reads its environment once and may abort on a bad kernel, so it gets a process of its own.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from devices import missing
from infer.backend import DeviceInfo
from infer.lang import Kernel


def on_radv(gpu: str, script: str) -> subprocess.CompletedProcess[str]:
    """Run a script in which `info` describes the card, and `compile(kernel, code)` compiles for it."""
    named = os.environ.get("INFER_TEST_RADV")
    if not (named and Path(named).is_dir()):
        missing("INFER_TEST_RADV does not name a folder from tests/drivers/fetch_radv.sh")
    folder = Path(named).absolute()
    (shim,) = folder.glob("usr/lib/*/libamdgpu_noop_drm_shim.so")
    (manifest,) = folder.glob("usr/share/vulkan/icd.d/radeon_icd*.json")
    environment = {
        "AMDGPU_GPU_ID": gpu,
        "LD_PRELOAD": str(shim),
        "LD_LIBRARY_PATH": str(shim.parent),
        "VK_ICD_FILENAMES": str(manifest),
        "VK_DRIVER_FILES": str(manifest),
        "RADV_DEBUG": "nocache",
        "ACO_DEBUG": "validateir,validatera",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", f"import radv\ninfo, compile = radv.connect()\n{script}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


_held = ExitStack()


def connect() -> tuple[DeviceInfo, Callable[[Kernel, bytes], Any]]:
    """It goes beneath `VulkanDriver`, which runs a probe as it opens."""
    import resource

    from infer_vulkan.backend import find_adapters
    from infer_vulkan.pipelines import Pipelines

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    (adapter,) = find_adapters(_held)
    info = adapter.describe("0")
    pipelines = Pipelines(adapter.create_device(info.features), adapter)

    def compile(kernel: Kernel, code: bytes) -> Any:
        print(kernel.name, flush=True)  # The last name tells which kernel the driver died of.
        return pipelines.compile([(kernel, code)])

    return info, compile
