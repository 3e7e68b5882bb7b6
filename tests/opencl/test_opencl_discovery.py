"""What is made of the devices that drivers describe, and of their absence."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from infer.backend import Unavailable
from infer.gpu import LARGEST_BINDING, WATCHDOG_WORK, Feature
from infer_opencl.backend import OpenClBackend

CPU, GPU = 2, 4
INTEL_EXTENSIONS = "cl_khr_integer_dot_product cl_intel_subgroups cl_intel_required_subgroup_size"


def card(**changes):
    properties = {
        **{"name": "Card ", "type": GPU, "vendor_id": 0x1002, "version": "OpenCL 3.0 ", "driver_version": "7"},
        **{"available": True, "compiler_available": True, "endian_little": True, "host_unified_memory": False},
        **{"global_mem_size": 2**34, "max_mem_alloc_size": 2**32, "local_mem_size": 2**15, "address_bits": 64},
        **{"max_work_group_size": 1024, "max_work_item_sizes": [1024] * 3, "max_parameter_size": 1024},
        **{"max_compute_units": 20, "extensions": "", "platform": SimpleNamespace(name="Maker")},
    }
    return SimpleNamespace(**properties | changes)


@pytest.fixture
def discover(cl, monkeypatch):
    """The devices that are found among some cards, behind a driver that is broken."""

    def broken():
        raise cl.RuntimeError(cl._cl._ErrorRecord("clGetDeviceIDs", cl.status_code.OUT_OF_HOST_MEMORY, ""))

    def discover(*cards):
        platforms = [SimpleNamespace(get_devices=broken), SimpleNamespace(get_devices=lambda: cards)]
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        return OpenClBackend().devices()

    return discover


def python(code, **environment):
    command = [sys.executable, "-c", f"from infer_opencl import infer_backends; [backend] = infer_backends(); {code}"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_discrete_gpus_come_first_and_software_is_marked(discover):
    found = discover(card(), card(host_unified_memory=True), card(type=CPU | GPU), card(name="llvmpipe (LLVM 15)"))
    assert [(d.id, d.kind) for d in found] == [("0", "gpu"), ("1", "gpu"), ("2", "software"), ("3", "software")]
    assert 100 > found[0].priority > found[1].priority
    assert found[1].limits.work == WATCHDOG_WORK < found[2].limits.work


def test_a_binding_fits_one_allocation_and_32_bit_indices(discover):
    large, small = discover(card(), card(max_mem_alloc_size=2**27 + 100))
    assert (large.limits.binding, small.limits.binding) == (LARGEST_BINDING, 2**27)


def test_a_workgroup_fits_the_first_axis(discover):
    assert [d.limits.workgroup for d in discover(card(), card(max_work_item_sizes=[64] * 3))] == [256, 64]


def test_subgroups_count_only_where_their_size_can_be_fixed(discover):
    found = discover(card(vendor_id=0x8086, extensions=INTEL_EXTENSIONS), card(extensions="cl_khr_subgroups"))
    assert [(d.features, d.subgroup) for d in found] == [({Feature.SUBGROUPS, Feature.INT8_DOT}, 16), (set(), 0)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"version": "OpenCL 1.1 Mesa"}, "older than OpenCL 1.2"),
        ({"compiler_available": False}, "no compiler"),
        ({"type": CPU, "platform": SimpleNamespace(name="Apple")}, "workgroups of one"),
    ],
)
def test_an_unusable_device_is_explained(discover, changes, reason):
    with pytest.raises(Unavailable, match=f"Card .*{reason}"):
        discover(card(**changes))


def test_a_missing_package_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "infer_opencl.discovery", raising=False)
    with pytest.raises(Unavailable, match=r"infer-framework\[opencl\]"):
        OpenClBackend().devices()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its drivers in a folder")
def test_a_missing_driver_says_how_to_get_one(info, tmp_path):
    errors = python("backend.devices()", OCL_ICD_VENDORS=str(tmp_path)).stderr
    assert "Unavailable: OpenCL has no usable device: no driver is installed. Install" in errors


def test_discovery_is_lazy_and_quiet(info):
    done = python("import sys; assert 'pyopencl' not in sys.modules; assert backend.devices()")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_a_cache_that_pyopencl_cannot_write_says_what_to_set(info, tmp_path):
    (tmp_path / "file").touch()
    environment = {"XDG_CACHE_HOME": str(tmp_path / "file"), "POCL_CACHE_DIR": str(tmp_path), "PYOPENCL_NO_CACHE": "0"}
    errors = python("import infer; backend.open(backend.devices()[0], infer.Settings())", **environment).stderr
    assert "Unavailable: pyopencl cannot write to its cache" in errors
