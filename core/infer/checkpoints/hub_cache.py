"""One commit of a hub repository. Its files are in huggingface-hub's cache, and the list of them is in infer's own.

A complete copy is found without the hub's client, whose import takes longer than a small model's load.
"""

from __future__ import annotations

import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from infer.cache import cache_dir, fingerprint
from infer.errors import InferError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

log = logging.getLogger("infer")

MAIN = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

Listing = Mapping[str, str | None]
"""The files of a commit, each with its hash. A mirror may give no hashes."""

_NO_SUCH_MODEL = "it is neither on the hub nor a local path. Check the name; if it is private, run `hf auth login`."
_NO_ROOM = re.compile(r"No space left on device|Dis[ck] quota exceeded|not enough space on the disk")
"""Xet, which carries large files, gives the system's error only as text."""


def cache_folder(repo: str) -> Path:
    """Where the cache keeps all that it has of a repository."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"


def cached_repos() -> list[str]:
    """The ids of the model repositories that the cache has anything of."""
    names = (folder.name.split("--", 2) for folder in cache_folder("any/repo").parent.glob("models--*--*"))
    return sorted(f"{owner}/{name}" for _, owner, name in names)


def repo_of(path: Path) -> str | None:
    """The repository in one of whose cached snapshots a file lies, if it does."""
    found = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}/", path.as_posix())
    repo = found and f"{found[1]}/{found[2]}"
    return repo if repo and path.is_relative_to(cache_folder(repo)) else None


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


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turn whatever the hub's client raises into a message that says what to do."""
    try:
        yield
    except Exception as error:  # The client passes on its HTTP library's errors, and that library varies by version.
        raise InferError(f"cannot download {subject}: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        return _explain_refusal(error)
    if isinstance(error, errors.HFValidationError):
        return _NO_SUCH_MODEL
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, or TRANSFORMERS_OFFLINE, and the cache has no complete copy. Unset it."
    no_room = _NO_ROOM.search(str(error))
    if no_room:
        return f"the hub's cache cannot be written ({no_room[0]}). Make room, or set HF_HUB_CACHE."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"the hub's cache cannot be written ({error.strerror}). Check it, or set HF_HUB_CACHE."
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"no usable answer from the hub ({detail}). Check the connection and try again, or give a local model."


def _explain_refusal(error: HfHubHTTPError) -> str:
    """The hub's own headers give the cause, since older clients lack an error class for some of them."""
    status = error.response.status_code
    code = error.response.headers.get("X-Error-Code")
    message = error.response.headers.get("X-Error-Message", "")
    if message == "Invalid credentials in Authorization header":
        return "the hub does not accept your token. Run `hf auth login` again, or correct HF_TOKEN."
    if message == "Access to this resource is disabled.":
        return "the hub has disabled that repository. Choose another."
    if code == "EgressLimitReached" or status == 429:
        return "you have reached a limit of the hub's on downloads. Try again later, or run `hf auth login`."
    if code == "RevisionNotFound":
        return "the repository has no such branch, tag or commit. Check the revision on its page."
    if code == "EntryNotFound":
        return "the repository does not have it, or no longer. Choose another model, or a newer copy."
    if code == "GatedRepo" or status == 403:
        return "the hub denies access. If the model is gated, accept its terms on its page, then run `hf auth login`."
    if status in (401, 404):  # To anyone not logged in, the hub answers 401 for a repository that does not exist.
        return _NO_SUCH_MODEL
    return f"the hub answered with HTTP status {status}. Try again later."
