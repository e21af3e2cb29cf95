"""A Hugging Face hub on this machine, with as much of the protocol as the library needs."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GATED = "Access to model is restricted. " + "You must accept its licence. " * 12 + "Please log in."
TOKEN = "made-up"
_REQUEST = re.compile(r"(?:/api/models)?/(.+?/.+?)/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub(ThreadingHTTPServer):
    """`repositories[name][revision][file]` is a file's bytes. `sent` lists the whole files sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.gated, self.sent, self.requests = {}, set(), [], 0

    def add(self, name, files, revision="main"):
        self.repositories.setdefault(name, {})[revision] = files


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests += 1
        path += "/revision/main" * bool(re.fullmatch("/api/models/[^/]+/[^/]+", path))
        found = _REQUEST.fullmatch(path)
        if not found or found[1] not in hub.repositories:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        name, kind, revision, file = map(unquote, found.groups())
        commits = {_hash(each.encode()): files for each, files in hub.repositories[name].items()}
        commit = revision if revision in commits else _hash(revision.encode())
        if commit not in commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = commits[commit]
        if kind == "revision":
            return self.reply(200, {}, json.dumps({"id": name, "sha": commit}).encode())
        if kind == "tree":
            entries = [
                {"type": "file", "path": each, "size": len(data), "oid": _hash(data)}
                for each, data in files.items()
            ]
            return self.reply(200, {}, json.dumps(entries).encode())
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED})
        headers = {"X-Repo-Commit": commit, "ETag": _hash(files[file])}
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, headers, files[file][: int(part[1]) + 1])
        hub.sent += [file] * (self.command == "GET")
        return self.reply(200, headers, files[file])

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass
