"""`rankwatch run --watch --on-hang stop`, without PyTorch."""

import asyncio
import os
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import orjson
import pytest
from msgspec.structs import replace

from lab.processes import wait_until
from rankwatch.cli.supervise import evidence, processes, stopping
from rankwatch.cli.supervise.orders import Orders, Restarts
from rankwatch.cli.supervise.stopping import overdue
from rankwatch.cli.supervise.traces import Run, folder_time
from rankwatch.errors import ServiceError
from rankwatch.incidents import Change, Incident
from rankwatch.rules import Rules
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.history import History
from rankwatch.sinks.redis.silences import Silences
from rankwatch.status import JobReport, JobStatus
from rankwatch.units import SECOND

RANKS = Path(__file__).parent / "programs" / "ranks.py"
FAST = {"RANKWATCH_STALL_MIN_S": 2, "RANKWATCH_CRASH_HOLD_S": 1, "RANKWATCH_CRITICAL_AFTER_S": 2}
HANG = Incident(
    id="i",
    job="../llama",
    attempt=0,
    kind="hang",
    severity="critical",
    started_ns=0,
    detected_ns=0,
    summary="",
)
HUNG = JobStatus(
    job=HANG.job,
    attempt=0,
    state="hung",
    world=2,
    ranks_seen=2,
    spans=0,
    open_spans=0,
    skipped_lines=0,
    incidents=[HANG],
    updated_ns=60 * SECOND,
)
# Stands in for a supervisor that already has a child, as after `helper & exec rankwatch run`.
TEARS_DOWN = """
import os, subprocess, sys
from rankwatch.cli.supervise.teardown import Teardown
helper = subprocess.Popen(["sleep", "600"])
teardown = Teardown("token")
script = '''
trap '' TERM
(setsid sleep 600 & echo $!)
env -i setsid sleep 600 & echo $!
sleep 600 & kill -STOP $!; echo $!
wait'''
env = {**os.environ, "_RANKWATCH_RUN": "token"}
command = subprocess.Popen(["sh", "-c", script], env=env, stdout=subprocess.PIPE, text=True)
pids = [int(command.stdout.readline()) for _ in range(3)]
assert teardown.end(command.pid, [], grace_s=0.1) == []
print(helper.pid, command.pid, *pids)
"""


def test_on_hang_needs_watch(spawn, tmp_path):
    run = spawn("run", "--on-hang", "stop", "--", "touch", "ran", cwd=tmp_path)
    assert (run.wait(60), list(tmp_path.iterdir())) == (2, [])
    assert "add --watch" in run.err


def test_all_nodes_exit_with_75_until_the_restarts_are_used_up_and_a_dry_run_goes_on(
    spawn, tmp_path, redis_server, prefix
):
    def start(job, ranks, **env):
        flags = ["--watch", "--on-hang", "stop", "--job", job, "--dir", tmp_path]
        env = {**FAST, "RANKWATCH_ACT_MAX_RESTARTS": 1, **env}
        return spawn("run", *flags, "--", sys.executable, RANKS, "a", ranks, "hang", env=env)

    async def silences(call):
        settings = Settings(redis=redis_server.url, prefix=prefix)
        async with connect(settings) as client:
            await call(Silences(client, settings))

    asyncio.run(silences(lambda stored: stored.add("spent", 600)))
    dry = start("dry", "0,1", RANKWATCH_ACT_DRY_RUN="true")
    restarts = {
        job: Restarts(Run(tmp_path, {"RANKWATCH_JOB": job}, 0)) for job in ("llama", "spent", "dry")
    }
    restarts["spent"].add()
    spent = start("spent", "0,1", RANKWATCH_REDIS=redis_server.url, RANKWATCH_PREFIX=prefix)
    nodes = [start("llama", rank) for rank in "01"]
    wait_until(lambda: "not stopped while it is silenced" in spent.err, 90)
    assert "stopping the job" not in spent.err
    asyncio.run(silences(lambda stored: stored.lift("spent")))
    assert [run.wait(90) for run in (*nodes, spent)] == [75, 75, 76]
    assert "hung again after 1 restart, and act_max_restarts is 1" in spent.err
    log = nodes[0].err + nodes[1].err
    assert log.count("stopping the job") == log.count("Done: stop llama") == 1
    assert "restart 1 of at most 1" in log
    folder = Path(re.search("the evidence is in (.*)", log)[1])
    (action,) = orjson.loads((folder / "incident.json").read_bytes())["actions"]
    assert (action["kind"], action["state"]) == ("stop", "done")
    assert "OPEN   cat=coll name=all_reduce" in (folder / "calls.txt").read_text()
    assert "ranks.py" in (folder / "threads" / "rank1.txt").read_text()
    wait_until(lambda: "Would save the evidence, stop the job and exit with 75" in dry.err)
    assert dry.poll() is None
    assert not list(tmp_path.glob(".evidence/dry*"))
    assert [count.count() for count in restarts.values()] == [1, 1, 0]


