"""Deaths that a rank cannot record itself."""

import os
import sys

import orjson
import pytest

from lab.processes import wait_until
from rankwatch import events
from rankwatch.producers.capture.runtime import companion
from rankwatch.producers.capture.runtime.memory import MemoryWatch
from tests.support.torch_jobs import ROOT, only, records

START = """
import ctypes, os, resource, signal, subprocess, sys, threading, time
from rankwatch.producers.capture.runtime import identity, session
from tests.support.torch_stand_in import make_torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
session.start(make_torch(), identity.meta(0, 1, None, False))
def send(number): os.kill(os.getpid(), number)
"""
THREADS = "for _ in range(50): threading.Thread(target=time.sleep, args=[600]).start()\n"
WORKERS = "os.fork() or time.sleep(600); subprocess.Popen(['sleep', '600'], close_fds=False)\n"
DONE = "session.default_group_destroyed()\n"
GIB = 2**30


@pytest.fixture
def run(tmp_path, spawn):
    def run(code):
        program = [sys.executable, "-c", START + code]
        return spawn(program=program, env={"RANKWATCH_TRACE_DIR": tmp_path}, cwd=ROOT)

    return run


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "default" / "rank0.jsonl"


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("send(9)", {"signal": 9}),
        (THREADS + "send(9)", {"signal": 9}),
        (WORKERS + "send(9)", {"signal": 9}),
        ("ctypes.string_at(0)", {"signal": 11}),
        ("os.abort()", {"signal": 6}),
        ("ctypes.CDLL(None)._exit(3)", {"code": 3}),
        ("ctypes.CDLL(None)._exit(0)", {"code": 0}),
        ("signal.signal(15, signal.SIG_IGN); send(15); send(9)", {"signal": 15}),
        ("signal.signal(1, lambda *_: None); send(1); time.sleep(0.3); send(9)", {"signal": 1}),
        ("signal.signal(1, signal.SIG_IGN); send(1); send(9)", {"signal": 9}),
        ("try: send(2); time.sleep(600)\nfinally: send(9)", {"signal": 2}),
        ("send(2); time.sleep(600)", {"signal": 2}),
        (DONE + "send(9)", {"code": 0}),
        (DONE + "ctypes.string_at(0)", {"signal": 11}),
        (DONE + START + "send(9)", {"signal": 9}),
    ],
)
def test_each_death_is_recorded_though_the_parent_reaps_at_once(run, trace, code, ending):
    run(code).wait()
    (record,) = wait_until(lambda: only(records(trace), "exit"))
    assert record == {"ev": "exit", "ts": record["ts"], **ending}
    assert not only(records(trace), "note", kind="oom")


def test_a_rank_that_is_not_reaped_and_died_in_mid_line(run, trace):
    run('t = session.current.trace; t.lock.acquire(); os.write(t._fd, b\'{"ev":"B\'); send(9)')
    wait_until(lambda: trace.exists() and b"exit" in trace.read_bytes())
    *_, cut, last = trace.read_bytes().splitlines()
    assert (cut, orjson.loads(last)["signal"]) == (b'{"ev":"B', 9)


def test_an_exec_is_no_death(run, trace):
    rank = run("os.execvp('sleep', ['sleep', '600'])")
    wait_until(lambda: trace.exists() and only(records(trace), "off"))
    assert rank.poll() is None
    assert not only(records(trace), "exit")


def test_a_second_live_rank_gets_its_own_file_and_a_restart_gets_the_old_one(run, trace):
    def started():
        rank = run(WORKERS + "print('ready', flush=True); time.sleep(600)")
        wait_until(lambda: rank.out)
        return rank

    first, second = started(), started()
    first.kill()
    first.wait()
    third = started()
    pids = {path.name: records(path)[0]["pid"] for path in trace.parent.glob("rank*")}
    assert pids == {
        "rank0.jsonl.1": first.pid,
        "rank0-2.jsonl": second.pid,
        "rank0.jsonl": third.pid,
    }


def test_a_request_lapses_only_if_the_rank_trains_on_past_any_grace_period():
    request = companion.StopRequest()
    request.received(15, 1000)
    request.progressed(1030)
    assert request.signal == 15
    request.progressed(1600)
    assert request.signal == 0


@pytest.mark.parametrize(
    ("death", "written", "ending"),
    [
        ({"signal": 9}, {"code": 0}, None),
        ({"signal": 6}, {"code": 1}, None),
        ({"signal": 11}, {"code": 0}, {"signal": 11}),
        ({"signal": companion.UNKNOWN_SIGNAL}, {}, {"signal": events.UNKNOWN_SIGNAL}),
    ],
)
def test_what_is_added_to_the_ranks_own_record(death, written, ending):
    assert companion.exit_record(death, written, 0, False) == ending


class Cgroup:
    """A rank in /job/task, where only /job has a limit."""

    def __init__(self, folder, version):
        self.proc, self.job = str(folder), folder / "mount" / "job"
        (self.job / "task").mkdir(parents=True)
        if version == 1:
            member, mount, no_limit = "4:memory:", "cgroup cgroup rw,memory", 2**63 - 4096
            self.events, limit, self.usage = "oom_control", "limit_in_bytes", "usage_in_bytes"
        else:
            member, mount, no_limit = "0::", "cgroup2 cgroup2 rw", "max"
            self.events, limit, self.usage = "events", "max", "current"
        (folder / "cgroup").write_text(f"1:cpu:/\n{member}/pod/job/task\n")
        (folder / "mountinfo").write_text(f"30 25 0:26 /pod {folder}/mount rw - {mount}\n")
        (self.job / f"memory.{limit}").write_text(f"{8 * GIB}\n")
        (self.job / "task" / f"memory.{limit}").write_text(f"{no_limit}\n")
        self.set(kills=2, used=7.9)

    def set(self, kills, used):
        for folder in (self.job, self.job / "task"):
            (folder / f"memory.{self.events}").write_text(f"oom_kill_disable 0\noom_kill {kills}\n")
            (folder / f"memory.{self.usage}").write_text(f"{int(used * GIB)}\n")


@pytest.mark.parametrize("version", [1, 2])
def test_only_the_victim_of_an_oom_kill_gets_the_figures(tmp_path, version):
    cgroup = Cgroup(tmp_path, version)
    earlier, victim, peer = (MemoryWatch(cgroup.proc) for _ in range(3))
    assert earlier.oom_figures(0) is None
    cgroup.set(kills=3, used=1)
    peer.survived(peer.sample())
    assert peer.oom_figures(0) is None
    assert victim.oom_figures(7 * GIB) == (
        "its cgroup used 7.9 GiB of a limit of 8.0 GiB, "
        "and the rank itself was last seen with 7.0 GiB"
    )


def test_no_cgroup_gives_no_figures():
    assert MemoryWatch(os.devnull).oom_figures(GIB) is None
