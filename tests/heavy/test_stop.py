"""`run --watch --on-hang stop` around real launchers: the evidence, and that nothing is left."""

import contextlib
import os
import re
import signal
from pathlib import Path

import orjson
import pytest

from rankwatch.cli.supervise import processes
from tests.support.torch_jobs import QUIET, TIMEOUT_S, framework_python, python, torchrun

PROGRAMS = Path(__file__).parent / "programs"
CLINGS, LIGHTNING = PROGRAMS / "clings.py", PROGRAMS / "lightning_ddp.py"
FAST = {"RANKWATCH_STALL_MIN_S": 3, "RANKWATCH_CRITICAL_AFTER_S": 7, "RANKWATCH_CRASH_HOLD_S": 2}
LAUNCHERS = {
    "torchrun": lambda folder: torchrun(CLINGS, folder, ranks=2),
    "mp.spawn": lambda folder: [python(), CLINGS, folder],
    "lightning": lambda folder: [framework_python(), LIGHTNING, folder, "--fault", "stuck"],
}


def working_in(folder):
    """Every process of the job has its working folder, whatever else it has shed."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/cwd") == str(folder):
                found.append(int(pid))
    return found


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_evidence_is_saved_and_no_process_is_left(spawn, tmp_path, launcher):
    words = ["run", "--watch", "--on-hang", "stop", "--", *LAUNCHERS[launcher](tmp_path)]
    stranger = spawn("900", program=["sleep"], cwd=tmp_path)
    run = spawn(*words, env={**QUIET, **FAST}, cwd=tmp_path)
    try:
        assert run.wait(TIMEOUT_S) == 75
        left = {pid: processes.read(pid, "cmdline") for pid in working_in(tmp_path)}
        assert list(left) == [stranger.pid], left
    finally:
        for pid in working_in(tmp_path):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert " crash in job " not in run.err

    evidence = Path(re.search(r"rankwatch: the evidence is in (.*)", run.err)[1])
    incident = orjson.loads((evidence / "incident.json").read_bytes())
    assert (incident["kind"], incident["culprits"]) == ("hang", [1])
    assert [(action["kind"], action["state"]) for action in incident["actions"]] == [
        ("stop", "done")
    ]
    assert re.search(r"OPEN +cat=coll name=", (evidence / "calls.txt").read_text())
    assert "/torch/" in (evidence / "stacks.txt").read_text().partition("Rank 0 on ")[2]
    assert "Thread MainThread" in (evidence / "threads/rank0.txt").read_text()
    assert incident["id"] in (evidence / "report.html").read_text()
    dumps = evidence / "flight-recorder-gloo"
    # A rank that SIGSTOP has frozen can give none.
    answered = ["rank_0", "rank_1"] if launcher == "lightning" else ["rank_0"]
    assert sorted(os.listdir(dumps)) == answered
    if launcher == "lightning":
        reader = spawn("analyze", dumps, "--json")
        assert reader.wait(60) == 0
        assert orjson.loads(reader.out)["jobs"][0]["ranks_seen"] == 2
