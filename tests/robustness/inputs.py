"""One small, sound input for each format, and ways to damage it."""

import gzip
import pickle
import re

import orjson

from tests.producers.formats.logs import test_torch, test_wrapping
from tests.producers.formats.node import test_kernel_log
from tests.producers.formats.profiles import test_rocprofv3_kernels as rocprof
from tests.producers.formats.profiles import test_torch_profiler as profiler
from tests.producers.formats.telemetry.test_line_formats import FILES as TELEMETRY
from tests.support import logs, ras
from tests.support.profiles import dump, entry
from tests.support.records import beats, collectives, line, meta
from tests.support.telemetry import inspector

_NATIVE = b"".join(
    [
        meta(1, world=4, host="node", pid=7, proc="p", attempt=0, device=1),
        line("group", group="world", ranks=[[0, 3, 1], 3]),
        line("B", id=0, cat="step", name="step", step=1),
        collectives([1, 2, 3], first=1),
        line("B", 3, id=4, cat="p2p", name="send", peer=2, seq=0, bytes=64),
        line("E", 4, id=4, dur_ns=50, error="reset"),
        line("E", 4, id=0),
        line("gauge", 4, name="tensor_active", device="0", value=0.5),
        beats(5, 6),
        line("timeout", 7, waited_ns=6),
        line("exit", 8, code=1, signal=9),
    ]
)
_DUMP = dump(
    [
        entry(1, duration_ms=1.5, time_discovered_started_ns=5, time_discovered_completed_ns=9),
        entry(2, "nccl:send 0->1", p2p_seq_id=1, group=("7", "PP")),
        entry(2, done=False, timeout_ms=600_000),
    ],
    {"0": ("default_pg", [0, 1, 2, 3]), "7": ("PP", [1, 3])},
    pg_status={"0": {"last_enqueued_collective": "2", "last_completed_collective": "1"}},
)
_TORCH = [
    logs.timed_out(1),
    test_torch.dump_signal(2, 7, 6),
    f"RuntimeError: Detected mismatch between collectives on ranks. "
    f"{test_torch.fingerprint(0, [4])}, but {test_torch.fingerprint(1, [8])}.\n",
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n[0]:\n",
    *test_torch.summary(3, -9),
]
_NCCL = test_wrapping.LOG + logs.call(1, "Send", root=0) + logs.warning("NET/IB : Got async event")
_NCCL_LINES = _NCCL.splitlines(keepends=True)
_P2P = {"p2p": "Send", "p2p_sn": 1, "p2p_peer": 1, "p2p_exec_time_us": 5, "p2p_msg_size_bytes": 8}

INPUTS = {
    "native": _NATIVE,
    "native-gzip": gzip.compress(_NATIVE, mtime=0),
    "native-utf-16": _NATIVE.decode().encode("utf-16"),
    "dump-json": orjson.dumps(_DUMP),
    "dump-pickle": pickle.dumps(_DUMP, 2),
    "profiler": orjson.dumps(profiler.trace(profiler.RECORDS)),
    "rocprof-csv": rocprof.api_csv("RCCL_API", rocprof.CALLS).encode(),
    "rocprof-json": orjson.dumps(rocprof.results()),
    "rocprof-sqlite": rocprof.database(),
    "nccl": _NCCL.encode(),
    "nccl-cri": "".join(map(test_wrapping.cri, _NCCL_LINES)).encode(),
    "nccl-docker": "".join(map(test_wrapping.docker, _NCCL_LINES)).encode(),
    "torch": "".join(_TORCH).encode(),
    "ras-text": ras.sample("rank2-killed.txt") + ras.sample("rank1-behind.txt"),
    "ras-json": ras.sample("rank1-behind.json") + ras.sample("rank2-killed.json"),
    **TELEMETRY,
    "kernel-log": test_kernel_log.SAMPLE,
    "inspector-verbose": inspector(0, 50, 20, verbose=True) + inspector(1, 90, 5, p2p=_P2P),
}

_NUMBERS = [0, 1, 2, -1, 99, 1 << 20, 1 << 31, 1 << 53, 1 << 62, 1 << 63, 1 << 64, -(1 << 63)]
_VALUES = [*_NUMBERS, 10**30, 0.5, 1e308, -1e308, None, True, "", "x" * 5000, "\0", [], [[]], {}]
_DIGITS = [
    *(b"%d" % n for n in _NUMBERS),
    b"9" * 30,
    b"9" * 5000,
    b"1e999",
    b"NaN",
    b"",
    "²".encode(),
]
_WORDS = [b"", b"x" * 5000, b"null", b"\\ud800", b"\xff", b"\0", "٣İ".encode(), b'"', b"[" * 2000]


def damaged(name, random):
    """The input with a few faults: in its structure where it has one, or else in its bytes."""
    data = INPUTS[name]
    if name == "dump-pickle" and random.random() < 0.7:
        return pickle.dumps(with_odd_value(_DUMP, random), 2)
    if name == "rocprof-sqlite" and random.random() < 0.7:
        column = random.choice(["category", "name", "stack_id", "start", '"end"'])
        value = random.choice([*_NUMBERS, "NULL", "1e999", "'x'", "x'ff'", "zeroblob(5000)"])
        row = random.randrange(1, 15)
        return rocprof.database(f"UPDATE rocpd_rows SET {column} = {value} WHERE rowid = {row}")
    for _ in range(random.randint(1, 3)):
        data = random.choice(_FAULTS)(data, random) or data
    return data


def with_odd_value(tree, random):
    """A copy of a tree of lists and maps, with one node replaced or left out."""
    if not isinstance(tree, dict | list | tuple) or not tree or random.random() < 0.05:
        return random.choice(_VALUES)
    copy = dict(tree) if isinstance(tree, dict) else list(tree)
    keys = list(copy) if isinstance(copy, dict) else range(len(copy))
    (key,) = random.choices(keys, [len(repr(copy[key])) ** 0.5 for key in keys])
    if random.random() < 0.05:
        del copy[key]
    else:
        copy[key] = with_odd_value(copy[key], random)
    return copy


def with_odd_bytes(data, random):
    start = random.randrange(len(data))
    stop = start + random.choice([0, 1, 1, 1, 8, len(data)])
    return data[:start] + random.randbytes(random.choice([0, 1, 1, 4])) + data[stop:]


def _replacing(pattern, options):
    def replace(data, random):
        if matches := list(re.finditer(pattern, data)):
            match, option = random.choice(matches), random.choice(options)
            if random.random() < 0.2:  # A value that several records must share.
                return re.sub(pattern, lambda m: option if m[0] == match[0] else m[0], data)
            return data[: match.start()] + option + data[match.end() :]
        return None

    return replace


def _with_odd_record(data, random):
    lines = data.split(b"\n")
    at = random.randrange(len(lines))
    try:
        lines[at] = orjson.dumps(with_odd_value(orjson.loads(lines[at]), random))
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return _with_odd_number(data, random)
    return b"\n".join(lines)


def _with_lines_mixed(data, random):
    lines = data.splitlines(keepends=True)
    return b"".join(random.choices(lines, k=len(lines) + 1))


_with_odd_number = _replacing(rb"\d+", _DIGITS)
_FAULTS = [
    *[_with_odd_number, _with_odd_record] * 2,
    _replacing(rb"[A-Za-z_][\w-]*", _WORDS),
    _with_lines_mixed,
    with_odd_bytes,
]
