"""Carries out a plan. Its files are written in a hidden folder, loaded and hashed, and only then given their names."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from infer.checkpoints.gguf import group_models
from infer.checkpoints.gguf_writer import write_to
from infer.checkpoints.manifest import manifest_text, read_manifest, sha256_of
from infer.checkpoints.mapped import unchanged
from infer.engine.interrupts import uninterrupted
from infer.errors import InferError, UsageError, format_bytes
from infer.model.quantize.graph_equality import difference
from infer.plugins import Plugins
from infer.tools.quantize.plan import OutputFile, Plan
from infer.tracing import TracedModel, trace, trace_tower
from infer.user_files import refuse_overwriting


def check_name(out: Path) -> None:
    if out.suffix.lower() != ".gguf" or out.is_dir():
        raise UsageError(f"{out} cannot be the output. Name a file that ends in .gguf.")
    if group_models([out.name]) != {out.stem: [out.name]}:
        raise UsageError(
            f"{out} cannot be the output: its name is that of a shard, a vision tower, an importance matrix or a "
            "hidden file. Give a plain name, such as model.gguf, from which those of shards and towers are made."
        )
    if not out.parent.is_dir():
        raise InferError(f"cannot write {out}: there is no folder {out.parent}. Make it, or choose another.")


def check_outputs(plan: Plan, *, force: bool) -> None:
    """Raise unless the files can be written. With `force`, those that exist are replaced, unless they are inputs."""
    folder = plan.out.parent
    for path in filter(os.path.lexists, (*(file.path for file in plan.files), *_superseded(plan), plan.manifest)):
        if _is_source(path, plan):
            raise UsageError(f"{path} is the source, which is never written over. Name another output.")
        refuse_overwriting(path, ())  # The text to measure on, and the preset.
        if not force:
            raise InferError(f"{path} exists. Name another output, or add --force to replace it.")
    size = sum(file.size for file in plan.files)
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InferError(
            f"the output takes {format_bytes(size)}, and {folder} has {format_bytes(free)} free. "
            "Make room, or choose another folder."
        )


def write(plugins: Plugins, plan: Plan, advance: Callable[[int], None] = lambda tensors: None) -> dict[Path, str]:
    """Write the files and their manifest, and return the SHA-256 of each file."""
    folder = plan.out.parent
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as scratch:
            drafts = {file.path: Path(scratch, file.path.name) for file in plan.files}
            for file in plan.files:
                with unchanged(file.tensors), drafts[file.path].open("wb") as stream:
                    write_to(stream, file.metadata, file.tensors, advance=advance)
                    stream.flush()
                    os.fsync(stream.fileno())
            _check_by_loading(plugins, plan, drafts)
            hashes = {path: sha256_of(draft) for path, draft in drafts.items()}
            drafts[plan.manifest] = Path(scratch, plan.manifest.name)
            listed = {path.name: each for path, each in hashes.items()}
            drafts[plan.manifest].write_bytes(manifest_text(listed | _source_hashes(plan)))
            with uninterrupted():
                superseded = _superseded(plan)
                for path, draft in reversed(drafts.items()):  # The file that users name comes last.
                    draft.replace(path)
                for path in superseded:
                    path.unlink(missing_ok=True)
    except OSError as error:
        raise InferError(f"cannot write in {folder}: {error.strerror}. Choose a writable folder with room.") from error
    return hashes


def _superseded(plan: Plan) -> list[Path]:
    """An earlier output of this name that was split in another way. Left there, it would be loaded for the new one.

    Only shards that its manifest lists count as such. Its tower stays, since other models may use that.
    """
    names = [plan.out.name]
    with suppress(InferError, OSError):
        names += [name for name in read_manifest(plan.manifest) if plan.out.stem in group_models([name])]
    there = [path for path in map(plan.out.with_name, names) if path.is_file() and not _is_source(path, plan)]
    return [path for path in there if not any(_is_same(path, file.path) for file in plan.files)]


def _source_hashes(plan: Plan) -> dict[str, str]:
    """What the manifest that is replaced says of the source. Shards have the manifest of their model's plain name."""
    with suppress(InferError, OSError):
        listed = read_manifest(plan.manifest)
        return {name: digest for name, digest in listed.items() if _is_source(plan.out.parent / name, plan)}
    return {}


def _is_source(path: Path, plan: Plan) -> bool:
    return any(_is_same(path, source) for source in plan.sources)


def _is_same(one: Path, other: Path) -> bool:
    return os.path.exists(one) and os.path.exists(other) and one.samefile(other)


def _check_by_loading(plugins: Plugins, plan: Plan, drafts: dict[Path, Path]) -> None:
    first = drafts[plan.shards[0].path]
    try:
        model = trace(plugins, first, plan.model.architecture.name)
        _compare(plan.model, model, *plan.shards)
        vision = model.architecture.vision
        if plan.tower and vision:
            tower, file = plan.tower
            _compare(tower, trace_tower(plugins, first, model, vision, str(drafts[file.path])), file)
    except InferError as error:
        raise InferError(f"nothing was written, since the result would not load as it should: {error}") from error


def _compare(planned: TracedModel, loaded: TracedModel, *files: OutputFile) -> None:
    for tensor in (tensor for file in files for tensor in file.tensors):
        read = loaded.checkpoint.tensors[tensor.name].format
        if read is not tensor.format:
            raise InferError(f"{tensor.format.name} is read back as {read.name}. Choose another format.")
    found = difference(planned.graph, loaded.graph, planned.checkpoint.tensors)
    if found:
        raise InferError(f"{found}. Load the source as it is, with --quantize.")
