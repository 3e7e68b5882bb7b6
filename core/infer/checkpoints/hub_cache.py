"""One commit of a hub repository, in the layout of huggingface-hub's cache, so that other programs share its files.

The cache's records are read here and not through the client, whose import takes longer than a small model's load.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infer.checkpoints.files import read_json
from infer.checkpoints.hub_errors import explained
from infer.errors import InferError

log = logging.getLogger("infer")

MAIN = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

Listing = Mapping[str, Mapping[str, Any]]
"""A commit's files, each with its `size`, `blob_id` and any `lfs_sha256`. A mirror may leave those unknown."""

_TREE_FORMAT = 1


def cache_folder(repo: str) -> Path:
    """Where the cache keeps all that it has of a repository."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Any of its files may be in the cache, or only on the hub."""

    repo: str
    commit: str

    @classmethod
    def cached(cls, repo: str, revision: str) -> Snapshot | None:
        """The commit that a revision stood for when it was last downloaded."""
        if COMMIT.fullmatch(revision):
            return cls(repo, revision)
        try:
            commit = (cache_folder(repo) / "refs" / revision).read_text().strip()
        except (OSError, ValueError):
            return None
        return cls(repo, commit) if COMMIT.fullmatch(commit) else None

    @property
    def folder(self) -> Path:
        return cache_folder(self.repo) / "snapshots" / self.commit

    @property
    def _tree(self) -> Path:
        return cache_folder(self.repo) / "trees" / f"{self.commit}.json"

    def earlier(self) -> list[Snapshot]:
        """The other commits of the main branch, the latest download first.

        There are none if another revision has been downloaded too, since nothing tells its commits from those.
        """
        if [ref.name for ref in cache_folder(self.repo).glob("refs/*")] != [MAIN]:
            return []
        folders = [folder for folder in self.folder.parent.glob("*") if folder.is_dir() and folder != self.folder]
        return [Snapshot(self.repo, folder.name) for folder in sorted(folders, key=os.path.getmtime, reverse=True)]

    def saved_listing(self) -> Listing | None:
        """The files that the commit has on the hub, if this program or the hub's client has noted them."""
        with contextlib.suppress(InferError):
            tree = read_json(self._tree)
            files = tree.get("files")
            if tree.get("format_version") == _TREE_FORMAT and isinstance(files, dict):
                return files
        return None

    def own_files(self) -> list[str]:
        """The files that have been downloaded."""
        return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if not file.is_dir()]

    def record(self, revision: str, listing: Listing) -> None:
        """Note which files the commit has, and that the revision stands for it, so that the next load asks nothing."""
        root = cache_folder(self.repo)
        records = {}
        if self.saved_listing() is None:  # The client's own has more in it.
            records[self._tree] = json.dumps({"format_version": _TREE_FORMAT, "files": listing}, indent=1)
        records[root / "refs" / revision] = self.commit
        try:
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                for path, text in records.items():
                    draft = Path(scratch) / "draft"
                    draft.write_text(text)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(path)
        except OSError as error:
            log.warning("cannot write to %s (%s), so the next load asks the hub again.", root, error.strerror)

    def place(self, file: str) -> Path:
        """Where a file goes. Its name comes from the repository, and the client's progress bar shows it as it is."""
        if not file.isprintable() or re.search(r"(^|/)(\.\.)?(/|$)|[\\:]", file):
            raise InferError(f"{self.repo} names the file {file!r}, which is not a valid name. Choose another model.")
        return self.folder / file

    def has(self, file: str) -> bool:
        return os.path.isfile(self.place(file))

    def require(self, file: str) -> Path:
        """A file that must be in the cache already."""
        if not self.has(file):
            raise InferError(f"{file} of {self.repo} is not in the cache. Download it.")
        return self.place(file)

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        path = self.place(file)
        with explained(f"{file} of {self.repo}"):
            hf_hub_download(self.repo, file, revision=self.commit)
        return path

    def read_range(self, file: str, start: int, stop: int) -> tuple[bytes, int] | None:
        """Some bytes of a file on the hub, and the file's size. None, if they cannot be had without all before them."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        self.place(file)
        with explained(f"{file} of {self.repo}"):
            url = hf_hub_url(self.repo, file, revision=self.commit)
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as reply:
                if reply.status_code == 416:  # The file is shorter, which its reader will say.
                    return None
                hf_raise_for_status(reply)
                is_partial = reply.status_code == 206
                size = reply.headers.get("Content-Range" if is_partial else "Content-Length", "").rpartition("/")[2]
                if not size.isdigit() or (start and not is_partial):
                    return None
                data = bytearray()
                for chunk in reply.iter_bytes():
                    data += chunk
                    if len(data) > stop - start:  # A server that ignores the range would send the whole file.
                        break
                return bytes(data[: stop - start]), int(size)


def look_up(repo: str, revision: str, subject: str) -> tuple[Snapshot, Listing]:
    """Ask the hub for the commit that a revision stands for, and for its files. An error names the `subject`."""
    from huggingface_hub import HfApi, constants

    listing = {}
    with explained(subject):
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        named = None if revision == MAIN else revision
        info = HfApi().model_info(repo, revision=named, files_metadata=True, timeout=timeout)
        commit = info.sha or ""
        if not COMMIT.fullmatch(commit):
            raise ValueError("its listing is not valid")
        if COMMIT.fullmatch(revision) and commit != revision:
            raise ValueError(f"it lists the commit {commit} instead")
        for file in info.siblings or ():
            large = {"lfs_sha256": file.lfs.sha256, "lfs_size": file.lfs.size} if file.lfs else {}
            listing[file.rfilename] = {"size": file.size, "blob_id": file.blob_id, **large}
    return Snapshot(repo, commit), listing
