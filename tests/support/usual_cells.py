"""The cells of the conformance matrix that run without --thorough.

The GPU backends share their kernels, and software drivers compile matmul and attention slowly. So each of those
subjects runs on only some of the backends. Architectures are covered by the oracle's cases instead.
"""

import zlib

from devices import GPU_BACKENDS

ASSIGNED: dict[str, list[str]] = {
    "attention": ["cuda"],
    "attention/both_ways": ["cuda"],
    "attention/deep": ["opencl"],
    "attention/images": ["cuda"],
    "attention/q4": ["webgpu"],
    "attention/q8": ["cuda"],
    "attention/sinks": ["cuda"],
    "attention/soft_cap": ["vulkan"],
    "attention/window": ["cuda"],
    "embed/Q4_K": GPU_BACKENDS,
    "experts": ["cuda"],
    "experts/biased": ["opencl"],
    "head_matmul": ["cuda"],
    "latent": ["cuda"],
    "latent/deep": ["cuda"],
    "latent/quantized": ["cuda"],
    "mamba2": ["webgpu"],
    "matmul/Q4_K": GPU_BACKENDS,
    "positions": ["opencl"],
    "route/groups": ["cuda"],
    "towers": ["cuda"],
    # Floats, a small table, and a codebook each take a path of their own through a dialect.
    "matmul/F16": ["webgpu"],
    "matmul/IQ4_NL": ["webgpu"],
    "matmul/IQ3_XXS": ["vulkan"],
}
SPREAD: dict[str, list[str]] = {
    "attention": ["cuda"],
    "embed": ["cuda", "vulkan", "webgpu"],
    "matmul": ["opencl", "cuda"],  # These compile a matmul in half the time of the others.
}
"""Any other subject of these kinds goes to one of the backends listed, by a hash of its name."""
IN_THE_ORACLE = ("latent", "head_matmul", "arch/granite", "arch/qwen3next")
"""The subjects that start so have their kernels run on the CPU by the oracle's cases."""


def is_usual_cell(backend: str | None, subject: str) -> bool:
    if subject.startswith("mtp/"):  # The heads' own tests hold the CPU to independent forwards.
        return backend == "reference"
    if backend == "cpu" and subject.startswith(IN_THE_ORACLE):
        return False
    if backend not in GPU_BACKENDS:
        return True
    if subject in ASSIGNED:
        return backend in ASSIGNED[subject]
    kind = subject.partition("/")[0]
    if kind in SPREAD:
        return backend == SPREAD[kind][zlib.crc32(subject.encode()) % len(SPREAD[kind])]
    return kind != "arch"