def test_only_the_commands_processes_are_ended(spawn):
    stranger = spawn("600", program=["sleep"], env={processes.TOKEN: "token"})
    supervisor = spawn("-c", TEARS_DOWN, program=[sys.executable])
    assert supervisor.wait(60) == 0
    helper, *job = map(int, supervisor.out.split())
    assert [processes.parent_of(pid) for pid in job] == [None] * 4
    assert processes.parent_of(helper) is not None
    assert stranger.poll() is None


@pytest.mark.parametrize(
    ("of_incident", "of_job", "is_due"),
    [
        ({}, {}, True),
        ({"kind": "deadlock"}, {}, True),
        ({"kind": "mismatch"}, {}, True),
        ({"kind": "mismatch", "started_ns": SECOND}, {}, False),
        *(({"kind": kind}, {}, False) for kind in ("pause", "no_signal", "crash", "straggler")),
        ({"severity": "info"}, {}, False),
        ({"resolved_ns": SECOND}, {}, False),
        ({}, {"attempt": 1}, False),
        ({}, {"state": "running"}, False),
        ({}, {"catching_up": True}, False),
    ],
)
def test_only_a_fault_that_has_held_the_job_long_enough_stops_it(of_incident, of_job, is_due):
    status = replace(HUNG, incidents=[replace(HANG, **of_incident)], **of_job)
    assert bool(overdue(status, Rules(critical_after_s=60))) == is_due


class Supervisor:
    stop_code = ended_at = None

    def stop(self, code):
        self.stop_code = code


SILENCE = [SimpleNamespace(matches=lambda job: True)]
DOWN = ServiceError("Redis is down")


@pytest.mark.parametrize(
    ("looks", "code", "words"),
    [
        ([[], SILENCE], None, "while it is silenced"),
        ([SILENCE, DOWN, DOWN], None, "while it is silenced"),
        ([SILENCE, [], DOWN], 75, "cannot tell if job ../llama is silenced: Redis is down"),
    ],
    ids=["silenced while the evidence is saved", "Redis fails in a silence", "and after it"],
)
def test_the_last_known_silence_holds_a_stop_back(tmp_path, monkeypatch, looks, code, words):
    said, supervisor, run = [], Supervisor(), Run(tmp_path, {}, 0)
    monkeypatch.setattr(stopping, "say", said.append)
    monkeypatch.setattr(stopping, "_FRESH_S", 600)
    monkeypatch.setattr(evidence.Evidence, "save", lambda *_: None)
    running = AsyncMock(rules_for=lambda job: Rules(critical_after_s=60))
    running.silences.active.side_effect = looks
    judge = stopping.Stopping(run, Settings(), Orders(run, [], supervisor), supervisor)
    judge.on_change(Change("open", HANG, 1, announce=True))
    judge.on_report(JobReport(HUNG, []))

    async def main():
        while running.silences.active.await_count < len(looks) and not supervisor.stop_code:
            judge.tick(running, [])
            await judge._task

    asyncio.run(main())
    assert (supervisor.stop_code, running.silences.active.await_count) == (code, len(looks))
    assert sum(words in text for text in said) == 1


