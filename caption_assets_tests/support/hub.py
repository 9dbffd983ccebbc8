"""A stand-in for the Hugging Face Hub, on loopback. Under /files it is a plain web server."""

import hashlib
import json
import os
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """Serves one repository, `owner/pets`, as a dataset or a model. `commit` moves its main."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.main = None
        self.token = None  # which a gated dataset asks for
        self.ranges = True  # whether it heeds them
        self.sent = Counter()  # bytes, by file
        self.gets = Counter()  # by file
        self.served = 0  # bytes, of all replies
        self.fault = lambda method, path: None  # or a status and headers to answer with
        self.counting = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def commit(self, files):
        files = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        self.main = _oid(repr({name: _oid(data) for name, data in files.items()}).encode())
        self.revisions[self.main] = files

    def reset_counts(self):
        self.sent, self.gets, self.served = Counter(), Counter(), 0

    def environment(self, home):
        """For a process whose Hub this is, and which calls no other host."""
        clean = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        ours = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        return clean | ours | {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if fault := hub.fault(self.command, url.path):
            return self.send(fault[0], {}, fault[1])
        if url.path.startswith("/files/"):
            return self.resolve(hub.revisions[hub.main], unquote(url.path[7:]), hub.main)
        route = r"/(?:api/)?(?:datasets/|models/)?owner/pets(?:/([\w-]+)/([^/]+)/?(.*))?"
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
            str(folder): {"type": "directory", "oid": "0"}
            for name in files
            for folder in PurePosixPath(name).parents[:-1]
        }
        if action == "paths-info":
            names = parse_qs(body.decode())["paths"]
        elif path and entries.get(path, {}).get("type") != "directory":
            return self.send(404, {}, {"X-Error-Code": "EntryNotFound"})
        else:
            deep = "recursive=true" in url.query.lower()
            inside = [name for name in entries if name.startswith(f"{path}/".lstrip("/"))]
            names = [name for name in inside if deep or name.rpartition("/")[0] == path]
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
        if hub.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            data, status = data[int(span[1]) : int(span[2] or len(data)) + 1], 206
        if self.command == "GET":
            with hub.counting:
                hub.sent[path] += len(data)
                hub.gets[path] += 1
        return self.send(status, data, headers)

    def send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with self.server.counting:
                self.server.served += len(data)
            self.wfile.write(data)


def _oid(data):
    return hashlib.sha1(data).hexdigest()
