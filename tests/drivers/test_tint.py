"""Google's compiler for WGSL, in Chromium. It is stricter than wgpu's, above all about uniform control flow."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from browser import open_browser
from cuda_sites import DECODE, plain_attention
from every_kernel import kernels_of, subjects
from infer.backend import DeviceInfo, Limits
from infer.compiler.kernel_choice import choose
from infer.gpu import LARGEST_BINDING, Feature, gpu_candidates
from infer.lang import Element, Kernel, Schedule
from infer_webgpu.dialect import Wgsl

LIMITS = Limits(binding=LARGEST_BINDING, bindings=31, groups=65_535, workgroup=1024, shared=32 << 10)
FEATURES = frozenset({Feature.INT8_DOT, Feature.SUBGROUPS})
CARD = DeviceInfo("webgpu", "0", "a card", "gpu", FEATURES, limits=LIMITS, subgroup=32)

# Browsers demand the directive for subgroups, and wgpu refuses it.
COMPILE = """
const [source] = arguments;
window.device ??= navigator.gpu.requestAdapter().then(each => each.requestDevice({requiredFeatures: ["subgroups"]}));
return window.device.then(async device => {
    device.pushErrorScope("validation");
    const info = await device.createShaderModule({code: "enable subgroups; " + source}).getCompilationInfo();
    const error = await device.popErrorScope();
    return [...info.messages.map(each => `line ${each.lineNum}: ${each.message}`), ...(error ? [error.message] : [])];
});
"""


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """Tint's errors and warnings about a kernel's source. Only a secure page has WebGPU, as one on loopback is."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("empty"))
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        open_browser("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader") as browser,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.call("/url", url=f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
        yield lambda source: browser.call("/execute/sync", script=COMPILE, args=[source])


def test_decode_attention_compiles(complaints):
    launches = choose(plain_attention(DECODE, 2, 1, 64), gpu_candidates(CARD), CARD).launches
    assert [complaints(Wgsl().source(launch.code)) for launch in launches] == [[]] * len(launches)


def test_a_barrier_that_only_some_invocations_reach_is_found(complaints):
    k = Kernel("planted", Schedule(64))
    with k.when(k.buffer("x", Element.I32)[k.local] > 0):
        k.barrier()
    assert "must only be called from uniform control flow" in complaints(Wgsl().source(k))[0]


@pytest.mark.thorough
@pytest.mark.parametrize("subject", subjects())
def test_every_kernel_compiles(complaints, subject):
    kernels = kernels_of(subject, CARD, Wgsl().source)
    assert kernels
    assert [(kernel.name, found) for kernel, source in kernels if (found := complaints(source))] == []
