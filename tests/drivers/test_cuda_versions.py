"""CUDA 12 drivers, cards before Turing, and platforms with no CUDA at all."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from cuda_shim import CudaError, EmulatedBackend
from infer.backend import InstalledGpu, Unavailable
from infer.gpu import Feature
from infer_cuda.backend import CudaBackend

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def needed_on(extra, **platform):
    requirements = map(Requirement, EXTRAS[extra])
    return {each.name for each in requirements if not each.marker or each.marker.evaluate(platform)}


def card(architecture, *, cuda=13):
    """A backend with that version's NVRTC."""
    backend = EmulatedBackend(architecture=architecture)
    backend.nvrtc.getSupportedArchs = lambda: (50, 52, 60, 61, 70, 75, 80) if cuda == 12 else (75, 80, 90, 110)
    backend.runtime.runtimeGetVersion = lambda: 1000 * cuda
    return backend


@pytest.mark.parametrize(("extra", "cupy"), [("cuda", "cupy-cuda13x"), ("cuda12", "cupy-cuda12x")])
def test_the_cuda_extras_ask_for_nothing_on_macos(extra, cupy):
    assert needed_on(extra, sys_platform="darwin") == set()
    assert cupy in needed_on(extra, sys_platform="linux") & needed_on(extra, sys_platform="win32")


@pytest.mark.parametrize(("architecture", "has_dp4a"), [(52, False), (60, False), (61, True), (70, True)])
def test_the_packed_dot_product_begins_with_sm_61(architecture, has_dp4a):
    (info,) = CudaBackend.devices(card(architecture, cuda=12))
    assert (Feature.INT8_DOT in info.features) == has_dp4a


@pytest.mark.parametrize(
    ("architecture", "cuda", "advice"),
    [(70, 13, r"\[cuda12\]"), (37, 12, "--backend vulkan"), (110, 12, r"\[cuda\]"), (130, 13, "Upgrade NVRTC")],
)
def test_a_card_that_nvrtc_does_not_know_is_told_what_would(architecture, cuda, advice):
    with pytest.raises(Unavailable, match=advice):
        CudaBackend.devices(card(architecture, cuda=cuda))


@pytest.mark.parametrize(("driver", "advice"), [(12040, r"\[cuda12\]"), (11080, "Upgrade the driver")])
def test_an_older_driver_is_told_which_extra_it_takes(driver, advice):
    def refuse():
        raise CudaError(35)

    backend = card(80)
    backend.runtime.getDeviceCount = refuse
    backend.runtime.driverGetVersion = lambda: driver
    with pytest.raises(Unavailable, match=advice):
        CudaBackend.devices(backend)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS is told that it has no CUDA")
@pytest.mark.parametrize(("release", "advice"), [(580, r"\[cuda\]"), (550, r"\[cuda12\]"), (470, "--backend vulkan")])
def test_without_cupy_the_driver_decides_which_extra_is_named(monkeypatch, release, advice):
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", None)
    monkeypatch.setattr("infer_cuda.backend.installed_gpus", lambda: [InstalledGpu("NVIDIA", 0x20B0, release)])
    with pytest.raises(Unavailable, match=advice):
        CudaBackend().devices()
