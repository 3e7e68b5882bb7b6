"""What the backends of this machine say of GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from infer.backend import Backend, DeviceInfo
from infer.serving import Plugins


def gpu_count(plugins: Plugins, backend: str) -> int:
    """How many GPUs a backend sees. All backends see the same cards, so for `auto` it is the most that any sees."""
    backends = plugins.backends.all if backend == "auto" else [plugins.backends[backend]]
    return max((sum(device.kind == "gpu" for device in _devices(each)) for each in backends), default=0)


def uses_gpu(plugins: Plugins, backend: str) -> bool:
    """Whether a backend would use a GPU if it had one. One that finds no device here may find one on another node."""
    return backend == "auto" or all(device.is_remote for device in _devices(plugins.backends[backend]))


def _devices(backend: Backend) -> Sequence[DeviceInfo]:
    try:
        return backend.devices()
    except Exception:  # If it matters, the replica that tries it says why.
        return ()
