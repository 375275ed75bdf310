"""`attach` on made-up stacks and small processes. tests/heavy has real jobs."""

import os
import signal
import sys

import orjson
import pytest

from lab.processes import wait_until
from rankwatch.cli.attach import pyspy, stacks
from rankwatch.cli.attach.processes import LocalJob, Process, find_jobs, list_processes
from rankwatch.cli.attach.pyspy import Frame
from rankwatch.cli.attach.report import report
from rankwatch.cli.attach.stacks import Samples
from rankwatch.cli.attach.survey import Subject, find_subjects, observe
from rankwatch.producers.ras.client import Address
from rankwatch.settings import Settings
from tests.support.ras import Server, answer, communicator, sample

MAIN = Frame("/job/train.py", 9, "main")
REDUCE = (Frame("/site-packages/torch/distributed/distributed_c10d.py", 5, "all_reduce"), MAIN)
BARRIER = (REDUCE[0]._replace(function="barrier"), MAIN)
INIT = (REDUCE[0]._replace(function="init_process_group"), MAIN)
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


@pytest.mark.parametrize(
    ("waiter", "other", "launches_stand", "blamed"),
    [
        (INIT, READ, False, [2]),
        (BARRIER, READ, True, [2]),
        (BACKWARD, BACKWARD, True, None),  # As in a job that only sends, or replays graphs.
        (ITEM, READ, True, None),
    ],
)
def test_waiters_that_wake_are_stuck_only_where_they_poll(waiter, other, launches_stand, blamed):
    seen = {n: Samples([stack] * 2, woke=True) for n, stack in enumerate([waiter, waiter, other])}
    verdict = stacks.judge(seen, True, launches_stand)
    assert (verdict and verdict.blamed) == blamed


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


@pytest.mark.parametrize(("uses_nccl", "state"), [(False, "running"), (True, "no_signal")])
def test_waking_in_a_call_shows_progress_only_on_gloo(jobs, uses_nccl, state):
    samples = {p.pid: Samples([BARRIER] * 2, True, uses_nccl) for p in jobs[0].processes}
    assert report(Subject(jobs[0], samples=samples), Settings()).status.state == state


def local_answer(job, counts):
    found = communicator(7, dict(enumerate(counts)), host=lambda _: "127.0.0.1")
    for rank, process in zip(found["ranks"], job.processes, strict=True):
        rank["pid"], process.may_have_ras = process.pid, True
    return answer(found)


def ask(job, *servers):
    addresses = [Address.parse(server.address) for server in servers]
    return find_subjects([job], addresses, {p.pid: p for p in job.processes})[0]


def test_two_addresses_of_one_job_give_one_report(jobs):
    reply = local_answer(jobs[0], [5, 5])
    with Server(reply) as first, Server(reply) as second:
        assert [subject.job for subject in ask(jobs[0], first, second)] == [jobs[0]]


def test_run_ahead_in_the_only_answer_shows_nothing(jobs):
    with Server(local_answer(jobs[0], [5, 3])) as server:
        [subject] = ask(jobs[0], server)
    status = report(subject, Settings()).status
    assert (status.state, status.incidents) == ("no_signal", [])
    assert "RAS answered only once" in status.summary


def test_a_job_that_ends_while_it_is_watched_is_not_hung(jobs, monkeypatch):
    left = {p.pid: [stack] * 4 for p, stack in zip(jobs[0].processes, (REDUCE, READ), strict=True)}

    def take_stack(_, pid):
        if len(left[pid]) == 1:
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: Process(pid).has_ended)
        return left[pid].pop()

    monkeypatch.setattr(pyspy, "find_program", lambda: "py-spy")
    monkeypatch.setattr(pyspy, "take_stack", take_stack)
    subject = Subject(jobs[0])
    observe([subject], wait_s=0)
    status = report(subject, Settings()).status
    assert (status.state, status.incidents) == ("no_signal", [])
    assert "its processes here ended" in status.summary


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
