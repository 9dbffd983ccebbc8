"""A stand-in for the Hugging Face Hub's dataset routes, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """Serves one dataset, `owner/pets`. `commit` moves its main branch."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.main = None
        self.token = None  # which a gated dataset asks for
        self.sent = {}  # bytes, by file
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def commit(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[self.main] = files


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        route = r"/(?:api/)?datasets/owner/pets(?:/([\w-]+)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, unquote(url.path))):
            return self.send(404, {}, {"X-Error-Code": "RepoNotFound"})
        action, revision, path = match.groups()
        commit = hub.main if revision in (None, "main") else revision
        if (files := hub.revisions.get(commit)) is None:
            return self.send(404, {}, {"X-Error-Code": "RevisionNotFound"})
        if action in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.send(200, {"id": "owner/pets", "sha": commit, "siblings": siblings})
        if action == "resolve":
            return self.resolve(files, path, commit)

        entries = {
            name: {"type": "file", "size": len(data), "oid": _oid(data)}
            for name, data in files.items()
        }
        entries |= {
            name.rpartition("/")[0]: {"type": "directory", "oid": "0"}
            for name in files
            if "/" in name
        }
        if action == "paths-info":
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        elif path and entries.get(path, {}).get("type") != "directory":
            return self.send(404, {}, {"X-Error-Code": "EntryNotFound"})
        else:
            deep = "recursive=true" in url.query.lower()
            names = [
                n for n in entries if (n.startswith(path) if deep else n.rpartition("/")[0] == path)
            ]
        return self.send(
            200, [{"path": name, **entries[name]} for name in names if name in entries]
        )

    do_HEAD = do_POST = do_GET

    def resolve(self, files, path, commit):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if (
            hub.token
            and path != "README.md"
            and self.headers["Authorization"] != f"Bearer {hub.token}"
        ):
            return self.send(401, {}, {"X-Error-Code": "GatedRepo"})
        if path not in files:
            return self.send(404, {}, {**headers, "X-Error-Code": "EntryNotFound"})
        data, status = files[path], 200
        headers["ETag"] = f'"{_oid(data)}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            data, status = data[int(span[1]) : int(span[2] or len(data)) + 1], 206
        if self.command == "GET":
            hub.sent[path] = hub.sent.get(path, 0) + len(data)
        return self.send(status, data, headers)

    def send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


def _oid(data):
    return hashlib.sha1(data).hexdigest()
