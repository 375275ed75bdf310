"""Telling apart jobs that share a name: their files, and their launches."""

import errno
import fcntl
import os

import pytest

from rankwatch.producers.capture.runtime.claim import claim
from rankwatch.producers.capture.runtime.identity import launch

ENV = {"RANK": "0", "MASTER_ADDR": "node-0", "MASTER_PORT": "29500"}
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8"}


@pytest.mark.parametrize(
    ("locks", "writer", "last", "age_s", "name"),
    [
        (True, "here", "hb", 0, "rank0.jsonl"),
        (True, "there", "hb", 0, "rank0-2.jsonl"),
        (True, "there", "exit", 0, "rank0.jsonl"),
        (True, "there", "hb", 600, "rank0.jsonl"),
        (False, "here", "hb", 0, "rank0-2.jsonl"),
        (False, "here", "exit", 0, "rank0.jsonl"),
    ],
)
def test_a_live_trace_that_no_lock_protects(
    tmp_path, monkeypatch, locks, writer, last, age_s, name
):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    if not locks:
        monkeypatch.setattr(fcntl, "lockf", refuse)
    path = tmp_path / "rank0.jsonl"
    path.write_text(f'{{"ev":"meta","host":"{writer}"}}\n{{"ev":"{last}"}}\n')
    os.utime(path, (0, path.stat().st_mtime - age_s))
    assert claim(str(path), "here") == str(tmp_path / name)


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ({"MASTER_ADDR": "localhost"}, {"RANK": "1"}, True),
        ({}, {"MASTER_PORT": "29501"}, False),
        ({"LOCAL_WORLD_SIZE": "8"}, {"LOCAL_WORLD_SIZE": "8"}, False),
        ({"TORCHELASTIC_RUN_ID": "a"}, {"TORCHELASTIC_RUN_ID": "b"}, False),
        (STEP, STEP, True),
        (STEP, {**STEP, "SLURM_STEP_ID": "1"}, False),
        ({"SLURM_STEP_ID": "0"}, {"SLURM_STEP_ID": "1"}, True),
    ],
    ids=["localhost", "port", "one host each", "run id", "one step", "two steps", "srun a node"],
)
def test_launches_on_two_hosts(first, second, together):
    digests = launch({**ENV, **first}, 8, "a", None), launch({**ENV, **second}, 8, "b", None)
    assert (digests[0] == digests[1]) == together


def test_the_init_method_counts_without_its_query():
    urls = ["tcp://n:1?rank=0", "tcp://n:1?rank=1", "tcp://n:2", "file:///a", "file:///b"]
    digests = [launch({}, 2, "a", url) for url in urls]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4
