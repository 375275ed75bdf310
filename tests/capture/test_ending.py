"""However a rank ends, it ends as it would without the capture, and its trace says how."""

import sys

import pytest

from lab.processes import wait_until
from tests.support.torch_jobs import ROOT, only, records

START = """
import ctypes, os, signal, sys, time
from rankwatch.producers.capture.runtime import identity, session
from tests.support.torch_stand_in import make_torch
{before}
session.start(make_torch(), identity.meta(0, 1, None, False))
"""
HANDLER = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
READY = "print('ready', flush=True)"
BLOCK = f"{READY}; os.read(os.pipe()[0], 1)"
FORK = """
if not (child := os.fork()):
    os.kill(os.getpid(), signal.SIGTERM)
assert os.wait() == (child, signal.SIGTERM)
"""


@pytest.mark.parametrize(
    ("before", "code", "returned", "ending"),
    [
        ("", "pass", 0, {"code": 0}),
        ("", "1 / 0", 1, {"code": 1}),
        ("", "sys.exit(3)", 3, {"code": 3}),
        ("", "raise SystemExit(4)", 4, {"code": 4}),
        ("", "os._exit(5)", 5, {"code": 5}),
        ("", "try: sys.exit(6)\nexcept SystemExit: pass", 0, {"code": 0}),
        ("", FORK, 0, {"code": 0}),
        ("", f"{READY}; ctypes.PyDLL(None).sleep(600)", -15, {"signal": 15}),
        ("", f"{HANDLER}; {BLOCK}", 7, {"code": 7, "signal": 15}),
        (HANDLER, BLOCK, 7, {"code": 7, "signal": 15}),
        (HANDLER, f"signal.signal(15, signal.SIG_DFL); {BLOCK}", -15, {"signal": 15}),
    ],
)
def test_endings(tmp_path, spawn, before, code, returned, ending):
    program = [sys.executable, "-c", START.format(before=before) + code]
    rank = spawn(program=program, env={"RANKWATCH_TRACE_DIR": tmp_path}, cwd=ROOT)
    if READY in code:
        wait_until(lambda: rank.out)
        rank.terminate()
    assert rank.wait(60) == returned

    def is_recorded():
        exits = only(records(tmp_path / "default" / "rank0.jsonl"), "exit")
        return exits and exits[-1] == {"ev": "exit", "ts": exits[-1]["ts"], **ending}

    wait_until(is_recorded, what=f"the exit record {ending}")


@pytest.mark.parametrize(
    ("error", "text"),
    [
        ("ValueError('bad batch\\nmore')", "ValueError: bad batch"),
        ("ValueError('\\udc80' * 10**6)", "ValueError: " + "?" * 244),
        ("AssertionError", "AssertionError"),
        ("type('Odd', (Exception,), {'__str__': None})", "Odd"),
    ],
    ids=["plain", "long", "bare", "unprintable"],
)
def test_an_uncaught_exception_is_noted_with_the_users_line(tmp_path, spawn, error, text):
    script = tmp_path / "train.py"
    script.write_text(f"def load(): raise {error}{START.format(before='')}load()")
    env = {"RANKWATCH_TRACE_DIR": tmp_path, "PYTHONPATH": ROOT}
    assert spawn(program=[sys.executable, script], env=env).wait(60) == 1
    trace = records(tmp_path / "default" / "rank0.jsonl")
    note, ending = (record for record in trace[1:] if record["ev"] != "hb")
    assert only([note], "note", kind="error", text=f"{text} (train.py:1 in load)")
    assert ending["code"] == 1


CAUGHT = "try: load()\nexcept ValueError as error: "
IN_A_CHILD = """
import multiprocessing
def rank():
    session.start(make_torch(), identity.meta(0, 1, None, False))
    load()
child = multiprocessing.get_context("fork").Process(target=rank)
child.start(), child.join(), sys.exit(child.exitcode)
"""


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (CAUGHT + "sys.exit(1)", "ValueError: bad"),
        (CAUGHT + "os._exit(1)", "ValueError: bad"),
        (CAUGHT + "raise OSError('failed') from error", "OSError: failed, after ValueError: bad"),
        (IN_A_CHILD, "ValueError: bad"),
    ],
    ids=["exit", "hard exit", "raised again", "multiprocessing"],
)
def test_a_caught_exception_that_ends_the_rank_is_noted(tmp_path, spawn, code, text):
    script = tmp_path / "train.py"
    script.write_text(f"def load(): raise ValueError('bad'){START.format(before='')}{code}")
    env = {"RANKWATCH_TRACE_DIR": tmp_path, "PYTHONPATH": ROOT}
    assert spawn(program=[sys.executable, script], env=env).wait(60) == 1
    trace = [record for path in tmp_path.glob("default/rank*") for record in records(path)]
    assert [note["text"] for note in only(trace, "note")] == [f"{text} (train.py:1 in load)"]
