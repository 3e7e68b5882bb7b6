"""The shared kernels under Oclgrind, a simulator that reports races, divergent barriers and stray accesses."""

import pytest

from oclgrind import under_oclgrind

MODEL = """
import infer
from backends import logits_in_steps
from oracle_cases import MODELS, assert_close, expected

want = expected("llama")
with infer.load(MODELS / "llama/model.gguf", "opencl") as model:
    logits = logits_in_steps(model, want["input_ids"][:10].tolist(), first=9)
assert_close(logits, want["logits"][:10], "default")
"""

SHARED_STATE = """
from contextlib import closing

from cuda_sites import delta_net, experts, mamba2, site
from infer import ops
from infer.compiler.trial import Trial
from infer.gpu import gpu_candidates
from infer.compiler.kernel_choice import choose
from infer.tensor import Rows, Slots, Vector
from infer_opencl.backend import OpenClBackend

backend = OpenClBackend()
info = backend.devices()[0]
for where in (
    site(ops.Route(3), [Rows(9)], [6], 2),
    experts(9, ["F16"] * 3, count=2, chosen=2, width=8, inner=8),
    delta_net(11, 1, 1, 32),
    mamba2(11, 1, 3, 32),
    site(ops.Convolve(4), [Rows(2), Vector(8), Slots(6)], [2], 19),
):
    trial = Trial(where, pages=0)
    with closing(backend.open(info, where.settings)) as device:
        trial.check(trial.run(device, choose(where, gpu_candidates(info), info).launches), trial.definition)
"""

RACE = """
from infer.gpu import Dispatch
from infer.lang import Element, Kernel, Schedule
from infer_opencl.backend import OpenClBackend
from infer_opencl.driver import OpenClDriver

k = Kernel("race", Schedule(4))
shared = k.shared(4, Element.I32)
shared[k.local] = k.local
k.buffer("out", Element.I32, writable=True)[k.local] = shared[3 - k.local]
driver = OpenClDriver(OpenClBackend().devices()[0])
out = driver.allocate(16)
driver.record([Dispatch(*driver.compile([(k, driver.source(k))]), [out], (1, 1, 1))])()
driver.close()
"""


@pytest.fixture
def findings(info, tmp_path):
    """What Oclgrind reports about a script."""
    return lambda script: under_oclgrind(script, tmp_path)


def test_prefill_and_decode_have_no_race_or_stray_access(findings):
    assert findings(MODEL) == ""


def test_experts_and_recurrences_have_no_race_or_stray_access(findings):
    assert findings(SHARED_STATE) == ""


def test_a_missing_barrier_is_found(findings):
    assert "data race" in findings(RACE)
