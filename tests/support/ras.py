"""Answers of NCCL's RAS, and a server that gives them.

The samples are answers of libnccl 2.28.9, run without a GPU as in lab/nccl.
"""

import socketserver
import threading
from pathlib import Path

import orjson


def sample(name):
    return (Path(__file__).parents[1] / "data" / "nccl-ras" / name).read_bytes()


def communicator(number, counts, silent=(), dead=(), errors=None, closing=False, host=None):
    """`counts` are by global rank: of all-reduces, or a dict by operation."""
    ranks, missing = [], []
    for index, (rank, count) in enumerate(counts.items()):
        address = host(rank) if host else f"192.0.2.{rank // 4}"
        entry = {"rank": index, "host": address, "pid": 100 + rank, "nvml_dev": rank % 4}
        if rank in silent or rank in dead:
            status = {"unresponsive": True, "considered_dead": rank in dead}
            missing.append(entry | {"status": status})
            continue
        status = {"async_error": (errors or {}).get(rank, 0), "finalize_called": closing}
        launched = count if isinstance(count, dict) else {"AllReduce": count}
        ranks.append(entry | {"status": status, "collective_counts": launched})
    return {"hash": hex(number), "size": len(counts), "ranks": ranks, "missing_ranks": missing}


def answer(*communicators, second=0):
    document = {
        "timestamp": f"2026-01-05 10:{second // 60:02}:{second % 60:02}",
        "communicators_count": len(communicators),
        "communicators": communicators,
    }
    return orjson.dumps(document, option=orjson.OPT_INDENT_2) + b"\n"


class Server(socketserver.TCPServer):
    """On a free port of loopback. It gives whatever `reply` is at the time."""

    def __init__(self, reply=b""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while (line := self.rfile.readline()) and b"status" not in line:
            pass
        self.wfile.write(self.server.reply)
