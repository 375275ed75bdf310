"""`rankwatch analyze` on Flight Recorder pickles, beside the analyser of nvidia-resiliency-ext.

Each run is a new process of the same Python, timed with its imports, from cached bytecode.
"""

import os
import pickle
import re
import resource
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import orjson

from benchmarks.harness import Bench, Figure, WrongResult
from scripts import fetch

PEER_VERSION = "0.7.1"
WORKLOADS = ((1024, 20), (16, 2000))
"""Dumps, and the calls in each."""
STUCK_RANK = 5

_PEER = "nvidia_resiliency_ext.attribution.trace_analyzer.fr_attribution"
_TENSOR_RANKS = 8
_START_NS = 1_758_610_000 * 10**9
_EARLIER_CALLS = 40_000
_LAYER = (
    ("tensor", "_all_gather_base", [4096, 1, 5120]),
    ("tensor", "_reduce_scatter_base", [8192, 1, 5120]),
    ("data", "all_reduce", [26_214_400]),
    ("tensor", "all_reduce", [4096, 5120]),
)
_LOSS = ("world", "all_reduce", [1])
_STACK = [
    {"name": f"forward_{depth}", "filename": f"/opt/trainer/model/part_{depth}.py", "line": 300}
    for depth in range(12)
]
# A child's `ru_maxrss` starts from the size of its parent, so each process reports its own peak.
_LAUNCHER = """\
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
module, _, function = sys.argv.pop(1).partition(":")
if function:
    runpy.run_module(module)[function]()
else:
    runpy.run_module(module, run_name="__main__")
"""


class _Run(NamedTuple):
    cpu_s: float
    peak_mb: float
    output: str


class _TorchPickler:
    """Writes what torch's C++ pickler does, which shares only strings and stack frames."""

    def __init__(self) -> None:
        self._memo: dict[str | int, bytes] = {}

    def dumps(self, value: object) -> bytes:
        return pickle.PROTO + b"\2" + self._encode(value) + pickle.STOP

    def _encode(self, value: Any) -> bytes:
        if isinstance(value, str):
            return self._memo.get(value) or self._share(value, _text(value))
        if isinstance(value, tuple):
            return b"".join(map(self._encode, value)) + pickle.TUPLE2
        if isinstance(value, list):
            items = b"".join(map(self._encode, value))
            return pickle.EMPTY_LIST + pickle.MARK + items + pickle.APPENDS
        if not isinstance(value, dict):
            return pickle.dumps(value, 2)[2:-1]
        if id(value) in self._memo:
            return self._memo[id(value)]
        items = b"".join([self._encode(part) for item in value.items() for part in item])
        data = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        return self._share(id(value), data) if "filename" in value else data

    def _share(self, key: str | int, data: bytes) -> bytes:
        index = bytes([len(self._memo)])
        self._memo[key] = pickle.BINGET + index
        return data + pickle.BINPUT + index


def _text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()


def _dump(rank: int, world: int, calls: int, frames: bool) -> dict[str, Any]:
    """The stuck rank made neither of the last two calls: one of its tensor group, one of all."""
    node, local = divmod(rank, _TENSOR_RANKS)
    first = node * _TENSOR_RANKS
    groups = {
        "world": ("0", "default_pg", range(world)),
        "data": (str(1 + local), "DATA_PARALLEL_GROUP", range(local, world, _TENSOR_RANKS)),
        "tensor": (
            str(1 + _TENSOR_RANKS + node),
            "TENSOR_MODEL_PARALLEL_GROUP",
            range(first, first + _TENSOR_RANKS),
        ),
    }
    plan = [_LAYER[number % len(_LAYER)] for number in range(calls)] + [_LAYER[0], _LOSS]
    finished = calls if node == STUCK_RANK // _TENSOR_RANKS else calls + 1
    enqueued, completed = (dict.fromkeys(groups, _EARLIER_CALLS) for _ in range(2))
    stacks = {
        name: [{"name": name, "filename": "/opt/torch/distributed_c10d.py", "line": 3245}, *_STACK]
        for _, name, _ in _LAYER
    }
    entries = []
    for number, (group, name, shape) in enumerate(plan[:calls] if rank == STUCK_RANK else plan):
        done = number < finished
        enqueued[group] += 1
        completed[group] += done
        created_ns = _START_NS + number * 10**6 + rank
        entry = {
            "record_id": len(groups) * _EARLIER_CALLS + number,
            "pg_id": list(groups).index(group),
            "process_group": groups[group][:2],
            "thread_name": "python3",
            "thread_id": str(23_456_244_340_032 + rank),
            "collective_seq_id": enqueued[group],
            "p2p_seq_id": 0,
            "op_id": enqueued[group],
            "profiling_name": f"nccl:{name}",
            "time_created_ns": created_ns,
            "input_sizes": [list(shape)],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [list(shape)],
            "output_dtypes": ["BFloat16"],
            "state": "completed" if done else "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": created_ns + 5 * 10**7 if done else None,
            "retired": done,
            "timeout_ms": 600_000,
            "is_p2p": False,
        }
        entries.append({"frames": list(stacks[name]), **entry} if frames else entry)
    return {
        "version": "2.9",
        "pg_config": {
            name: {"name": name, "desc": description, "ranks": str(list(ranks))}
            for name, description, ranks in groups.values()
        },
        "nccl_version": "2.27.3",
        "pg_status": {
            str(index): {
                "last_enqueued_collective": enqueued[group],
                "last_started_collective": -1,
                "last_completed_collective": completed[group],
            }
            for index, group in enumerate(groups)
        },
        "entries": entries[-calls:],
    }


