"""A real Alertmanager on loopback, and a server that records the JSON posted to it."""

import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import orjson

from scripts import fetch
from scripts.localservices.server import HOST, Server


class Post(NamedTuple):
    path: str
    headers: dict
    body: object


class Receiver(ThreadingHTTPServer):
    """Answers with each of `answers`, a status and headers, and then with 200."""

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.posts = []
        self.answers = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = orjson.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers = self.server.answers.pop(0) if self.server.answers else (200, {})
        self.server.posts.append(Post(self.path, dict(self.headers), body))
        self.send_response(status)
        for name, value in {"Content-Length": "0", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class Alertmanager(Server):
    """Notifies `receiver` of each alert at once, and of its end."""

    name = "alertmanager"
    ready_line = "Listening on"

    def __init__(self, receiver):
        super().__init__()
        self.url = f"http://{HOST}:{self.port}"
        self._receiver = receiver

    def _prepare(self):
        route = {"receiver": "r", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
        receiver = {"name": "r", "webhook_configs": [{"url": self._receiver.url}]}
        config = orjson.dumps({"route": route, "receivers": [receiver]})
        (self.folder / "config.yml").write_bytes(config)
        return [
            fetch.program("prometheus-alertmanager"),
            "--config.file=config.yml",
            "--storage.path=data",
            f"--web.listen-address={HOST}:{self.port}",
            "--cluster.listen-address=",
        ]

    def firing(self, job):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/api/v2/alerts", timeout=30) as response:
            alerts = orjson.loads(response.read())
        return [alert for alert in alerts if alert["labels"]["training_job"] == job]

    def notified(self, job):
        """The status and severity of each alert that it has passed on."""
        alerts = [alert for post in self._receiver.posts for alert in post.body["alerts"]]
        ours = [alert for alert in alerts if alert["labels"]["training_job"] == job]
        return [(alert["status"], alert["labels"]["severity"]) for alert in ours]