def test_a_pause_over_its_budget_is_not_stopped_as_soon_as_it_is_announced(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "_FRESH_S", 600)
    supervisor, run = Supervisor(), Run(tmp_path, {}, 0)
    running = SimpleNamespace(rules_for=lambda job: Rules(critical_after_s=60))
    judge = stopping.Stopping(run, Settings(), Orders(run, [], supervisor), supervisor)
    overrun = replace(HANG, cause="phase_overrun")
    judge.on_change(Change("open", overrun, 1, announce=True))
    for age_s, due in ((480, None), (539, None), (540, overrun)):
        judge.on_report(
            JobReport(replace(HUNG, incidents=[overrun], updated_ns=age_s * SECOND), [])
        )
        assert judge._due(running, HANG.job) == due


def test_no_other_restart_comes_before_the_evidence(monkeypatch):
    said = []
    monkeypatch.setattr(stopping, "say", said.append)
    settings = stopping.without_restarts(Settings(act=("event", "evict", "drain", "requeue")))
    assert settings.action_kinds == ["event", "drain"]
    assert [text.split()[2] for text in said] == ["evict", "requeue"]


@pytest.mark.parametrize(
    ("launches", "step", "later", "missing", "code"),
    [
        ([("llama", "a")], "0", False, False, 75),
        ([("llama", "a")], "0", True, True, None),
        ([("llama", "b")], "0", False, True, None),
        ([], "0", False, True, 75),
        ([], "0", False, False, None),
        ([], "1", False, True, None),
    ],
    ids=["peer", "next attempt", "other job", "no rank yet", "not missed", "other step"],
)
def test_whom_an_order_reaches(tmp_path, launches, step, later, missing, code):
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    before = folder_time(tmp_path) - 1
    Orders(Run(tmp_path, env, before), [("llama", "a")], Supervisor()).give(75, missing)
    run = Run(tmp_path, {**env, "SLURM_STEP_ID": step}, folder_time(tmp_path) if later else before)
    supervisor = Supervisor()
    Orders(run, launches, supervisor).look()
    assert supervisor.stop_code == code


def test_a_part_that_fails_or_blocks_costs_only_itself(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(evidence, "saved_page", lambda *_: release.wait() and b"")
    monkeypatch.setattr(evidence.last_words, "stack_lines", lambda _: 1 / 0)
    trace = tmp_path / "rank0.jsonl"
    trace.write_bytes(
        b'{"ev":"meta","ts":1,"rank":0,"host":"h"}\n\xff\n{"ev":"B","ts":2,"id":0,"name":"send"}\n'
        + b'{"ev":"hb","ts":3}\n' * 9000
    )
    saved = evidence.Evidence(tmp_path, HANG, JobReport(HUNG, []))
    saved.save([str(trace), str(tmp_path / "gone")], History([]), longest_s=2)
    assert saved.missing == {"report.html": "it took too long", "stacks.txt": "division by zero"}
    assert saved.folder.parent == tmp_path / ".evidence"
    assert sorted(os.listdir(saved.folder)) == ["calls.txt", "incident.json"]
    assert (saved.folder / "calls.txt").read_text() == "Rank 0 on h\n  2 OPEN   name=send\n"
    release.set()


def test_evidence_without_a_folder_says_why(tmp_path):
    (tmp_path / ".evidence").touch()
    saved = evidence.Evidence(tmp_path, HANG, JobReport(HUNG, []))
    saved.save([], History([]))
    assert (saved.folder, saved.missing) == (None, {"the folder": "File exists"})