def write_dumps(folder: Path, world: int, calls: int, frames: bool) -> None:
    folder.mkdir()
    for rank in range(world):
        content = _dump(rank, world, calls, frames)
        (folder / f"_dump_{rank}").write_bytes(_TorchPickler().dumps(content))


def _peer_folder() -> Path:
    """The analyser needs only the standard library, so one wheel serves on any machine."""
    name = f"nvidia-resiliency-ext-{PEER_VERSION}"

    def install(folder: Path) -> None:
        fetch.run(name, [sys.executable, "-m", "venv", folder / "venv"])
        pip = [folder / "venv/bin/python", "-m", "pip", "install", "--no-deps", "--no-compile"]
        wheel = ["--python-version", "3.12", "--platform", "manylinux_2_39_x86_64"]
        pin = f"nvidia-resiliency-ext=={PEER_VERSION}"
        fetch.run(name, [*pip, *wheel, "--target", folder / "packages", pin])

    return fetch.cached(name, install) / "packages"


def _run(bench: Bench, program: str, *arguments: str | Path, **variables: str) -> _Run:
    env = os.environ | variables | {"PYTHONPYCACHEPREFIX": str(bench.folder / "bytecode")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", _LAUNCHER, program, *arguments]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, env=env, cwd=bench.folder, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    notes, _, status = done.stderr.rpartition("Name:\t")
    if done.returncode:
        raise WrongResult(f"{program} ended with exit code {done.returncode}: {notes[-300:]}")
    took_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    peak_kb = int(status.partition("VmHWM:")[2].split()[0])
    return _Run(took_s, peak_kb * 1024 / 1e6, done.stdout)


def _ours(bench: Bench, folder: Path) -> _Run:
    run = _run(bench, "rankwatch.cli.main:main", "analyze", folder, "--json")
    (job,) = orjson.loads(run.output)["jobs"]
    verdicts = [(incident["kind"], *incident["culprits"]) for incident in job["incidents"]]
    if verdicts != [("hang", STUCK_RANK)] or job["skipped_lines"]:
        raise WrongResult(f"analyze misread the dumps: {verdicts}; {job['summary']}")
    return run


def _theirs(bench: Bench, folder: Path) -> _Run:
    return _run(bench, _PEER, "--fr-path", folder, "--emit-stdout", PYTHONPATH=str(_peer_folder()))


def _blamed(table: str) -> set[int]:
    """The ranks in the last column of the peer's table."""
    cells = (line.rpartition("|")[2] for line in table.splitlines() if "|" in line)
    return {int(rank) for cell in cells for rank in re.findall(r"\d+", cell)}


def _compare(bench: Bench, label: str, folder: Path) -> Iterator[Figure]:
    pairs = [(_ours(bench, folder), _theirs(bench, folder)) for _ in range(bench.sizes.repeats)]
    pairs.sort(key=lambda pair: pair[0].cpu_s / pair[1].cpu_s)
    ratios = [ours.cpu_s / theirs.cpu_s for ours, theirs in pairs]
    ours, theirs = pairs[len(pairs) // 2]
    blamed = _blamed(theirs.output)
    if STUCK_RANK not in blamed:
        raise WrongResult(f"NVIDIA's analyser did not name the stuck rank of {label}")
    detail = f"{ours.cpu_s:.2f} over {theirs.cpu_s:.2f} CPU s"
    if len(pairs) > 1:
        detail += f"; {ratios[0]:.2f} to {ratios[-1]:.2f} in {len(pairs)} runs"
    if len(blamed) > 1:
        detail += f"; NVIDIA's also names {len(blamed) - 1} healthy ranks"
    yield Figure(f"{label}: time", ours.cpu_s / theirs.cpu_s, "x NVIDIA's", 1.0, detail)
    our_mb, their_mb = (median(run.peak_mb for run in runs) for runs in zip(*pairs, strict=True))
    detail = f"{our_mb:.0f} over {their_mb:.0f} MB"
    yield Figure(f"{label}: memory", our_mb / their_mb, "x NVIDIA's", 1.0, detail)


def measure(bench: Bench) -> Iterator[Figure]:
    warm_up = bench.folder / "dumps-warm-up"
    write_dumps(warm_up, 2 * _TENSOR_RANKS, len(_LAYER), frames=False)
    _ours(bench, warm_up)
    _theirs(bench, warm_up)
    # Stack frames cost the peer much more than they cost rankwatch, and many dumps have none.
    for frames in (True, False):
        for world, calls in WORKLOADS:
            folder = bench.folder / f"dumps-{world}-{'frames' if frames else 'bare'}"
            write_dumps(folder, world, calls, frames)
            label = f"`analyze`, {world:,} dumps of {calls:,} calls"
            yield from _compare(bench, label if frames else f"{label}, no frames", folder)
