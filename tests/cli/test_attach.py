"""`attach` on made-up stacks and small processes. tests/heavy has real jobs."""

import os
import sys

import orjson
import pytest

from lab.processes import wait_until
from rankwatch.cli.attach import pyspy, stacks
from rankwatch.cli.attach.processes import LocalJob, find_jobs, list_processes
from rankwatch.cli.attach.pyspy import Frame
from rankwatch.cli.attach.report import report
from rankwatch.cli.attach.stacks import Samples
from rankwatch.cli.attach.survey import Subject, observe
from rankwatch.settings import Settings
from tests.support.ras import Server, sample

MAIN = Frame("/job/train.py", 9, "main")
REDUCE = (Frame("/site-packages/torch/distributed/distributed_c10d.py", 5, "all_reduce"), MAIN)
BARRIER = (REDUCE[0]._replace(function="barrier"), MAIN)
BACKWARD = (Frame("/site-packages/torch/autograd/graph.py", 5, "_engine_run_backward"), MAIN)
SAVE = (Frame("/site-packages/torch/serialization.py", 5, "save"), MAIN)
READ, ITEM = (Frame("/job/data.py", 3, "read"), MAIN), (MAIN,)
# Its thread has the name that gloo gives one of its own.
RANK = """
import pathlib, signal
pathlib.Path("/proc/self/comm").write_text("pt_gloo_runloop")
print(flush=True)
signal.pause()
"""


@pytest.mark.parametrize(
    ("seen", "whole_job", "expected"),
    [
        ([REDUCE, READ], True, ("behind", [1])),
        ([BACKWARD, BACKWARD, READ], False, ("behind", [2])),
        ([ITEM, READ, ITEM], True, ("behind", [1])),
        ([SAVE, BARRIER, BARRIER], True, ("working", [0])),
        ([REDUCE, REDUCE, BARRIER], True, ("behind", [2])),
        ([REDUCE, REDUCE, BARRIER], False, ("all_wait", [])),
        ([REDUCE, REDUCE], False, ("all_wait", [])),
        ([READ, READ, BARRIER], True, ("all_wait", [])),
        ([ITEM, READ], True, None),
        ([READ, READ], True, None),
    ],
)
def test_who_is_waited_for(seen, whole_job, expected):
    samples = {rank: Samples([stack] * 2) for rank, stack in enumerate(seen)}
    verdict = stacks.judge(samples, whole_job, launches_stand=False)
    assert (verdict and (verdict.fault, verdict.blamed)) == expected


def test_equal_stacks_name_nobody_if_the_waiting_rank_has_run():
    seen = {0: Samples([REDUCE] * 2, woke=True), 1: Samples([READ] * 2)}
    assert stacks.judge(seen, whole_job=True, launches_stand=False) is None


@pytest.fixture
def jobs(spawn):
    """Two jobs of two ranks."""
    started = [
        spawn(
            program=[sys.executable, "-c", RANK],
            env={"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port},
        )
        for port in (1, 2)
        for rank in (0, 1)
    ]
    wait_until(lambda: all(rank.out for rank in started))
    return find_jobs(list_processes([rank.pid for rank in started]))


def test_jobs_of_one_host_are_told_apart(jobs):
    assert [sorted(job.numbers.values()) for job in jobs] == [[0, 1], [0, 1]]
    assert [job.name for job in jobs] == [f"pid-{os.getpid()}", f"pid-{os.getpid()}~2"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "py-spy is missing"),
        ("echo 'Permission Denied: Try running again' >&2; exit 1", "no right to trace"),
        ("echo 'Error: Failed to find python version' >&2; exit 1", "Failed to find python"),
    ],
)
def test_says_why_there_are_no_stacks(jobs, tmp_path, monkeypatch, script, reason):
    program = tmp_path / "py-spy"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setattr(pyspy, "find_program", lambda: script and str(program))
    subject = Subject(jobs[0])
    observe([subject], wait_s=0)
    status = report(subject, Settings()).status
    assert (status.state, status.incidents) == ("no_signal", [])
    assert status.summary.startswith("Cannot tell")
    assert reason in subject.unseen[0]


def test_ranks_without_numbers_are_named_by_their_processes(jobs):
    ranks = [jobs[0].processes[0], jobs[1].processes[0]]
    for process in ranks:
        process.stated_rank = None
    samples = {ranks[0].pid: Samples([REDUCE] * 2), ranks[1].pid: Samples([READ] * 2)}
    subject = Subject(LocalJob("spawned", ranks), samples=samples, watched_ns=10**10)
    found = report(subject, Settings())
    assert found.status.summary.startswith(f"A rank (process {ranks[1].pid})")
    assert "data.py:3 in read" in found.status.summary
    assert [rank.state for rank in found.ranks] == ["waiting", "culprit"]


def test_ras_alone_judges_a_job_on_other_hosts(spawn):
    idle = spawn(program=["sleep", "600"])
    with Server(sample("rank1-behind.json")) as server:
        options = "--pid", idle.pid, "--ras", server.address, "--wait", 0.1, "--json"
        attach = spawn("attach", *options, env={"RANKWATCH_STALL_MIN_S": 0.1})
        assert attach.wait(60) == 0
    found = orjson.loads(attach.out)
    [status] = found["jobs"]
    assert (status["state"], status["incidents"][0]["culprits"]) == ("hung", [1])
    assert "No stacks" in found["unseen"][status["job"]][0]


def test_no_rank_is_an_error(spawn):
    attach = spawn("attach", "--pid", spawn(program=["sleep", "600"]).pid)
    assert attach.wait(60) == 2
    assert "found no rank below --pid" in attach.err
