"""A stand-in for the hub on loopback. Every repository has the same files."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests += 1
        hub.paths.append(path)
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        if refusal := hub.refusals.get(name or "listing"):
            self.reply(*refusal)
        elif name:
            self.send_file(commit, name)
        else:
            self.send_listing(path.partition("/revision/")[2] or "main")

    def files_at(self, commit):
        return self.server.history.get(commit, self.server.files)

    def send_listing(self, revision):
        hub = self.server
        commit = {"main": hub.commit, **hub.refs}.get(revision, revision)
        if commit != hub.commit and commit not in hub.history:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name, "size": len(data)} for name, data in self.files_at(commit).items()]
        self.reply(200, {}, json.dumps({"id": "org/repo", "sha": commit, "siblings": siblings}).encode())

    def send_file(self, commit, name):
        hub, data = self.server, self.files_at(commit)[name]
        etag = hashlib.sha256(data) if name in hub.large else hashlib.sha1(name.encode() + data)
        headers = {"ETag": etag.hexdigest(), "X-Repo-Commit": commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.heeds_ranges:
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            hub.ranged_bytes += len(part)
            headers["Content-Range"] = f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(data)}"
            return self.reply(206, headers, part)
        if self.command == "GET" and not wanted:
            hub.downloads.append(name)
        self.reply(200, headers, data, name in hub.cut)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that wanted only a header hangs up.
                self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commit, server.files = "a" * 40, files
        server.refusals, server.downloads, server.paths, server.requests = {}, [], [], 0
        server.cut = set()  # Files whose download breaks off half way.
        server.large = set()  # Files that are in LFS, whose ETag is their SHA-256.
        server.history = {}  # The files of other commits than the newest.
        server.refs = {}  # The commits of other revisions than main.
        server.heeds_ranges, server.ranged_bytes = True, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
