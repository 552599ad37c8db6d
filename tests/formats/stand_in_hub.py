"""As much of the Hugging Face hub as its client needs to upload and download, on loopback."""

import base64
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants, hf_api

TOKEN = "hf_stand_in"
COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {"private": bool, "files": {name: bytes}}
        self.large_files = {}
        self.downloads = []
        self.refuses_commits = False
        self.is_down = False
        self.token_role = "write"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, headers = self.route(unquote(urlparse(self.path).path), body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, path, body):
        hub = self.server
        if path.startswith("/large/"):
            hub.large_files[path.removeprefix("/large/")] = body
            return 200, {}, {}
        if hub.is_down:
            return 503, {"error": "Down for maintenance"}, {}
        needs_token = self.command == "POST" or path == "/api/whoami-v2"
        if needs_token and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}, {}
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "auth": {"accessToken": {"role": hub.token_role}}}, {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            private = bool(asked.get("private")) or asked.get("visibility") == "private"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, {"private": private, "files": {}})
            return status, {"url": f"{hub.url}/{name}"}, {}
        found = re.match(r"(?:/api/models)?/([^/]+/[^/.]+)(?:\.git)?/?([^/]*)/?[^/]*/?(.*)", path)
        if not found or found[1] not in hub.repos:
            return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        name, action, file = found.groups()
        if action == "resolve":
            return self.download(hub.repos[name]["files"], file)
        if action == "commit":
            return self.commit(name, [json.loads(line) for line in body.splitlines()])
        return 200, self.describe(name, action, json.loads(body or "{}")), {}

    def download(self, files, file):
        headers = {"X-Repo-Commit": COMMIT}
        if file not in files:
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        self.server.downloads += [file] * (self.command == "GET")
        return 200, files[file], headers | {"ETag": hashlib.sha1(files[file]).hexdigest()}

    def describe(self, name, action, asked):
        repo = self.server.repos[name]
        if action == "tree":
            files = [] if "additional_chat_templates" in self.path else repo["files"]
            return [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in files]
        if action == "preupload":
            modes = {True: "lfs", False: "regular"}
            files = [
                {"path": path, "uploadMode": modes[path.endswith("tensors")], "shouldIgnore": False}
                for path in (file["path"] for file in asked["files"])
            ]
            return {"files": files}
        if action == "info":
            objects = [
                item | {"actions": {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}}
                for item in asked["objects"]
            ]
            return {"objects": objects}
        siblings = [{"rfilename": file} for file in repo["files"]]
        return {"id": name, "private": repo["private"], "sha": COMMIT, "siblings": siblings}

    def commit(self, name, lines):
        if self.server.refuses_commits:
            return 403, {"error": "Storage quota exceeded"}, {}
        files = self.server.repos[name]["files"]
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return (
            200,
            {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT},
            {},
        )


def _loopback_only(host, *rest, _resolve=socket.getaddrinfo, **options):
    assert host == "127.0.0.1", f"the client went past the stand-in, to {host}"
    return _resolve(host, *rest, **options)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The real client, pointed at the stand-in, with a cache and a token of its own."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)
        monkeypatch.setattr(socket, "getaddrinfo", _loopback_only)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        huggingface_hub.close_session()  # The next one reads the proxy settings again.
        yield server
        huggingface_hub.close_session()
        server.shutdown()
