"""A Hugging Face hub on loopback, which the real client talks to."""

import dataclasses
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

COMMIT = "c0ffee".ljust(40, "0")


@dataclasses.dataclass
class Hub:
    root: Path  # The repository someone/NAME is the folder NAME in here.
    fault: object = None  # A status and its headers, or "cut".
    faulty: str = ""  # Part of the paths that meet the fault.
    downloaded: set = dataclasses.field(default_factory=set)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        fault = hub.fault if hub.faulty in path else None
        if isinstance(fault, tuple):
            return self.reply(b"", *fault)
        match = re.fullmatch(r"(?:/api/models)?/someone/([^/]+)/?(\w*)/?[^/]*/?(.*)", path)
        name, action, file = match.groups() if match else ("absent", "", "")
        if not (folder := hub.root / name).exists():
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        files = {
            str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()
        }
        hashes = {each: hashlib.sha1(content).hexdigest() for each, content in files.items()}
        if action == "resolve":
            hub.downloaded.add(file)
            return self.reply(
                files[file], 200, {"ETag": hashes[file], "X-Repo-Commit": COMMIT}, fault == "cut"
            )
        tree = [
            {"type": "file", "path": each, "size": len(files[each]), "oid": hashes[each]} for each in files
        ]
        about = {"id": f"someone/{name}", "sha": COMMIT, "siblings": [{"rfilename": each} for each in files]}
        self.reply(json.dumps(tree if action == "tree" else about).encode(), 200, {})

    do_HEAD = do_GET

    def reply(self, body, status, headers, cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = Hub(tmp_path / "hub")
        server.hub.root.mkdir()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its attempts.
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.hub
        server.shutdown()
        huggingface_hub.close_session()
