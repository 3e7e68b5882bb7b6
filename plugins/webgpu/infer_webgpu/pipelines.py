"""Compiled kernels, and lists of their dispatches with everything bound beforehand."""

from __future__ import annotations

from collections.abc import MutableSet, Sequence

from infer.gpu import Dispatch
from infer_webgpu.device import Device
from infer_webgpu.library import Handle
from infer_webgpu.memory import Storage

_COMPUTE_STAGE = 0x4
_BOUNDS_CHECKS_ONLY = 0x1
"""By default every loop also gets a 64-bit counter in case it never ends, which stops unrolling. Ours all end."""


class Pipeline:
    """A compiled kernel, with the layout that its buffers are bound to."""

    def __init__(self, device: Device, source: str, writable: Sequence[bool]) -> None:
        ffi = device.ffi
        lib = device.lib
        self._device = device
        # The layout is spelled out, as one that is derived would lack the buffers that a kernel never touches.
        kinds = {False: lib.WGPUBufferBindingType_ReadOnlyStorage, True: lib.WGPUBufferBindingType_Storage}
        entries = [
            {"binding": i, "visibility": _COMPUTE_STAGE, "buffer": {"type": kinds[writes], "minBindingSize": 16}}
            for i, writes in enumerate(writable)
        ]
        array = ffi.new("WGPUBindGroupLayoutEntry[]", entries)
        self._layout = device.create("BindGroupLayout", entryCount=len(array), entries=array)
        layouts = ffi.new("WGPUBindGroupLayout[]", [self._layout])
        entry = ffi.from_buffer(b"main")
        with (
            device.create("PipelineLayout", bindGroupLayoutCount=1, bindGroupLayouts=layouts) as layout,
            self._module(source) as module,
        ):
            stage = {"module": module, "entryPoint": (entry, len(entry))}
            self.handle = device.create("ComputePipeline", layout=layout, compute=stage)

    def bind(self, memories: Sequence[Storage]) -> Handle:
        entries = [{"binding": i, "buffer": each.handle, "size": each.nbytes} for i, each in enumerate(memories)]
        array = self._device.ffi.new("WGPUBindGroupEntry[]", entries)
        return self._device.create("BindGroup", layout=self._layout, entryCount=len(array), entries=array)

    def _module(self, source: str) -> Handle:
        device = self._device
        code = device.ffi.from_buffer(source.encode())
        chain = {"sType": device.lib.WGPUSType_ShaderSourceWGSL}
        wgsl = device.struct("ShaderSourceWGSL", chain=chain, code=(code, len(code)))
        descriptor = device.struct("ShaderModuleDescriptor", nextInChain=device.ffi.addressof(wgsl.chain))
        module = device.lib.wgpuDeviceCreateShaderModuleTrusted(device.device, descriptor, _BOUNDS_CHECKS_ONLY)
        owned = device.own("ShaderModule", module)
        device.check()
        return owned


class Recording:
    """Dispatches that are encoded again for each replay, because WebGPU cannot submit a command buffer twice.

    A recording that has used its own joins `spent`, to be given the next while the device is busy.
    """

    def __init__(self, device: Device, dispatches: Sequence[Dispatch], spent: MutableSet[Recording]) -> None:
        self._device = device
        self._spent = spent
        self._steps = [(d.pipeline.handle, d.pipeline.bind(d.memories), *d.groups) for d in dispatches]
        self._ready: list[Handle] = []

    def __call__(self) -> None:
        self.prepare()
        self._device.submit(self._ready.pop(), is_recording=True)
        self._spent.add(self)

    def prepare(self) -> None:
        if not self._ready:
            self._ready.append(self._device.encode(self._commands))

    def _commands(self, encoder: Handle) -> None:
        lib = self._device.lib
        null = self._device.ffi.NULL
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        # Within a pass, the library puts a barrier between dispatches that share a buffer which either may write.
        with self._device.own("ComputePassEncoder", lib.wgpuCommandEncoderBeginComputePass(encoder, null)) as each:
            for pipeline, group, x, y, z in self._steps:
                set_pipeline(each, pipeline)
                set_bind_group(each, 0, group, 0, null)
                dispatch(each, x, y, z)
            lib.wgpuComputePassEncoderEnd(each)
