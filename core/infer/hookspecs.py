"""Every extension point.

A plugin is a module named by an entry point in the group `infer`. It marks functions with `hookimpl`:

    INFER_API = 1

    @hookimpl
    def infer_formats() -> list[Format]:
        return [MyFormat()]

Hooks only register: behaviour lives in what they return, and no outcome depends on the order of plugins. They run
when a model loads, never per token. A plugin's module should import nothing heavy until a hook is called.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    import click

    from infer.architecture import Architecture, Family, LazyArchitecture, WeightTransform
    from infer.backend import Backend, DeviceInfo
    from infer.checkpoints import CheckpointReader, CheckpointTranslator
    from infer.compiler.passes import GraphPass
    from infer.deployment import Cluster
    from infer.engine.logits_processor import LogitsProcessor
    from infer.formats import Format, FormatMix
    from infer.kernels import Candidate
    from infer.model_stores import ModelStore
    from infer.ops.cases import Case
    from infer.presets import Preset
    from infer.text.dialects import Dialect

API_VERSION = 2
"""It rises with each release that adds something for plugins. A plugin's `INFER_API` is the version
that it needs, 1 if it has none."""

hookspec = pluggy.HookspecMarker("infer")
hookimpl = pluggy.HookimplMarker("infer")


class Routes(Protocol):
    """Some routes of `infer serve`."""

    @property
    def name(self) -> str: ...

    def router(self) -> Any:
        """A `fastapi.APIRouter`. It is asked for when a server starts, so FastAPI need not be imported before."""


@hookspec
def infer_backends() -> Sequence[Backend]:
    """Ways to run a graph. Each opens devices, which keep to the core's specs for:

    - tensors (`infer.tensor`): the device chooses the `Layout` of each matrix, and stores it;
    - buffer pools (`infer.buffers`): it gives a function that allocates, and the pool counts, reuses and checks;
    - programs (`infer.backend`): it records a list of launches once, and replays it at each step.
    """


@hookspec
def infer_kernels(device: DeviceInfo) -> Sequence[Candidate]:
    """Kernels for a device, whose backend is `device.backend`. Any plugin may add to any backend.

    For each op in a graph, the candidate of highest rank that the device meets and that accepts the op is used.
    """


@hookspec
def infer_ops(formats: Sequence[Format]) -> Sequence[Case]:
    """Ops, at the sizes that conformance should try them. An op runs without this, as it brings its own kernels."""


@hookspec
def infer_graph_passes() -> Sequence[GraphPass]:
    """Rewrites of a graph, such as fusions. They run before kernels are chosen, by their `order` and then by name."""


@hookspec
def infer_architectures() -> Sequence[Architecture | LazyArchitecture | Family]:
    """Model families: a config, a table of tensor names and a forward. One may bring ops of its own."""


@hookspec
def infer_formats() -> Sequence[Format]:
    """Weight formats. One description serves every backend.

    Formats may share a GGUF type if their sizes differ: a file is read with the one that its tensors' offsets fit.
    """


@hookspec
def infer_format_mixes() -> Sequence[FormatMix]:
    """Names for `--format` and `--quantize`, such as Q4_K_M, that choose a format for each matrix by its role."""


@hookspec
def infer_weight_transforms() -> Sequence[WeightTransform]:
    """Ways that matrices are stored in another basis. `x @ w` then transforms x, in any architecture."""


@hookspec
def infer_checkpoint_readers() -> Sequence[CheckpointReader]:
    """Kinds of model file or folder."""


@hookspec
def infer_checkpoint_translators() -> Sequence[CheckpointTranslator]:
    """Ways to read the files of other converters. Each sees every checkpoint, and at most one may change it."""


@hookspec
def infer_model_stores() -> Sequence[ModelStore]:
    """Places where models lie on this machine. Theirs are listed and served, and can be loaded by name."""


@hookspec
def infer_dialects() -> Sequence[Dialect]:
    """How model families write tool calls and reasoning. Each recognises the chat templates that it is for."""


@hookspec
def infer_logits_processors() -> Sequence[LogitsProcessor]:
    """Changes to the logits before a token is chosen, such as a new way to sample. Each may bring options."""


@hookspec
def infer_presets() -> Sequence[Preset]:
    """Named sets of settings. `Preset.read` takes one from a TOML or JSON file."""


@hookspec
def infer_commands() -> Sequence[click.Command]:
    """Subcommands of `infer`."""


@hookspec
def infer_routes() -> Sequence[Routes]:
    """Routes that `infer serve` adds to its own, behind the same key and limits."""


@hookspec
def infer_clusters() -> Sequence[Cluster]:
    """Ways to run models in other processes. Each brings the flags that choose it. Their protocol is provisional."""
