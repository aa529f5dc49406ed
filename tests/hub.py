"""A stand-in for the Hugging Face Hub's data sets, on loopback, which the real `datasets` library talks to."""

import hashlib
import http.server
import json
import re
import socket
import threading
import urllib.parse

import pytest

_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.downloaded = {}, []

    def commit(self, name, configs):
        """Publish `{config: {split: rows}}` as JSONL files and a card that lists them, and return the revision."""
        files, listed = {}, []
        for config, splits in configs.items():
            paths = [{"split": split, "path": f"{config}/{split}.jsonl"} for split in splits]
            listed.append({"config_name": config, "data_files": paths})
            files |= {x["path"]: "\n".join(map(json.dumps, splits[x["split"]])) for x in paths}
        files["README.md"] = f"---\nconfigs: {json.dumps(listed)}\n---\n"
        revision = _hash(json.dumps(files))
        self.repositories.setdefault(name, {}).update({"main": (revision, files), revision: (revision, files)})
        return revision


def _hash(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if file := _FILE.fullmatch(path):
            kind, (name, revision, inner) = "file", file.groups()
        elif call := _API.fullmatch(path):
            name, kind, revision, inner = call.groups()
        else:
            return self.reply(404, "")
        if name not in self.server.repositories:
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in self.server.repositories[name]:
            return self.reply(404, "", {"X-Error-Code": "RevisionNotFound"})
        revision, files = self.server.repositories[name][revision or "main"]
        entries = [{"type": "file", "path": x, "size": len(text), "oid": _hash(text)} for x, text in files.items()]
        entries += [{"type": "directory", "path": x, "oid": "0"} for x in {x.rpartition("/")[0] for x in files} - {""}]
        if kind == "file" and inner in files:
            self.server.downloaded += [inner] if self.command == "GET" else []
            self.reply(200, files[inner], {"X-Repo-Commit": revision, "ETag": _hash(files[inner])})
        elif kind == "paths-info":
            self.reply(200, json.dumps([x for x in entries if x["path"] in asked["paths"]]))
        elif kind == "tree" and (inside := [x for x in entries if x["path"].rpartition("/")[0] == inner]):
            self.reply(200, json.dumps(inside))
        elif kind in ("file", "tree"):
            self.reply(404, "", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision})
        else:
            self.reply(200, json.dumps({"id": name, "sha": revision}))

    do_HEAD = do_POST = do_GET

    def reply(self, status, text, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    from huggingface_hub import HfFileSystem, constants

    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **keywords):
        return look_up(host, *rest, **keywords) if host == "127.0.0.1" else pytest.fail(f"{host} was asked for")

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with Hub() as server:
        # Both libraries read HF_ENDPOINT and HF_HOME when they are imported.
        address, cache = f"http://127.0.0.1:{server.server_port}", tmp_path / "cache"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache / "hub"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        settings = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": False}
        settings |= dict.fromkeys(("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"), cache)
        settings |= dict.fromkeys(("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"), False)  # These ask other hosts.
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        HfFileSystem.clear_instance_cache()
