"""A stand-in for the hub on loopback. Every repository has the same files."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests += 1
        hub.paths.append(path)
        name = path.partition(f"/resolve/{hub.commit}/")[2]
        if refusal := hub.refusals.get(name or "listing"):
            self.reply(*refusal)
        elif name:
            hub.downloads += [name] if self.command == "GET" else []
            etag = hashlib.sha1(name.encode() + hub.files[name]).hexdigest()
            self.reply(200, {"ETag": etag, "X-Repo-Commit": hub.commit}, hub.files[name], name in hub.cut)
        else:
            listing = {"id": "org/repo", "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.reply(200, {}, json.dumps(listing).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", is_cut=False):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commit, server.files = "a" * 40, files
        server.refusals, server.downloads, server.paths, server.requests = {}, [], [], 0
        server.cut = set()  # Files whose download breaks off half way.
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
        yield server
        server.shutdown()
