"""A GPU's traced kernels are kept in the cache, and used again only where nothing that they depend on has changed."""

import re
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pytest

import infer
from infer.backend import DeviceInfo
from infer.code_version import identity_of
from infer.compiler import plan_cache
from infer.gpu import GpuDevice
from infer.kernels import Candidate, portable
from infer.lang import Kernel, Schedule
from infer.placement.one_device import compile_on
from infer.plugins import Plugins
from infer.tracing import trace
from infer_opencl.dialect import OpenClC
from random_models import random_ids, write_model

CARD = DeviceInfo("paper", "0", "Paper", "software")
PLANNED = []


@dataclass
class PrintingDriver:
    quirks: str = ""

    def source(self, kernel):
        return self.quirks + OpenClC(deterministic=True).source(kernel)

    def close(self):
        pass


def plan(site, workgroup):
    PLANNED.append(site)
    return portable(Schedule(workgroup, words_only=True)).plan(site)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("INFER_CACHE_LIMIT", raising=False)
    monkeypatch.setattr(plan_cache, "WORTH_CACHING", 1)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "llama.gguf")


def lower(model, card=CARD, planner=partial(plan, workgroup=4), quirks="", **given):  # noqa: B008
    """The number of sites that had to be planned, and all that the device would be given."""
    PLANNED.clear()
    kernels = SimpleNamespace(infer_kernels=infer.hookimpl(lambda: [Candidate("counted", None, planner, rank=99)]))
    plugins = Plugins({"kernels": kernels})
    settings = infer.Settings(prefill_chunk=1, fuse=False, **given)
    with closing(GpuDevice(card, PrintingDriver(quirks), settings)) as device:
        lowered = compile_on(plugins, device, trace(plugins, model, None).graph, settings, vetted=False)
        launches = lowered.launches
        sources = [(device.source(each), device.driver.source(each.code)) for each in launches]
    return len(PLANNED), (sources, [(repr(each.arguments), each.grid) for each in launches], lowered.buffer_sizes)


def test_a_second_load_plans_nothing_and_gets_the_same_launches(cache, model):
    planned, first = lower(model)
    assert planned
    assert lower(model) == (0, first)


@pytest.mark.parametrize(
    "change",
    [{"card": replace(CARD, cores=8)}, {"planner": partial(plan, workgroup=8)}, {"kv_dtype": "f32"}, {"quirks": " "}],
    ids=["device", "candidate", "setting", "a fault that the driver's probe finds"],
)
def test_everything_is_planned_again_after_a_change(cache, model, change):
    planned, _ = lower(model)
    assert lower(model, **change)[0] == planned


@pytest.mark.parametrize("harm", ["damaged", "readable by others"])
def test_an_unsound_entry_is_made_again(cache, model, harm):
    first = lower(model)
    (file,) = cache.glob("plans/*/*")
    if harm == "damaged":
        file.write_bytes(file.read_bytes().replace(b"float", b"short", 1))
    else:
        file.chmod(0o666)
    assert lower(model) == first
    assert lower(model)[0] == 0


def test_a_kernel_that_cannot_be_stored_is_planned_each_time(cache, model):
    def holding_a_function(site):
        launches = plan(site, 4)
        launches[0].code.extra = lambda: None
        return launches

    assert lower(model, planner=holding_a_function) == lower(model, planner=holding_a_function)


def test_a_limit_of_zero_keeps_no_plan(cache, model, monkeypatch):
    monkeypatch.setenv("INFER_CACHE_LIMIT", "0")
    lower(model)
    assert not list(cache.glob("plans/*"))


@pytest.mark.thorough
@pytest.mark.conformance(backends=["vulkan", "webgpu", "opencl"])
def test_cached_kernels_give_the_same_logits(conformance_backend, cache, model, monkeypatch):
    def logits():
        with infer.load(model, conformance_backend, prefill_chunk=8) as loaded:
            return loaded.logits(random_ids(9))

    first = logits()
    restored = []
    monkeypatch.setattr(plan_cache, "_loads", partial(noting, restored, plan_cache._loads))
    assert np.array_equal(logits(), first)
    assert any(isinstance(each, Kernel) for each in restored)


def noting(results, function, *arguments):
    results.append(function(*arguments))
    return results[-1]


@dataclass
class Tile:
    rows: int

    @cached_property
    def area(self):
        return self.rows**2


def scaling(factor):
    return lambda x: factor * x


def test_an_identity_follows_values_closures_and_code():
    first, second = (lambda x: x + 1), (lambda x: x + 2)
    values = [1, 1.0, True, "1", (1,), [1], {1}, {1: 1}, Tile(1), Tile(2), Tile, re.compile("a"), re.compile("b")]
    values += [scaling(1), scaling(2), first, second, partial(first, 1), partial(first, 2)]
    identities = list(map(identity_of, values))
    assert None not in identities
    assert len(set(identities)) == len(identities)
    used = Tile(1)
    assert used.area == 1
    assert identity_of((used, scaling(1))) == identity_of((Tile(1), scaling(1)))


def test_what_files_do_not_identify_has_no_identity():
    class Local: ...

    cycle = []
    cycle.append(cycle)
    for value in (eval("lambda: 1"), Local(), object(), np.zeros(3), cycle, scaling(iter([]))):
        assert identity_of(value) is None
