"""Signs of work: real processes that work, wait or spin without beginning a span."""

import signal
import sys

from lab.processes import wait_until
from tests.support.torch_jobs import ROOT, only, records

START = """
import ctypes, os, re, subprocess, sys, threading, time
from rankwatch.producers.capture.runtime import identity, session
from tests.support.torch_stand_in import make_torch
session.start(make_torch(), identity.meta(0, 1, None, False))
"""
BURN = "while True: total = sum(range(10000))"
PEER = f"{START}\n{BURN}"
WORKS = {
    BURN: "CPU time",
    "re.match('(a+)+b', 'a' * 64)": "CPU time",
    f"threading.Thread(target=exec, args=[{BURN!r}]).start()": "CPU time of other threads",
    f"subprocess.run([sys.executable, '-c', {BURN!r}])": "CPU time of its children",
    "while True: open('/dev/zero', 'rb').read(1 << 20); time.sleep(0.1)": "bytes read",
    "while True: open(os.devnull, 'wb').write(bytes(1 << 20)); time.sleep(0.1)": "bytes written",
    "time.sleep(1)\n" * 100: "a stack that moves",
}
WAITS = [
    "time.sleep(600)",
    "while not os.path.exists('done'): print('waiting', flush=True); time.sleep(0.1)",
    "while not os.getpid() < 0: pass",
    "subprocess.run(['sleep', '600'])",
    "time.sleep(0.2); ctypes.PyDLL(None).sleep(600)",
    f"session.current.poller.device_is_busy = lambda: True\n{BURN}",
    f"os.environ['RANKWATCH_JOB'] = 'peer'; subprocess.run([sys.executable, '-c', {PEER!r}])",
]


def launch(spawn, folder, code):
    env = {"RANKWATCH_TRACE_DIR": folder}
    process = spawn(program=[sys.executable, "-c", START + code], env=env, cwd=ROOT)
    return process, folder / "default" / "rank0.jsonl"


def signs(path):
    notes = only(records(path), "note", kind="work") if path.exists() else []
    return [sign for note in notes for sign in note["text"].split(", ")]


def test_each_kind_of_work_gives_its_sign(tmp_path, spawn):
    ranks = [launch(spawn, tmp_path / str(at), code) for at, code in enumerate(WORKS)]
    for (process, path), sign in zip(ranks, WORKS.values(), strict=True):
        wait_until(lambda path=path, sign=sign: sign in signs(path), what=sign)
        process.send_signal(signal.SIGKILL)


def test_waiting_and_spinning_give_none(tmp_path, spawn):
    paths = [launch(spawn, tmp_path / str(at), code)[1] for at, code in enumerate(WAITS)]
    wait_until(lambda: all(path.exists() for path in paths))
    # The peer's signs show that the others have had the time to give theirs.
    peer = paths[-1].parents[1] / "peer" / "rank0.jsonl"
    wait_until(lambda: len(signs(peer)) >= 4)
    assert [signs(path) for path in paths] == [[]] * len(WAITS)
