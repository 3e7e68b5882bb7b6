"""One commit of a hub repository. Its files are in huggingface-hub's cache, and the list of them is in infer's own.

A complete copy is found without the hub's client, whose import takes longer than a small model's load.
"""

from __future__ import annotations

import json
import logging
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from infer.cache import cache_dir, fingerprint
from infer.checkpoints.hub_errors import explained
from infer.errors import InferError

log = logging.getLogger("infer")

MAIN = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

Listing = Mapping[str, str | None]
"""The files of a commit, each with its hash. A mirror may give no hashes."""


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
    def _listing_file(self) -> Path:
        return cache_dir() / "hub-listings" / f"{fingerprint(os.fsencode(self.folder))}.json"

    def earlier(self) -> list[Snapshot]:
        """The other commits of the main branch, the latest download first.

        There are none if another revision has been downloaded too, since nothing tells its commits from those.
        """
        if [ref.name for ref in cache_folder(self.repo).glob("refs/*")] != [MAIN]:
            return []
        folders = [folder for folder in self.folder.parent.glob("*") if folder.is_dir() and folder != self.folder]
        return [Snapshot(self.repo, folder.name) for folder in sorted(folders, key=os.path.getmtime, reverse=True)]

    def saved_listing(self) -> list[str] | None:
        """The files that the commit has on the hub, if an earlier download has recorded them."""
        try:
            return list(json.loads(self._listing_file.read_bytes())) if self.folder.is_dir() else None
        except (OSError, ValueError):
            return None

    def downloaded_files(self) -> list[str]:
        return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if not file.is_dir()]

    def record(self, revision: str, listing: Listing) -> None:
        """Save the commit's file names, and point the revision at it, so that the next load needs no network."""
        _write(self._listing_file, json.dumps(list(listing)))
        # The client writes this itself only for a download by branch, which could mix the files of two commits.
        _write(cache_folder(self.repo) / "refs" / revision, self.commit)

    def path_of(self, file: str) -> Path:
        """Where a file is cached. Its name is checked, since it comes from the repository and is printed as it is."""
        if not file.isprintable() or re.search(r"(^|/)(\.\.)?(/|$)|[\\:]", file):
            raise InferError(f"{self.repo} names the file {file!r}, which is not a valid name. Choose another model.")
        return self.folder / file

    def has(self, file: str) -> bool:
        return os.path.isfile(self.path_of(file))

    def require(self, file: str) -> Path:
        """A file that must be in the cache already."""
        if not self.has(file):
            raise InferError(f"{file} of {self.repo} is not in the cache. Download it.")
        return self.path_of(file)

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        path = self.path_of(file)
        with explained(f"{file} of {self.repo}"):
            hf_hub_download(self.repo, file, revision=self.commit)
        return path

    def read_range(self, file: str, start: int, stop: int) -> tuple[bytes, int] | None:
        """Some bytes of a file on the hub and the file's size, or None if the server cannot send that range."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        self.path_of(file)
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

    with explained(subject):
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        named = None if revision == MAIN else revision
        info = HfApi().model_info(repo, revision=named, files_metadata=True, timeout=timeout)
        commit = info.sha or ""
        if not COMMIT.fullmatch(commit):
            raise ValueError("its listing is not valid")
        if COMMIT.fullmatch(revision) and commit != revision:
            raise ValueError(f"it lists the commit {commit} instead")
        listing = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or ()}
    return Snapshot(repo, commit), listing


def _write(path: Path, text: str) -> None:
    """Replace a file atomically. A failure costs only a request at the next load."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
            draft = Path(scratch) / "draft"
            draft.write_text(text)
            draft.replace(path)
    except OSError as error:
        log.warning("cannot write %s (%s), so the next load asks the hub again.", path, error.strerror)
