"""Deletes some of a repository's files from Hugging Face's cache, whose client can only delete whole commits."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from infer.checkpoints.hub_cache import MAIN, cache_folder
from infer.checkpoints.hub_download import PARTIAL, remove_empty_folders
from infer.errors import InferError


def remove_files(repo: str, files: Collection[Path]) -> int:
    """Delete files of snapshots, and the blobs that nothing else links to. Return the bytes freed."""
    folder = cache_folder(repo)
    try:
        blobs = {_target(file) for file in files}
        freed = sum(map(_unlink, files))
        blobs -= {_target(file) for file in folder.glob("snapshots/**/*")}
        freed += _remove_blobs(folder, [blob for blob in blobs if blob.parent == (folder / "blobs").resolve()])
        _tidy(folder)
    except OSError as error:
        raise InferError(
            f"cannot delete {error.filename}: {error.strerror}. Check its permissions, and that nothing has it open."
        ) from error
    return freed


def _remove_blobs(folder: Path, blobs: Collection[Path]) -> int:
    """A blob may itself link into the store that all repositories share, and the last link takes its bytes along."""
    store = (folder.parent / "blobs").resolve()
    shared = {blob.resolve() for blob in blobs if blob.is_symlink() and blob.resolve().is_relative_to(store)}
    freed = sum(map(_unlink, blobs))
    if shared:
        shared -= {blob.resolve() for blob in folder.parent.glob("*--*/blobs/*")}
    for blob in shared:
        freed += _unlink(blob)
        blob.with_name(f"{blob.name}.refs").unlink(missing_ok=True)
    return freed


def _tidy(folder: Path) -> None:
    """The client takes a ref that has no snapshot for damage. A repository with no file left goes altogether."""
    for inner in ("snapshots", PARTIAL):
        remove_empty_folders(folder / inner)
    refs = list(filter(Path.is_file, folder.glob("refs/**/*")))
    snapshots = sorted(folder.glob("snapshots/*"), key=os.path.getmtime)
    for ref in refs:
        if (folder / "snapshots" / ref.read_text("ascii", "replace").strip()).is_dir():
            continue
        if snapshots and refs == [folder / "refs" / MAIN]:  # What is left came from earlier commits of that branch.
            ref.write_text(snapshots[-1].name)
        else:
            ref.unlink()
    if not any((folder / inner).exists() for inner in ("snapshots", PARTIAL)) and not folder.is_symlink():
        shutil.rmtree(folder)


def _target(file: Path) -> Path:
    """What a link leads to, without following any further link there. A plain file is its own target."""
    target = file.parent / os.readlink(file) if file.is_symlink() else file
    return target.parent.resolve() / target.name


def _unlink(file: Path) -> int:
    """Delete a file or a link, and return the bytes that this frees."""
    size = file.stat().st_size if file.is_file() and not file.is_symlink() else 0
    file.unlink(missing_ok=True)
    return size
