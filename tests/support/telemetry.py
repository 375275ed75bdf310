"""Lines as tracers, plugins and exporters write them, and a local exporter."""

import threading
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import orjson


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def ofi(event, time="100.000000001", pid=7, request="0xA0", fields="dev = 0"):
    return (
        f"[{time}] node-1 nccl_ofi_plugin:{event}: {{ cpu_id = 1 }}, {{ vpid = {pid} }}, "
        f"{{ {fields}, request = {request}, nccl_req = 0x1 }}\n"
    ).encode()


def dlrover(name, kind, seconds=0, id="a1", pid=7, target="Trainer", json=False, **content):
    time = (datetime(2026, 1, 15, 12) + timedelta(seconds=seconds)).isoformat()
    if json:
        head = {"pid": str(pid), "event_id": id, "event_time": time, "target": target}
        return orjson.dumps(head | {"name": name, "event_type": kind, "content": content}) + b"\n"
    head = f"[{time}] [{pid}] [{id}] [{target}] [{name}] [{kind}] "
    return head.encode() + orjson.dumps(content) + b"\n"


def inspector(seq, end_us, took_us, rank=0, size=4, nodes=1, comm="0xab", pid=7, **more):
    """An AllReduce. `dump_us` delays the writing, and `verbose` adds the kernel's times."""
    call = {"coll": "AllReduce", "coll_sn": seq, "coll_exec_time_us": took_us}
    call["coll_msg_size_bytes"] = 65536
    epoch_us = 1_800_000_000 * 10**6
    if more.get("verbose"):
        stops = [{"kernel_stop_ts": ts} for ts in (0, epoch_us + end_us)]
        call["event_trace_ts"] = {"kernel_events": stops}
    written_us = epoch_us + more.get("dump_us", end_us)
    record = {
        "header": {"id": comm, "rank": rank, "n_ranks": size, "nnodes": nodes},
        "metadata": {"dump_timestamp_us": written_us, "hostname": "node-1", "pid": pid},
    }
    perf = {"p2p_perf": more["p2p"]} if "p2p" in more else {"coll_perf": call}
    return orjson.dumps(record | perf) + b"\n"


def tensor(value, gpu=0, labels='Hostname="node-1"'):
    return f'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{{gpu="{gpu}",{labels}}} {value}\n'.encode()


class FakeExporter:
    """Answers every request with `status`, `headers` and `body`, while `answering` is set."""

    def __init__(self, body=b""):
        self.body, self.status, self.headers = body, 200, {}
        self.requests = []
        self.answering = threading.Event()
        self.answering.set()
        exporter = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                exporter.requests.append(self.path)
                exporter.answering.wait()
                body = exporter.body
                self.send_response(exporter.status)
                for name, value in ({"Content-Length": len(body)} | exporter.headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/metrics"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()
