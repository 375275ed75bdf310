"""A local webhook that keeps every change of every incident, so no passing verdict is missed."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from rankwatch.incidents import Incident
from scripts.localservices.server import HOST


class _Change(msgspec.Struct):
    incident: Incident


class Pager(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}/"
        self.incidents = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.incidents.append(msgspec.json.decode(body, type=_Change).incident)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass
