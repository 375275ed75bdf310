"""Launching real PyTorch jobs, and reading what the capture wrote."""

import hashlib
from functools import cache
from pathlib import Path

import orjson

from scripts import fetch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "train_ddp.py"
PROGRAMS = ROOT / "tests" / "capture" / "programs"
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ""}
TIMEOUT_S = 150

python = cache(fetch.torch_python)


@cache
def framework_python():
    """A Python that has the packages of frameworks.txt on top of the one with torch."""
    pins = Path(__file__).with_name("frameworks.txt")
    name = f"frameworks-{hashlib.sha256(python().encode() + pins.read_bytes()).hexdigest()[:8]}"

    def build(folder):
        fetch.run(name, [python(), "-m", "venv", "--system-site-packages", "--without-pip", folder])
        pip = [folder / "bin/python", "-m", "pip"]
        fetch.run(name, [*pip, "install", "--no-deps", "--no-compile", "-r", pins])

    return str(fetch.cached(name, build) / "bin/python")


def torchrun(script, *args, ranks=4, flags=(), python=python):
    rendezvous = ["--standalone", "--local-addr", "127.0.0.1"]
    launcher = [python(), "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", ranks]
    return [*launcher, *flags, script, *args]


def records(path):
    """The whole lines of a trace, which may still be growing."""
    return [orjson.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]]


def only(trace, ev, **wanted):
    return [record for record in trace if record["ev"] == ev and wanted.items() <= record.items()]
