"""`analyze` on monstrous files, in a process that may take little memory and processor time."""

import gzip
import subprocess
import sys
from typing import NamedTuple

import orjson
import pytest

from rankwatch.limits import MAX_GROUPS, MAX_OPEN_SPANS, MAX_WORLD
from tests.support.records import at, beats, collectives, line, meta

MIB = 1 << 20
ADDRESS_SPACE = 512 * MIB
CPU_S = 60  # Ends a runaway. A sound run takes a small part of it.
CAPPED = f"""
import os, resource, runpy
resource.setrlimit(resource.RLIMIT_AS, ({ADDRESS_SPACE},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_S},) * 2)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each thread reserves address space.
runpy.run_module("rankwatch", run_name="__main__")
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")


class Outcome(NamedTuple):
    job: dict | None
    notes: str


@pytest.fixture
def analyze(tmp_path):
    def run(files):
        for name, content in files.items():
            with (tmp_path / name).open("wb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
        command = [sys.executable, "-c", CAPPED, "analyze", "--json", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        for name in files:
            (tmp_path / name).unlink()
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        (job,) = orjson.loads(done.stdout)["jobs"]
        return Outcome(job, done.stderr)

    return run


def packed(head, filler, mib):
    """A gzip file of `mib` MiB that is small on disk, and quick to make."""
    return gzip.compress(head) + gzip.compress(filler * (MIB // len(filler))) * mib


def test_a_line_with_no_end_is_one_skipped_line(analyze):
    # Stored blocks between the packed ones keep it under the ratio of a gzip bomb.
    mib = gzip.compress(b"x" * (MIB - 8192)) + gzip.compress(b"x" * 8192, compresslevel=0)
    job, _ = analyze({"t.gz": [gzip.compress(meta() + collectives([1])), *[mib] * 520]})
    assert (job["spans"], job["skipped_lines"]) == (1, 1)
    assert "t.gz:4: the line is longer than 1,048,576 bytes" in job["problems"][0]


def test_deep_nesting_and_gzip_bombs_are_named_and_the_other_files_are_read(analyze):
    deep = b"[" * 400_000 + b"]" * 400_000
    refused = {
        "bomb.gz": packed(b"", b"\0", 4096),
        "trace-bomb.gz": packed(meta(1), b"\n" + b" " * 1023, 4096),
        "profile-bomb.gz": packed(b'{"schemaVersion":1,"traceEvents":[', b" ", 4096),
        "profile.json": b'{"schemaVersion":1,"traceEvents":[{"args":{"x":%s}}]}' % deep,
        "dump.json": b'{"version":"2.10","pg_config":{},"entries":[{"frames":%s}]}' % deep,
        "rocprof.json": b'{"rocprofiler-sdk-tool":[{"x":%s}]}' % deep,
        "dump.pickle": b"\x80\x02}X\x07\0\0\0entries" + b"]" * 100_000 + b"a" * 99_999 + b"s.",
    }
    nested = b'{"ev":"hb","ts":1,"x":%s}\n' % deep
    job, notes = analyze(refused | {"t": meta() + nested + collectives([1])})
    assert job["spans"] == 1
    assert any("/t:2: " in problem for problem in job["problems"])
    assert [name for name in refused if f"/{name}:" not in notes] == []
    assert notes.count("unpacks to over 200 times its size") == 3


def test_a_million_open_spans_are_counted(analyze):
    call = b'"cat":"coll","name":"barrier","group":"world","seq":%d'
    kinds = (call, b'"cat":"call","name":"f%d"')
    begins = (
        b'{"ev":"B","ts":%d,"id":%d,%s}\n' % (at(1), n, kinds[n % 2] % (n // 2))
        for n in range(10**6)
    )
    job, _ = analyze({"t": (part for parts in ([meta()], begins) for part in parts)})
    assert job["open_spans"] == 2 * MAX_OPEN_SPANS
    assert job["dropped_records"] == 10**6 - job["open_spans"]


def test_absurd_ranks_and_sizes_are_skipped_lines(analyze):
    absurd = [
        meta(10**12),
        meta(-1),
        meta(0, world=10**12),
        meta(MAX_WORLD),
        meta(5, world=4),
        meta(0),
        line("group", group="g", ranks=[[0, 10**12, 1]]),
        line("group", group="g", ranks=[[0, MAX_WORLD, 1]] * 1000),
        line("B", id=0, cat="p2p", name="send", peer=10**12, seq=0),
    ]
    job, _ = analyze({"t": absurd})
    assert (job["world"], job["skipped_lines"], len(job["problems"])) == (1, 8, 8)


@pytest.mark.parametrize("groups", [1, MAX_GROUPS])
def test_one_rank_of_the_largest_world_is_reported_and_its_groups_are_dropped(analyze, groups):
    lines = [meta(world=MAX_WORLD)]
    for n in range(groups):
        lines += [line("group", group=f"g{n}", ranks=[0, [n + 1, MAX_WORLD, 1]])]
        lines += [line("B", 1, id=n, cat="coll", name="barrier", group=f"g{n}", seq=0)]
    job, _ = analyze({"t": [*lines, beats(*range(2, 30)), line("timeout", 30)]})
    assert (job["world"], job["ranks_seen"], job["open_spans"]) == (MAX_WORLD, 1, groups)
    assert job["dropped_records"] >= groups
