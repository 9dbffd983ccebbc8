"""A chat-completions server on loopback, which a test can make misbehave."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}


def error(status, message, **headers):
    return status, {"error": {"message": message}}, headers


class ChatServer(ThreadingHTTPServer):
    """`reply(prompt, tries)` gives (status, body[, headers]), None to echo, or "hang up"."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.models = ["served"]
        self.reply = lambda prompt, tries: None
        self.calls = []
        self.busy = self.most_busy = 0
        self.lock = threading.Lock()
        self.current = threading.local()  # its `body` is that of the request which `reply` answers
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.current.body = body
        content = body["messages"][-1]["content"]
        prompt = content if isinstance(content, str) else content[1]["text"]
        with server.lock:
            tries = sum(call["prompt"] == prompt for call in server.calls)
            call = {"prompt": prompt, "body": body, "key": self.headers["Authorization"]}
            server.calls.append({**call, "time": time.monotonic()})
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        reply = server.reply(prompt, tries) or completion(f"Seen: {prompt}")
        with server.lock:
            server.busy -= 1
        if reply != "hang up":
            self.send(*(reply if self.path == "/v1/chat/completions" else error(404, "Not Found")))

    def send(self, status, body, headers=None):
        data = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **(headers or {})}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(data)
