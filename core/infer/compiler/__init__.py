"""Compiles a graph into kernel launches. Nothing of the model is allocated or read here.

1. `partitioning` splits oversized weights, cuts off the `head`, runs the graph `passes` (ours are in `fusion`), and
   groups the nodes by the device that `device_map` gives them.
2. `lowering` makes each device's nodes into a `segment` of launches. The `kernel_selector` picks their kernels.
3. `memory_plan` assigns the activations to buffers. `infer.runtime` then allocates those and records the launches.
"""
